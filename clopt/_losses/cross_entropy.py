"""Softmax cross-entropy."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from clopt import _checks
from clopt._devices.driver import guard
from clopt._devices.profile import Profile, Shape, power_of_two_within
from clopt._dtypes import FLOAT32, FLOATS, INDICES, arithmetic
from clopt._launch.kernel import Argument, Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._losses.call import LossCall, Reduction, outputs
from clopt._ops.elementwise import Variable, add_reducing, partial_bytes, users
from clopt._ops.norm import add_total
from clopt._scaler import LossScaler
from clopt._tensors.bindings import Bindings
from clopt._tensors.layout import c_order
from clopt._tensors.tensor import AnyArray, Readable, Tensor, is_array, require_shape, viewed
from clopt._tensors.view import View

_MATRICES = ("logits", "probabilities", "grad")  # a number for each class of each row
_VECTORS = ("targets", "weight", "upstream", "losses")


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
    arguments = {
        "ignore_index": _checks.integer("ignore_index", ignore_index, -(2**63)),
        "smoothing": _checks.number("label_smoothing", label_smoothing, "[0, 1]"),
        "z_loss": _checks.number("z_loss", z_loss, _checks.NOT_NEGATIVE),
        "softcap": 0 if softcap is None else _checks.number("softcap", softcap, _checks.POSITIVE),
    }
    if isinstance(targets, int | list | tuple):
        targets = np.asarray(targets)
    if isinstance(weight, list | tuple):
        weight = np.asarray(weight, arithmetic(getattr(logits, "dtype", FLOAT32)))
    if not is_array(targets := viewed("targets", targets)):
        raise TypeError(f"targets is a {type(targets).__name__}; pass an int or an array")
    role = "probabilities" if targets.dtype in FLOATS else "targets"
    arrays = {"logits": logits, role: targets, "weight": weight}
    with guard:
        call = LossCall(arrays, grad, reduction, grad_scale, scaler)
        shape = call.input.shape
        if not (shape and 0 < shape[-1] < 2**31):
            raise ValueError(f"logits has shape {shape}, but needs a last axis, of classes")
        if role == "targets" and isinstance(targets, np.ndarray):
            _require_classes(call.describe("targets", dtypes=INDICES), shape[-1], ignore_index)
        call.move_small("targets", "weight")
        counted = reduction == "mean" and role == "targets"
        divisor = max(math.prod(shape[:-1]), 1) if reduction == "mean" and not counted else 1
        call.arguments |= arguments | {"divisor": divisor}
        call.arguments["grad_scale"] /= divisor
        flags = (("smooths", label_smoothing > 0), ("caps", bool(softcap)), ("counted", counted))
        return call.run(
            ("cross_entropy", flags),
            shape[:-1],
            lambda: _check(call),
            _place,
            lambda plan, views: _fill(plan, views, call, dict(flags)),
        )


def _require_classes(targets: Tensor, classes: int, ignore_index: int) -> None:
    values = targets.array
    wrong = ((values < 0) | (values >= classes)) & (values != np.int64(ignore_index))
    if wrong.any():
        raise ValueError(
            f"targets holds {values[wrong].flat[0]}, but there are {classes} classes; "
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
    return tensors


class _Teams(NamedTuple):
    """How work-groups share out rows. There are few of these, so few programs."""

    shape: Shape
    team: int  # work-items for each row
    held: int  # vectors that each keeps in registers between its two looks at the row
    rows: int  # for each work-group


def _teams(profile: Profile, classes: int, itemsize: int) -> _Teams:
    width = profile.shape(itemsize).width
    if profile.serial:  # Its second look finds the row in cache.
        return _Teams(Shape(1, width), 1, 0, 64 if classes <= 1024 else 1)
    vectors = classes // width
    team, held = (1, 0) if vectors <= 4 else (32, 8) if vectors <= 256 else (256, 8)
    if itemsize == 8 and not profile.unrolls:  # AMD's compiler would spill on so many tanh.
        held = 0
    if vectors > team * 8 and profile.max_group >= 512:
        team, held = 512, 25 if width <= 4 else 13  # as much as NVIDIA's registers can hold
    group = profile.group_of(max(team, profile.group))
    team = min(team, group)
    return _Teams(Shape(group, width), team, held, group // team)


def _rows_a_launch(profile: Profile, classes: int) -> int:
    """A power of two, so that groups' rows divide it."""
    return power_of_two_within(max(profile.piece // classes, 1))


def _place(bindings: Bindings, tensors: dict[str, Tensor]) -> None:
    classes = tensors["logits"].layout.shape[-1]
    rows = _rows_a_launch(bindings.device.profile, classes)
    for name, tensor in tensors.items():
        piece = rows * classes if name in _MATRICES else max(rows, classes * (name == "weight"))
        bindings.add(tensor, c_order(tensor.layout.shape), piece=piece, **outputs(name))


def _fill(plan: Plan, views: dict[str, View], call: LossCall, flags: dict[str, bool]) -> None:
    logits, profile, real = views["logits"].layout, plan.profile, call.arithmetic
    classes = logits.shape[-1]
    piece, teams = _rows_a_launch(profile, classes), _teams(profile, classes, logits.dtype.itemsize)
    variables = {name: users(name, view, **outputs(name)) for name, view in views.items()}
    operands = [_operand(variable, classes) for variable in variables.values()]
    spreads = flags["smooths"] or "probabilities" in views
    context = {
        **flags,
        **{name: variables.get(name) for name in (*_MATRICES, *_VECTORS)},
        # Where classes are not adjacent, every element has to be looked for.
        "scattered": frozenset(
            name
            for name, view in views.items()
            if view.dims and view.layout.strides[-1] != view.layout.dtype.itemsize
        ),
        "spreads": spreads,
        "keeps_exps": logits.dtype == real and not (spreads or flags["caps"]),
        "team": teams.team,
        "held": teams.held,
    }

    def declare(name: str, shape: Shape, chunk: int, *arguments: Argument) -> Kernel:
        chunk = min(chunk, piece)
        partials = Operand("partials", "scalar4", True, partial_bytes(real), chunk)
        return Kernel(
            f"losses/{name}.cl.j2",
            name,
            real,
            shape,
            chunk,
            (*operands, *[partials] * (call.reduction != "none")),
            ("classes",),
            (Argument("ignore_index", "long"), *arguments),
            tuple(context.items()),
            rough=True,
        )

    job = Job(logits.size // classes, views, {"classes": classes})
    if flags["counted"]:
        counter = declare("count_targets", Shape(profile.group_of(profile.max_group), 4), 8192)
        views["count"], many = partials = add_reducing(plan, [(counter, job)], real, piece)
        if many > 1:
            (views["count"],) = plan.scratch([partial_bytes(real)])
            add_total(plan, partials, real, views["count"])
        operands.append(Operand("count", "scalar4"))
    walker = "cross_entropy_cpu" if profile.serial else "cross_entropy_gpu"
    arguments = [*call.scale_arguments, *map(Argument, ("smoothing", "z_loss", "softcap"))]
    kernel = declare(walker, teams.shape, teams.rows, *arguments)
    if call.reduction == "none":
        plan.add(kernel, [job], piece)
    else:
        call.add_total(plan, add_reducing(plan, [(kernel, job)], real, piece), views.get("count"))


def _operand(variable: Variable, classes: int) -> Operand:
    """A unit of work is a row."""
    (operand,) = variable.operands
    entries = classes if variable.name in _MATRICES else int(variable.name != "weight")
    return replace(operand, itemsize=operand.itemsize * entries, scattered=False)
