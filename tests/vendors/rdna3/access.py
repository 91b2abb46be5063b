"""Loads and stores: of a wave as a whole, of each lane, and of a work-group's local memory."""

import re

import numpy as np

from rdna3.vector import U32, U64


def compile_access(name, operands, modifiers):
    """A function that carries the instruction out on a wave."""
    pattern = r"(s|global|ds)_(load|store)_(2addr_)?(stride64_)?(d16_)?(hi_)?([biu])(\d+)"
    space, verb, paired, strided, narrow, upper, kind, bits = re.fullmatch(pattern, name).groups()
    size, offsets = int(bits) // 8, [modifiers.get("offset", 0)]
    if space == "s":
        return _scalar_load(size, *offsets, *operands)
    if paired:
        offsets = [modifiers.get(f"offset{k}", 0) * size * (64 if strided else 1) for k in (0, 1)]
    address = operands[1 if verb == "load" else 0]
    part = slice(start := 2 if upper else 0, start + size)  # of a register's bytes

    def places(wave):
        """For each offset: the memory, and the indices in it of each active lane's bytes."""
        base = address.read(wave, U64 if address.count == 2 else U32).astype(np.int64)[wave.active]
        for offset in offsets if base.size else ():
            if space == "ds":
                memory, at = wave.local, (base + offset) % 2**32
            else:
                at = base + operands[2].integer(wave, U64) + offset
                memory = wave.memory.view(low := int(at.min()), int(at.max()) + size - low)
                at = at - low
            yield memory, at[:, None] + np.arange(size)

    def load(wave):
        values = operands[0].bytes(wave)
        width = 2 if narrow else max(size, 4)  # The bytes beyond `size` extend the number.
        for k, (memory, at) in enumerate(places(wave)):
            loaded = np.zeros((len(at), width), np.uint8)
            loaded[:, :size] = memory[at]
            if kind == "i":
                loaded[:, size:] = loaded[:, size - 1, None].view(np.int8) >> 7
            values[wave.active, part.start + k * width : part.start + (k + 1) * width] = loaded
        operands[0].write(wave, values)

    def store(wave):
        for (memory, at), source in zip(places(wave), operands[1:], strict=False):
            memory[at] = source.bytes(wave)[wave.active, part]

    return load if verb == "load" else store


def _scalar_load(size, offset, target, base, index):
    def run(wave):
        extra = (index.integer(wave, U32) + 2**31) % 2**32 - 2**31
        address = (base.integer(wave) + extra + offset) & ~3  # The last two bits are dropped.
        target.write(wave, int.from_bytes(wave.memory.view(address, size), "little"))

    return run
