"""float64 products on an int8 unit, by Ozaki's splitting.

Each row of `a` and each column of `b` is scaled by a power of two to integers below 2⁶², which are cut into
eight digits. The 36 digit products that reach the leading 64 bits are exact, and are summed as integers.
"""

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops._float_bits import SIGN, FloatParts, put_together, take_apart, with_specials
from tpuapps.ops._limbs import diagonal_sums, int8_digits, sum_of_products

_DIGITS = 8
_FIXED_BITS = 62
PASSES = _DIGITS * (_DIGITS + 1) // 2 + 2


def _scaled_digits(parts: FloatParts, axis: int) -> tuple[Array, Array]:
    """The digits of each value, and the exponent of their unit."""
    top = core.max(parts.exponent, axis=axis, keepdims=True)
    spare = _FIXED_BITS - parts.mantissa_bits
    magnitude = (parts.mantissa << spare) >> core.minimum(top - parts.exponent, _FIXED_BITS)
    fixed = core.where(parts.is_negative, -magnitude, magnitude)
    return int8_digits(fixed, _DIGITS), top - (parts.offset + spare)


def _signs(parts: FloatParts) -> tuple[Array, Array]:
    """The signs of the infinite values, and of all values, as int8."""
    sign = core.where(parts.is_negative, np.int8(-1), np.int8(1))
    return core.where(parts.is_infinite, sign, 0), core.where(
        parts.is_infinite | (parts.mantissa != 0), sign, 0
    )


def _with_infinities(bits: Array, a: FloatParts, b: FloatParts) -> Array:
    """Put infinities and NaN where IEEE arithmetic does.

    A sum with non-finite factors is infinite only if each of them gives an infinity of the same sign.
    """
    balance = sum_of_products(core.stack(_signs(a)), core.stack(_signs(b)[::-1]))
    in_row = core.sum(a.is_infinite | a.is_nan, axis=-1, dtype=np.int32, keepdims=True)
    in_column = core.sum(b.is_infinite | b.is_nan, axis=-2, dtype=np.int32, keepdims=True)
    factors = in_row + in_column
    return with_specials(bits, (factors > 0) & (balance != -factors), (factors > 0) & (balance != factors))


def float64_product(a: Array, b: Array) -> Array:
    """The bits of `a @ b`, from the bits of float64 matrices or stacks."""
    left, right = take_apart(a), take_apart(b)
    (rows, row_exponent), (columns, column_exponent) = _scaled_digits(left, -1), _scaled_digits(right, -2)
    lowest = _DIGITS - 1
    sums = [s.astype(np.int64) for s in diagonal_sums(rows, columns, range(lowest, lowest + _DIGITS))]
    low, high = (s[0] + (s[1] << 8) + (s[2] << 16) + (s[3] << 24) for s in (sums[:4], sums[4:]))
    bits = put_together(high, low, 32, row_exponent + column_exponent + 8 * lowest)
    return _with_infinities(bits, left, right)


def complex128_product(a: Array, b: Array) -> Array:
    """The same for complex values, whose parts are on a last axis: one real product of twice the sizes."""
    *stack, inner, columns, _ = b.shape
    turned = core.stack([b[..., 1] ^ SIGN, b[..., 0]], -1)
    right = core.stack([b, turned], -3).reshape(*stack, 2 * inner, 2 * columns)
    product = float64_product(a.reshape(*a.shape[:-2], 2 * inner), right)
    return product.reshape(*product.shape[:-1], columns, 2)
