"""float64 products on an int8 unit, by Ozaki's splitting.

Each row of `a` and each column of `b` is scaled by a power of two to integers of seven or eight digits. The
28 or 36 products of leading digits are exact, and are summed as integers. An element whose terms are all
far below that scale has lost too many digits, and is summed again, term by term.
"""

import math

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.float_bits import SIGN, FloatParts, put_together, take_apart, with_specials
from tpuapps.ops.matmul.limbs import diagonal_sums, int8_digits, sum_of_products
from tpuapps.runtime import current_target

# In longer sums, the rounding of a plain float64 product outweighs the eighth digit.
_LONGEST_WITH_EIGHT_DIGITS = 1024
# An element is summed again if its mean term is below this share of max|row| · max|column|.
_LEAST_MEAN_TERM = 2.0**-14
_FAINTEST_BITS = 60  # a product of two such magnitudes is still a normal float32


def _digit_count(inner: int) -> int:
    return 8 if inner <= _LONGEST_WITH_EIGHT_DIGITS else 7


def passes(inner: int) -> int:
    """How many int8 products make one float64 product."""
    return math.comb(_digit_count(inner) + 1, 2)


def _scaled_digits(parts: FloatParts, count: int, axis: int) -> tuple[Array, Array]:
    """The digits of each value, and the exponent of their unit."""
    top = core.max(parts.exponent, axis=axis, keepdims=True)
    bits = 8 * count - 2
    spare = bits - parts.mantissa_bits
    magnitude = (parts.mantissa << spare) >> core.minimum(top - parts.exponent, bits)
    fixed = core.where(parts.is_negative, -magnitude, magnitude)
    return int8_digits(fixed, count, falling=axis == -2), top - (parts.offset + spare)


def _in_base_256(sums: list[Array]) -> Array:
    return sum((term << (8 * place) for place, term in enumerate(sums[1:], 1)), sums[0])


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


def _magnitudes(parts: FloatParts, axis: int) -> tuple[Array, Array]:
    """Each magnitude over the largest along `axis`, as a power of two, and how many are not zero."""
    depth = core.minimum(core.max(parts.exponent, axis=axis, keepdims=True) - parts.exponent, _FAINTEST_BITS)
    is_present = parts.mantissa != 0
    powers = core.bitcast(core.where(is_present, (127 - depth) << 23, 0), np.float32)
    return powers.astype("bfloat16"), core.sum(is_present, axis=axis, dtype=np.int32, keepdims=True)


def _drowned(a: FloatParts, b: FloatParts) -> Array:
    """Which elements of the product have terms, but only ones that the digits hold poorly."""
    (rows, in_row), (columns, in_column) = _magnitudes(a, -1), _magnitudes(b, -2)
    total = core.matmul(rows, columns, dtype=np.float32)
    return (total > 0) & (total < core.minimum(in_row, in_column).astype(np.float32) * _LEAST_MEAN_TERM)


def _sums_of_terms(a: FloatParts, b: FloatParts) -> Array:
    """The bits of the sum of a · b along the last axis, with 61 bits of the largest term."""
    (a_high, a_low), (b_high, b_low) = ((x.mantissa >> 26, x.mantissa & (2**26 - 1)) for x in (a, b))
    size = ((a_high * b_high) << 7) + ((a_high * b_low + a_low * b_high) >> 19) + ((a_low * b_low) >> 45)
    exponent = core.where(size == 0, 0, a.exponent + b.exponent)
    top = core.max(exponent, axis=-1, keepdims=True)
    size = size >> core.minimum(top - exponent, 62)
    terms = core.where(a.is_negative != b.is_negative, -size, size)
    high, low = (core.sum(half, axis=-1, keepdims=True) for half in (terms >> 31, terms & (2**31 - 1)))
    return put_together(high, low, 31, top + (45 - a.offset - b.offset))


def _columns(b: Array, places: Array) -> Array:
    """These columns of `b`, as rows. A TPU would gather value by value, so it picks them by products."""
    if current_target().has_fast_gather:
        return core.swapaxes(core.gather_along_axis(b, places[..., None, :]), -1, -2)
    chosen = (core.iota(b.shape[-1]) == places[..., None]).astype(np.int8)
    digits = int8_digits(core.swapaxes(b, -1, -2), 8, falling=False)
    return _in_base_256([sum_of_products(chosen[None], one[None]).astype(np.int64) for one in digits])


def _summed_again(bits: Array, pending: Array, a: Array, b: Array) -> Array:
    """Each trip mends one pending element of every row. Ordinary matrices need none."""
    if bits.shape[-2] < bits.shape[-1]:  # shorter rows take fewer trips
        turned = (core.swapaxes(x, -1, -2) for x in (bits, pending, b, a))
        return core.swapaxes(_summed_again(*turned), -1, -2)

    def mend(state: tuple[Array, Array]) -> tuple[Array, Array]:
        bits, pending = state
        first = core.argmax(pending, -1)
        chosen = pending & (core.iota(bits.shape[-1]) == first[..., None])
        columns = _columns(b, first)
        return core.where(chosen, _sums_of_terms(take_apart(a), take_apart(columns)), bits), pending & ~chosen

    return core.while_loop(lambda state: core.any(state[1]), mend, (bits, pending))[0]


def float64_product(a: Array, b: Array, is_finite: bool, is_normwise: bool) -> Array:
    """The bits of `a @ b`, from the bits of float64 matrices or stacks."""
    left, right, count = take_apart(a), take_apart(b), _digit_count(a.shape[-1])
    rows, row_exponent = _scaled_digits(left, count, -1)
    columns, column_exponent = _scaled_digits(right, count, -2)
    diagonals = range(count - 1, 2 * count - 1)
    # Behind the barrier, the emulated 64-bit work is one pass, and not part of a product's inner loop.
    sums = [s.astype(np.int64) for s in core.barrier(*diagonal_sums(rows, columns, diagonals))]
    exponent = row_exponent + column_exponent + 8 * diagonals.start
    bits = put_together(_in_base_256(sums[4:]), _in_base_256(sums[:4]), 32, exponent)
    if not is_normwise:
        bits = _summed_again(bits, _drowned(left, right), a, b)
    return bits if is_finite else _with_infinities(bits, left, right)


def complex128_product(a: Array, b: Array, is_finite: bool, is_normwise: bool) -> Array:
    """The same for complex values, whose parts are on a last axis: one real product of twice the sizes."""
    *stack, inner, columns, _ = b.shape
    turned = core.stack([b[..., 1] ^ SIGN, b[..., 0]], -1)
    right = core.stack([b, turned], -3).reshape(*stack, 2 * inner, 2 * columns)
    product = float64_product(a.reshape(*a.shape[:-2], 2 * inner), right, is_finite, is_normwise)
    return product.reshape(*product.shape[:-1], columns, 2)
