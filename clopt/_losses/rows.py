"""What the losses that take a row of logits at a time share: their operands, and their count."""

from collections.abc import Mapping
from dataclasses import replace

from clopt._devices.profile import Profile, Shape, power_of_two_within
from clopt._dtypes import DType
from clopt._launch.kernel import Argument, Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._losses.call import LossCall, outputs
from clopt._ops.elementwise import Variable, add_reducing, partial_bytes, users
from clopt._ops.norm import add_total
from clopt._tensors.bindings import Bindings
from clopt._tensors.layout import c_order
from clopt._tensors.tensor import Tensor
from clopt._tensors.view import View

MATRICES = ("logits", "teacher", "probabilities", "grad")  # a number for each class of each row
VECTORS = ("targets", "weight", "upstream", "losses", "entropy", "entropy_upstream", "top1")
IGNORE_INDEX = Argument("ignore_index", "long")


def rows_per_launch(profile: Profile, classes: int) -> int:
    """The most rows in one launch. It is a power of two, so that a group's rows divide it."""
    return power_of_two_within(max(profile.piece // classes, 1))


def place(bindings: Bindings, tensors: dict[str, Tensor]) -> None:
    classes = tensors["logits"].layout.shape[-1]
    rows = rows_per_launch(bindings.device.profile, classes)
    for name, tensor in tensors.items():
        piece = rows * classes if name in MATRICES else max(rows, classes * (name == "weight"))
        bindings.add(tensor, c_order(tensor.layout.shape), piece=piece, **outputs(name))


def add_walk(
    plan: Plan, call: LossCall, views: dict[str, View], kernel: Kernel, fields: dict[str, int]
) -> None:
    """Add the launches of a kernel that walks the rows, with any count before and total after.

    `kernel` has only what is its own. It gets an operand and a variable for each of the `views`,
    and the argument "rows", beyond which it does nothing.
    """
    logits, real = views["logits"].layout, call.arithmetic
    length, context = logits.shape[-1], dict(kernel.context)
    piece = rows_per_launch(plan.profile, length)
    walked = {name: view for name, view in views.items() if name in MATRICES + VECTORS}
    variables = {name: users(name, view, **outputs(name)) for name, view in walked.items()}
    operands = [_operand(variable, length) for variable in variables.values()]
    if context["counted"]:
        views["count"] = _add_count(plan, views, real, piece)
        operands.append(Operand("count", "scalar4"))
    chunk, reduced = min(kernel.chunk, piece), call.reduction != "none"
    if reduced:
        operands.append(_partials(real, chunk))
    context |= {name: variables.get(name) for name in MATRICES + VECTORS}
    kernel = replace(
        kernel,
        chunk=chunk,
        operands=tuple(operands),
        fields=tuple(fields),
        arguments=(IGNORE_INDEX, *kernel.arguments, Argument("rows", "long")),
        context=tuple(context.items()),
        rough=True,
        flushes=True,
        limit="rows",
    )
    job = Job(logits.size // length, views, fields)
    if reduced:
        call.add_total(plan, add_reducing(plan, [(kernel, job)], real, piece), views)
    else:
        plan.add(kernel, [job], piece)


def _add_count(plan: Plan, views: Mapping[str, View], real: DType, piece: int) -> View:
    """Add the launch that counts the targets, by which a mean divides. Returns its view."""
    read = {"targets": views.get("batch", views["targets"])}
    if len(read["targets"].memory) == 1:  # It was not cut to match the launches of the logits.
        piece = plan.profile.piece
    classes, chunk = views["logits"].layout.shape[-1], min(8192, piece)
    read |= {"weight": views["weight"]} if "weight" in views else {}
    variables = {name: users(name, view) for name, view in read.items()}
    kernel = Kernel(
        "losses/count_targets.cl.j2",
        "count_targets",
        real,
        Shape(plan.profile.group_of(plan.profile.max_group), 4),
        chunk,
        (*(_operand(variable, classes) for variable in variables.values()), _partials(real, chunk)),
        ("classes",),
        (IGNORE_INDEX, Argument("batch_rows", "long")),
        tuple(({"weight": None} | variables).items()),
        rough=True,
        flushes=True,
        limit="batch_rows",
    )
    job = Job(read["targets"].layout.size, read, {"classes": classes})
    count, many = partials = add_reducing(plan, [(kernel, job)], real, piece)
    if many > 1:
        (count,) = plan.scratch([partial_bytes(real)])
        add_total(plan, partials, real, count)
    return count


def _partials(real: DType, chunk: int) -> Operand:
    return Operand("partials", "scalar4", True, partial_bytes(real), chunk)


def _operand(variable: Variable, classes: int) -> Operand:
    """The variable's operand, for a kernel whose unit of work is a row."""
    (operand,) = variable.operands
    entries = classes if variable.name in MATRICES else int(variable.name != "weight")
    return replace(operand, itemsize=operand.itemsize * entries, scattered=False)
