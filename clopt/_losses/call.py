"""What every loss does alike: its shared keywords, its outputs, and the way to its plan."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import numpy as np
from pyopencl.array import Array

from clopt import _checks
from clopt._dtypes import C_TYPES, DType, arithmetic
from clopt._launch.batch import Batch, Placed
from clopt._launch.elements import Partials
from clopt._launch.kernel import Argument
from clopt._launch.overlap import extents, refuse_overlap, same_elements
from clopt._launch.place import Place
from clopt._launch.plan import Plan
from clopt._launch.replay import shared_replay
from clopt._launch.result import Scalar
from clopt._launch.tensors import Tensor, describe, is_array, require_shape, stream_for
from clopt._launch.verdict import add_total
from clopt._scaler import LossScaler, checked_scaler

Reduction = Literal["mean", "sum", "none"]


class LossCall:
    """`arrays` holds the call's tensors by the names that the kernel and errors use."""

    def __init__(
        self,
        arrays: dict[str, Any],
        grad: object,
        reduction: Reduction,
        grad_scale: object,
        scaler: LossScaler | None,
    ) -> None:
        self.reduction = _checks.choice("reduction", reduction, ("mean", "sum", "none"))
        self.name, self.input = next(iter(arrays.items()))
        self.arrays = {name: a for name, a in (arrays | {"grad": grad}).items() if a is not None}
        self.arrays[self.name] = self.input
        self.numbers: dict[str, Any] = {"grad_scale": 1.0}
        if isinstance(grad_scale, Array) or (is_array(grad_scale) and np.ndim(grad_scale)):  # type: ignore[arg-type]
            if reduction != "none":
                raise ValueError("grad_scale can be an array only with reduction='none'")
            if grad is not None:
                self.arrays["upstream"] = grad_scale
        else:
            self.numbers["grad_scale"] = _checks.number("grad_scale", grad_scale)
        self.stream = stream_for(self.arrays.values())
        if not (is_array(self.input) and self.input.dtype.isnative):
            describe(self.stream, self.name, self.input)
        self.arithmetic: DType = arithmetic(self.input.dtype)
        self._beside: tuple[Batch, ...] = ()
        if checked_scaler(scaler) and scaler and grad is not None:
            scale, batch = scaler._place(self.stream)
            self.numbers["loss_scale"], self._beside = scale.base_data, (batch,)

    @property
    def scale_arguments(self) -> list[Argument]:
        scaled = [Argument("loss_scale", "float", buffer=True)] if self._beside else []
        return [Argument("grad_scale"), *scaled]

    def move_small(self, *names: str) -> None:
        """Copy these beside an input that is on the device, which then needs no waiting for."""
        for name in names if isinstance(self.input, Array) else ():
            array = self.arrays.get(name)
            if isinstance(array, np.ndarray) and array.size and array.dtype in C_TYPES:
                data = self.stream.constant(array.ravel().view(np.uint8))
                self.arrays[name] = Array(self.stream.queue, array.shape, array.dtype, data=data)

    def describe(self, name: str, shape: tuple[int, ...] | None = None, **options: Any) -> Tensor:
        label = {"upstream": "grad_scale"}.get(name, name)
        tensor = describe(self.stream, label, self.arrays[name], writes=name == "grad", **options)
        if shape is not None:
            require_shape(tensor, shape, self.name)
        return tensor

    def run(
        self,
        purpose: Hashable,
        loss_shape: tuple[int, ...],
        check: Callable[[], dict[str, Tensor]],
        place: Callable[[Batch, dict[str, Tensor]], None],
        add: Callable[[Plan, dict[str, Placed]], None],
    ) -> Any:
        """`check` describes the inputs, `place` adds all tensors to a batch, `add` plans."""
        if self.reduction == "none":
            self.arrays["losses"] = self._empty(loss_shape)

        def gather() -> Batch:
            tensors = check()
            first = tensors[self.name]
            for name in self.arrays.keys() & {"upstream", "losses"}:
                tensors[name] = self.describe(name, loss_shape)
            if "grad" in self.arrays:
                grad = self.describe("grad", first.layout.shape)
                read = [t for t in tensors.values() if t is not first or not same_elements(t, grad)]
                found = extents(read, False) + extents([grad], True)
                refuse_overlap(found, f"grad must be {self.name} itself, or apart from all inputs")
                tensors["grad"] = grad
            batch = Batch(self.stream)
            place(batch, {name: tensors[name] for name in self.arrays})
            return batch

        def fill(plan: Plan, batch: Batch) -> None:
            add(plan, dict(zip(self.arrays, batch.present, strict=True)))

        purpose = (purpose, self.reduction, *self.arrays, bool(self._beside))
        with (replay := shared_replay(self.stream)).lock:
            batch, plan = replay.find(purpose, list(self.arrays.values()), gather, fill)
            cell = plan.run(batch, self.numbers, *self._beside)
        return Scalar(cell) if cell else self.arrays["losses"]

    def add_total(self, plan: Plan, partials: Partials, divisor: Place | None = None) -> None:
        """Sum the partials, and divide by `divisor` on the device, else by the number so named."""
        add_total(
            plan,
            partials,
            self.arithmetic,
            divisor or partials.place,
            template="losses/total.cl.j2",
            arguments=(Argument("result", buffer=True), Argument("divisor")),
            counted=divisor is not None,
        )
        plan.result = self.arithmetic

    def _empty(self, shape: tuple[int, ...]) -> Any:
        if isinstance(self.input, Array):
            return Array(self.stream.queue, shape, self.arithmetic)
        return np.empty(shape, self.arithmetic)


def outputs(name: str) -> Mapping[str, Any]:
    """How a kernel uses the tensor of this name."""
    return {"reads": False, "writes": True} if name in ("grad", "losses") else {}
