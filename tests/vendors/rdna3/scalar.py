"""Instructions that a wave runs once, on Python's integers. Many also set the flag SCC."""

import operator
import re

import numpy as np

from rdna3.operands import EXEC, Scalar

LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "and_not1": lambda a, b: a & ~b,
    "or_not1": lambda a, b: a | ~b,
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
COMPARISONS["lg"] = operator.ne

# SCC becomes whether the result is not 0.
BITWISE = LOGIC | {
    "not": operator.invert,
    "lshl": operator.lshift,
    "lshr": operator.rshift,
    "ashr": operator.rshift,
    "bfe": lambda a, field: a >> (field & 31) & (1 << (field >> 16 & 127)) - 1,
}
# These take SCC last. It becomes whether the result does not fit.
SUMS = {
    "add": lambda a, b, _: a + b,
    "sub": lambda a, b, _: a - b,
    "addc": lambda a, b, carry: a + b + carry,
    "subb": lambda a, b, borrow: a - b - borrow,
}
# SCC stays.
PLAIN = {
    "mov": operator.pos,
    "mul": operator.mul,
    "mul_hi": lambda a, b: a * b >> 32,
    "brev": lambda a: int(f"{a:032b}"[::-1], 2),
    "cls": lambda a: -1 if a in (0, -1) else 32 - max(a, ~a).bit_length(),
    "pack_hl": lambda a, b: a >> 16 | b << 16,
    "pack_ll": lambda a, b: a & 0xFFFF | b << 16,
}


def _wrapped(value, bits, signed):
    value %= 2**bits
    return value - 2**bits if signed and value >> bits - 1 else value


def compile_scalar(name, operands):
    """A function that carries the instruction out on a wave."""
    verb, kind, size = re.fullmatch(r"s_(\w+?)_([biu])(32|64)(?:_b16)?", name).groups()
    bits, signed, dtype = int(size), kind == "i", np.dtype(f"u{int(size) // 8}")
    stem, _, rest = verb.partition("_")
    # Such as s_addk: the last operand has 16 bits, and the first is read too.
    is_short = stem in ("movk", "addk", "mulk", "cmpk")
    verb = f"{stem[:-1]}_{rest}".rstrip("_") if is_short else verb
    reads_first = "cmp" in verb or (is_short and verb != "mov")
    sources = operands if reads_first else operands[1:]

    def run(wave):
        values = [_wrapped(source.integer(wave, dtype), bits, signed) for source in sources]
        if is_short:
            values[-1] = _wrapped(values[-1], 16, signed)
        if (result := _result(wave, verb, values, bits, signed)) is not None:
            operands[0].write(wave, result)

    return run


def _result(wave, verb, values, bits, signed):
    if verb in PLAIN:
        return PLAIN[verb](*values)
    if verb in BITWISE:
        if verb in ("lshl", "lshr", "ashr"):
            values[1] %= bits
        result = BITWISE[verb](*values)
        wave.scc = bool(result % 2**bits)
    elif verb in SUMS:
        result = SUMS[verb](*values, wave.scc)
        wave.scc = result != _wrapped(result, bits, signed)
    elif verb in ("min", "max"):
        result = (min if verb == "min" else max)(values)
        wave.scc = result != values[1]
    elif verb == "cselect":
        result = values[0 if wave.scc else 1]
    elif verb.endswith("_saveexec"):
        result = (mask := Scalar(EXEC, bits // 32)).integer(wave)
        mask.write(wave, LOGIC[verb.removesuffix("_saveexec")](values[0], result))
        wave.scc = bool(mask.integer(wave))
    elif verb.startswith("bitcmp"):
        result, wave.scc = None, values[0] >> values[1] % bits & 1 == int(verb[-1])
    else:
        result, wave.scc = None, COMPARISONS[verb.removeprefix("cmp_")](*values)
    return result
