"""The element types that tensors and state can have."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

FLOAT64: DType = np.dtype(np.float64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INT64: DType = np.dtype(np.int64)
INT32: DType = np.dtype(np.int32)
INT16: DType = np.dtype(np.int16)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)

FLOATS = (FLOAT32, FLOAT64, FLOAT16, BFLOAT16)
INDICES = (INT64, INT32)

# 16-bit floats travel as their bits: NVIDIA and PoCL 3 have no cl_khr_fp16.
C_TYPES = {
    FLOAT64: "double",
    FLOAT32: "float",
    FLOAT16: "ushort",
    BFLOAT16: "ushort",
    INT64: "long",
    INT32: "int",
    INT16: "short",
    INT8: "char",
    UINT8: "uchar",
}


def arithmetic(*stored: DType) -> DType:
    """The type in which to compute on values stored as these."""
    return FLOAT64 if FLOAT64 in stored else FLOAT32
