"""Functions of many gradients at once, outside a step.

`tensors` is one tensor, a sequence or a mapping. Entries that are None are passed over.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from clopt import _checks
from clopt._dtypes import arithmetic
from clopt._launch import maps
from clopt._launch.batch import Batch, Placed
from clopt._launch.elements import Reduction
from clopt._launch.overlap import extents, refuse_overlap
from clopt._launch.plan import Plan
from clopt._launch.replay import shared_replay
from clopt._launch.result import Cell, Scalar
from clopt._launch.tensors import Arrays, describe, flatten, labels, require_shape, stream_for
from clopt._launch.verdict import VERDICT_BYTES, Norm, add_norm, add_verdict, verdict_dtype
from clopt._runtime.driver import guard

_REDUCTIONS: dict[float, Reduction] = {1: "sum", 2: "norm", math.inf: "max"}


def grad_norm(tensors: Arrays, ord: float = 2) -> Scalar:
    """The norm of all the tensors taken as one vector; `ord` is 1, 2 or inf.

    It repeats to the bit on one device, and is right when squares would overflow or vanish.
    """
    return _norm(tensors, ord, None)


def clip_grad_norm(tensors: Arrays, max_norm: float, ord: float = 2) -> Scalar:
    """Multiply the tensors by `min(1, max_norm / (norm + 1e-6))`, and return the norm before.

    A norm that is not finite leaves them as they are. An optimizer's `max_grad_norm` does the
    same without rewriting the gradients.
    """
    return _norm(tensors, ord, _checks.number("max_norm", max_norm, _checks.LIMIT))


def clip_grad_value(tensors: Arrays, limit: float) -> None:
    """Clamp every element to [-limit, limit]. A NaN stays a NaN."""
    _in_place("clip_value", tensors, limit=_checks.number("limit", limit, _checks.LIMIT))


def scale_grads(tensors: Arrays, factor: float) -> None:
    """Multiply every element by `factor`."""
    _in_place("scale", tensors, factor=_checks.number("factor", factor))


def zero_grads(tensors: Arrays) -> None:
    """Set every element to 0."""
    _in_place("zero", tensors)


def accumulate(totals: Arrays, grads: Arrays, scale: float = 1.0) -> None:
    """`total += scale * grad` for each pair, whose dtypes and layouts may differ.

    Mappings are paired by name. An absent gradient leaves its total alone.
    """
    scale = _checks.number("scale", scale)
    keys, sums = flatten(totals)
    if isinstance(grads, Mapping):
        if not isinstance(totals, Mapping):
            raise TypeError("grads is a mapping, so totals must be one too")
        if unknown := [name for name in grads if name not in totals]:
            raise ValueError(f"grads[{unknown[0]!r}] has no total; check its name")
        addends = [grads.get(name) for name in totals]
    else:
        addends = flatten(grads)[1]
        if len(addends) != len(sums):
            raise ValueError(f"{len(addends)} grads for {len(sums)} totals; pass None for a gap")
    over_pairs("accumulate", keys, sums, addends, scale)


def over_pairs(
    name: str, keys: Sequence[Any] | None, sums: list[Any], addends: list[Any], scale: float = 1.0
) -> None:
    """Accumulate, or copy, each addend that is not None into its sum."""

    def gather() -> Batch:
        batch = Batch(stream)
        pairs = [
            (describe(stream, total_label, total, writes=True), describe(stream, label, grad))
            for total_label, total, label, grad in zip(
                labels("totals", keys), sums, labels("grads", keys), addends, strict=True
            )
            if grad is not None
        ]
        for total, grad in pairs:
            require_shape(grad, total.layout.shape, total.label)
        found = extents((pair[0] for pair in pairs), True) + extents((p[1] for p in pairs), False)
        refuse_overlap(found, "give each total its own")
        for total, grad in pairs:
            batch.add(total, reads=name != "copy", writes=True)
            batch.add(grad, total.layout.order)
        return batch

    def fill(plan: Plan, batch: Batch) -> None:
        maps.add_pairs(plan, name, batch.present[::2], batch.present[1::2])

    with guard:
        arrays = sums + addends
        stream = stream_for(arrays)
        with (replay := shared_replay(stream)).lock:
            batch, plan = replay.find(name, arrays, gather, fill)
            plan.run(batch, {"scale": scale})


def _in_place(name: str, tensors: Arrays, **numbers: float) -> None:
    def add(plan: Plan, grads: list[Placed]) -> None:
        maps.add_in_place(plan, name, grads, tuple(numbers))

    _over(tensors, name, add, numbers, writes=True, reads=name != "zero")


def _norm(tensors: Arrays, ord: float, max_norm: float | None) -> Scalar:
    if ord not in _REDUCTIONS:
        raise ValueError(f"ord must be 1, 2 or math.inf, not {ord!r}")
    kind, clips = _REDUCTIONS[ord], max_norm is not None

    def add(plan: Plan, grads: list[Placed]) -> None:
        judged = arithmetic(*{grad.layout.dtype for grad in grads})
        (verdict,) = plan.scratch([VERDICT_BYTES])
        add_verdict(plan, add_norm(plan, grads, judged, kind), judged, verdict, kind=kind)
        if clips:
            maps.add_in_place(plan, "clip_norm", grads, verdict=(verdict, judged))
        plan.result = verdict_dtype(judged)

    numbers = {"grad_scale": 1.0, "max_norm": max_norm or math.inf}
    cell = _over(tensors, (kind, clips), add, numbers, writes=clips, reads=True)
    assert cell is not None
    return Norm(cell)


def _over(
    tensors: Arrays,
    purpose: Hashable,
    add: Callable[[Plan, list[Placed]], None],
    numbers: Mapping[str, Any],
    *,
    reads: bool,
    writes: bool,
) -> Cell | None:
    keys, arrays = flatten(tensors)

    def gather() -> Batch:
        described = [
            describe(stream, label, array, writes=writes)
            for label, array in zip(labels("tensors", keys), arrays, strict=True)
            if array is not None
        ]
        if reads and writes:
            refuse_overlap(extents(described, True), "it would be changed twice, so list it once")
        batch = Batch(stream)
        for tensor in described:
            batch.add(tensor, reads=reads, writes=writes)
        return batch

    def fill(plan: Plan, batch: Batch) -> None:
        add(plan, batch.present)

    with guard:
        stream = stream_for(arrays)
        with (replay := shared_replay(stream)).lock:
            batch, plan = replay.find(purpose, arrays, gather, fill)
            return plan.run(batch, numbers)
