"""Softmax cross-entropy."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from clopt import _checks
from clopt._devices.device import Device
from clopt._devices.driver import guard
from clopt._dtypes import FLOAT32, FLOATS, INDICES, arithmetic
from clopt._losses import cross_entropy_plan, rows
from clopt._losses.call import LossCall, Reduction, checked_reduction
from clopt._scaler import LossScaler
from clopt._tensors.tensor import AnyArray, Readable, Tensor, is_array, require_shape, viewed


class Options(NamedTuple):
    reduction: Reduction
    ignore_index: int
    smoothing: float
    z_loss: float
    softcap: float  # 0 for none

    @classmethod
    def checked(
        cls, reduction: Any, ignore_index: Any, label_smoothing: Any, z_loss: Any, softcap: Any
    ) -> "Options":
        return cls(
            checked_reduction(reduction),
            _checks.integer("ignore_index", ignore_index, -(2**63)),
            _checks.number("label_smoothing", label_smoothing, "[0, 1]"),
            _checks.number("z_loss", z_loss, _checks.NOT_NEGATIVE),
            0 if softcap is None else _checks.number("softcap", softcap, _checks.POSITIVE),
        )


def cross_entropy(
    logits: AnyArray,
    targets: int | Sequence[Any] | Readable,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    weight: Sequence[float] | Readable | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    grad: AnyArray | None = None,
    reduction: Reduction = "mean",
    grad_scale: float | AnyArray = 1.0,
    scaler: LossScaler | None = None,
) -> Any:
    """The cross-entropy of softmax(logits), with classes on the last axis, and its gradient.

    `targets` holds a class for each row (an int for a lone row), or probabilities shaped like
    the logits. `ignore_index`, `label_smoothing` and `weight` are as in torch. `softcap` first
    replaces each logit x by softcap tanh(x / softcap). `z_loss` adds z_loss logsumexp(x)^2 to
    each row that is not ignored. A class out of range raises if it is on the host, and on the
    device gives its row a NaN loss and gradient.

    `grad`, which may be `logits` itself, is filled with the gradient times `grad_scale` and the
    scaler's scale. With `reduction="none"`, `grad_scale` may hold a factor for each row, and
    the result is an array. Otherwise it stays on the device until `float()` is called on it.
    "mean" divides as torch does, but gives 0 when every target is ignored.
    """
    options = Options.checked(reduction, ignore_index, label_smoothing, z_loss, softcap)
    if isinstance(targets, int | list | tuple):
        targets = np.asarray(targets)
    if isinstance(weight, list | tuple):
        weight = np.asarray(weight, arithmetic(getattr(logits, "dtype", FLOAT32)))
    if not is_array(targets := viewed("targets", targets)):
        raise TypeError(f"targets is a {type(targets).__name__}; pass an int or an array")
    arrays = {"logits": logits, _role(targets): targets, "weight": weight}
    with guard:
        return _run(LossCall(arrays, grad, reduction, grad_scale, scaler), options)


def cross_entropy_on(
    device: Device,
    options: Options,
    *,
    logits: Any,
    targets: Any,
    loss: Any,
    weight: Any = None,
    grad: Any = None,
    upstream: Any = None,
    batch: Any = None,
) -> None:
    """Cross-entropy for an adapter, which provides `loss`. `upstream` has a factor for each row.

    If the rows are part of a batch, `batch` is all its targets. A mean then divides by their
    count, and a reduced loss is added to what `loss` holds.
    """
    reduced = options.reduction != "none"
    arrays = {"logits": logits, _role(targets): targets, "weight": weight, "upstream": upstream}
    arrays |= {"loss": loss, "batch": batch} if reduced else {"losses": loss}
    with guard:
        _run(LossCall(arrays, grad, options.reduction, 1.0, None, device), options)


def _role(targets: Any) -> str:
    return "probabilities" if targets.dtype in FLOATS else "targets"


def _run(call: LossCall, options: Options) -> Any:
    shape, arrays = call.input.shape, call.arrays
    if not (shape and 0 < shape[-1] < 2**31):
        raise ValueError(f"logits has shape {shape}, but needs a last axis, of classes")
    require_classes(call, shape[-1], options.ignore_index)
    call.move_small("targets", "weight")
    counted = options.reduction == "mean" and "targets" in arrays
    in_batch = math.prod(arrays.get("batch", call.input).shape[:-1])
    divisor = max(in_batch, 1) if options.reduction == "mean" and not counted else 1
    call.arguments |= options._asdict() | {"divisor": divisor}
    call.arguments["grad_scale"] /= divisor
    call.count_rows()
    flags = {"smooths": options.smoothing > 0, "caps": options.softcap > 0, "counted": counted}
    return call.run(
        ("cross_entropy", *flags.values()),
        lambda: call.input.shape[:-1],
        lambda: _check(call),
        rows.place,
        lambda plan, views: cross_entropy_plan.fill(plan, views, call, flags),
    )


def require_classes(call: LossCall, classes: int, ignore_index: int) -> None:
    """Raise for a target out of range, if they are on the host, where looking costs no wait."""
    if not isinstance(values := call.arrays.get("targets"), np.ndarray):
        return
    call.describe("targets", dtypes=INDICES)
    outside = values[values.view(f"u{values.itemsize}") >= classes]  # Negative ones wrap around.
    if (wrong := outside[outside != np.int64(ignore_index)]).size:
        raise ValueError(
            f"targets holds {wrong[0]}, but there are {classes} classes; "
            f"use 0 to {classes - 1}, or ignore_index ({ignore_index})"
        )


def _check(call: LossCall) -> dict[str, Tensor]:
    tensors = {"logits": call.describe("logits")}
    shape = call.input.shape
    if "targets" in call.arrays:
        tensors["targets"] = call.describe("targets", dtypes=INDICES)
        require_shape(tensors["targets"], shape[:-1], "the rows of logits")
    else:
        tensors["probabilities"] = call.describe("probabilities")._replace(label="targets")
        require_shape(tensors["probabilities"], shape, "logits, as floats are probabilities")
    if "weight" in call.arrays:
        tensors["weight"] = call.describe("weight")
        require_shape(tensors["weight"], shape[-1:], "the classes of logits")
    if "batch" in call.arrays:
        tensors["batch"] = call.describe("batch", dtypes=INDICES + FLOATS)
    return tensors
