"""The two losses as users call them. torch.compile traces this, so it reads no tensor's values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from clopt import _checks
from clopt._losses.call import Reduction
from clopt.torch import _views as views
from clopt.torch._backends import table
from clopt.torch._loss.autograd import differentiable
from clopt.torch._loss.kernels import INSTEAD, Settings

_FLOATS = tuple(views.NUMPY_DTYPES)
_INDICES = (torch.int64, torch.int32, torch.uint8)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    inplace: bool = False,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, fused. Classes are on axis 1, or on the only one.

    The loss is float32, or float64 for such logits. `z_loss` and `softcap` are as in
    `clopt.cross_entropy`, and as there, a mean over nothing is 0. `inplace=True` lets the gradient
    take the logits' memory, so nothing may read them afterwards. A leaf's is never taken.
    """
    _check({"input": input}, target, weight)
    axis = min(input.ndim - 1, 1)
    _check_shapes(input.shape, axis, target, weight)
    owner = input._base if inplace and input._base is not None else input
    overwrite = inplace and not owner.is_leaf
    if input.ndim > 2:
        input = input.movedim(1, -1)
        target = target.movedim(1, -1) if target.is_floating_point() else target
    settings = Settings(input.dtype, reduction, ignore_index, label_smoothing, z_loss, softcap)
    return differentiable([input], _widened(target), weight, settings, overwrite)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)`, with classes last.

    It holds at most 512 MiB of logits on a card, and 128 MiB on the CPU. The products are torch's,
    and follow autocast.
    """
    inputs = {"input": input, "linear_weight": linear_weight}
    if linear_bias is not None:
        inputs["linear_bias"] = linear_bias
    _check(inputs, target, weight)
    if not (input.ndim and linear_weight.ndim == 2 and linear_weight.shape[1] == input.shape[-1]):
        raise ValueError(
            f"input has shape {tuple(input.shape)} and linear_weight {tuple(linear_weight.shape)}, "
            "but they must have shapes (..., features) and (classes, features)"
        )
    rows, classes = input.shape[:-1], linear_weight.shape[0]
    _check_shapes((*rows, classes), len(rows), target, weight)
    if linear_bias is not None:
        _checks.shape("linear_bias", linear_bias.shape, (classes,), "the classes of linear_weight")
    dtype = _product_dtype(inputs)
    settings = Settings(dtype, reduction, ignore_index, label_smoothing, z_loss, softcap)
    count = math.prod(rows)
    inputs["input"] = input.reshape(count, input.shape[-1])
    target = _widened(target).reshape(count, *target.shape[len(rows) :])
    loss = differentiable(list(inputs.values()), target, weight, settings)
    return loss.view(rows) if reduction == "none" else loss


def _check(inputs: dict[str, Tensor], target: Tensor, weight: Tensor | None) -> None:
    input = inputs["input"]
    constants = {"target": target} if weight is None else {"target": target, "weight": weight}
    for label, tensor in {**inputs, **constants}.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{label} is a {type(tensor).__name__}; pass a torch.Tensor")
        if tensor.layout != torch.strided or tensor.is_nested or views.is_distributed(tensor):
            raise TypeError(f"{label} is sparse, nested or distributed; pass a plain tensor")
        dtypes = _INDICES + _FLOATS if label == "target" else _FLOATS
        if tensor.dtype not in dtypes:
            names = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise TypeError(f"{label} has dtype {tensor.dtype}; convert it to one of {names}")
        if tensor.device != input.device:
            raise ValueError(f"{label} is on {tensor.device} and input on {input.device}; move it")
        if label in constants and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{label} requires a gradient, and would get none; detach it")
    if input.device.type not in table.IN_PLACE:
        raise ValueError(f"input is on {input.device}, which clopt cannot reach; {INSTEAD}")


def _check_shapes(logits: Sequence[int], axis: int, target: Tensor, weight: Tensor | None) -> None:
    if not (len(logits) and logits[axis]):
        raise ValueError(f"the logits of input have shape {tuple(logits)}, and so no classes")
    if target.is_floating_point():
        _checks.shape("target", target.shape, logits, "the logits, as floats are probabilities")
    else:
        rows = (*logits[:axis], *logits[axis + 1 :])
        _checks.shape("target", target.shape, rows, f"logits with classes on axis {axis}")
    if weight is not None:
        _checks.shape("weight", weight.shape, (logits[axis],), "the classes")


def _widened(target: Tensor) -> Tensor:
    return target.int() if target.dtype == torch.uint8 else target


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    """The dtype of autocast on the input's device, or None while that is off."""
    kind = input.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _product_dtype(inputs: dict[str, Tensor]) -> torch.dtype:
    """The dtype in which `torch.nn.functional.linear` would compute."""
    dtypes = {label: tensor.dtype for label, tensor in inputs.items()}
    if (narrow := autocast_dtype(inputs["input"])) is not None:
        dtypes = {label: d if d == torch.float64 else narrow for label, d in dtypes.items()}
    for label, dtype in dtypes.items():
        if dtype != dtypes["input"]:
            raise TypeError(
                f"{label} has dtype {inputs[label].dtype} and input {inputs['input'].dtype}; "
                "convert one of them"
            )
    return dtypes["input"]
