"""Log-probabilities and distillation, on a chunk of an output layer's logits.

Both are for an adapter, which provides all the memory. The logits are contiguous rows, padded
beyond `classes` to a multiple of `PADDING`. Rows whose target is `ignore_index` give zeros.
"""

from typing import Any

from clopt._devices.device import Device
from clopt._devices.driver import guard
from clopt._devices.profile import Shape
from clopt._dtypes import C_TYPES
from clopt._launch.kernel import Argument, Kernel
from clopt._launch.plan import Plan
from clopt._losses import rows
from clopt._losses.call import LossCall, Reduction
from clopt._losses.cross_entropy import require_classes
from clopt._tensors.tensor import Tensor
from clopt._tensors.view import View

PADDING = 16  # elements: the widest vector
_GROUP = 512  # work-items for a row, at most


def log_probs_on(
    device: Device,
    classes: int,
    ignore_index: int,
    temperature: float,
    softcap: float,
    grad: Any = None,
    **arrays: Any,
) -> None:
    """Fill `losses` with each target's log-probability, and `entropy` and `top1` if they are given.

    `arrays` starts with `logits` and `targets`. `grad` needs `upstream`, and may have
    `entropy_upstream`. A `softcap` of 0 is none.
    """
    call = LossCall(arrays, grad, "none", 1.0, None, device)
    require_classes(call, classes, ignore_index)
    call.arguments["ignore_index"] = ignore_index
    numbers = {"temperature": temperature, "softcap": softcap}
    _run(call, "log_probs", classes, numbers, caps=softcap > 0, counted=False)


def distillation_on(
    device: Device,
    classes: int,
    ignore_index: int,
    temperature: float,
    beta: float,
    reduction: Reduction,
    grad: Any = None,
    **arrays: Any,
) -> None:
    """`arrays` has `logits` and `teacher`, and then what `cross_entropy_on` takes.

    The `targets` only tell which rows count. Those that do must hold 0.
    """
    call = LossCall(arrays, grad, reduction, 1.0, None, device)
    call.arguments |= {"ignore_index": ignore_index, "divisor": 1}
    direction = {0.0: "forward", 1.0: "reverse"}.get(beta, "mixed")
    flags = {"direction": direction, "caps": False, "counted": reduction == "mean"}
    _run(call, "distillation", classes, {"temperature": temperature, "beta": beta}, **flags)


def _run(call: LossCall, name: str, classes: int, numbers: dict[str, float], **flags: Any) -> None:
    def check() -> dict[str, Tensor]:
        return {each: call.describe(each, dtypes=C_TYPES) for each in call.arrays.keys() - {"grad"}}

    def fill(plan: Plan, views: dict[str, View]) -> None:
        matrices = [views[each].layout for each in rows.MATRICES if each in views]
        width = plan.profile.shape(max(layout.dtype.itemsize for layout in matrices)).width
        shape, arguments = Shape(plan.profile.group_of(_GROUP), width), map(Argument, numbers)
        template, context = f"losses/{name}.cl.j2", tuple(flags.items())
        kernel = Kernel(template, name, call.arithmetic, shape, 1, (), (), (*arguments,), context)
        rows.add_walk(
            plan, call, views, kernel, {"classes": classes, "pitch": matrices[0].shape[1]}
        )

    call.arguments |= numbers
    call.count_rows()
    with guard:
        call.run(
            (name, classes, *flags.values()), lambda: call.input.shape[:1], check, rows.place, fill
        )
