"""Several totals in one scatter. A CPU scatters a value at a time, and a short row of them nearly as fast.

So small sums share the bits of a word, and up to four words are the columns of one matrix.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.columns import terms
from tpuapps.db.columns.integers import bits_for
from tpuapps.db.columns.terms import INT64, Term, where
from tpuapps.ops.segments import totals, windows

_FLOAT_BITS, _WORD_BITS = 53, 63
_MOST_COLUMNS = 4


class Channel(NamedTuple):
    values: Term
    valid: Term | None
    how: str
    dtype: np.dtype
    bounds: tuple[int, int] | None

    @property
    def bits(self) -> int:
        """Of a sum that is not negative. Any other total needs a word of its own."""
        return self.bounds[1].bit_length() if self.bounds and self.bounds[0] >= 0 else _WORD_BITS + 1


Word = list[Channel]  # the first has the lowest bits


@dataclass(frozen=True)
class Bundle:
    """Beside other words, a minimum is the maximum of `~values`."""

    words: Sequence[Word]
    how: str
    dtype: np.dtype
    strategy: str

    @property
    def _identity(self) -> float:
        return totals.identity(self.how.split()[0], self.dtype)

    @property
    def _width(self) -> int:
        """XLA makes vectors only of a power of two."""
        return 1 << (len(self.words) - 1).bit_length()

    def initial(self, count: int) -> Term:
        shape = (count, self._width) if self._width > 1 else (count,)
        return Term(core.broadcast_to, (terms.constant(self._identity, self.dtype),), self.dtype, (shape,))

    def rows(self, slots: Term) -> tuple[Term, Term]:
        """The slots, and the values to merge into them."""
        if self.words == [[first := self.words[0][0]]]:
            return slots if first.valid is None else where(first.valid, slots, -1), first.values
        columns = [self._joined(word) for word in self.words]
        return slots, columns[0] if self._width == 1 else terms.apply(
            _side_by_side, *columns, options=(self._width,)
        )

    def _joined(self, word: Word) -> Term:
        parts, shift = [], 0
        for one in word:
            values = one.values.astype(INT64) << shift if len(word) > 1 else one.values.astype(self.dtype)
            values = values if one.how == self.how else ~values
            parts.append(values if one.valid is None else where(one.valid, values, self._identity))
            shift += one.bits
        return functools.reduce(operator.add, parts).astype(self.dtype)

    def merged(self, state: Term, slots: Term, values: Term) -> Term:
        return Term(totals.merge_into, (state, slots, values), self.dtype, (self.how, self.strategy))

    def results(self, total: Term) -> dict[Channel, Term]:
        found = {}
        for place, word in enumerate(self.words):
            rest = total if self._width == 1 else terms.apply(_column, total, options=(place,))
            for one in word[:-1]:
                found[one] = (rest.astype(INT64) & ((1 << one.bits) - 1)).astype(one.dtype)
                rest = rest.astype(INT64) >> one.bits
            found[word[-1]] = (rest if word[-1].how == self.how else ~rest).astype(word[-1].dtype)
        return found


def bundled(strategies: Mapping[Channel, str], *, shares_words: bool, is_wide: bool) -> list[Bundle]:
    scattered = [one for one, strategy in strategies.items() if shares_words and strategy == "scatter"]
    has_floats = is_wide and any(one.how == "add" and one.dtype.kind == "f" for one in scattered)
    room = _FLOAT_BITS if has_floats else _WORD_BITS
    words: list[Word] = []
    for one in scattered:
        roomy = [word for word in words if sum(other.bits for other in word) + one.bits <= room]
        if roomy:
            roomy[0].append(one)
        else:
            words.append([one])
    alone = [[one] for one in strategies if one not in scattered]
    alike: dict[tuple[str, np.dtype], list[Word]] = {}
    for word in words:
        first = word[0]
        if is_wide and first.how == "add":
            is_float = first.dtype.kind == "f" or (
                has_floats and first.bounds and bits_for(*first.bounds) <= room + 1
            )
            alike.setdefault(("add", np.dtype(np.float64) if is_float else INT64), []).append(word)
        elif is_wide and first.how in ("min", "max") and first.dtype.kind == "i":
            alike.setdefault(("max", first.dtype), []).append(word)
        else:
            alone.append(word)
    bundles = []
    for kind, own in alike.items():
        for part in (own[start : start + _MOST_COLUMNS] for start in range(0, len(own), _MOST_COLUMNS)):
            if len(part) > 1:
                bundles.append(Bundle(part, *kind, "scatter"))
            else:
                alone += part
    return bundles + [
        Bundle([word], word[0].how, INT64 if len(word) > 1 else word[0].dtype, strategies[word[0]])
        for word in alone
    ]


def inputs_of(bundles: Sequence[Bundle], slots: Term, count: int) -> list[tuple[Term, Term]]:
    """The `rows` of each bundle. Those for the fused kernel share one sort, so a null becomes a zero."""
    channels = {place: one.words[0][0] for place, one in enumerate(bundles) if one.strategy == "fused"}
    inputs = [one.rows(slots) for one in bundles]
    if channels and count > windows.WINDOW:
        values = [
            one.values
            if one.valid is None
            else where(one.valid, one.values, terms.constant(0, one.values.dtype))
            for one in channels.values()
        ]
        slots, *values = terms.several(_ordered, (slots, *values), [x.dtype for x in (slots, *values)], count)
        for place, own in zip(channels, values, strict=True):
            inputs[place] = slots, own
    return inputs


def _ordered(slots: Array, *rest: Any) -> list[Array]:
    return windows.ordered(slots, rest[:-1], rest[-1])


def _side_by_side(*rest: Array) -> Array:
    """XLA's `stack` is half as fast."""
    matrix, *columns, width = rest
    matrix, places = matrix[..., None], core.iota(width)  # type: ignore[arg-type]
    for place, column in enumerate(columns, 1):
        matrix = core.where(places == place, column[..., None], matrix)
    return matrix


def _column(matrix: Array, place: int) -> Array:
    return matrix[:, place]
