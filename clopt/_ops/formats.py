"""Storage formats: how a value that kernels compute on is kept in memory.

Each is a declaration here and a template in kernels/storage. None knows any optimizer.
"""

from dataclasses import dataclass

from clopt._dtypes import BFLOAT16, FLOAT16, FLOATS, INT8, INT16, INT32, UINT8, DType


@dataclass(frozen=True)
class Plane:
    """One array of a stored value. Checkpoints call it by the value's name and this suffix."""

    dtype: DType
    suffix: str = ""
    per: int = 1  # consecutive elements, in the weight's memory order, for each entry
    cast_from: DType | None = None  # Codes of this narrower type keep their meaning in it.


@dataclass(frozen=True)
class Format:
    name: str  # in checkpoints
    template: str
    planes: tuple[Plane, ...]
    random: bool = False  # it stores by stochastic rounding
    unsigned: bool = False  # it holds a square, which is never negative
    logarithmic: bool = False  # its levels span each block, from the smallest value to the largest
    ratio: bool = False  # it holds the value divided by the root of a second moment

    @property
    def dtype(self) -> DType:
        return self.planes[0].dtype

    @property
    def block(self) -> int:
        """How many elements have to be stored together."""
        return max(plane.per for plane in self.planes)

    @property
    def packed(self) -> bool:
        """Whether it packs several elements into one entry, and so loses the weight's shape."""
        return self.planes[0].per > 1

    @property
    def negative_scales(self) -> bool:
        """This tells it from the format of version 1 that has the same planes."""
        return self.logarithmic or self.ratio

    @property
    def bits(self) -> int:
        """The bits for each element, not counting the scales."""
        return 8 * self.dtype.itemsize // self.planes[0].per


def plain(dtype: DType) -> Format:
    return Format(dtype.name, "plain", (Plane(dtype),))


def stochastic(dtype: DType) -> Format:
    return Format(dtype.name, "stochastic", (Plane(dtype),), random=True)


def for_weight(dtype: DType, master_bits: int, stochastic_rounding: bool) -> Format:
    if dtype.itemsize == 2 and master_bits > 16:
        residual = Plane(INT16 if master_bits == 32 else INT8, "_residual")
        return Format(dtype.name, "split", (Plane(dtype), residual), random=master_bits < 32)
    return stochastic(dtype) if dtype.itemsize == 2 and stochastic_rounding else plain(dtype)


BLOCK, NIBBLES = 32, 8  # the elements that share a scale, and the four-bit codes in a word

_SCALE = Plane(BFLOAT16, "_scale", per=BLOCK)
_NIBBLES = Plane(INT32, per=NIBBLES)

# For each state_dtype, the formats of a first and of a second moment.
MOMENTS = {
    "bfloat16": (stochastic(BFLOAT16), stochastic(BFLOAT16)),
    "float16": (
        Format("float16", "float16", (Plane(FLOAT16), _SCALE), random=True),
        Format("float16", "float16", (Plane(FLOAT16), _SCALE), random=True, unsigned=True),
    ),
    "int8": (
        Format("int8", "int8", (Plane(INT8), _SCALE), random=True),
        Format("uint8", "int8", (Plane(UINT8), _SCALE), random=True, unsigned=True),
    ),
    "int4": (
        Format("int4", "int4", (_NIBBLES, _SCALE), random=True),
        Format("log4", "log4", (_NIBBLES, _SCALE), random=True, unsigned=True, logarithmic=True),
    ),
}
RATIO = Format("ratio4", "int4", (_NIBBLES, _SCALE), random=True, ratio=True)
_UINT4 = Format("uint4", "uint4", (_NIBBLES, _SCALE), unsigned=True)  # only in old checkpoints

# int8's codes with a fraction, for a moment that needs more.
_SIXTEEN_BITS = (
    Format("int16", "int8", (Plane(INT16, cast_from=INT8), _SCALE), random=True),
    Format("uint16", "int8", (Plane(INT16, cast_from=UINT8), _SCALE), random=True, unsigned=True),
)


def for_moment(moment: int, state_dtype: str, least_bits: int) -> Format:
    choices = MOMENTS[state_dtype], MOMENTS["int8"], _SIXTEEN_BITS
    return next(pair[moment - 1] for pair in choices if pair[0].bits >= least_bits)


def for_saved_state(moment: int | None) -> list[Format]:
    """Every format in which such a state may have been saved."""
    pairs = *MOMENTS.values(), _SIXTEEN_BITS, (RATIO, _UINT4)
    narrow = [pair[moment - 1] for pair in pairs] if moment else []
    return [*narrow, *map(plain, FLOATS)]
