"""The one column type: integers on a device, what they mean, and which of them are not null."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tpuapps.db.columns import dictionaries, terms
from tpuapps.db.columns.dictionaries import Dictionary
from tpuapps.db.columns.integers import Integers
from tpuapps.db.columns.statistics import Statistics
from tpuapps.db.columns.terms import FALSE, Term, all_of, where
from tpuapps.db.columns.types import BOOLEAN, Type

Error = type[BaseException]


class Fault(NamedTuple):
    """Rows that have no answer. If the query keeps one of them, it raises `error(message)`."""

    rows: Term
    message: str
    error: Error = ValueError


@dataclass(frozen=True, eq=False)
class Column:
    """`valid` is None if no row is null. Only a column whose rows are a table's own has `statistics`.

    Floats are held as their bits, so every device moves, compares and sorts them exactly.
    """

    type: Type
    data: Integers
    valid: Term | None = None
    dictionary: Dictionary | None = None
    faults: tuple[Fault, ...] = ()
    statistics: Statistics | None = None

    @staticmethod
    def of_flags(flags: Term, valid: Term | None = None) -> Column:
        return Column(BOOLEAN, Integers((flags,), 0, 1), valid)

    @staticmethod
    def of_floats(numbers: Term, valid: Term | None = None) -> Column:
        type_ = Type("float", 8 * numbers.dtype.itemsize)
        return Column(type_, Integers((numbers.bitcast(f"i{type_.bits // 8}"),), *type_.limits), valid)

    @staticmethod
    def of_codes(type_: Type, codes: Term, dictionary: Dictionary, valid: Term | None = None) -> Column:
        return Column(type_, Integers((codes,), 0, max(len(dictionary) - 1, 0)), valid, dictionary)

    @staticmethod
    def constant(value: Any, type_: Type) -> Column:
        """One value for every row: None, a float, a text, or else the integer that `Type` describes."""
        valid = FALSE if value is None else None
        if type_.is_coded:
            values = pa.array([] if value is None else [value], type_.to_arrow())
            return Column.of_codes(type_, terms.constant(0, np.int32), Dictionary(values, True, True), valid)
        if type_.kind == "float":
            bits = np.array(0 if value is None else value, type_.float_dtype).view(f"i{type_.bits // 8}")
            return Column(type_, Integers((terms.parameter(int(bits), bits.dtype),), *type_.limits), valid)
        if type_.kind == "boolean":
            return Column.of_flags(terms.parameter(bool(value), bool), valid)
        return Column(type_, Integers.of(value or 0), valid)

    @property
    def flags(self) -> Term:
        """The values of a boolean column."""
        return self.data.words[0].astype(bool)

    @property
    def holds(self) -> Term:
        """Which rows of a boolean column are true, and so neither false nor null."""
        return self.flags if self.valid is None else self.flags & self.valid

    @property
    def floats(self) -> Term:
        """The values of a float column."""
        return self.data.term.bitcast(self.type.float_dtype)

    def map(self, function: Callable[[Term], Term]) -> Column:
        """Other rows of the same values. Faults are left out: the caller has dealt with them."""
        valid = None if self.valid is None else function(self.valid)
        return Column(self.type, self.data.map(function), valid, self.dictionary)

    def only_where(self, condition: Term | None) -> Column:
        """Null in the other rows."""
        return (
            self if condition is None else replace(self, valid=all_of(self.valid, condition), statistics=None)
        )

    def failing(self, rows: Term | None, message: str, error: Error = ValueError) -> Column:
        """With a fault in those of `rows` that are not null."""
        if rows is None:
            return self
        fault = Fault(rows if self.valid is None else rows & self.valid, message, error)
        return replace(self, faults=(*self.faults, fault))

    def checked(self, message: str, error: Error = ValueError) -> Column:
        """With a fault wherever an exact result does not fit the type."""
        fitted = replace(self, data=self.data.within(*self.type.limits))
        return fitted.failing(self.data.is_outside(*self.type.limits), message, error)

    def recoded(self, *, is_sorted: bool) -> Column:
        """Text whose codes are equal only if the values are, and with `is_sorted` ascend as they do."""
        old = self.dictionary
        if old is None or (old.is_sorted if is_sorted else old.is_distinct):
            return self
        new, codes = old.sorted if is_sorted else old.distinct
        return replace(
            Column.of_codes(self.type, codes.take(self.data.term), new, self.valid), faults=self.faults
        )

    def key(self, *, is_sorted: bool = False) -> Integers:
        """Integers that are equal if the values are, and that ascend as they do: for text, if `is_sorted`.

        As in DuckDB, both zeros are equal, and every NaN is equal to the others and above all numbers.
        """
        if self.type.kind != "float":
            return self.recoded(is_sorted=is_sorted).data
        bits = self.data.term
        nan = int(np.array(np.inf, self.type.float_dtype).view(bits.dtype)) + 1
        magnitude = bits & self.type.limits[1]
        return Integers((where(magnitude >= nan, nan, where(bits < 0, -magnitude, magnitude)),), -nan, nan)

    def from_key(self, key: Integers, valid: Term | None) -> Column:
        """The values behind some of this column's keys. Text must have been `recoded` as for those."""
        if self.type.kind == "float":
            key = Integers(
                (where(key.term < 0, -key.term | self.type.limits[0], key.term),), *self.type.limits
            )
        return Column(self.type, key, valid, self.dictionary)


def with_one_dictionary(columns: Sequence[Column], *, is_sorted: bool = False) -> list[Column]:
    """Columns of one type, so that the `key`s of one compare with those of another."""
    own = list(dict.fromkeys(column.dictionary for column in columns if column.dictionary is not None))
    if len(own) < 2:
        return [column.recoded(is_sorted=is_sorted) for column in columns]
    merged, tables = dictionaries.merge([dictionary.values for dictionary in own], is_sorted=is_sorted)
    codes: dict[Dictionary | None, Term] = {
        dictionary: terms.array(table) for dictionary, table in zip(own, tables, strict=True)
    }
    return [
        replace(
            Column.of_codes(one.type, codes[one.dictionary].take(one.data.term), merged, one.valid),
            faults=one.faults,
        )
        for one in columns
    ]


def with_joined_dictionaries(columns: Sequence[Column]) -> list[Column]:
    """Columns of one type, whose rows can be mixed. Nothing is hashed, so values may repeat."""
    own = list(dict.fromkeys(column.dictionary for column in columns if column.dictionary is not None))
    if len(own) < 2:
        return list(columns)
    joined = Dictionary(pa.concat_arrays([dictionary.values for dictionary in own]))
    starts: dict[Dictionary | None, int] = dict(
        zip(own, np.cumsum([0, *map(len, own)]).tolist(), strict=False)
    )
    return [
        replace(one, data=one.data + starts[one.dictionary], dictionary=joined, statistics=None)
        for one in columns
    ]
