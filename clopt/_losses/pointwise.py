"""Losses of one prediction against one target. Each is a template in kernels/losses.

All take `grad=None, reduction="mean", grad_scale=1.0, scaler=None`, as `cross_entropy` does.
`pred` and `target` have the same shape.
"""

from typing import Any

import numpy as np
from pyopencl.array import Array

from clopt import _checks
from clopt._launch import elements
from clopt._launch.batch import Batch, Placed
from clopt._launch.elements import Sum
from clopt._launch.kernel import Argument
from clopt._launch.layout import Layout, c_order, dense_strides, dims_of, layout_of
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._launch.tensors import AnyArray, Tensor
from clopt._losses.call import LossCall, Reduction, outputs
from clopt._runtime.driver import guard
from clopt._scaler import LossScaler


def mse_loss(
    pred: AnyArray,
    target: AnyArray,
    *,
    grad: AnyArray | None = None,
    reduction: Reduction = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Any:
    """(pred - target)^2."""
    return _loss("mse", {"pred": pred, "target": target}, grad, reduction, grad_scale, scaler)


def half_squared_error(
    pred: AnyArray,
    target: AnyArray,
    *,
    grad: AnyArray | None = None,
    reduction: Reduction = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Any:
    """(pred - target)^2 / 2, whose gradient is the difference itself."""
    return _loss(
        "half_squared_error", {"pred": pred, "target": target}, grad, reduction, grad_scale, scaler
    )


def l1_loss(
    pred: AnyArray,
    target: AnyArray,
    *,
    grad: AnyArray | None = None,
    reduction: Reduction = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Any:
    """|pred - target|. Its gradient at 0 is 0."""
    return _loss("l1", {"pred": pred, "target": target}, grad, reduction, grad_scale, scaler)


def huber_loss(
    pred: AnyArray,
    target: AnyArray,
    *,
    delta: float = 1.0,
    grad: AnyArray | None = None,
    reduction: Reduction = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Any:
    """d^2 / 2 while d = |pred - target| is within `delta`, and delta (d - delta / 2) beyond."""
    delta = _checks.number("delta", delta, _checks.POSITIVE)
    return _loss(
        "huber", {"pred": pred, "target": target}, grad, reduction, grad_scale, scaler, delta=delta
    )


def bce_with_logits(
    pred: AnyArray,
    target: AnyArray,
    *,
    pos_weight: float | AnyArray | None = None,
    grad: AnyArray | None = None,
    reduction: Reduction = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Any:
    """-pos_weight target log(s) - (1 - target) log(1 - s), where s is the sigmoid of pred.

    `pos_weight` is a number, or an array that broadcasts to pred's shape, such as one for each
    class on the last axis.
    """
    arrays, numbers = {"pred": pred, "target": target}, {}
    if isinstance(pos_weight, Array | np.ndarray):
        arrays["pos_weight"] = pos_weight
    else:
        weight = 1 if pos_weight is None else pos_weight
        numbers["pos_weight"] = _checks.number("pos_weight", weight, _checks.NOT_NEGATIVE)
    return _loss("bce_with_logits", arrays, grad, reduction, grad_scale, scaler, **numbers)


def _loss(
    name: str,
    arrays: dict[str, Any],
    grad: AnyArray | None,
    reduction: Reduction,
    grad_scale: float | AnyArray,
    scaler: LossScaler | None,
    **numbers: float,
) -> Any:
    def check() -> dict[str, Tensor]:
        if arrays["target"] is None:
            raise TypeError("target is None; pass an array of pred's shape")
        tensors = {"pred": call.describe("pred"), "target": call.describe("target", shape)}
        if "pos_weight" in arrays:
            weights = tensors["pos_weight"] = call.describe("pos_weight")
            pairs = zip(weights.layout.shape[::-1], shape[::-1], strict=False)
            if len(weights.layout.shape) > len(shape) or any(n not in (1, m) for n, m in pairs):
                raise ValueError(
                    f"pos_weight has shape {weights.layout.shape}, which does not broadcast to "
                    f"pred's, {shape}"
                )
        return tensors

    def place(batch: Batch, tensors: dict[str, Tensor]) -> None:
        for role, tensor in tensors.items():
            alike = tensor.layout.shape == shape
            order = tensors["pred"].layout.order if alike else c_order(tensor.layout.shape)
            batch.add(tensor, order, **outputs(role))

    def add(plan: Plan, placed: dict[str, Placed]) -> None:
        pred = placed["pred"].layout
        placed = {role: _broadcast(tensor, pred) for role, tensor in placed.items()}
        kernel = elements.declare(
            plan.profile,
            f"losses/{name}.cl.j2",
            "loss",
            call.arithmetic,
            [elements.users(role, tensor, **outputs(role)) for role, tensor in placed.items()],
            sums=[] if reduction == "none" else [Sum("loss", "sum")],
            arguments=[*call.scale_arguments, *map(Argument, numbers)],
        )
        work = [(kernel, Job(pred.size, [tensor.place for tensor in placed.values()]))]
        if reduction == "none":
            elements.add_all(plan, work)
        else:
            call.add_total(plan, elements.add_reducing(plan, work, call.arithmetic))

    with guard:
        call = LossCall(arrays, grad, reduction, grad_scale, scaler)
        call.move_small("pos_weight")
        shape = call.input.shape
        divisor = max(call.input.size, 1) if reduction == "mean" else 1
        call.numbers |= numbers | {"divisor": divisor}
        call.numbers["grad_scale"] /= divisor
        return call.run(name, shape, check, place, add)


def _broadcast(tensor: Placed, like: Layout) -> Placed:
    """A tensor that was placed in C order, repeated to another's shape without a copy."""
    layout, place = tensor
    if layout.shape == like.shape:
        return tensor
    if place.span:
        raise ValueError("pos_weight is too large for one buffer; broadcast it to pred's shape")
    packed = dense_strides(layout.shape, c_order(layout.shape), layout.dtype.itemsize)
    own = zip(layout.shape, layout.strides if place.dims else packed, strict=True)
    strides = (0,) * (len(like.shape) - len(layout.shape)) + tuple(s * (n > 1) for n, s in own)
    layout = layout_of(like.shape, strides, layout.dtype)
    return Placed(layout, place._replace(dims=dims_of(layout, like.order)))
