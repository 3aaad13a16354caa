"""Division and rounding of exact integers, and float arithmetic that no compiler may rearrange."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.columns import terms
from tpuapps.db.columns.integers import LIMB_BITS, LIMB_MASK, Integers, bits_for, choose, dtype_for, limbs_for
from tpuapps.db.columns.terms import INT64, Term, apply, where


def floored(values: Integers, divisor: int) -> Integers:
    """`values // divisor`, for a power of ten or a unit of time, which is built into the program."""
    if divisor == 1:
        return values
    low, high = min(values.low, 0), max(values.high, divisor)
    if bits_for(low, high) <= 64:
        quotient = values.words[0].astype(dtype_for(low, high)) // divisor
        return Integers((quotient,), values.low // divisor, values.high // divisor)
    step = next(10**digits for digits in range(9, -1, -1) if divisor % 10**digits == 0)
    return values // divisor if divisor <= 10**9 else floored(values // step, divisor // step)


def remainder(values: Integers, divisor: int) -> Integers:
    """What `floored` leaves."""
    return (values - floored(values, divisor) * divisor).within(0, divisor - 1)


def _biased(values: Integers, divisor: int, if_negative: int, otherwise: int) -> Integers:
    if divisor == 1:
        return values
    bias = otherwise if values.low >= 0 else choose(values < 0, if_negative, otherwise)
    return floored(values + bias, divisor)


def truncated(values: Integers, divisor: int) -> Integers:
    return _biased(values, divisor, divisor - 1, 0)


def rounded(values: Integers, divisor: int) -> Integers:
    """The nearest quotient. Halves go away from zero."""
    return _biased(values, divisor, (divisor - 1) // 2, divisor // 2)


def rounded_to_even(values: Integers, divisor: int) -> Integers:
    return floored(values + remainder(floored(values, divisor), 2) + (divisor // 2 - 1), divisor)


def times(values: Integers, factor: int) -> Integers:
    return values if factor == 1 else values * factor


def divided(dividend: Integers, divisor: Integers) -> tuple[Integers, Integers]:
    """The quotient towards zero, and the remainder. A divisor of zero counts as one."""
    top, bottom = abs(dividend), abs(divisor)
    bottom = choose(bottom.equals(0), 1, bottom)
    most = max(top.high, bottom.high)
    if bits_for(0, most) <= 64:
        above, below = top.words_for(0, most)[0], bottom.words_for(0, most)[0]
        whole = above // below
        quotient, rest = Integers((whole,), 0, top.high), Integers((above - whole * below,), 0, most)
    elif bits_for(0, bottom.high) <= 64 - LIMB_BITS:
        below, left = bottom.words[0].astype(INT64), terms.constant(0, INT64)
        limbs: list[Term] = []
        for limb in reversed(top.limbs()):
            left = (left << LIMB_BITS) + limb
            limbs.insert(0, left // below)
            left = left - limbs[0] * below
        quotient, rest = Integers.from_limbs(limbs, 0, top.high), Integers((left,), 0, bottom.high)
    else:
        count = limbs_for(0, most)
        limbs = terms.several(_long_division, [*top.limbs(count), *bottom.limbs(count)], [INT64] * 2 * count)
        quotient, rest = (Integers.from_limbs(part, 0, most) for part in (limbs[:count], limbs[count:]))
    quotient, rest = quotient.within(0, top.high), rest.within(0, min(top.high, bottom.high - 1))
    if dividend.low < 0 or divisor.low < 0:
        quotient = choose((dividend < 0) ^ (divisor < 0), -quotient, quotient)
    return quotient, choose(dividend < 0, -rest, rest) if dividend.low < 0 else rest


def _long_division(*limbs: Array) -> list[Array]:
    """At each trip one bit of the dividend moves up into the remainder, and the quotient follows it."""
    count, shape = len(limbs) // 2, np.broadcast_shapes(*(limb.shape for limb in limbs))

    def step(_: Array, register: list[Array]) -> list[Array]:
        carries: list[Any] = [0, *(limb >> LIMB_BITS - 1 for limb in register[:-1])]
        register = [(limb << 1) & LIMB_MASK | carry for limb, carry in zip(register, carries, strict=True)]
        borrow: Any = 0
        differences = []
        for own, taken in zip(register[count:], limbs[count:], strict=True):
            difference = own - taken + borrow
            borrow = difference >> LIMB_BITS
            differences.append(difference & LIMB_MASK)
        rest = [core.where(borrow < 0, *pair) for pair in zip(register[count:], differences, strict=True)]
        return [register[0] + borrow + 1, *register[1:count], *rest]

    start = [*(core.broadcast_to(limb, shape) for limb in limbs[:count]), *[core.zeros(shape, INT64)] * count]
    return core.fori_loop(0, count * LIMB_BITS, step, start)


def is_nan(numbers: Term) -> Term:
    return apply(core.isnan, numbers, dtype=bool)


def quotient(dividend: Term, divisor: Term) -> Term:
    """Rounded once. Without the choices, XLA would multiply by a reciprocal or merge two divisions."""
    return where(is_nan(divisor), divisor, dividend) / where(is_nan(dividend), dividend, divisor)


def product(one: Term, other: Term) -> Term:
    """Rounded. Without the choice, XLA would fuse it with an addition, and 0.1 · 10 − 1 would not be 0."""
    return where(is_nan(one), one, one * other)


def product_error(one: Term, other: Term) -> Term:
    """What rounding takes from a product of doubles, by Dekker's products of their halves."""
    a, c = ((x.bitcast(INT64) + (1 << 26) & -(1 << 27)).bitcast(np.float64) for x in (one, other))
    b, d = one - a, other - c
    return a * c - product(one, other) + a * d + b * c + b * d


def toward_zero(numbers: Term) -> Term:
    return where(numbers < 0, apply(core.ceil, numbers), apply(core.floor, numbers))


def half_away(numbers: Term) -> Term:
    """The nearest whole floats. Halves go away from zero."""
    whole = toward_zero(numbers)
    return where(abs(numbers - whole) >= 0.5, whole + apply(core.sign, numbers), whole)
