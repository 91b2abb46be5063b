"""Choosing the kernel for a cross-entropy, and how its work-groups share out the rows."""

import math
from typing import NamedTuple

from clopt._devices.profile import Profile, Shape
from clopt._launch.kernel import Argument, Kernel
from clopt._launch.plan import Plan
from clopt._losses import rows
from clopt._losses.call import LossCall
from clopt._tensors.layout import Layout
from clopt._tensors.view import View

_MANY_ROWS = 2**14  # enough to keep a GPU busy with a work-item for each
_PIXELS_PER_GROUP = 2048
_MOST_PIXEL_CLASSES = 1024  # That kernel's sum over classes does not carry its rounding error.


class _Teams(NamedTuple):
    """How work-groups share out rows. There are few of these, so few programs."""

    shape: Shape
    team: int  # work-items for each row
    held: int  # vectors that each loads at a time, and keeps in registers
    rows: int  # for each work-group


def _teams(profile: Profile, logits: Layout) -> _Teams:
    classes, itemsize = logits.shape[-1], logits.dtype.itemsize
    width = profile.shape(itemsize).width
    if profile.serial:  # Its second look finds the row in cache.
        return _Teams(Shape(1, width), 1, 0, 64 if classes <= 1024 else 1)
    if logits.strides[-2:-1] == (itemsize,) and logits.size >= _MANY_ROWS * classes:
        # Rows are adjacent, as an image's pixels are, so neighbours read best a row each.
        group = profile.group_of(profile.group)
        return _Teams(Shape(group, width), 1, 1, group)
    vectors = classes // width
    team, held = (1, 1) if vectors <= 4 else (32, 8) if vectors <= 256 else (256, 8)
    if vectors > 2 * team * held:  # A long row is worth all the registers that a compiler allows.
        if profile.max_group >= 512:
            team, held = 512, 25 if width <= 4 else 13
        else:
            team, held = 256, 24 if itemsize > 2 else 16
    if itemsize == 8 and not profile.unrolls:  # AMD's compiler would spill on so many tanh.
        held = 1
    group = profile.group_of(max(team, profile.group))
    team = min(team, group)
    return _Teams(Shape(group, width), team, held, group // team)


def _adjacent_rows(view: View) -> int:
    """How many rows at a time follow one another in memory, if classes do not. Otherwise 0."""
    match view.dims:
        case ((classes, _), (run, 1), *_) if classes == view.layout.shape[-1]:
            return run
    return 0


def fill(plan: Plan, views: dict[str, View], call: LossCall, flags: dict[str, bool]) -> None:
    logits, profile, real = views["logits"].layout, plan.profile, call.arithmetic
    teams, fields = _teams(profile, logits), {"classes": logits.shape[-1]}
    spreads = flags["smooths"] or "probabilities" in views
    context = {
        **flags,
        # Those whose classes are not adjacent.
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
    name, chunk = "cross_entropy_cpu" if profile.serial else "cross_entropy_gpu", teams.rows
    run = math.gcd(*(_adjacent_rows(views[n]) or 1 for n in ("logits", "grad") if n in views))
    has_pixels = run >= teams.shape.width and fields["classes"] <= _MOST_PIXEL_CLASSES
    if profile.serial and has_pixels and not spreads:
        name, chunk, fields["run"] = "cross_entropy_pixels", _PIXELS_PER_GROUP, run
    arguments = *call.scale_arguments, *map(Argument, ("smoothing", "z_loss", "softcap"))
    kernel = Kernel(
        f"losses/{name}.cl.j2",
        name,
        real,
        teams.shape,
        chunk,
        (),
        (),
        arguments,
        (*context.items(),),
    )
    rows.add_walk(plan, call, views, kernel, fields)
