"""A clopt optimizer behind tinygrad's optimizer interface."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar

from tinygrad import Device, Tensor, nn
from tinygrad.nn import optim

from clopt._checkpoint import file
from clopt._devices.driver import guard
from clopt._optim import ema
from clopt._optim.clipping import StepResult
from clopt._optim.given import as_groups, named_tensors
from clopt._optim.optimizer import DEFAULT, Optimizer, require_constructed
from clopt._optim.signature import Keywords, Rate
from clopt._tinygrad import internals
from clopt._tinygrad.backend import TinygradBackend
from clopt._tinygrad.internals import Handle, Stub
from clopt._tinygrad.rate import RateTensor
from clopt._tinygrad.spellings import keywords_shown, translated


class TinygradOptimizer(optim.Optimizer):
    """`params` is a list of tensors, a mapping such as `get_state_dict` gives, or groups."""

    _kind: ClassVar[type[Optimizer]]
    _OWN_KEYWORDS = ("device", "fused")

    @classmethod
    def _keywords(cls, core: Keywords) -> tuple[Keywords, list[str]]:
        return keywords_shown(cls._kind, core)

    def __init__(self, params: Any, lr: Rate = DEFAULT, *positional: Any, **options: Any) -> None:
        options |= {} if lr is DEFAULT else {"lr": lr}
        state_device, options = translated(self._kind, positional, options)
        self.params, self.buffers = [], []
        seen: set[int] = set()
        groups = [
            group | {"params": self._take(group, seen)} for group in map(dict, as_groups(params))
        ]
        if not self.params:
            raise ValueError("params has no tensor that can be trained")
        # A constant has no device.
        devices = {param.device for param in self.params} - {None} or {Device.DEFAULT}
        self.device = str(next(iter(devices)))
        if len(devices) > 1 or self.device.split(":")[0] != "CL":
            raise ValueError(
                f"the tensors are on {', '.join(map(str, devices))}, and must all be on one "
                "OpenCL device; run with DEV=CL"
            )
        if state_device is not None and Device.canonicalize(state_device) != self.device:
            raise ValueError(
                f"state is kept beside the weights, on {self.device}; leave out device"
            )
        with guard:
            self._queue = internals.queue_of(self.device)
        internals.give_buffers(self.params, self.device, check_sharing=True)
        self._weights = internals.Arrays(self._queue, self.params)
        self._grads = internals.Arrays(self._queue, self.params)
        arrays = iter(self._weights.of(list(map(internals.handle_of, self.params))))
        for group in groups:
            names = group["params"]
            group["params"] = (
                {name: next(arrays) for name in names}
                if any(names)
                else [next(arrays) for _ in names]
            )
        self._backend = backend = TinygradBackend(self._queue, self.device)
        self._core, self._stepped = self._kind.__new__(self._kind), self._weights.arrays
        self._core._set_up(groups, options, lambda _: backend)
        self._core._stepper.arrays_are_fixed = True
        if scaler := options.get("scaler"):
            scaler._is_recording = internals.is_capturing
        self._scaler = scaler
        self._rate = RateTensor(self._core, self._queue, self.device)
        self._scale: Tensor | None = None
        self._stubs: dict[tuple[Any, ...], Stub] = {}
        self.last_step: StepResult | None = None

    def _take(self, group: Mapping[str, Any], seen: set[int]) -> list[str | None]:
        """Sort a group's tensors into `params` and `buffers`. Returns the names of the former."""
        names, tensors = named_tensors(group["params"])
        kept: list[str | None] = []
        for index, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"params[{index}] is a {type(tensor).__name__}, not a tinygrad Tensor"
                )
            if id(tensor) in seen:  # tinygrad lists a tied weight for each of its uses.
                continue
            seen.add(id(tensor))
            trained = tensor.is_param and tensor.numel()
            (self.params if trained else self.buffers).append(tensor)
            kept += [names[index] if names else None] if trained else []
        return kept

    def step(self) -> None:
        if internals.is_capturing():
            super().step()  # type: ignore[no-untyped-call]
            return
        # Outside TinyJit the stub is not needed, and scheduling it takes longer than the step.
        present, grads = self._gradients()
        pending = [t for t in (*grads, self._rate.tensor) if not internals.has_buffer(t)]
        if pending or self.buffers:
            Tensor.realize(*pending, *self.buffers)
        tensors = [*self.params, *grads, self._rate.tensor]
        self._run(present, tuple(g.dtype for g in grads), list(map(internals.handle_of, tensors)))

    def schedule_step(self) -> list[Tensor]:
        present, grads = self._gradients()
        key = (present, tuple(grad.dtype for grad in grads))
        if key not in self._stubs:
            # In a cycle, the state would outlive the optimizer until the next collection.
            self._stubs[key] = Stub(partial(type(self)._run, weakref.proxy(self), *key))
        read = [*grads, self._rate.tensor]
        for param, after in zip(
            self.params, self._stubs[key].schedule(self.params, read), strict=True
        ):
            param.replace(after)
        return self.params + self.buffers

    def _settle_weights(self) -> None:
        """Loading a model puts other tensors, or views of them, in its weights' place."""
        for index, (param, dtype) in enumerate(zip(self.params, self._weights.dtypes, strict=True)):
            if param.dtype != dtype:
                raise TypeError(
                    f"params[{index}] has become {param.dtype}, from {dtype}; "
                    "load the model before creating its optimizer"
                )
        internals.give_buffers(self.params, self.device)

    def _gradients(self) -> tuple[tuple[int, ...], list[Tensor]]:
        """Which weights have one, and each in a buffer of its own layout, to be only read."""
        self._settle_weights()
        present, grads = [], []
        for index, param in enumerate(self.params):
            if (grad := param.grad) is not None:
                if grad.shape != param.shape:
                    raise ValueError(f"grads[{index}] has shape {grad.shape}, not {param.shape}")
                present.append(index)
                grads.append(grad if internals.has_buffer(grad) else grad.clone(self.device))
        return tuple(present), grads

    def _run(
        self, present: Sequence[int], dtypes: Sequence[Any], handles: Sequence[Handle]
    ) -> None:
        count = len(self.params)
        with guard:
            self._follow(handles[:count], handles[-1])
            grads = self._grads.of(handles[count:-1], present, dtypes)
        self.last_step = self._core.step(grads)

    def _follow(self, weights: Sequence[Handle], rate: Handle) -> None:
        """Take up weights that were given other buffers, and a rate that was assigned."""
        if (arrays := self._weights.of(weights)) is not self._stepped:
            self._core._groups.set_weights(self._core._params, arrays)
            self._stepped = arrays
        self._backend.follow_state(self._core._params)
        self._rate.follow(rate)

    def scale_loss(self, loss: Tensor) -> Tensor:
        """The loss times the live scale of the `scaler`, if there is one. TinyJit can replay it."""
        if (scaler := self._scaler) is None:
            return loss
        if self._scale is None:
            self._scale = internals.tensor_over(scaler.array, self.device)
        return loss * self._scale.reshape(()).detach()

    def _current(self) -> Optimizer:
        """The optimizer, once it has taken up whatever was loaded or assigned."""
        self._settle_weights()
        self._rate.tensor.realize()
        with guard:
            weights = list(map(internals.handle_of, self.params))
            self._follow(weights, internals.handle_of(self._rate.tensor))
        return self._core

    def _change_mode(self, training: bool, template: str) -> None:
        self._current()._change_mode(training, template)

    def _shared_state(self) -> dict[str, float]:
        return self._current()._shared_state()

    @property
    def lr(self) -> Tensor:
        """The next rate, as the tensor that tinygrad's schedulers assign to.

        It is the first group's, and the others keep their proportion to it.

        Once it has been asked for, each step waits to read it. Setting `lr` to a number or a
        schedule needs no such wait.
        """
        return self._rate.hand_out()

    @lr.setter
    def lr(self, lr: Rate | Tensor) -> None:
        require_constructed(self, "_rate", "lr")
        if not isinstance(lr, Tensor):
            self._rate.set(lr)
        elif lr is not self._rate.tensor:
            self._rate.end_schedules()
            self.lr.assign(lr.cast(self._rate.tensor.dtype).reshape(1))

    def _asdict(self) -> dict[str, Any]:
        """What tinygrad's `get_state_dict` and `load_state_dict` find in this object."""
        self._current()
        with guard:
            state = self._backend.state_tensors(self._core._params)
        return {"params": self.params, "buffers": self.buffers, **self._rate.saved(), **state}

    @property
    def max_grad_norm(self) -> float | None:
        """The limit of the gradients' global norm, or None. A new one holds from the next step."""
        return self._core.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        require_constructed(self, "_core", "max_grad_norm")
        self._core.max_grad_norm = limit

    @property
    def steps(self) -> int:
        return self._current().steps

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._core.param_groups

    @property
    def state_nbytes(self) -> int:
        return self._core.state_nbytes

    def ema(self) -> Any:
        """Copies of the weights' running averages: a dict if they have names, else a list."""

        def tensor(array: Any) -> Tensor | None:
            return None if array is None else Tensor(array.get(), device=self.device)

        averages = self._current().ema()
        if isinstance(averages, dict):
            return {name: tensor(array) for name, array in averages.items()}
        return list(map(tensor, averages))

    def averaged(self) -> AbstractContextManager[None]:
        """A `with` block in which the weights hold their average. Leaving it restores them."""
        return ema.swapped(self._core._params, lambda inward: self._current()._swap_average(inward))

    def state_dict(self, portable: bool = False) -> Any:
        return self._current().state_dict(portable)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As the core's. It also takes tinygrad's own dict, to convert int4 state to int8."""
        if isinstance(state_dict, Mapping) and "progress" in state_dict:
            params = self._current()._params
            with guard:
                self._backend.load_int4(params, state_dict)
            rate = {key: state_dict[key] for key in state_dict.keys() & {"lr"}}
            nn.state.load_state_dict(self, rate, strict=False, verbose=False)
            return
        try:
            self._current().load_state_dict(state_dict)
        finally:
            self._rate.refresh()

    def save(self, path: str | os.PathLike[str]) -> None:
        self._current().save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        self.load_state_dict(file.load(path, self._core._params))
