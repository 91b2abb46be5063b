"""Putting passes into a plan: each tensor's places and sizes, and the scratch between passes."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from clopt._launch import elements
from clopt._launch.place import Place
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._optim.axes import MOST_ELEMENTS, axis_of
from clopt._optim.members import Member
from clopt._optim.passes import LINES, Pass


class Work(NamedTuple):
    """One tensor in one plan. Passes add to both dicts."""

    member: Member
    places: dict[str, Place]  # by operand
    fields: dict[str, int]


def random_stream(seed: int, stream: int) -> int:
    digest = hashlib.blake2b(f"{seed} {stream}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def work_for(member: Member, seed: int, places: dict[str, Place]) -> Work:
    fields = {
        "stream": random_stream(seed, member.stream),
        "numel": member.weight.layout.size,
        "partials_count": 0,
    }
    return Work(member, {key: place for key, (_, place) in member.places.items()} | places, fields)


def add_passes(plan: Plan, passes: Sequence[Pass], works: Sequence[Work]) -> None:
    recipe = works[0].member.recipe
    itemsize = recipe.arithmetic.itemsize
    scalars = sum(len(s.scalars) for s in recipe.rule.sections if s.level == "tensor")
    _scratch(plan, works, "scalars", [max(scalars, 1) * itemsize] * len(works), itemsize)
    for kernel, kind, level in passes:
        if kernel.name != "advance":  # An empty tensor counts its steps, and that is all.
            works = [work for work in works if work.fields["numel"]]
        if kind == "tensor":
            counts, sizes = [1] * len(works), []
        elif kind == "elements":
            counts = [work.fields["numel"] for work in works]
            for work, count in zip(works, counts, strict=True):
                work.fields["partials_count"] = -(-count // kernel.chunk)
            size = elements.partial_bytes(recipe.arithmetic)
            sizes = [work.fields["partials_count"] * size for work in works]
        else:
            width = kernel.shape.width
            for work in works:
                _measure(work)
            axes = [axis_of(level, work.member.weight.layout) for work in works]
            for work, axis in zip(works, axes, strict=True):
                work.fields.update(length=axis.length, inner=axis.inner, parts=axis.parts(width))
            counts = [axis.tasks(width) if kind == "axis" else axis.lines for axis in axes]
            sizes = [a.lines * (a.parts(width) if kind == "axis" else 1) * itemsize for a in axes]
        for operand in kernel.operands:
            if works and operand.name not in works[0].places:
                _scratch(plan, works, operand.name, sizes, 16 * itemsize)
        plan.add(
            kernel,
            (
                Job(
                    count,
                    [work.places[operand.name] for operand in kernel.operands],
                    [work.fields[name] for name in kernel.fields],
                )
                for work, count in zip(works, counts, strict=True)
            ),
        )


def _scratch(
    plan: Plan, works: Sequence[Work], name: str, sizes: Sequence[int], alignment: int
) -> None:
    for work, place in zip(works, plan.scratch(sizes, alignment), strict=True):
        work.places[name] = place


def _measure(work: Work) -> None:
    """Add the fields by which an element finds its row, column and matrix."""
    weight = work.member.weight
    if weight.layout.size > MOST_ELEMENTS or work.places["p"].span or work.places["g"].span:
        raise ValueError(
            f"{weight.label} is too large for sums by row and column, which need it in one "
            f"buffer and of at most {MOST_ELEMENTS} elements; split it"
        )
    for level in LINES:
        axis = axis_of(level, weight.layout)
        work.fields.update({f"{level}_length": axis.length, f"{level}_inner": axis.inner})
