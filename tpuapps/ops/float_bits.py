"""Floats as integers.

A TPU's float64 has 49 bits and the range of float32, but its 64-bit integers are exact. So float64 values
travel to and from it as their bits, and kernels take them apart and put them together with integers.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.runtime import Target

SIGN = -(2**63)
INFINITY = 0x7FF << 52
NAN = 0xFFF << 51
_WINDOW = 62


def travels_as_bits(dtype: np.dtype, target: Target) -> bool:
    return not target.has_native_64_bit and dtype in (np.float64, np.complex128)


def to_bits(x: Any) -> Any:
    """The bits of float64 or complex128 values; the latter get a last axis of two. Bits stay as they are."""
    if not isinstance(x, Array):
        return (x[..., None] if x.dtype.kind == "c" else x).view(np.int64)
    parts = core.stack([core.real(x), core.imag(x)], -1) if x.dtype.kind == "c" else x
    return core.bitcast(parts, np.int64)


def from_bits(bits: Any, dtype: np.dtype) -> Any:
    """The inverse of `to_bits`."""
    if not isinstance(bits, Array):
        return np.ascontiguousarray(bits).view(dtype)[..., 0] if dtype.kind == "c" else bits.view(dtype)
    parts = core.bitcast(bits, np.float64)
    return core.complex(parts[..., 0], parts[..., 1]) if dtype.kind == "c" else parts


def as_values(x: Any, dtype: np.dtype) -> Any:
    """Values of `dtype` that may have travelled as their bits."""
    return from_bits(x, dtype) if dtype.kind in "fc" and x.dtype == np.int64 else x


def received(output: Array, dtype: np.dtype, on_device: bool) -> Any:
    """A kernel's output, which may be the bits of `dtype`, as an Array or a NumPy array."""
    return as_values(output if on_device else core.to_host(output), dtype)


def _as_integers(x: Array) -> tuple[Array, np.finfo]:
    """The bits of float32 or float64 values, and their format."""
    width = x.dtype.itemsize
    return core.bitcast(x, f"i{width}"), np.finfo(np.dtype(f"f{width}"))


@dataclass(frozen=True)
class FloatParts:
    """A finite value is ±mantissa · 2^(exponent − offset), with 1 ≤ exponent < exponents.

    Infinities and NaN have the mantissa of zero.
    """

    is_negative: Array
    is_infinite: Array
    is_nan: Array
    exponent: Array
    mantissa: Array
    mantissa_bits: int
    exponents: int
    offset: int


def take_apart(x: Array) -> FloatParts:
    """The fields of float32 or float64 values, or of their bits."""
    bits, form = _as_integers(x)
    special = 2**form.nexp - 1
    field = (bits >> form.nmant).astype(np.int32) & special
    fraction = bits & (2**form.nmant - 1)
    is_special = field == special
    mantissa = core.where(field > 0, fraction | 2**form.nmant, fraction)
    return FloatParts(
        is_negative=bits < 0,
        is_infinite=is_special & (fraction == 0),
        is_nan=is_special & (fraction != 0),
        exponent=core.where(is_special | (field == 0), 1, field),
        mantissa=core.where(is_special, 0, mantissa),
        mantissa_bits=form.nmant + 1,
        exponents=special,
        offset=special // 2 + form.nmant,
    )


def _bit_length(x: Array) -> Array:
    """Of integers in [1, 2⁶²), read from a float32's exponent and corrected where that rounded up."""
    upper = (x >> 31).astype(np.int32)
    half = core.where(upper > 0, upper, x.astype(np.int32))
    length = core.maximum((core.bitcast(half.astype(np.float32), np.int32) >> 23) - 126, 1)
    length = core.where((half >> (length - 1)) == 0, length - 1, length)
    return core.where(upper > 0, length + 31, length)


def put_together(high: Array, low: Array, low_bits: int, exponent: Array) -> Array:
    """The bits of the float64 nearest to (high · 2^low_bits + low) · 2^exponent.

    `high` and `low` are int64 of either sign, and low_bits ≤ 62. A subnormal result becomes zero.
    """
    is_negative = high + (low >> low_bits) < 0
    high, low = (core.where(is_negative, -part, part) for part in (high, low))
    high = high + (low >> low_bits)
    low = (low & (2**low_bits - 1)) << (_WINDOW - low_bits)

    is_short = high == 0
    high, low = core.where(is_short, low, high), core.where(is_short, 0, low)
    length = _bit_length(high)
    leading = (high << (_WINDOW - length)) | (low >> length)
    mantissa = (leading + 255 + ((leading >> 9) & 1)) >> 9  # 62 bits to 53, ties to even
    field = core.where(is_short, exponent - _WINDOW, exponent) + length + (low_bits + 1022)

    # The mantissa's leading bit, and its carry if it rounded up, add to the exponent field.
    magnitude = core.where(field >= 2047, INFINITY, ((field - 1).astype(np.int64) << 52) + mantissa)
    magnitude = core.where((high == 0) | (field <= 0), 0, magnitude)
    return core.where(is_negative, magnitude | SIGN, magnitude)


def with_specials(bits: Array, rises: Array, falls: Array) -> Array:
    """`bits`, but +inf where only `rises` holds, −inf where only `falls` does, and NaN where both do."""
    bits = core.where(rises, INFINITY, core.where(falls, INFINITY | SIGN, bits))
    return core.where(rises & falls, NAN, bits)


def flip_order(x: Array) -> Array:
    """Turn floats or their bits into integers of the same order, and such integers back into bits."""
    bits, _ = _as_integers(x)
    return core.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def is_nan(x: Array) -> Array:
    """Which float32 or float64 values, or their bits, are NaN."""
    return take_apart(x).is_nan
