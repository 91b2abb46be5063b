"""Losses of one prediction against one target. Each is a template in kernels/losses.

All take `grad=None, reduction="mean", grad_scale=1.0, scaler=None`, as `cross_entropy` does.
`pred` and `target` have the same shape.
"""

from typing import Any

import numpy as np

from clopt import _checks
from clopt._devices.arrays import DeviceArray
from clopt._devices.driver import guard
from clopt._launch.kernel import Argument
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._losses.call import LossCall, Reduction, outputs
from clopt._ops import elementwise
from clopt._ops.elementwise import Sum
from clopt._scaler import LossScaler
from clopt._tensors.bindings import Bindings
from clopt._tensors.layout import Layout, c_order, dense_strides, dims_of, layout_of
from clopt._tensors.tensor import AnyArray, Readable, Tensor
from clopt._tensors.view import View


def mse_loss(
    pred: AnyArray,
    target: Readable,
    *,
    grad: AnyArray | None = None,
    reduction: Reduction = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Any:
    """Returns the loss (pred - target)^2, and fills `grad`, as `cross_entropy` does."""
    return _loss("mse", {"pred": pred, "target": target}, grad, reduction, grad_scale, scaler)


def half_squared_error(
    pred: AnyArray,
    target: Readable,
    *,
    grad: AnyArray | None = None,
    reduction: Reduction = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Any:
    """Like `mse_loss`, for (pred - target)^2 / 2, whose gradient is the difference itself."""
    return _loss(
        "half_squared_error", {"pred": pred, "target": target}, grad, reduction, grad_scale, scaler
    )


def l1_loss(
    pred: AnyArray,
    target: Readable,
    *,
    grad: AnyArray | None = None,
    reduction: Reduction = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Any:
    """Like `mse_loss`, for |pred - target|. Its gradient at 0 is 0."""
    return _loss("l1", {"pred": pred, "target": target}, grad, reduction, grad_scale, scaler)


def huber_loss(
    pred: AnyArray,
    target: Readable,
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
    target: Readable,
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
    arrays, arguments = {"pred": pred, "target": target}, {}
    if isinstance(pos_weight, DeviceArray | np.ndarray):
        arrays["pos_weight"] = pos_weight
    else:
        weight = 1 if pos_weight is None else pos_weight
        arguments["pos_weight"] = _checks.number("pos_weight", weight, _checks.NOT_NEGATIVE)
    return _loss("bce_with_logits", arrays, grad, reduction, grad_scale, scaler, **arguments)


def _loss(
    name: str,
    arrays: dict[str, Any],
    grad: AnyArray | None,
    reduction: Reduction,
    grad_scale: float | AnyArray,
    scaler: LossScaler | None,
    **arguments: float,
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

    def place(bindings: Bindings, tensors: dict[str, Tensor]) -> None:
        for role, tensor in tensors.items():
            alike = tensor.layout.shape == shape
            order = tensors["pred"].layout.order if alike else c_order(tensor.layout.shape)
            bindings.add(tensor, order, **outputs(role))

    def fill(plan: Plan, views: dict[str, View]) -> None:
        pred = views["pred"].layout
        views = {role: _broadcast(view, pred) for role, view in views.items()}
        kernel = elementwise.declare(
            plan.profile,
            f"losses/{name}.cl.j2",
            "loss",
            call.arithmetic,
            [elementwise.users(role, view, **outputs(role)) for role, view in views.items()],
            sums=[] if reduction == "none" else [Sum("loss", "sum")],
            arguments=[*call.scale_arguments, *map(Argument, arguments)],
        )
        work = [(kernel, Job(pred.size, views, {}))]
        if reduction == "none":
            elementwise.add_all(plan, work)
        else:
            call.add_total(plan, elementwise.add_reducing(plan, work, call.arithmetic), views)

    with guard:
        call = LossCall(arrays, grad, reduction, grad_scale, scaler)
        call.move_small("pos_weight")
        shape = call.input.shape
        divisor = max(call.input.size, 1) if reduction == "mean" else 1
        call.arguments |= arguments | {"divisor": divisor}
        call.arguments["grad_scale"] /= divisor
        return call.run(name, lambda: shape, check, place, fill)


def _broadcast(view: View, like: Layout) -> View:
    """A tensor that was added in C order, repeated to another's shape without a copy."""
    layout = view.layout
    if layout.shape == like.shape:
        return view
    if view.span:
        raise ValueError("pos_weight is too large for one buffer; broadcast it to pred's shape")
    packed = dense_strides(layout.shape, c_order(layout.shape), layout.dtype.itemsize)
    own = zip(layout.shape, layout.strides if view.dims else packed, strict=True)
    strides = (0,) * (len(like.shape) - len(layout.shape)) + tuple(s * (n > 1) for n, s in own)
    layout = layout_of(like.shape, strides, layout.dtype)
    return view._replace(layout=layout, dims=dims_of(layout, like.order))
