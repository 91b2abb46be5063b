"""Gradient release: updating weights inside the backward pass, and freeing their gradients.

A step opens with the first gradient, and `step()` ends it. Weights have moved in between, so
whatever a loop does there to gradients or options comes too late, and is looked for.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clopt._devices.driver import guard
from clopt._errors import Error, warn
from clopt.torch import _reach
from clopt.torch import _release_limits as limits
from clopt.torch._adapter import MOST_BUCKETS
from clopt.torch._cuda import current_stream
from clopt.torch._weights import all_params, is_filled, label_of, names_of

# Each bucket costs a launch and a plan, and until then the memory of its gradients.
_FEWEST_BUCKETS, _USUAL_BYTES = 12, 64 * 2**20

_RESCALED = "gradients were clipped, scaled or replaced"

# By a weight's id. An optimizer that was replaced may live on, and must not step it any more.
_owners: "weakref.WeakValueDictionary[int, Release]" = weakref.WeakValueDictionary()


class ReleaseError(Error, RuntimeError):
    """A loop did something that comes too late. It is raised from a backward pass too."""


class _Witness(NamedTuple):
    """A weight that the backward pass left for `step()`. What is done to all shows on it."""

    param: Tensor
    grad: Tensor
    versions: tuple[int, int]

    def complaint(self) -> str | None:
        param, grad, versions = self
        if param.grad is None:
            return "gradients were dropped"
        if param.grad is not grad or grad._version != versions[1]:
            return _RESCALED
        return "weights were edited" if param._version != versions[0] else None


@dataclass
class _Step:
    options: list[dict[str, Any]]
    stream: int
    reached: set[int] = field(default_factory=set)  # ids of weights
    updated: set[int] = field(default_factory=set)
    bucket: list[Tensor] = field(default_factory=list)
    nbytes: int = 0
    witnesses: list[_Witness] = field(default_factory=list)
    ending: bool = False


class Release:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._params: list[Tensor] = []
        self._hooks: dict[int, Any] = {}
        self._bucket_bytes = self._accumulating = 0
        self._step: _Step | None = None
        self._is_new = True
        # Ids of the weights of the last step, and of those whose gradient stands for zeros.
        self._stepped: set[int] = set()
        self._zeroed: set[int] = set()
        weakref.finalize(self, _remove, self._hooks)

    def follow_weights(self, take_over: bool = False) -> None:
        """One that cannot have a hook yet keeps its gradient until `step()`."""
        params = all_params(self._optimizer.param_groups)
        trained = {id(p): p for p in params if p.requires_grad and is_filled(p)}
        for key in self._hooks.keys() - trained.keys():
            self._hooks.pop(key).remove()
            if _owners.get(key) is self:
                del _owners[key]
        for key, param in trained.items():
            if key not in self._hooks:
                hook = partial(_arrived, weakref.ref(self))
                self._hooks[key] = param.register_post_accumulate_grad_hook(hook)
            if take_over or key not in _owners:
                _owners[key] = self
        self._params = list(trained.values())
        total = sum(param.nbytes for param in self._params)
        self._bucket_bytes = max(min(total // _FEWEST_BUCKETS, _USUAL_BYTES), total // MOST_BUCKETS)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self._accumulating += 1
        try:
            yield
        finally:
            self._accumulating -= 1

    def zero_grad(self, set_to_none: bool) -> None:
        """A kept gradient of zeros would move its weight, by momentum and decay."""
        self._zeroed = self._stepped = set() if set_to_none else self._stepped

    def arrived(self, param: Tensor) -> None:
        """This weight's gradient is complete, so nothing else in the graph needs the weight."""
        if self._step and id(param) in self._step.reached:
            self._step.witnesses = []
            raise ReleaseError(
                f"{self._label(param)} got a second gradient with no step() between, and "
                "gradient_release has already used the first. Run every backward pass that is not "
                "to update it inside `with optimizer.accumulating():`, or delete the optimizer if "
                "it is no longer in use. If checkpointed blocks share this weight, pass "
                "use_reentrant=False. After a pass that failed, call zero_grad() and step()"
            )
        if self._accumulating or param.grad is None:
            return
        step = self._step or self._open(param)
        if id(param) not in self._hooks:  # It has been taken out of its group.
            return
        step.reached.add(id(param))
        self._hear_witnesses(step)
        # Another stream's gradient is only sure to be there once the whole pass is over.
        if _stream(param) == step.stream:
            # Before this one joins it, as a user's own hook may yet want this gradient.
            if step.bucket and step.nbytes >= self._bucket_bytes:
                with torch.no_grad(), guard, self._optimizer._turn:
                    self._optimizer._current().step_some(step.bucket)
            step.bucket.append(param)
            step.nbytes += param.nbytes
        torch.autograd.Variable._execution_engine.queue_callback(partial(_note, step, param))

    def _open(self, first: Tensor) -> _Step:
        self.follow_weights()
        with torch.no_grad(), guard, self._optimizer._turn:
            limits.require_possible(self._optimizer, self._optimizer._current())
        if self._is_new:
            limits.require_idle_trainer(self._optimizer)
        self._is_new, self._step = False, _Step(self._options(), _stream(first))
        return self._step

    def prepare_end(self) -> None:
        """Raise if the step would be wrong. Another call of `step()` then finishes it as it is."""
        self.follow_weights()
        for param in (p for p in self._params if _owners.get(id(p)) is not self):
            raise ReleaseError(
                f"{self._label(param)} is also in a later optimizer with gradient_release, which "
                "takes its gradients; give each weight to one"
            )
        if step := self._step:
            self._require_untouched(step)
            step.ending = True
        updated = step.updated if step else set()
        for param in all_params(self._optimizer.param_groups) if self._zeroed else ():
            if param.grad is None and id(param) in self._zeroed and id(param) not in updated:
                param.grad = torch.zeros_like(param)

    def _require_untouched(self, step: _Step) -> None:
        for param in (p for p in self._params if id(p) in step.updated and p.grad is not None):
            step.witnesses = []
            raise ReleaseError(
                f"{self._label(param)} has a gradient again, after gradient_release updated it "
                "in the backward pass; call zero_grad() before step()"
            )
        self._hear_witnesses(step)
        before, step.options = step.options, self._options()
        for k, (old, new) in enumerate(zip(before, step.options, strict=False)):
            for name in (name for name in old if old[name] != new.get(name)):
                raise ReleaseError(
                    f"{name} of group {k} changed after the backward pass, in which "
                    "gradient_release had already used it; set it before the backward pass"
                )

    def _hear_witnesses(self, step: _Step) -> None:
        witnesses, step.witnesses = step.witnesses, []
        for complaint in dict.fromkeys(filter(None, map(_Witness.complaint, witnesses))):
            if complaint != _RESCALED or not limits.trainer_only_measures(self._optimizer):
                raise ReleaseError(
                    f"{complaint} after the backward pass, in which gradient_release had already "
                    "updated most weights; leave out one or the other"
                )

    def warn_if_halfway(self) -> None:
        if self._step and self._step.updated:
            warn(
                "this checkpoint is from the middle of a step: gradient_release has updated some "
                "weights and not yet the others; save after step()",
                RuntimeWarning,
            )

    def note_update(self, updated: Iterable[Tensor]) -> None:
        """Free their gradients, and close the step if they were its last.

        It is part of the change that updates them, lest Ctrl-C leave a gradient to use twice.
        """
        step = self._step or _Step([], 0, ending=True)
        for param in updated:
            param.grad = None
            step.updated.add(id(param))
        step.bucket, step.nbytes = [], 0
        if step.ending:
            self._stepped, self._zeroed = step.updated, set()
            self.abandon()

    def abandon(self) -> None:
        self._step = None

    def _options(self) -> list[dict[str, Any]]:
        names = self._optimizer._adapter.option_names
        return [{n: _held(group.get(n)) for n in names} for group in self._optimizer.param_groups]

    def _label(self, param: Tensor) -> str:
        groups = self._optimizer.param_groups
        return label_of(names_of(groups), list(map(id, all_params(groups))).index(id(param)))


@torch._disable_dynamo  # type: ignore[attr-defined]
def _arrived(release: "weakref.ref[Release]", param: Tensor) -> None:
    if (owner := release()) and _owners.get(id(param)) is owner:
        owner.arrived(param)


def _remove(hooks: dict[int, Any]) -> None:
    for hook in hooks.values():
        hook.remove()


def _stream(param: Tensor) -> int:
    return current_stream(param.device.index) if param.is_cuda else 0


@torch._disable_dynamo  # type: ignore[attr-defined]
def _note(step: _Step, param: Tensor) -> None:
    """As the backward pass ends, and so after all of a user's hooks."""
    if (grad := param.grad) is not None:
        step.witnesses.append(_Witness(param, grad, (param._version, grad._version)))


def _held(option: object) -> object:
    """What changes if the option does. To read a number on the device would be to wait."""
    if isinstance(option, Tensor):
        return option.tolist() if _reach.on_host(option.device) else (id(option), option._version)
    return tuple(map(_held, option)) if isinstance(option, list | tuple) else option
