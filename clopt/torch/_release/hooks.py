"""The hooks that update weights during the backward pass, and the checks that end such a step.

A step opens with the first gradient. Gradients gather in a bucket, and each full bucket is
updated at once. `step()` updates the last bucket, and counts the step.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Variable

from clopt._errors import warn
from clopt._optim.step import MOST_BUCKETS
from clopt._params.groups import defaults_of
from clopt.torch import _views as views
from clopt.torch._backends import table
from clopt.torch._backends.vendors import VENDORS
from clopt.torch._release import edits, limits
from clopt.torch._release.stand_in import (
    SECOND_GRADIENT,
    Reads,
    Record,
    ReleaseError,
    StandIn,
    norms_of,
    record_of,
)
from clopt.torch._sharding import tensors as sharding
from clopt.torch._weights import all_params, is_filled, label_of, names_of

# Each bucket costs a launch and a plan, and until then the memory of its gradients.
_FEWEST_BUCKETS, _USUAL_BYTES = 12, 64 * 2**20

_TO_GO_ON = "To go on from here, call zero_grad() and step(), or load a checkpoint"

_active: "weakref.WeakSet[Release]" = weakref.WeakSet()


def take_over(params: Sequence[Tensor], keep: "Release | None") -> None:
    """Stop other optimizers from releasing these parameters, which a later one now has.

    An optimizer that has been replaced often lives on, in a scheduler or a traceback.
    """
    for release in set(_active) - {keep}:
        release.stop_if_shared(params)


class _Updated(NamedTuple):
    param: Tensor
    record: Record
    version: int  # of the parameter, just after its update


@dataclass
class _Step:
    stream: int | None = None  # of the first gradient
    options: list[dict[str, Any]] = field(default_factory=list)  # as the first update used them
    updated: dict[int, _Updated] = field(default_factory=dict)  # by the parameter's id
    states: dict[int, object] = field(default_factory=dict)  # their state's versions, likewise
    bucket: dict[int, Tensor] = field(default_factory=dict)
    nbytes: int = 0
    ending: bool = False


class Release:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._hooks: dict[int, tuple[Tensor, Any]] = {}  # by the parameter's id
        self._bucket_bytes = self._accumulating = 0
        self._step: _Step | None = None
        self._reads = Reads()
        self._taken: str | None = None  # the label of a parameter that a later optimizer has
        weakref.finalize(self, _remove, self._hooks)
        _active.add(self)

    def follow_weights(self) -> None:
        """Hook the trained parameters. One that has no hook keeps its gradient until `step()`."""
        params = () if self._taken else all_params(self._optimizer.param_groups)
        trained = {id(p): p for p in params if p.requires_grad and is_filled(p)}
        for key in self._hooks.keys() - trained.keys():
            self._hooks.pop(key)[1].remove()
        for key in trained.keys() - self._hooks.keys():
            hook = partial(_arrived, weakref.ref(self))
            self._hooks[key] = trained[key], trained[key].register_post_accumulate_grad_hook(hook)
        total = sum(param.nbytes for param in trained.values())
        self._bucket_bytes = max(min(total // _FEWEST_BUCKETS, _USUAL_BYTES), total // MOST_BUCKETS)

    def stop_if_shared(self, params: Sequence[Tensor]) -> None:
        self.follow_weights()
        if shared := [param for param in params if id(param) in self._hooks]:
            self._taken = self._label(shared[0])
            self.stop()

    def stop(self) -> None:
        _active.discard(self)
        _remove(self._hooks)
        self.abandon()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self._accumulating += 1
        try:
            yield
        finally:
            self._accumulating -= 1

    def arrived(self, param: Tensor) -> None:
        """This parameter's gradient is complete, so nothing else in the graph needs the weight."""
        if self._step and id(param) in self._step.updated:
            raise self._refusal(
                f"{self._label(param)} got a second gradient with no step() between, and "
                f"gradient_release has already used the first; {SECOND_GRADIENT}. {_TO_GO_ON}"
            )
        if isinstance(param.grad, StandIn):  # It was zeroed, and autograd has added to it.
            param.grad = param.grad.read("the backward pass")
        if self._accumulating or param.grad is None:
            return
        step = self._step or self._open_on_all_ranks()
        # It has been taken out of its group, or its gradient is too small to be worth freeing.
        if id(param) not in self._hooks or param.grad.is_sparse:
            return
        stream = _stream(param)
        step.stream = stream if step.stream is None else step.stream
        # Another stream's gradient is only sure to be there once the whole pass is over.
        if stream == step.stream and id(param) not in step.bucket:
            # Before this one joins it, as a user's own hook may yet want this gradient.
            if step.bucket and step.nbytes >= self._bucket_bytes:
                self._update_bucket(step)
            step.bucket[id(param)] = param
            step.nbytes += param.nbytes

    def _open_on_all_ranks(self) -> _Step:
        """If a bucket were refused on one rank, the others would wait in FSDP2's collectives."""
        with self._optimizer._roll_call() as roll_call:
            self._require_possible()
            roll_call.answer()
        return self._open()

    def _require_possible(self) -> None:
        self.follow_weights()
        with self._optimizer._locked():
            self._optimizer._current().follow_options(leave_rates=True)
            limits.require_possible(self._optimizer)

    def _open(self) -> _Step:
        self._reads.expired, self._reads, self._step = True, Reads(), _Step()
        return self._step

    def _update_bucket(self, step: _Step) -> None:
        if self._optimizer._settings["offload"]:  # Only then can an update outlast the pass.
            _at_end_of_backward(self._optimizer._join_buckets)
        step.options, step.ending = step.options if step.updated else self._options(), False
        self._optimizer._step_bucket(params := list(step.bucket.values()))
        step.states |= {id(param): self._state_versions(param) for param in params}

    def _state_versions(self, param: Tensor) -> object:
        return edits.state_versions(self._optimizer._entries().get(param, {}))

    def note_update(self, updated: Iterable[tuple[int, Tensor, str]], norms: Any) -> None:
        """Put stand-ins in their gradients' places, and close the step if they were its last.

        Each comes with its index and its gradient's label. This is part of the change that
        updates them, so that Ctrl-C cannot leave a gradient to be used twice.
        """
        step = self._step or _Step(ending=True)
        for index, param, label in updated:
            if param.grad is not None and param.grad.is_sparse:
                continue
            record = Record(label, norms, index, self._reads)
            param.grad = _stand_in(param, record)
            step.updated[id(param)] = _Updated(param, record, param._version)
            if not step.ending:
                edits.count_data_edits(param)
        step.bucket, step.nbytes = {}, 0
        if step.ending:
            self.abandon()

    def abandon(self) -> None:
        for each in self._step.updated.values() if self._step else ():
            edits.stop_counting(each.param)
        self._step = None

    def prepare_end(self) -> list[Tensor]:
        """The parameters that are left for `step()`. Raises if the step would be wrong."""
        if self._taken:
            raise ReleaseError(
                f"{self._taken} is also in a later optimizer, so this one has stopped stepping; "
                "to use it again, assign to its gradient_release"
            )
        if not self._step:
            self._require_possible()
        step = self._step or self._open()
        rest = [p for p in all_params(self._optimizer.param_groups) if id(p) not in step.updated]
        if step.updated and _all_dropped(step, rest):
            self.refuse_skipping()
            warn(
                "the gradients were dropped, but gradient_release had already updated "
                f"{len(step.updated)} weights, which keep that update; the others miss this batch"
            )
        elif step.updated:
            self._require_untouched(step)
        step.ending = True
        return rest

    def refuse_skipping(self) -> None:
        """For dropped gradients: raise if that looks like a skip, and not like a failed pass."""
        updated = self._step.updated.values() if self._step else ()
        if updated and not self._reads.refused:
            finite = all(norms_of(each.record)[each.record.index].isfinite() for each in updated)
            if self._reads.norm or not finite:
                raise self._refusal(
                    f"this step cannot be skipped: gradient_release updated {len(updated)} weights "
                    f"during the backward pass{'' if finite else ', some by inf or NaN'}. Test the "
                    f"loss before backward(), or set gradient_release = False. {_TO_GO_ON}"
                )

    def require_between_steps(self, action: str) -> None:
        if self._step and self._step.updated:
            raise ReleaseError(
                f"cannot {action} in the middle of a step: gradient_release has updated some "
                "weights and not yet the others; call step() first, or after a failed backward "
                "pass, zero_grad() and step()"
            )

    def _require_untouched(self, step: _Step) -> None:
        for param, record, version in step.updated.values():
            if record_of(param.grad) is not record or record.zeroed:
                what = "gradient was dropped" if _is_dropped(param) else "gradient was replaced"
            elif param._version != version:
                what = "values were edited"
            elif id(param) in step.states and step.states[id(param)] != self._state_versions(param):
                what = "state was edited"
            else:
                continue
            raise self._refusal(
                f"{self._label(param)}: its {what} after the backward pass, in which "
                f"gradient_release had already updated it; leave out one or the other. {_TO_GO_ON}"
            )
        for k, (old, new) in enumerate(zip(step.options, self._options(), strict=False)):
            if changed := [name for name in old if old[name] != new[name]]:
                raise self._refusal(
                    f"{changed[0]} of group {k} changed after the backward pass, in which "
                    f"gradient_release had already used it; set it earlier. {_TO_GO_ON}"
                )

    def _refusal(self, message: str) -> ReleaseError:
        self._reads.refused = True
        return ReleaseError(message)

    def _options(self) -> list[dict[str, Any]]:
        names = defaults_of(self._optimizer._kind._declaration)
        return [{n: _held(group.get(n)) for n in names} for group in self._optimizer.param_groups]

    def _label(self, param: Tensor) -> str:
        groups = self._optimizer.param_groups
        return label_of(names_of(groups), list(map(id, all_params(groups))).index(id(param)))


@torch._disable_dynamo  # type: ignore[attr-defined]
def _arrived(release: "weakref.ref[Release]", param: Tensor) -> None:
    if owner := release():
        owner.arrived(param)


def _stand_in(param: Tensor, record: Record) -> Tensor:
    grad = views.own_part(param if param.grad is None else param.grad)
    stand_in: Tensor = StandIn(grad, record)
    if not views.is_distributed(param):
        return stand_in
    vendor = VENDORS.get(grad.device.type)
    if vendor and not isinstance(grad, StandIn):
        # With hybrid sharding, FSDP2 allocates a gradient on one stream and hooks it on another.
        vendor.keep_for_current_stream(grad)
    return sharding.like(param, stand_in)


def _at_end_of_backward(action: Callable[[], None]) -> None:
    """Run the action when this backward pass ends. One that fails drops its callbacks uncalled."""

    def callback() -> None:
        action()
        if_dropped.detach()

    if_dropped = weakref.finalize(callback, action)
    Variable._execution_engine.queue_callback(callback)


def _remove(hooks: dict[int, tuple[Tensor, Any]]) -> None:
    while hooks:
        hooks.popitem()[1][1].remove()


def _stream(param: Tensor) -> int:
    vendor = VENDORS.get(param.device.type)
    return vendor.current_stream(param.device) if vendor else 0


def _is_dropped(param: Tensor) -> bool:
    record = record_of(param.grad)
    return param.grad is None or bool(record and record.zeroed and record.values is None)


def _all_dropped(step: _Step, rest: Iterable[Tensor]) -> bool:
    """Whether `zero_grad()` has been called since the backward pass."""
    return all(_is_dropped(each.param) for each in step.updated.values()) and all(
        _is_dropped(param) or not views.values_of(param.grad).any() for param in rest
    )


def _held(option: object) -> object:
    """What changes if the option does. To read a number on the device would be to wait."""
    if isinstance(option, Tensor):
        return option.tolist() if table.on_host(option.device) else (id(option), option._version)
    return tuple(map(_held, option)) if isinstance(option, list | tuple) else option
