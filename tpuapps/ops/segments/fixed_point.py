"""Float sums by segment that need neither a float64 unit nor a particular order of addition.

A first pass finds each segment's magnitude. A second cuts every value into integer words below that scale,
and sums those exactly. So the only error is one final rounding, and the truncation of each value some 30
bits below the last place of its segment's magnitude.
"""

from collections.abc import Callable

import numpy as np

from tpuapps import core
from tpuapps.core import Array, ceil_divide
from tpuapps.ops.float_bits import FloatParts, put_together, take_apart, with_specials
from tpuapps.ops.segments.adders import Adder

_WORD_BITS = 31
# A float32 spans this many exponents and leaves room for the sum of 2³⁰ rows.
_BAND = 224
_HEADROOM = 31
_SPECIAL_BANDS = 3  # +inf, −inf, NaN


def word_count(itemsize: int) -> int:
    return 3 if itemsize == 8 else 2


def band_count(itemsize: int) -> int:
    return ceil_divide(2047 if itemsize == 8 else 255, _BAND) + _SPECIAL_BANDS


def _exponent_bounds(parts: FloatParts, ids: Array, segments: int, adder: Adder) -> tuple[Array, Array]:
    """For each segment, an exponent that none of its values exceeds, and whether it has +inf, −inf and NaN.

    A matrix unit cannot take a maximum, but a sum of powers of two is at least as large as each of them.
    """
    bands = band_count(parts.mantissa.dtype.itemsize)
    finite = bands - _SPECIAL_BANDS
    band = parts.exponent // _BAND
    weight = core.bitcast((parts.exponent - band * _BAND + 1) << 23, np.float32)
    band = core.where(parts.is_infinite, parts.is_negative.astype(np.int32) + finite, band)
    band = core.where(parts.is_nan, finite + 2, band)
    slots = core.where(ids < 0, -1, ids + band * segments)
    sums = adder.add_powers_of_two(weight, slots, bands * segments).reshape(-1, bands, segments)

    exponents = (core.bitcast(sums[:, :finite], np.int32) >> 23) - 1 + core.iota(finite)[:, None] * _BAND
    return core.max(core.where(sums[:, :finite] > 0, exponents, 0), axis=1), sums[:, finite:] > 0


def _word(parts: FloatParts, shift: Array) -> Array:
    """The low 31 bits of ⌊mantissa · 2^shift⌋, with the value's sign."""
    raised = parts.mantissa.astype(np.int32) << core.clip(shift, 0, _WORD_BITS)
    lowered = (parts.mantissa >> core.clip(-shift, 0, parts.mantissa_bits)).astype(np.int32)
    word = core.where(shift >= 0, raised, lowered) & (2**_WORD_BITS - 1)
    return core.where(parts.is_negative, -word, word)


def float_sums(values: Array, ids: Array, segments: int, adder: Adder, skip_nan: bool) -> Array:
    """The sums of float32 or float64 values, or of their bits, as the bits of float64s."""
    parts = take_apart(values)
    top, specials = _exponent_bounds(parts, ids, segments, adder)
    # Scales go back to the rows through a bfloat16 product, which carries integers up to 256.
    step = ceil_divide(parts.exponents + _HEADROOM, 256)
    level = (top + (step - 1)) // step
    own_scales = adder.look_up(level, ids) * step
    bits = _rounded_sums(
        parts, own_scales, level * step, lambda word: adder.add_integers(word, ids, segments)
    )
    has_nan = specials[:, 2] & (not skip_nan)
    return with_specials(bits, specials[:, 0] | has_nan, specials[:, 1] | has_nan)


def add_bits(one: Array, other: Array) -> Array:
    """The sums of two arrays of float64s, all as their bits."""
    parts = take_apart(core.stack([one, other]))
    scales = core.max(parts.exponent, axis=0)
    bits = _rounded_sums(parts, scales, scales, lambda word: core.sum(word, axis=0))
    signs = ~parts.is_negative, parts.is_negative
    return with_specials(bits, *(core.any(parts.is_nan | (parts.is_infinite & own), axis=0) for own in signs))


def _rounded_sums(
    parts: FloatParts, own_scales: Array, scales: Array, add: Callable[[Array], Array]
) -> Array:
    """`add` sums a word of each value exactly. The scales are exponents: for each value, and for each sum."""
    words, below_scale = word_count(parts.mantissa.dtype.itemsize), own_scales - parts.exponent
    spare = words * _WORD_BITS - parts.mantissa_bits
    *lower, high = (add(_word(parts, (spare - index * _WORD_BITS) - below_scale)) for index in range(words))
    low = lower[0]
    if words == 3:
        high = high + (lower[1] >> _WORD_BITS)
        low = low + ((lower[1] & (2**_WORD_BITS - 1)) << _WORD_BITS)
    return put_together(high, low, (words - 1) * _WORD_BITS, scales - (parts.offset + spare))
