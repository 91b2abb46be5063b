"""The losses as users call them. torch.compile traces this, so it reads no tensor's values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from clopt import _checks
from clopt._losses.call import Reduction
from clopt.torch import _views as views
from clopt.torch._backends import table
from clopt.torch._loss.autograd import differentiable
from clopt.torch._loss.counting import Count
from clopt.torch._loss.kernels import INSTEAD, Settings

_FLOATS = tuple(views.NUMPY_DTYPES)
_INDICES = (torch.int64, torch.int32, torch.uint8)
_DTYPES = {"target": _INDICES + _FLOATS, "mask": (torch.bool, *_INDICES)}  # else _FLOATS


class TokenLogProbs(NamedTuple):
    """What `token_log_probs` returns. Each has the target's shape, or is None if not asked for."""

    log_probs: Tensor
    entropy: Tensor | None
    top1: Tensor | None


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
    _check({"input": input}, {"target": target, "weight": weight})
    axis = min(input.ndim - 1, 1)
    _check_shapes(input.shape, axis, target, weight)
    owner = input._base if inplace and input._base is not None else input
    overwrite = inplace and not owner.is_leaf
    if input.ndim > 2:
        input = input.movedim(1, -1)
        target = target.movedim(1, -1) if target.is_floating_point() else target
    rows = input.shape[:-1]
    if input.ndim > 2 and input.is_contiguous():  # Batches of any length can then share a plan.
        input = input.flatten(0, -2)
        target = target.reshape(len(input), *target.shape[len(rows) :])
    numbers = ignore_index, label_smoothing, z_loss, softcap
    settings = Settings("cross_entropy", input.dtype, reduction, *numbers)
    constants = [] if weight is None else [weight]
    (loss,) = differentiable([input], _widened(target), constants, settings, overwrite)
    return loss.view(rows) if reduction == "none" else loss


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

    It holds a chunk of the logits at a time, and leaves ignored rows out of the products. Those
    are torch's, and follow autocast.
    """
    numbers = ignore_index, label_smoothing, z_loss, softcap
    settings = Settings("cross_entropy", torch.float32, reduction, *numbers)
    return over_layer(settings, input, linear_weight, linear_bias, target, weight)[0]


def token_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    top1: bool = False,
) -> TokenLogProbs:
    """Each target's log-probability under an output layer, without holding all the logits.

    The logits are capped, and then divided by the temperature. With `entropy` it also returns each
    softmax's entropy, and with `top1` whether the target has the largest logit. The first two are
    float32, or float64 for such a layer, and differentiable. Ignored positions hold 0 or False.
    """
    if isinstance(target, Tensor) and target.is_floating_point():
        raise TypeError(
            f"target has dtype {target.dtype}, and must hold classes; convert it to int64"
        )
    entropy, top1 = _checks.flag("entropy", entropy), _checks.flag("top1", top1)
    settings = Settings(
        "log_probs",
        torch.float32,
        "none",
        ignore_index,
        0.0,
        0.0,
        softcap,
        temperature,
        0.0,
        entropy,
        top1,
    )
    results = over_layer(settings, input, linear_weight, linear_bias, target)
    return TokenLogProbs(results[0], results[1] if entropy else None, results[-1] if top1 else None)


def linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    mask: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """A divergence between two output layers' softmaxes, without holding either one's logits.

    With the student's softmax S and the teacher's T, each at the temperature, `beta=0` is
    KL(T‖S) and `beta=1` is KL(S‖T). Between them it is beta KL(T‖M) + (1 - beta) KL(S‖M), where
    M = beta T + (1 - beta) S. Only the rows where `mask` is true count. The two layers may differ
    in width and dtype. The teacher gets no gradient.
    """
    student = {"input": input, "linear_weight": linear_weight}
    teacher = {"teacher_input": teacher_input, "teacher_weight": teacher_weight}
    _check(student | teacher, {"mask": mask})
    rows, classes = _check_layer(student)
    teachers_rows, teachers_classes = _check_layer(teacher)
    _checks.shape("the rows of teacher_input", teachers_rows, rows, "the rows of input")
    if teachers_classes != classes:
        raise ValueError(
            f"teacher_weight has {teachers_classes} classes and linear_weight {classes}; the two "
            "models must share a vocabulary, so cut off any padding"
        )
    target = input.new_zeros(rows, dtype=torch.int32)
    if mask is not None:
        _checks.shape("mask", mask.shape, rows, "the rows of input")
        target = target.masked_fill(mask == 0, -100)
    dtype = _product_dtype(teacher)
    constants = [_by_row(teacher_input, rows).detach().to(dtype), teacher_weight.detach().to(dtype)]
    dtype = _product_dtype(student)
    settings = Settings("distillation", dtype, reduction, -100, 0.0, 0.0, None, temperature, beta)
    inputs = [_by_row(input, rows), linear_weight]
    (loss,) = differentiable(inputs, _by_row(target, rows), constants, settings)
    return loss.view(rows) if reduction == "none" else loss


def over_layer(
    settings: Settings,
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None = None,
    count: Count | None = None,
) -> list[Tensor]:
    """Check a layer and its targets, and return the head's results. It sets the settings' dtype."""
    inputs = {"input": input, "linear_weight": linear_weight}
    if linear_bias is not None:
        inputs["linear_bias"] = linear_bias
    _check(inputs, {"target": target, "weight": weight})
    rows, classes = _check_layer(inputs)
    _check_shapes((*rows, classes), len(rows), target, weight)
    if linear_bias is not None:
        _checks.shape("linear_bias", linear_bias.shape, (classes,), "the classes of linear_weight")
    settings = Settings(settings.head, _product_dtype(inputs), *settings[2:])
    inputs["input"], target = _by_row(input, rows), _by_row(_widened(target), rows)
    constants = [] if weight is None else [weight]
    results = differentiable(list(inputs.values()), target, constants, settings, count=count)
    return [each.view(rows) if settings.reduction == "none" else each for each in results]


def _by_row(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    return tensor.reshape(math.prod(rows), *tensor.shape[len(rows) :])


def _check(inputs: dict[str, Tensor], constants: dict[str, Tensor | None]) -> None:
    input = inputs["input"]
    given = {name: each for name, each in constants.items() if each is not None or name == "target"}
    for label, tensor in {**inputs, **given}.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{label} is a {type(tensor).__name__}; pass a torch.Tensor")
        if tensor.layout != torch.strided or tensor.is_nested or views.is_distributed(tensor):
            raise TypeError(f"{label} is sparse, nested or distributed; pass a plain tensor")
        if tensor.dtype not in (dtypes := _DTYPES.get(label, _FLOATS)):
            names = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise TypeError(f"{label} has dtype {tensor.dtype}; convert it to one of {names}")
        if tensor.device != input.device:
            raise ValueError(f"{label} is on {tensor.device} and input on {input.device}; move it")
        if label in constants and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{label} requires a gradient, and would get none; detach it")
    if input.device.type not in table.IN_PLACE:
        raise ValueError(f"input is on {input.device}, which clopt cannot reach; {INSTEAD}")


def _check_layer(inputs: dict[str, Tensor]) -> tuple[Sequence[int], int]:
    """Returns the shape of the rows, and the number of classes."""
    (x_label, x), (weight_label, weight) = list(inputs.items())[:2]
    if not (x.ndim and weight.ndim == 2 and weight.shape[1] == x.shape[-1] and len(weight)):
        raise ValueError(
            f"{x_label} has shape {tuple(x.shape)} and {weight_label} {tuple(weight.shape)}, "
            "but they must have shapes (..., features) and (classes, features)"
        )
    return x.shape[:-1], weight.shape[0]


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
    first, dtypes = next(iter(inputs)), {label: tensor.dtype for label, tensor in inputs.items()}
    if (narrow := autocast_dtype(inputs[first])) is not None:
        dtypes = {label: d if d == torch.float64 else narrow for label, d in dtypes.items()}
    for label, dtype in dtypes.items():
        if dtype != dtypes[first]:
            raise TypeError(
                f"{label} has dtype {inputs[label].dtype} and {first} {inputs[first].dtype}; "
                "convert one of them"
            )
    return dtypes[first]
