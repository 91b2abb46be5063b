"""What all losses share: their common keywords, their outputs, and finding their plan."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import numpy as np

from clopt import _checks
from clopt._devices.arrays import DeviceArray, device_for
from clopt._devices.device import Device
from clopt._dtypes import C_TYPES, DType, arithmetic
from clopt._launch.cache import run_shared
from clopt._launch.kernel import Argument
from clopt._launch.plan import Plan
from clopt._launch.scalar import Scalar
from clopt._losses import lengths
from clopt._ops.norm import add_total
from clopt._scaler import LossScaler, checked_scaler
from clopt._tensors.bindings import Bindings
from clopt._tensors.overlap import refuse_overlap
from clopt._tensors.tensor import Addresses, Tensor, describe, is_array, require_shape
from clopt._tensors.view import View

Reduction = Literal["mean", "sum", "none"]


def checked_reduction(reduction: Any) -> Reduction:
    checked: Reduction = _checks.choice("reduction", reduction, ("mean", "sum", "none"))
    return checked


class LossCall:
    """`arrays` holds the call's tensors by the names that the kernel and errors use.

    An adapter gives the `device`, and the memory for the result too, as "loss" or "losses". It
    sees to it that what is written overlaps nothing, but `grad` may be the input itself.
    """

    def __init__(
        self,
        arrays: dict[str, Any],
        grad: object,
        reduction: Reduction,
        grad_scale: object,
        scaler: LossScaler | None,
        device: Device | None = None,
    ) -> None:
        self.reduction = checked_reduction(reduction)
        self.name, first = next(iter(arrays.items()))
        given = arrays | {"grad": grad}
        self.arrays: dict[str, Any] = {name: a for name, a in given.items() if a is not None}
        self.arrays[self.name] = first
        self.arguments: dict[str, Any] = {"grad_scale": 1.0}
        if isinstance(grad_scale, DeviceArray) or (is_array(grad_scale) and np.ndim(grad_scale)):  # type: ignore[arg-type]
            if reduction != "none":
                raise ValueError("grad_scale can be an array only with reduction='none'")
            if grad is not None:
                self.arrays["upstream"] = grad_scale
        else:
            self.arguments["grad_scale"] = _checks.number("grad_scale", grad_scale)
        self.device, self._adapted = device_for(self.arrays.values(), device), bool(device)
        if not (is_array(self.input) and self.input.dtype.isnative):
            describe(self.device, self.name, self.input)
        self.arithmetic: DType = arithmetic(self.input.dtype)
        self._beside: tuple[Bindings, ...] = ()
        if checked_scaler(scaler) and scaler and grad is not None:
            scale, _, bindings = scaler._place(self.device)
            self.arguments["loss_scale"], self._beside = scale, (bindings,)

    @property
    def input(self) -> Any:
        return self.arrays[self.name]

    def count_rows(self) -> None:
        """Give kernels the number of rows in the input, and in the batch that it is a part of."""
        rows, batch = math.prod(self.input.shape[:-1]), self.arrays.get("batch")
        self.arguments |= {"rows": rows, "batch_rows": rows if batch is None else batch.size}

    @property
    def scale_arguments(self) -> list[Argument]:
        scaled = [Argument("loss_scale", "float", buffer=True)] if self._beside else []
        return [Argument("grad_scale"), *scaled]

    def move_small(self, *names: str) -> None:
        """If the input is on the device, copy these host arrays there, so that nothing waits."""
        for name in names if isinstance(self.input, DeviceArray) else ():
            array = self.arrays.get(name)
            if isinstance(array, np.ndarray) and array.size and array.dtype in C_TYPES:
                data = self.device.constant(array.ravel())
                self.arrays[name] = self.device.array(data, array.shape, array.dtype)

    def describe(self, name: str, shape: tuple[int, ...] | None = None, **options: Any) -> Tensor:
        label = {"upstream": "grad_scale"}.get(name, name)
        tensor = describe(self.device, label, self.arrays[name], writes=name == "grad", **options)
        if shape is not None:
            require_shape(tensor, shape, self.name)
        return tensor

    def run(
        self,
        purpose: Hashable,
        loss_shape: Callable[[], tuple[int, ...]],
        check: Callable[[], dict[str, Tensor]],
        place: Callable[[Bindings, dict[str, Tensor]], None],
        fill: Callable[[Plan, dict[str, View]], None],
    ) -> Any:
        """`check` describes the inputs, `place` adds all tensors to bindings, `fill` plans.

        By the time that they are called, an adapter's arrays may have more rows: see `lengths.py`.
        """
        if self.reduction == "none" and "losses" not in self.arrays:
            self.arrays["losses"] = self._empty(loss_shape())
        arrays = list(self.arrays.values())
        addresses = Addresses.of(self.device, arrays) if self._adapted else None
        if addresses and len(self.input.shape) == 2:
            by_row = {k for k, name in enumerate(self.arrays) if name not in ("weight", "loss")}
            addresses = lengths.rounded_up(addresses, by_row)

        def gather(bindings: Bindings) -> None:
            if addresses:
                self.arrays = dict(zip(self.arrays, addresses.arrays(self.device), strict=True))
            tensors = check()
            first = tensors[self.name]
            for name in self.arrays.keys() & {"upstream", "losses"}:
                tensors[name] = self.describe(name, loss_shape())
            if "loss" in self.arrays:
                tensors["loss"] = self.describe("loss", ())
            if "grad" in self.arrays:
                grad = self.describe("grad", first.layout.shape)
                read = [t for t in tensors.values() if t is not first or not t.same_elements(grad)]
                if not addresses:  # Rows that were added would seem to overlap their neighbours.
                    remedy = f"grad must be {self.name} itself, or apart from all inputs"
                    refuse_overlap([grad], read, remedy)
                tensors["grad"] = grad
            place(bindings, {name: tensors[name] for name in self.arrays})

        result = run_shared(
            self.device,
            (purpose, self.reduction, *self.arrays, bool(self._beside)),
            addresses or arrays,
            gather,
            lambda plan, views: fill(plan, dict(zip(self.arrays, views, strict=True))),
            self.arguments,
            *self._beside,
            capturable=self._adapted,
        )
        return Scalar(result.read) if result else self.arrays.get("losses")

    def add_total(self, plan: Plan, partials: tuple[View, int], views: Mapping[str, View]) -> None:
        """Sum the partials, and divide by the view "count", else by the argument "divisor"."""
        result = [] if "loss" in views else [Argument("result", buffer=True)]
        add_total(
            plan,
            partials,
            self.arithmetic,
            views.get("count", partials[0]),
            template="losses/total.cl.j2",
            arguments=(*result, Argument("divisor")),
            output=views.get("loss"),
            counted="count" in views,
            adds="batch" in views,
        )
        plan.result = self.arithmetic if result else None

    def _empty(self, shape: tuple[int, ...]) -> Any:
        if isinstance(self.input, DeviceArray):
            return self.device.array(None, shape, self.arithmetic)
        return np.empty(shape, self.arithmetic)


def outputs(name: str) -> Mapping[str, Any]:
    """How a kernel uses the tensor of this name."""
    is_output = name in ("grad", "loss", "losses", "entropy", "top1")
    return {"reads": name == "loss", "writes": True} if is_output else {}
