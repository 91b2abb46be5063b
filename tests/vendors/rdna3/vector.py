"""Instructions that each lane runs, on NumPy arrays.

A name ends in the type of its result, and then that of its sources if they differ. Below, an
annotation marks a source that has yet another type.
"""

import inspect
import operator
import re

import numpy as np

from rdna3.operands import EXEC, VCC, Scalar, Signed

U32, I32, U64 = map(np.dtype, ("u4", "i4", "u8"))


def fma(a, b, c):
    return a.astype(np.longdouble) * b + c


def shift_left(count: U32, x):
    return x << (count % (8 * x.itemsize)).astype(x.dtype)


def shift_right(count: U32, x):
    return x >> (count % (8 * x.itemsize)).astype(x.dtype)


def bit_field(x, offset: U32, width: U32):
    width = (width % 32).astype(np.int64)
    field = shift_right(offset, x) & (1 << width) - 1
    return field - (field << 1 & 1 << width) if x.dtype == I32 else field


def permute(high, low, selectors):
    """Each byte of the result is one of the eight in the two words, or else 0 or 255."""
    choices = np.zeros((len(low), 256), np.uint8)
    choices[:, :8], choices[:, 13:] = np.stack([low, high], 1).view(np.uint8), 255
    selectors = selectors.copy().view(np.uint8).reshape(-1, 4)
    choices[:, 8:12] = choices[:, 1:8:2].view(np.int8) >> 7
    return np.take_along_axis(choices, selectors, 1).view(U32)[:, 0]


def ldexp(x, exponent: I32):
    return np.ldexp(x, exponent)


def is_of_class(x, classes: U32):
    """The bits of `classes`: two kinds of NaN, then from -inf through both zeros up to +inf."""
    size = (x != 0).astype(int) + (abs(x) >= np.finfo(x.dtype).tiny) + np.isinf(x)
    bit = np.where(np.isnan(x), 1, np.where(np.signbit(x), 5 - size, 6 + size))
    return classes >> bit & 1 == 1


def finish_division(quotient, below, above):
    """Here v_div_scale never scales, so what would have needed that is divided afresh."""
    is_tame = np.logical_and(*((abs(x) > 1e-15) & (abs(x) < 1e15) for x in (below, above)))
    return np.where(is_tame, np.copysign(quotient, above / below), above / below)


def multiply_wide(a, b, c: U64):
    return a.astype(U64) * b + c


def in_float64(function):
    return lambda x: function(x.astype(np.float64))


OPERATIONS = {
    **dict.fromkeys(["mov", "cvt"], lambda x: x),
    **dict.fromkeys(["add", "add_nc"], operator.add),
    **dict.fromkeys(["sub", "sub_nc"], operator.sub),
    **dict.fromkeys(["subrev", "subrev_nc"], lambda a, b: b - a),
    **dict.fromkeys(["mul", "mul_lo"], operator.mul),
    **dict.fromkeys(["fma", "fmac", "fmaak", "fmamk", "div_fmas"], fma),
    **dict.fromkeys(["rcp", "rcp_iflag"], np.reciprocal),
    **dict.fromkeys(["lshrrev", "ashrrev"], shift_right),
    "mul_hi": lambda a, b: a.astype(U64) * b >> 32,
    "mad": lambda a, b, c: a * b + c,
    "add3": lambda a, b, c: a + b + c,
    "div_fixup": finish_division,
    "min": np.fmin,
    "max": np.fmax,
    "min3": lambda *three: np.fmin.reduce(three),
    "max3": lambda *three: np.fmax.reduce(three),
    "med3": lambda a, b, c: np.fmin(np.fmax(a, b), np.fmax(np.fmin(a, b), c)),
    "minmax": lambda a, b, c: np.fmax(np.fmin(a, b), c),
    "maxmin": lambda a, b, c: np.fmin(np.fmax(a, b), c),
    "sqrt": np.sqrt,
    "rsq": in_float64(lambda x: x**-0.5),
    "exp": in_float64(np.exp2),
    "log": in_float64(np.log2),
    "rndne": np.rint,
    "trunc": np.trunc,
    "floor": np.floor,
    "ldexp": ldexp,
    "frexp_mant": lambda x: np.frexp(x)[0],
    "frexp_exp": lambda x: np.frexp(x)[1],
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "or3": lambda a, b, c: a | b | c,
    "xor3": lambda a, b, c: a ^ b ^ c,
    "and_or": lambda a, b, c: a & b | c,
    "lshlrev": shift_left,
    "lshl_or": lambda a, b, c: shift_left(b, a) | c,
    "lshl_add": lambda a, b, c: shift_left(b, a) + c,
    "add_lshl": lambda a, b, c: shift_left(c, a + b),
    "alignbit": lambda high, low, count: (high.astype(U64) << 32 | low) >> count % 32,
    "bfe": bit_field,
    "bfi": lambda mask, a, b: mask & a | ~mask & b,
    "bfrev": lambda x: sum((x >> k & 1) << 31 - k for k in range(32)),
    "perm": permute,
    "pack": lambda low, high: np.stack([low, high], 1).view(U32)[:, 0],
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
COMPARISONS |= {
    "lg": lambda a, b: (a < b) | (a > b),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "class": is_of_class,
}
CARRYING = {
    "add": lambda a, b, carry: a + b + carry,
    "sub": lambda a, b, borrow: a - b - borrow,
    "subrev": lambda a, b, borrow: b - a - borrow,
}


def _dtype(suffix):
    return np.dtype(suffix[0].replace("b", "u") + str(-(-int(suffix[1:]) // 16) * 2))


def _converted(values, dtype):
    if values.dtype.kind == "f" and dtype.kind != "f":  # It saturates, and a NaN gives 0.
        values = np.nan_to_num(values.astype(np.float64)).clip(
            np.iinfo(dtype).min, np.iinfo(dtype).max
        )
    return values.astype(dtype, copy=False)


def _reader(function, sources, dtype):
    own = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    marked = {k: each.annotation for k, each in enumerate(own) if each.annotation is not each.empty}
    return lambda wave: [each.read(wave, marked.get(k, dtype)) for k, each in enumerate(sources)]


def compile_vector(name, operands, modifiers):
    """A function from a wave to pairs of a destination and its new values. It writes nothing."""
    verb, to, of = re.fullmatch(r"v_(\w+?)_([fiub]\d\d)(?:_([fiub]\d\d|ubyte\d))?", name).groups()
    target, *sources = operands
    if verb.startswith("fma_mix"):
        return _mixed(verb, target, sources, modifiers)
    assert not modifiers or (name, *modifiers) == ("v_sub_nc_u32", "clamp"), (name, modifiers)
    if verb.startswith("cmp"):
        return _comparison(verb, _dtype(to), operands)
    if special := _irregular(verb, _dtype(to), of or "", operands):
        return special
    function = (lambda a, b: np.maximum(a, b) - b) if modifiers else OPERATIONS[verb]
    read = _reader(function, [*sources, target] if verb == "fmac" else sources, _dtype(of or to))

    def run(wave):
        values = read(wave)
        if of == "u24":
            values[:2] = [x & 0xFFFFFF for x in values[:2]]
        return [(target, _converted(function(*values), _dtype(to)))]

    return run


def _comparison(verb, dtype, operands):
    form, test = verb.split("_")
    negated, target = test not in COMPARISONS, operands[0]  # such as "ngt", which NaN passes
    function = COMPARISONS[test[1:] if negated else test]
    read = _reader(function, operands[-2:], dtype)
    target = Scalar(EXEC) if form == "cmpx" else target
    return lambda wave: [(target, function(*read(wave)) ^ negated)]


def _irregular(verb, dtype, of, operands):
    """Those that read a mask, write a scalar, or have two results. None for any other."""
    target, *rest = operands
    if verb == "cndmask":
        no, yes, mask = [*rest, Scalar(VCC)][:3]
        return lambda w: [(target, np.where(mask.truths(w), yes.read(w, U32), no.read(w, U32)))]
    if verb == "readfirstlane":
        return lambda wave: [(target, int(rest[0].read(wave, U32)[wave.active.argmax()]))]
    if verb == "div_scale":
        return lambda wave: [(target, rest[1].read(wave, dtype)), (rest[0], 0)]
    if of.startswith("ubyte"):
        shift = 8 * int(of[-1])
        return lambda wave: [(target, (rest[0].read(wave, U32) >> shift & 255).astype(dtype))]
    if verb == "mad" and dtype == U64:
        read = _reader(multiply_wide, rest[1:], U32)
        return lambda wave: [(target, multiply_wide(*read(wave)))]
    if verb.endswith(("_co", "_co_ci")):
        carry_out, a, b, *carry_in = rest

        def run(wave):
            terms = (each.read(wave, U32).astype(np.int64) for each in (a, b))
            total = CARRYING[verb.split("_")[0]](
                *terms, carry_in[0].truths(wave) if carry_in else 0
            )
            return [(target, total.astype(U32)), (carry_out, total >> 32 != 0)]

        return run
    return None


def _mixed(verb, target, sources, modifiers):
    """A multiply-add in float32, whose sources and result may each be half of a register."""
    upper, is_half = (modifiers.get(name, [0] * 3) for name in ("op_sel", "op_sel_hi"))

    def value(wave, k):
        source = sources[k]
        word = (source.inner if isinstance(source, Signed) else source).read(wave, U32)
        half = (word >> 16 * upper[k]).astype(np.uint16).view(np.float16)
        number = half.astype(np.float32) if is_half[k] else word.view(np.float32)
        return source.applied_to(number) if isinstance(source, Signed) else number

    def run(wave):
        result = fma(*(value(wave, k) for k in range(3))).astype(np.float32)
        if verb == "fma_mix":
            return [(target, result)]
        halves = target.bytes(wave).view(np.float16)
        halves[:, int(verb == "fma_mixhi")] = result
        return [(target, halves)]

    return run
