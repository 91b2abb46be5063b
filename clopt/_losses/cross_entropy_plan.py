"""The launches of a cross-entropy: a count of its targets, a walk over its rows, and a total."""

from dataclasses import replace
from typing import NamedTuple

from clopt._devices.profile import Profile, Shape, power_of_two_within
from clopt._dtypes import DType
from clopt._launch.kernel import Argument, Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._losses.call import LossCall, outputs
from clopt._ops.elementwise import Variable, add_reducing, partial_bytes, users
from clopt._ops.norm import add_total
from clopt._tensors.bindings import Bindings
from clopt._tensors.layout import Layout, c_order
from clopt._tensors.tensor import Tensor
from clopt._tensors.view import View

_MATRICES = ("logits", "probabilities", "grad")  # a number for each class of each row
_VECTORS = ("targets", "weight", "upstream", "losses")
_MANY_ROWS = 2**14  # enough to keep a GPU busy with a work-item for each
_IGNORE_INDEX = Argument("ignore_index", "long")


class _Teams(NamedTuple):
    """How work-groups share out rows. There are few of these, so few programs."""

    shape: Shape
    team: int  # work-items for each row
    held: int  # vectors that each keeps in registers between its two looks at the row
    rows: int  # for each work-group


def _teams(profile: Profile, logits: Layout) -> _Teams:
    classes, itemsize = logits.shape[-1], logits.dtype.itemsize
    width = profile.shape(itemsize).width
    if profile.serial:  # Its second look finds the row in cache.
        return _Teams(Shape(1, width), 1, 0, 64 if classes <= 1024 else 1)
    if logits.strides[-2:-1] == (itemsize,) and logits.size >= _MANY_ROWS * classes:
        # Rows are adjacent, as an image's pixels are, so neighbours read best a row each.
        group = profile.group_of(profile.group)
        return _Teams(Shape(group, width), 1, 0, group)
    vectors = classes // width
    team, held = (1, 0) if vectors <= 4 else (32, 8) if vectors <= 256 else (256, 8)
    if itemsize == 8 and not profile.unrolls:  # AMD's compiler would spill on so many tanh.
        held = 0
    if vectors > team * 8 and profile.max_group >= 512:
        team, held = 512, 25 if width <= 4 else 13  # as much as NVIDIA's registers can hold
    group = profile.group_of(max(team, profile.group))
    team = min(team, group)
    return _Teams(Shape(group, width), team, held, group // team)


def _rows_per_launch(profile: Profile, classes: int) -> int:
    """The most rows in one launch. It is a power of two, so that a group's rows divide it."""
    return power_of_two_within(max(profile.piece // classes, 1))


def place(bindings: Bindings, tensors: dict[str, Tensor]) -> None:
    classes = tensors["logits"].layout.shape[-1]
    rows = _rows_per_launch(bindings.device.profile, classes)
    for name, tensor in tensors.items():
        piece = rows * classes if name in _MATRICES else max(rows, classes * (name == "weight"))
        bindings.add(tensor, c_order(tensor.layout.shape), piece=piece, **outputs(name))


def fill(plan: Plan, views: dict[str, View], call: LossCall, flags: dict[str, bool]) -> None:
    logits, profile, real = views["logits"].layout, plan.profile, call.arithmetic
    classes = logits.shape[-1]
    piece, teams = _rows_per_launch(profile, classes), _teams(profile, logits)
    walked = {name: view for name, view in views.items() if name in _MATRICES + _VECTORS}
    variables = {name: users(name, view, **outputs(name)) for name, view in walked.items()}
    operands = [_operand(variable, classes) for variable in variables.values()]
    spreads = flags["smooths"] or "probabilities" in views
    context = {
        **flags,
        **{name: variables.get(name) for name in (*_MATRICES, *_VECTORS)},
        # Those whose classes are not adjacent.
        "scattered": frozenset(
            name
            for name, view in walked.items()
            if view.dims and view.layout.strides[-1] != view.layout.dtype.itemsize
        ),
        "spreads": spreads,
        "keeps_exps": logits.dtype == real and not (spreads or flags["caps"]),
        "team": teams.team,
        "held": teams.held,
    }

    if flags["counted"]:
        views["count"] = _add_count(plan, views, real, piece)
        operands.append(Operand("count", "scalar4"))
    walker = "cross_entropy_cpu" if profile.serial else "cross_entropy_gpu"
    chunk, reduced = min(teams.rows, piece), call.reduction != "none"
    numbers = map(Argument, ("smoothing", "z_loss", "softcap"))
    kernel = Kernel(
        f"losses/{walker}.cl.j2",
        walker,
        real,
        teams.shape,
        chunk,
        (*operands, *[_partials(real, chunk)] * reduced),
        ("classes",),
        (_IGNORE_INDEX, *call.scale_arguments, *numbers),
        tuple(context.items()),
        rough=True,
        flushes=True,
    )
    job = Job(logits.size // classes, views, {"classes": classes})
    if reduced:
        call.add_total(plan, add_reducing(plan, [(kernel, job)], real, piece), views)
    else:
        plan.add(kernel, [job], piece)


def _add_count(plan: Plan, views: dict[str, View], real: DType, piece: int) -> View:
    """Add the launch that counts the targets, by which a mean divides. Returns its view."""
    classes, chunk = views["logits"].layout.shape[-1], min(8192, piece)
    read = {"targets": views.get("batch", views["targets"])}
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
        (_IGNORE_INDEX,),
        tuple(({"weight": None} | variables).items()),
        rough=True,
        flushes=True,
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
    entries = classes if variable.name in _MATRICES else int(variable.name != "weight")
    return replace(operand, itemsize=operand.itemsize * entries, scattered=False)
