"""Element types. They are NumPy's, with bfloat16 added, and promote as in NumPy 2."""

from typing import Any

import ml_dtypes
import numpy as np

bfloat16: np.dtype = np.dtype(ml_dtypes.bfloat16)

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
_SUPPORTED = {dtype: dtype for dtype in (*map(np.dtype, _NAMES.split()), bfloat16)}

# The Python type that a weakly typed value of each kind promotes like.
WEAK_TYPES: dict[str, type] = {"i": int, "u": int, "f": float, "c": complex}


def as_dtype(dtype: Any) -> np.dtype:
    """The device dtype that `dtype` names, in native byte order."""
    given = np.dtype(dtype)
    supported = _SUPPORTED.get(given if given.isnative else given.newbyteorder("="))
    if supported is None:
        raise TypeError(
            f"Arrays hold booleans and numbers of up to 64 bits, not {given}. Convert the values with astype."
        )
    return supported


def kind(dtype: np.dtype) -> str:
    """NumPy's letter for the kind of `dtype`, with bfloat16 counted as floating."""
    return "f" if dtype == bfloat16 else dtype.kind
