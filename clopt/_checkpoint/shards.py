"""Narrow state of a sharded weight, in a form that does not depend on the number of ranks.

Each rank counts its blocks from the start of its own part, so other ranks would have other blocks.
Call the elements that no number of ranks would separate a *row*. In the saved form, every row has
its own entries, and a block's scale is repeated for each piece of a row that the block covers.
Rows that are whole blocks, as those of most matrices are, take no more room in this form.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clopt._checkpoint import arrays
from clopt._checkpoint.matching import Saved
from clopt._checkpoint.save import codes_in
from clopt._devices.device import Device
from clopt._dtypes import BFLOAT16, FLOAT32, INT16, INT32
from clopt._ops import formats
from clopt._ops.convert import convert
from clopt._ops.formats import BLOCK, NIBBLES, Format
from clopt._params.param import LAYOUT, Param
from clopt._params.params import Params
from clopt._params.state import Entry
from clopt._tensors.layout import c_order


def by_rows(param: Param, entry: Saved) -> Entry:
    """The arrays of a shard's entry that depend on its blocks, in the saved form."""
    assert param.shard
    label, shape = param.weight.label, param.weight.layout.shape
    axes = len(shape) + max(cut.axis for cut in param.shard.cuts) + 1
    found = {LAYOUT: _layout(param.shard.shape)} if LAYOUT in entry else {}
    for name in codes_in(entry):
        codes, scales = (arrays.read(label, key, entry[key]) for key in (name, f"{name}_scale"))
        if scales.ndim > 1:  # Someone has put a saved entry in the place of the live one.
            continue
        form, each = _form(shape, axes, BLOCK)
        found[f"{name}_scale"] = np.repeat(scales, BLOCK // each)[: math.prod(form)].reshape(form)
        if codes.dtype == INT32:
            form, each = _form(shape, axes, NIBBLES)
            codes = _split(codes, NIBBLES, each)[: math.prod(form)].reshape(form)
        found[name] = codes
    return found


def by_blocks(params: Params, param: Param, saved: Saved) -> Saved:
    """The entry with this weight's own blocks, if it was saved by rows.

    Where the saved blocks were the same, every bit is kept. Otherwise the values are rounded again.
    """
    declared, entry = params.declaration.tensor_states, dict(saved)
    label, shape = param.weight.label, param.weight.layout.shape
    for name in codes_in(saved) & declared.keys():
        if getattr(saved[key := f"{name}_scale"], "ndim", 0) < 2:
            continue
        entry |= {each: arrays.read(label, each, saved[each]) for each in (name, key)}
        if entry[name].dtype == BFLOAT16:  # Its bits went as a type that can be gathered.
            entry[name] = entry[name].view(INT16)
        format = arrays.format_of(label, name, declared[name].moment, entry)
        axes = entry[key].ndim - 1
        (form, each), (of_codes, nibbles) = (_form(shape, axes, n) for n in (BLOCK, NIBBLES))
        arrays.require(label, entry, key, form, [BFLOAT16])
        arrays.require(label, entry, name, of_codes if format.packed else shape, [format.dtype])
        codes, bits = entry[name].ravel(), entry[key].ravel().view(INT16)
        scales = bits[:: BLOCK // each]
        if np.array_equal(np.repeat(scales, BLOCK // each)[: bits.size], bits):
            planes = [_joined(codes, nibbles) if format.packed else codes, scales.view(BFLOAT16)]
        else:
            codes = _split(codes, nibbles, 1) if format.packed else codes
            planes = _rounded_again(params.device, format, codes, np.repeat(bits, each))
        entry[name], entry[key] = (
            planes[0] if format.packed else planes[0].reshape(shape),
            planes[1],
        )
        entry |= {LAYOUT: _layout(shape)} if format.packed else {}
    return entry


def _form(shape: tuple[int, ...], axes: int, per: int) -> tuple[tuple[int, ...], int]:
    """For an array with an entry `per` so many elements: its saved shape, and that number there."""
    row = math.prod(shape[axes:])
    return (*shape[:axes], row // (each := math.gcd(per, row))), each


def _layout(shape: tuple[int, ...]) -> NDArray[np.int64]:
    return np.array([shape, c_order(shape)], np.int64)


def _split(words: NDArray[Any], before: int, after: int) -> NDArray[Any]:
    """Words that hold `after` nibbles each, from words that hold `before`."""
    shifts = np.arange(0, 4 * before, 4 * after, dtype=np.uint32)
    split = words.view(np.uint32)[:, None] >> shifts & np.uint32(16**after - 1)
    return split.ravel().view(INT32)


def _joined(words: NDArray[Any], nibbles: int) -> NDArray[Any]:
    """Full words, from words that hold so many nibbles each."""
    shifts = np.arange(0, 4 * NIBBLES, 4 * nibbles, dtype=np.uint32)
    padded = np.pad(words.view(np.uint32), (0, -words.size % shifts.size))
    joined: NDArray[Any] = np.bitwise_or.reduce(padded.reshape(-1, shifts.size) << shifts, axis=1)
    return joined.view(INT32)


def _rounded_again(
    device: Device, format: Format, codes: NDArray[Any], bits: NDArray[Any]
) -> list[NDArray[Any]]:
    """The planes for elements that each come with their own code, and their own scale's bits.

    Kernels decode whole blocks, so each stretch of equal scales is padded to that.
    """
    starts = np.flatnonzero(np.r_[True, bits[1:] != bits[:-1]])
    lengths = np.diff(starts, append=bits.size)
    blocks = -(-lengths // BLOCK)
    places = np.arange(bits.size) + np.repeat(BLOCK * (blocks.cumsum() - blocks) - starts, lengths)
    padded = np.zeros(BLOCK * blocks.sum(), codes.dtype)
    padded[places] = codes
    scales = np.repeat(bits[starts], blocks).view(BFLOAT16)
    planes, wide = [_joined(padded, 1) if format.packed else padded, scales], formats.plain(FLOAT32)
    ones = np.ones(padded.size, FLOAT32) if format.ratio else None  # A ratio stays that ratio.
    (values,) = convert(device, padded.size, planes, format, wide, divisor=ones)
    divisor = None if ones is None else ones[: bits.size]
    return convert(device, bits.size, [values[places]], wide, format, divisor=divisor)
