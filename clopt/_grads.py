"""Functions of many gradients at once, outside a step.

`tensors` is one tensor, a sequence or a mapping. Entries that are None are passed over.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from clopt import _checks
from clopt._devices.arrays import device_for
from clopt._devices.device import Device
from clopt._devices.driver import guard
from clopt._dtypes import arithmetic
from clopt._launch.cache import run_shared
from clopt._launch.plan import Plan
from clopt._launch.result import Result
from clopt._launch.scalar import Scalar
from clopt._ops import maps
from clopt._ops.elementwise import SumKind
from clopt._ops.norm import VERDICT_BYTES, add_norm, add_verdict, norm_in
from clopt._tensors.bindings import Bindings
from clopt._tensors.overlap import refuse_overlap
from clopt._tensors.tensor import (
    Addresses,
    Arrays,
    describe,
    dotted,
    flatten,
    labels,
    require_shape,
)
from clopt._tensors.view import View

Taken = TypeVar("Taken")

_KINDS: dict[float, SumKind] = {1: "sum", 2: "norm", math.inf: "max"}


def grad_norm(tensors: Arrays, ord: float = 2) -> Scalar:
    """The norm of all the tensors taken as one vector; `ord` is 1, 2 or inf.

    Returns a number that stays on the device until it is used. On one device it has the same bits
    each time, and it is right even where squares would overflow or vanish.
    """
    return Scalar(_norm(tensors, ord, None).read, norm_in)


def clip_grad_norm(tensors: Arrays, max_norm: float, ord: float = 2) -> Scalar:
    """Multiply the tensors by `min(1, max_norm / (norm + 1e-6))`, and return the norm before.

    A norm that is not finite leaves them as they are. An optimizer's `max_grad_norm` does the
    same without rewriting the gradients.
    """
    max_norm = _checks.number("max_norm", max_norm, _checks.LIMIT)
    return Scalar(_norm(tensors, ord, max_norm).read, norm_in)


def clip_on(
    device: Device,
    tensors: Arrays | Addresses,
    max_norm: float,
    ord: float,
    take: Callable[[Any], Taken],
) -> Taken:
    """Clip on an adapter's device. Returns `take` of two numbers whose product is the norm.

    If the tensors came by address, those are on the device, and valid only during that call.
    """
    result = _norm(tensors, ord, _checks.number("max_norm", max_norm, "[0, inf]"), device)
    if not isinstance(tensors, Addresses):
        return take(np.array([result.read()["norm"], result.read()["unit"]]))
    fields: Any = result.dtype.fields
    return take(device.array(result.buffer, 2, *fields["norm"]))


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
        totals, grads = dotted(totals), dotted(grads)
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

    def gather(bindings: Bindings) -> None:
        pairs = [
            (describe(device, total_label, total, writes=True), describe(device, label, grad))
            for total_label, total, label, grad in zip(
                labels("totals", keys), sums, labels("grads", keys), addends, strict=True
            )
            if grad is not None
        ]
        for total, grad in pairs:
            require_shape(grad, total.layout.shape, total.label)
        refuse_overlap([p[0] for p in pairs], [p[1] for p in pairs], "give each total its own")
        for total, grad in pairs:
            bindings.add(total, reads=name != "copy", writes=True)
            bindings.add(grad, total.layout.order)

    def fill(plan: Plan, views: list[View]) -> None:
        maps.add_pairs(plan, name, views[::2], views[1::2])

    with guard:
        device = device_for(arrays := sums + addends)
        run_shared(device, name, arrays, gather, fill, {"scale": scale})


def _in_place(name: str, tensors: Arrays, **arguments: float) -> None:
    def fill(plan: Plan, grads: list[View]) -> None:
        maps.add_in_place(plan, name, grads, tuple(arguments))

    _over(tensors, name, fill, arguments, writes=True, reads=name != "zero")


def _norm(
    tensors: Arrays | Addresses, ord: float, max_norm: float | None, device: Device | None = None
) -> Result:
    if ord not in _KINDS:
        raise ValueError(f"ord must be 1, 2 or math.inf, not {ord!r}")
    kind, clips = _KINDS[ord], max_norm is not None

    def fill(plan: Plan, grads: list[View]) -> None:
        widest = arithmetic(*{grad.layout.dtype for grad in grads})
        (verdict,) = plan.scratch([VERDICT_BYTES])
        add_verdict(plan, add_norm(plan, grads, widest, kind), widest, verdict, kind=kind)
        if clips:
            maps.add_in_place(plan, "clip_norm", grads, verdict=(verdict, widest))

    arguments = {"grad_scale": 1.0, "max_norm": max_norm if clips else math.inf}
    result = _over(tensors, (kind, clips), fill, arguments, writes=clips, reads=True, on=device)
    assert result is not None
    return result


def _over(
    tensors: Arrays | Addresses,
    purpose: Hashable,
    fill: Callable[[Plan, list[View]], None],
    arguments: Mapping[str, Any],
    *,
    reads: bool,
    writes: bool,
    on: Device | None = None,
) -> Result | None:
    keys: Sequence[Any] | None
    arrays: Sequence[Any] | Addresses
    if isinstance(tensors, Addresses):
        keys, arrays = range(len(tensors.layouts)), tensors
    else:
        keys, arrays = flatten(tensors)

    def gather(bindings: Bindings) -> None:
        each = arrays.arrays(device) if isinstance(arrays, Addresses) else arrays
        described = [
            describe(device, label, array, writes=writes)
            for label, array in zip(labels("tensors", keys), each, strict=True)
            if array is not None
        ]
        if reads and writes:
            refuse_overlap(described, (), "it would be changed twice, so list it once")
        for tensor in described:
            bindings.add(tensor, reads=reads, writes=writes)

    with guard:
        device = on or device_for(arrays)
        return run_shared(device, purpose, arrays, gather, fill, arguments)
