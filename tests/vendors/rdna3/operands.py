"""Operands, from the disassembler's text. Each reads as an array with an entry for every lane."""

import re
from dataclasses import dataclass

import numpy as np

VCC, NULL, EXEC = 106, 124, 126  # special scalar registers
_SPECIAL = {"vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "vcc": (VCC, 2), "null": (NULL, 1)}
_SPECIAL |= {"exec_lo": (EXEC, 1), "exec": (EXEC, 2)}


def unsigned(dtype):
    return np.dtype(f"u{dtype.itemsize}")


class Uniform:
    """The same in every lane."""

    def read(self, wave, dtype):
        bits = self.integer(wave, dtype) % 2 ** (8 * dtype.itemsize)
        return np.full(wave.lanes, bits, unsigned(dtype)).view(dtype)


@dataclass
class Scalar(Uniform):
    first: int
    count: int = 1

    def integer(self, wave, dtype=None):
        return sum(wave.scalars[self.first + k] << 32 * k for k in range(self.count))

    def write(self, wave, value):
        count = self.count
        if isinstance(value, np.ndarray):  # a truth for each lane
            count = wave.lanes // 32  # The disassembler takes every wave for one of 32.
            value = int.from_bytes(np.packbits(value & wave.active, bitorder="little"), "little")
        for k in range(0 if self.first == NULL else count):
            wave.scalars[self.first + k] = value >> 32 * k & 0xFFFFFFFF
        if self.first == EXEC:
            wave.active = self.truths(wave)

    def truths(self, wave):
        words = np.array(wave.scalars[self.first : self.first + wave.lanes // 32], np.uint32)
        return np.unpackbits(words.view(np.uint8), bitorder="little").view(bool)


@dataclass
class Constant(Uniform):
    text: str

    def integer(self, wave, dtype):
        if "." in self.text:
            return int(np.array(self.text, f"f{dtype.itemsize}").view(unsigned(dtype)))
        is_upper_half = dtype == np.float64 and self.text.startswith("0x")
        return int(self.text, 0) << (32 if is_upper_half else 0)


@dataclass
class Vector:
    first: int
    count: int = 1

    def read(self, wave, dtype):
        return self.bytes(wave)[:, : dtype.itemsize].view(dtype)[:, 0]

    def bytes(self, wave):
        """A copy, with a row for each lane."""
        return wave.vectors[self.first : self.first + self.count].T.copy().view(np.uint8)

    def write(self, wave, values):
        """A result of 16 bits leaves the register's upper half alone."""
        if values.nbytes == 2 * wave.lanes:
            values = wave.vectors[self.first] & 0xFFFF0000 | values.view(np.uint16).ravel()
        words = np.ascontiguousarray(values).view(np.uint32).reshape(wave.lanes, self.count)
        np.copyto(wave.vectors[self.first : self.first + self.count], words.T, where=wave.active)


@dataclass
class Signed:
    """An operand whose sign bit is cleared, flipped, or both."""

    inner: object
    absolute: bool
    negated: bool

    def read(self, wave, dtype):
        return self.applied_to(self.inner.read(wave, dtype))

    def applied_to(self, values):
        bits, sign = values.view(unsigned(values.dtype)), 1 << 8 * values.itemsize - 1
        bits = bits & sign - 1 if self.absolute else bits
        return (bits ^ sign if self.negated else bits).view(values.dtype)


def parse(text):
    if signed := re.fullmatch(r"(-?)\|(.+)\||(-)([sv].+)|(neg)\((.+)\)", text):
        inner = signed[2] or signed[4] or signed[6]
        return Signed(parse(inner), bool(signed[2]), not text.startswith("|"))
    if register := re.fullmatch(r"([sv])\[?(\d+):?(\d*)\]?", text):
        first, last = int(register[2]), int(register[3] or register[2])
        return (Scalar if register[1] == "s" else Vector)(first, last - first + 1)
    return Scalar(*_SPECIAL[text]) if text in _SPECIAL else Constant(text.replace("off", "0"))
