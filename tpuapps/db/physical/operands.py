"""What a measure reads of some rows, and the arithmetic that groups and frames have in common."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tpuapps import core
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers, bits_for
from tpuapps.db.columns.terms import INT32, Term, all_of, where
from tpuapps.db.columns.types import DOUBLE, Type
from tpuapps.db.functions.casts import to_floats
from tpuapps.db.functions.numeric import numbers
from tpuapps.db.logical.expressions import Expression
from tpuapps.db.logical.measures import KEEPING_NULLS, Measure, SortKey
from tpuapps.db.physical import keys

FLOAT64 = np.dtype(np.float64)
Values = Mapping[Expression, Column]


@dataclass(frozen=True)
class Operands:
    """Equal if their terms are the same, so that measures can share their work. `valid` rows count."""

    column: Column
    other: Column | None
    valid: Term | None

    def only_where(self, condition: Term) -> Self:
        return replace(self, valid=all_of(self.valid, condition))

    @property
    def counted(self) -> Column:
        """The column, null in the rows that do not count."""
        return self.column if self.valid is self.column.valid else replace(self.column, valid=self.valid)

    @property
    def columns(self) -> list[Column]:
        return [self.column] if self.other is None else [self.column, self.other]

    @property
    def floats(self) -> list[Term]:
        return [to_floats(column) for column in self.columns]


class Reader:
    """Gives the same terms for the same expressions."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self._valid: dict[tuple[Term | Column | None, ...], Term | None] = {}

    def operands(self, measure: Measure) -> Operands:
        column, other, by, condition = (
            None if one is None else self.values[one]
            for one in (measure.argument, measure.other, measure.by, measure.where)
        )
        column = column or _EVERY_ROW
        needed = (by,) if measure.function in KEEPING_NULLS else (column, other, by)
        flags = [one.valid for one in needed if one is not None and one.valid is not None]
        if (name := (*flags, condition)) not in self._valid:
            self._valid[name] = all_of(*flags, None if condition is None else condition.holds)
        return Operands(column, other, self._valid[name])

    def order(self, measure: Measure) -> list[Integers]:
        """With `by`, the wanted row comes first."""
        by = [SortKey(measure.by, measure.function == "last")] if measure.by else []
        return self.sort_keys([*by, *measure.order])

    def sort_keys(self, order: Sequence[SortKey]) -> list[Integers]:
        return [
            keys.sort_key(self.values[key.expression], descending=key.descending, nulls_first=key.nulls_first)
            for key in order
        ]

    def identity(self, measure: Measure) -> list[Integers]:
        """What `distinct` compares."""
        parts = dict.fromkeys(one for one in (measure.argument, *measure.beside) if one is not None)
        return [keys.group_key(self.values[one]) for one in parts]


_EVERY_ROW = Column.of_flags(terms.TRUE)


def is_last(measure: Measure) -> bool:
    return measure.function in ("last", "last_value") and measure.by is None


def quantile_ranks(count: Term, share: float) -> tuple[Term, Term]:
    """The ranks, from the least value, of a measure's "quantile" without and with `is_upper`."""
    place = (count - 1).astype(FLOAT64) * Column.constant(float(abs(share)), DOUBLE).floats
    down, up = (terms.apply(way, place).astype(INT32) for way in (core.floor, core.ceil))
    last = (count - 1).astype(INT32)
    return (down, up) if share >= 0 else (last - down, last - up)


def midpoint(low: Column, high: Column) -> Column:
    """The median of two values, as DuckDB rounds it."""
    if low.type.kind == "float":
        middle = low.floats * 0.5 + high.floats * 0.5
        return Column.of_floats(where(low.key().equals(high.key()), low.floats, middle))
    total = low.data + high.data
    return Column(
        low.type, numbers.truncated(total, 2) if low.type.is_number else numbers.floored(total + 1, 2)
    )


def difference(one: Column, other: Column, type_: Type, *, is_absolute: bool = False) -> Column:
    if type_.kind == "float":
        floats = one.floats - other.floats
        return Column.of_floats(abs(floats) if is_absolute else floats)
    return Column(type_, abs(one.data - other.data) if is_absolute else one.data - other.data)


def with_words(like: Column, words: list[Term]) -> Column:
    """The result of a bitwise function of the column's words, which has no more bits than they have."""
    top = 1 << bits_for(like.data.low, like.data.high) - 1
    return Column(like.type, Integers(tuple(words), -top if like.data.low < 0 else 0, top - 1))


def log2(count: Term) -> Term:
    return terms.apply(core.log, count.astype(FLOAT64)) * (1 / math.log(2))
