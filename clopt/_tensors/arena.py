"""Packing many tensors into few buffers."""

from collections.abc import Callable, Sequence

from clopt._devices.device import Buffer
from clopt._tensors.view import View

ALIGNMENT = 128  # bytes: a GPU's cache line, and the widest vector that a kernel loads


def state_alignment(itemsize: int, per: int) -> int:
    """In bytes, for arrays of state in which `per` elements share an entry."""
    return itemsize * (16 if per <= 1 else 1)


def pack(
    sizes: Sequence[int],
    allocate: Callable[[int], Buffer],
    max_buffer: int,
    *,
    alignment: int = ALIGNMENT,
    span: int = 0,
) -> list[View]:
    """Allocate a view for each of these sizes in bytes, in as few buffers as possible.

    What exceeds `max_buffer` gets buffers of its own, of `span` bytes each if that is given.
    """
    views = [View()] * len(sizes)
    arenas: list[dict[int, int]] = []  # the offset of each tensor in it
    end = 0
    for index, size in enumerate(sizes):
        if span and size > max_buffer:
            buffers = (allocate(min(span, size - start)) for start in range(0, size, span))
            views[index] = View(tuple(buffers), span=span)
        elif size:
            offset = end + -end % alignment
            if not arenas or offset + size > max_buffer:
                arenas.append({})
                offset = 0
            arenas[-1][index] = offset
            end = offset + size
    for arena in arenas:
        last = max(arena)
        buffer = allocate(arena[last] + sizes[last])
        for index, offset in arena.items():
            views[index] = View((buffer,), offset)
    return views
