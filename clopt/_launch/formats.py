"""Storage formats: how a value that kernels compute on is kept in memory.

Each is a declaration here and a template in kernels/storage. None knows any optimizer.
"""

from dataclasses import dataclass

from clopt._dtypes import BFLOAT16, FLOAT16, INT8, INT16, UINT8, DType

BLOCK = 32  # consecutive elements, in the weight's memory order, that share a scale


@dataclass(frozen=True)
class Plane:
    """One array of a stored value. Checkpoints call it by the value's name and this suffix."""

    dtype: DType
    suffix: str = ""
    per: int = 1  # elements for each entry


@dataclass(frozen=True)
class Format:
    name: str  # of its template
    planes: tuple[Plane, ...]
    random: bool = False  # it stores by stochastic rounding
    unsigned: bool = False  # it holds a square, which is never negative

    @property
    def dtype(self) -> DType:
        return self.planes[0].dtype

    @property
    def block(self) -> int:
        return max(plane.per for plane in self.planes)


def plain(dtype: DType) -> Format:
    return Format("plain", (Plane(dtype),))


def stochastic(dtype: DType) -> Format:
    return Format("stochastic", (Plane(dtype),), random=True)


def split(dtype: DType, bits: int) -> Format:
    residual = Plane(INT16 if bits == 32 else INT8, "_residual")
    return Format("split", (Plane(dtype), residual), random=bits < 32)


def for_weight(dtype: DType, master_bits: int, stochastic_rounding: bool) -> Format:
    if dtype.itemsize > 2:
        return plain(dtype)
    if master_bits > 16:
        return split(dtype, master_bits)
    return stochastic(dtype) if stochastic_rounding else plain(dtype)


_SCALE = Plane(BFLOAT16, "_scale", BLOCK)

# For each state_dtype, the formats of a first and of a second moment.
MOMENTS = {
    "bfloat16": (stochastic(BFLOAT16), stochastic(BFLOAT16)),
    "float16": (
        Format("float16", (Plane(FLOAT16), _SCALE), random=True),
        Format("float16", (Plane(FLOAT16), _SCALE), random=True, unsigned=True),
    ),
    "int8": (
        Format("int8", (Plane(INT8), _SCALE), random=True),
        Format("int8", (Plane(UINT8), _SCALE), random=True, unsigned=True),
    ),
}
