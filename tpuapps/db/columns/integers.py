"""Exact integers of any size, as terms with known bounds.

The bounds choose the narrowest arithmetic that cannot wrap: 32 bits, 64 bits, or several limbs. So most
overflow checks are settled before a program is built.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tpuapps.db.columns import terms
from tpuapps.db.columns.terms import INT32, INT64, Term, where

# Seven products of two limbs, or 2³³ limbs, add up within 64 bits.
LIMB_BITS = 30
LIMB_MASK = (1 << LIMB_BITS) - 1
_LARGEST_DIVISOR = 10**9


def bits_for(low: int, high: int) -> int:
    """The bits of a signed integer with this range."""
    return max(low, ~low, high, ~high).bit_length() + 1


def dtype_for(low: int, high: int) -> np.dtype:
    return INT32 if bits_for(low, high) <= 32 else INT64


def limbs_for(low: int, high: int) -> int:
    return -(-bits_for(low, high) // LIMB_BITS)


@dataclass(frozen=True, eq=False)
class Integers:
    """One word, or past 64 bits int64 limbs, the least significant first and the last with the sign.

    A row that is null or filtered out may hold anything, also beyond the bounds.
    """

    words: tuple[Term, ...]
    low: int
    high: int

    @staticmethod
    def of(value: Integers | int) -> Integers:
        """A number as a parameter of the program."""
        if isinstance(value, Integers):
            return value
        if bits_for(value, value) <= 64:
            return Integers((terms.parameter(value, dtype_for(value, value)),), value, value)
        *lower, top = (value >> LIMB_BITS * place for place in range(limbs_for(value, value)))
        limbs = [*(limb & LIMB_MASK for limb in lower), top]
        return Integers(tuple(terms.parameter(limb, INT64) for limb in limbs), value, value)

    @staticmethod
    def from_limbs(limbs: Sequence[Term], low: int, high: int) -> Integers:
        """Σ limbs[i] · 2^(30 i), for int64 limbs of any size and sign."""
        count = 1 if bits_for(low, high) <= 64 else limbs_for(low, high)
        words, rest = [], list(limbs)
        for _ in range(count - 1):
            first, *rest = rest
            words.append(first & LIMB_MASK)
            rest = [rest[0] + (first >> LIMB_BITS), *rest[1:]] if rest else [first >> LIMB_BITS]
        # The top word fits, so it is right even if the terms of its sum wrap.
        top = functools.reduce(lambda upper, lower: (upper << LIMB_BITS) + lower, reversed(rest))
        return Integers((*words, top), low, high)

    @property
    def is_wide(self) -> bool:
        return len(self.words) > 1

    @property
    def term(self) -> Term:
        """The one word, in at least 32 bits."""
        (word,) = self.words
        return word if word.dtype.itemsize >= 4 else word.astype(INT32)

    def limbs(self, count: int = 0) -> list[Term]:
        """At least `count` limbs, and at least as many as the bounds need."""
        limbs = [word.astype(INT64) for word in self.words]
        while len(limbs) < max(count, limbs_for(self.low, self.high)):
            limbs[-1:] = limbs[-1] & LIMB_MASK, limbs[-1] >> LIMB_BITS
        return limbs

    def words_for(self, low: int, high: int) -> list[Term]:
        """The words that integers with these bounds have. Values beyond them are spoilt."""
        fitted = self.within(low, high)
        if bits_for(low, high) > 64:
            return fitted.limbs(limbs_for(low, high))
        return [fitted.words[0].astype(dtype_for(low, high))]

    def within(self, low: int, high: int) -> Integers:
        """The same values, where the caller knows or checks that they have these bounds."""
        low, high = min(max(self.low, low), high), max(min(self.high, high), low)
        if self.is_wide and (bits_for(low, high) <= 64 or limbs_for(low, high) < len(self.words)):
            return Integers.from_limbs(self.words, low, high)
        return Integers(self.words, low, high)

    def is_outside(self, low: int, high: int) -> Term | None:
        """Which values are below `low` or above `high`, or None if none can be."""
        below, above = self < low if self.low < low else None, self > high if self.high > high else None
        return below if above is None else above if below is None else below | above

    def map(self, function: Callable[[Term], Term]) -> Integers:
        """Other rows of the same values."""
        return Integers(tuple(map(function, self.words)), self.low, self.high)

    def _narrow(self, other: Integers, low: int = 0, high: int = 0) -> tuple[Term, Term] | None:
        """Both as one word of a dtype that also holds this range, if there is one."""
        bits = bits_for(min(self.low, other.low, low), max(self.high, other.high, high))
        if bits > 64:
            return None
        dtype = INT32 if bits <= 32 else INT64
        return self.words[0].astype(dtype), other.words[0].astype(dtype)

    def _limb_pairs(self, other: Integers) -> list[tuple[Term, Term]]:
        count = limbs_for(min(self.low, other.low), max(self.high, other.high))
        return list(zip(self.limbs(count), other.limbs(count), strict=True))

    def _limbwise(
        self, other: Integers, merge: Callable[[Term, Term], Term], low: int, high: int
    ) -> Integers:
        if pair := self._narrow(other, low, high):
            return Integers((merge(*pair),), low, high)
        return Integers.from_limbs([merge(*pair) for pair in self._limb_pairs(other)], low, high)

    def __add__(self, other: Integers | int) -> Integers:
        other = Integers.of(other)
        return self._limbwise(other, Term.__add__, self.low + other.low, self.high + other.high)

    def __sub__(self, other: Integers | int) -> Integers:
        other = Integers.of(other)
        return self._limbwise(other, Term.__sub__, self.low - other.high, self.high - other.low)

    def __neg__(self) -> Integers:
        return Integers.of(0) - self

    def __abs__(self) -> Integers:
        if self.low >= 0:
            return self
        return choose(self < 0, -self, self).within(0, max(-self.low, self.high))

    def __mul__(self, other: Integers | int) -> Integers:
        other = Integers.of(other)
        corners = [one * two for one in (self.low, self.high) for two in (other.low, other.high)]
        low, high = min(corners), max(corners)
        if pair := self._narrow(other, low, high):
            return Integers((pair[0] * pair[1],), low, high)
        sums: dict[int, Term] = {}
        theirs = other.limbs()
        for place, one in enumerate(self.limbs()):
            for at, two in enumerate(theirs, start=place):
                sums[at] = sums[at] + one * two if at in sums else one * two
        return Integers.from_limbs(list(sums.values()), low, high)

    def __floordiv__(self, divisor: int) -> Integers:
        """By a positive number that is built into the program: at most 10⁹, or a power of ten."""
        low, high = self.low // divisor, self.high // divisor
        if divisor > _LARGEST_DIVISOR:
            assert divisor % _LARGEST_DIVISOR == 0
            return self // _LARGEST_DIVISOR // (divisor // _LARGEST_DIVISOR)
        if not self.is_wide:
            return Integers((self.term // divisor,), low, high)
        quotients: list[Term] = []
        rest = terms.constant(0, INT64)
        for limb in reversed(self.words):
            rest = (rest << LIMB_BITS) + limb
            quotients.insert(0, rest // divisor)
            rest = rest - quotients[0] * divisor
        return Integers.from_limbs(quotients, low, high)

    def equals(self, other: Integers | int) -> Term:
        other = Integers.of(other)
        pairs = [pair] if (pair := self._narrow(other)) else self._limb_pairs(other)
        return functools.reduce(Term.__and__, [one.equals(two) for one, two in pairs])

    def __lt__(self, other: Integers | int) -> Term:
        other = Integers.of(other)
        (one, two), *higher = [pair] if (pair := self._narrow(other)) else self._limb_pairs(other)
        is_less = one < two
        for one, two in higher:
            is_less = (one < two) | (one.equals(two) & is_less)
        return is_less

    def __gt__(self, other: Integers | int) -> Term:
        return Integers.of(other) < self

    def __le__(self, other: Integers | int) -> Term:
        return ~(self > other)

    def __ge__(self, other: Integers | int) -> Term:
        return ~(self < other)

    def to_float(self) -> Term:
        """As float64: the nearest for one word, and within a few units in the last place for more."""
        limbs = [word.astype(np.float64) for word in reversed(self.words)]
        return functools.reduce(lambda upper, lower: upper * float(1 << LIMB_BITS) + lower, limbs)


def choose(condition: Term, yes: Integers | int, no: Integers | int) -> Integers:
    yes, no = Integers.of(yes), Integers.of(no)
    low, high = min(yes.low, no.low), max(yes.high, no.high)
    pairs = [pair] if (pair := yes._narrow(no)) else yes._limb_pairs(no)
    return Integers(tuple(where(condition, *pair) for pair in pairs), low, high)
