"""SQL's rules for calls: three-valued logic, comparisons across types, CASE, IN and casts."""

from __future__ import annotations

import datetime
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db import keys
from tpuapps.db.query import arithmetic, dates, program, text
from tpuapps.db.query.context import Context
from tpuapps.db.query.expressions import Call
from tpuapps.db.query.program import Term, apply, where
from tpuapps.db.query.table import Column, as_series, concatenated, unwrapped
from tpuapps.db.query.values import Fault, Value, all_of, described, for_sql, number, presence, result

_TRUE = program.constant(True)
_LONGEST_UNROLLED_LIST = 8
# For each kind, a conversion after which pandas can put any of its dtypes in one column.
_WIDENED = {
    "text": lambda series: series.astype("string"),
    "time": dates.in_utc,
    "number": lambda series: series if series.dtype.kind == "f" else series.astype("Int64"),
    "big": lambda series: series.astype(object),
}


@dataclass(frozen=True, eq=False)
class KeySet:
    """Integers from `low` on, as a table of flags with a false one at each end."""

    low: int
    flags: np.ndarray


def holds(value: Value) -> Term:
    """Where a condition is true, and so neither false nor null."""
    value = _truth(value)
    return value.data if value.valid is None else value.data & value.valid


def _truth(value: Value) -> Value:
    value = number(value, "a condition")
    return value if value.data.dtype == bool else arithmetic.cast_number(value, "bool", lenient=False)


def _or_true(condition: Term | None) -> Term:
    return _TRUE if condition is None else condition


def _negation(value: Value) -> Value:
    value = _truth(value)
    return replace(value, data=~value.data)


def _only_where(value: Value, rows: Term) -> list[Fault]:
    return [Fault(fault.rows & rows, fault.message) for fault in value.faults]


def conjunction(values: Sequence[Value]) -> Value:
    """One false operand settles the answer, even if others are null or have none."""
    values = [_truth(value) for value in values]
    if all(value.valid is None and not value.faults for value in values):
        return Value(_or_true(all_of(value.data for value in values)))
    # A row's fault counts only if no operand that is sound in that row is false.
    not_false = []
    for value in values:
        open_rows = value.data if value.valid is None else value.data | ~value.valid
        not_false.append(functools.reduce(operator.or_, (fault.rows for fault in value.faults), open_rows))
    possible = _or_true(all_of(not_false))
    known = all_of(value.valid for value in values)
    faults = tuple(fault for value in values for fault in _only_where(value, possible))
    return Value(possible, None if known is None else known | ~possible, faults)


def _disjunction(values: Sequence[Value]) -> Value:
    return _negation(conjunction([_negation(value) for value in values]))


@dataclass(frozen=True)
class SqlRules:
    """Applies calls to the values of `size` rows."""

    context: Context
    size: int

    def apply(self, call: Call, operands: list[Value]) -> Value:
        name = call.function
        if name in arithmetic.COMPARISONS:
            return self._compare(name, *operands)
        if name in arithmetic.FUNCTIONS:
            return self._calculate(name, operands)
        if name in text.FUNCTIONS:
            return self._text_function(name, operands)
        if name in ("cast", "try_cast"):
            return self.cast(operands[0], str(call.option), lenient=name == "try_cast")
        if name in ("part", "truncate", "date_diff", "strftime", "strptime"):
            return self._date_function(name, operands, str(call.option))
        if name in ("subquery", "exists", "in_query"):
            return self._subquery(name, self.context.subquery(call.option), operands)  # type: ignore[arg-type]
        if name == "place":
            return Value(
                functools.reduce(functools.partial(apply, "add"), (number(one, "").data for one in operands))
            )
        if name == "in_set":
            return _in_set(operands[0], call.option)  # type: ignore[arg-type]
        return self._logic(name, operands)

    def _logic(self, name: str, operands: list[Value]) -> Value:
        first = operands[0]
        match name:
            case "and":
                return conjunction(operands)
            case "or":
                return _disjunction(operands)
            case "not":
                return _negation(first)
            case "is_null":
                return result(~_or_true(presence(first)), None, operands)
            case "same":
                both_null = ~_or_true(presence(first)) & ~_or_true(presence(operands[1]))
                return result(holds(self._compare("eq", *operands)) | both_null, None, operands)
            case "in":
                return self._membership(first, operands[1:])
            case "case":
                conditions = [replace(Value(holds(one)), faults=one.faults) for one in operands[:-1:2]]
                return self._choose(conditions, [*operands[1::2], operands[-1]])
            case "coalesce":
                return self._choose(
                    [Value(_or_true(presence(one)), None, one.faults) for one in operands[:-1]], operands
                )
        for other in operands[1:]:
            wins = holds(self._compare("gt" if name == "greatest" else "lt", other, first))
            first = self._choose([result(wins | ~_or_true(presence(first)), None, [other])], [other, first])
        return first

    def _choose(self, conditions: Sequence[Value], options: Sequence[Value]) -> Value:
        """The option of the first condition that holds, else the last option."""
        options = self.unified(options)
        faults: list[Fault] = []
        remaining = _TRUE
        for condition, option in zip(conditions, options, strict=False):
            faults += _only_where(condition, remaining) + _only_where(option, remaining & condition.data)
            remaining = remaining & ~condition.data
        faults += _only_where(options[-1], remaining)

        def chosen(terms: Sequence[Any]) -> Term:
            answer = terms[-1]
            for condition, term in zip(conditions[::-1], terms[-2::-1], strict=True):
                answer = where(condition.data, term, answer)
            return answer

        if all(isinstance(option.data, Term) for option in options):
            has_nulls = any(option.valid is not None for option in options)
            valid = chosen([_or_true(option.valid) for option in options]) if has_nulls else None
            return Value(chosen([option.data for option in options]), valid, tuple(faults))
        merged, positions = self.stacked(options, [self.size] * len(options))
        (rows,) = self.context.compute([chosen([program.column(part) for part in positions])], self.size)
        return Value(merged.take(rows), None, tuple(faults))

    def unified(self, values: Sequence[Value]) -> list[Value]:
        """The values in one type. Constant text is read as the type of the others."""
        kinds = {value.kind for value in values} - {"null"}
        if len(kinds) > 1 and all(value.is_constant for value in values if value.kind == "text"):
            target = next(value for value in values if value.kind not in ("text", "null"))
            values = [self._read_as(value, target) if value.kind == "text" else value for value in values]
            kinds.discard("text")
        if kinds == {"big", "number"}:
            if any(number(value, "").data.dtype.kind == "f" for value in values if value.kind == "number"):
                kinds = {"number"}
            else:
                return [self.context.map_distinct(int, [value], self.size, object) for value in values]
        if len(kinds) > 1:
            examples = {value.kind: described(value) for value in values if value.kind != "null"}
            raise TypeError(
                f"cannot combine {' with '.join(examples.values())}. Use CAST so that they match."
            )
        if kinds != {"number"}:
            return list(values)
        numbers = [number(value, "") for value in values]
        dtype = arithmetic.common_dtype(
            [one for one, old in zip(numbers, values, strict=True) if old.kind != "null"]
        )
        return [result(value.data.astype(dtype), value.valid, [value]) for value in numbers]

    def stacked(self, values: Sequence[Value], sizes: Sequence[int]) -> tuple[Column, list[np.ndarray]]:
        """One column that holds values of one kind, and where in it the rows of each are."""
        parts: list[Any] = []
        positions = []
        for value, size in zip(values, sizes, strict=True):
            if value.kind == "null":
                positions.append(np.full(size, -1))
                continue
            part, rows = self.context.column(value, size).dictionary()
            positions.append(sum(map(len, parts)) + (np.arange(size) if rows is None else rows))
            parts.append(part)
        if len({str(part.dtype) for part in parts}) > 1:
            kind = min(value.kind for value in values if value.kind != "null")
            parts = [unwrapped(_WIDENED.get(kind, lambda series: series)(as_series(part))) for part in parts]
        column = Column.of(for_sql(concatenated(parts or [np.empty(0, object)])))
        if all(value.kind != "null" for value in values):
            return column, positions
        padded = column.take_or_null(np.arange(column.size + 1), pandas=False)
        return padded, [np.where(part < 0, column.size, part) for part in positions]

    def _read_as(self, value: Value, other: Value) -> Value:
        if other.kind == "time":
            return self.cast(value, "timestamp")
        if other.kind not in ("number", "big"):
            return value
        dtype = number(other, "").data.dtype
        is_whole = value.is_constant and value.data.strip().lstrip("+-").isdigit()
        return self.cast(value, "bool" if dtype == bool else "int64" if is_whole else "float64")

    def _compare(self, name: str, left: Value, right: Value) -> Value:
        if "null" in (left.kind, right.kind):
            return result(_TRUE, ~_TRUE, [left, right])
        if left.kind != right.kind and "text" in (left.kind, right.kind):
            left, right = (
                (self._read_as(left, right), right)
                if left.kind == "text"
                else (left, self._read_as(right, left))
            )
        kinds = {left.kind, right.kind}
        if kinds == {"number"}:
            return arithmetic.compare(name, left, right)
        if len(kinds) > 1 and kinds != {"number", "big"}:
            raise TypeError(
                f"cannot compare {described(left)} with {described(right)}. Use CAST so that they match."
            )
        function = getattr(operator, name)
        columns = [value.data.dictionary() for value in (left, right) if isinstance(value.data, Column)]
        is_coded = any(isinstance(values, pd.Categorical) or values.dtype == object for values, _ in columns)
        if not columns or kinds & {"big", "other"} or is_coded:
            return self.context.map_distinct(function, [left, right], self.size, bool)
        answer = self._on_series(
            lambda *sides: function(*sides).to_numpy(bool, na_value=False), [left, right], utc=True
        )
        return result(number(answer, "").data, all_of(map(presence, (left, right))), [left, right])

    def _on_series(self, function: Any, operands: Sequence[Value], *, utc: bool = False) -> Value:
        """Apply a function of pandas Series and constants. A lone column is read from its dictionary."""
        varying = [value for value in operands if not value.is_constant]
        if not varying:
            operands = [
                Value(self.context.column(operands[0], self.size), None, operands[0].faults),
                *operands[1:],
            ]
        rows = None
        arguments = []
        for value in operands:
            argument = value.data
            if not value.is_constant:
                column = self.context.column(value, self.size)
                values, rows = column.dictionary() if len(varying) < 2 else (column.values, None)
                argument = as_series(values)
            arguments.append(dates.in_utc(argument) if utc and value.kind == "time" else argument)
        answer = Column.of(for_sql(unwrapped(function(*arguments))))
        faults = tuple(fault for value in operands for fault in value.faults)
        return Value(answer if rows is None else answer.take(rows), None, faults)

    def _membership(self, value: Value, options: Sequence[Value]) -> Value:
        if not options:
            return Value(~_TRUE)
        is_short = len(options) <= _LONGEST_UNROLLED_LIST and value.kind != "text"
        if is_short or any(
            option.kind not in (value.kind, "null") or not option.is_constant for option in options
        ):
            return _disjunction([self._compare("eq", value, option) for option in options])
        listed = pd.Series([option.data for option in options if option.data is not None])
        if value.kind == "number" and number(value, "").data.dtype == np.float32:
            listed = listed.astype(np.float32)  # as in a comparison, a constant gives way to the column
        return self._among(value, Value(Column.of(unwrapped(listed))), len(listed) < len(options))

    def _among(self, value: Value, options: Value, has_null: bool) -> Value:
        """A value that is not found is null, not false, if there is a null among the options."""
        if value.kind == "time" and options.kind == "time":
            value = self._on_series(lambda times: times, [value], utc=True)
            options = self._on_series(lambda times: times, [options], utc=True)
        values, rows = self.context.column(value, self.size).dictionary()
        pair = keys.encode_pair([values], [unwrapped(options.data.values)], nulls_match=False)
        flags = np.zeros(pair.count + 1, bool)
        flags[pair.right[pair.right >= 0].astype(np.intp) + 1] = True
        codes = program.column(pair.left if rows is None else pair.left.take(rows))
        found = program.lookup(flags, apply("add", codes.astype(np.int32), 1))
        return result(found, found if has_null else presence(value), [value])

    def _subquery(self, name: str, columns: list[Column], operands: list[Value]) -> Value:
        column = columns[0]
        if name == "exists" or (name == "in_query" and column.size == 0):
            return Value(column.size > 0)
        if name == "in_query":
            return self._among(operands[0], Value(column), bool(pd.isna(column.values).any()))
        if column.size > 1:
            raise ValueError(f"a subquery used as a value gave {column.size:,} rows, not one. Add LIMIT 1.")
        (item,) = as_series(column.values).tolist() or [None]
        return Value(None if pd.isna(item) else item)

    def _calculate(self, name: str, operands: list[Value]) -> Value:
        kinds = [value.kind for value in operands]
        if name in ("add", "sub") and {"time", "duration"} & set(kinds):
            return self._shift(name, operands)
        if "big" in kinds and name in (*arithmetic.UFUNCS, "neg", "abs"):
            operands = self.unified(operands)
            if not any(isinstance(value.data, Term) for value in operands):
                return self.context.map_distinct(getattr(operator, name), operands, self.size, object)
        return arithmetic.FUNCTIONS[name](*operands)

    def _shift(self, name: str, operands: list[Value]) -> Value:
        if any(value.kind == "null" for value in operands):
            return Value(None)
        operands = [self.cast(value, "timestamp") if value.kind == "text" else value for value in operands]
        if operands[0].kind != "time" and name == "add":
            operands.reverse()
        if operands[0].kind == "time" and operands[1].kind == "number":
            operands[1] = self._on_series(
                lambda days: pd.to_timedelta(days.astype(float), unit="D"), operands[1:]
            )
        if any(value.kind not in ("time", "duration") for value in operands):
            raise TypeError(f"cannot {name} {' and '.join(map(described, operands))}. Use an INTERVAL.")
        return self._on_series(getattr(operator, name), operands, utc=operands[1].kind == "time")

    def _text_function(self, name: str, operands: list[Value]) -> Value:
        function, signature, dtype = text.FUNCTIONS[name]
        for position, (value, wanted) in enumerate(zip(operands, signature, strict=False)):
            if wanted == "n":
                operands[position] = (
                    value if value.is_constant and value.kind == "number" else self.cast(value, "int64")
                )
            elif value.kind == "time":
                operands[position] = self.cast(value, "text")
            elif value.kind not in ("text", "null"):
                raise TypeError(
                    f"{name.upper()} needs text, but got {described(value)}. Use CAST(x AS VARCHAR)."
                )
        return self.context.map_distinct(function, operands, self.size, dtype)

    def _date_function(self, name: str, operands: list[Value], unit: str) -> Value:
        if name == "strptime":
            parse = lambda text, form: pd.Timestamp(datetime.datetime.strptime(text, form))  # noqa: E731
            return self.context.map_distinct(parse, operands, self.size, "time")
        if name == "strftime":
            operands = [self._as_time(operands[0]), operands[1]]
            return self.context.map_distinct(pd.Timestamp.strftime, operands, self.size, "text")
        if unit == "epoch" and operands[0].kind == "duration":
            return self._on_series(lambda durations: durations.dt.total_seconds(), operands)
        times = [self._as_time(value) for value in operands]
        columns = [Value(self.context.column(value, self.size), None, value.faults) for value in times]
        function = {"part": dates.part, "truncate": dates.truncate, "date_diff": dates.difference}[name]
        return self._on_series(lambda *series: function(*series, unit), columns)  # type: ignore[operator]

    def _as_time(self, value: Value) -> Value:
        if value.kind not in ("time", "text", "null"):
            raise TypeError(f"a date function needs times, but got {described(value)}. Use STRPTIME on text.")
        return (
            value
            if value.kind == "time"
            else self.context.map_distinct(dates.to_time, [value], self.size, "time")
        )

    def cast(self, value: Value, target: str, *, lenient: bool = False) -> Value:
        if target == "text":
            is_float32 = value.kind == "number" and number(value, "").data.dtype == np.float32
            write = (lambda item: str(np.float32(item))) if is_float32 else text.to_text
            return (
                value
                if value.kind == "text"
                else self.context.map_distinct(write, [value], self.size, "text")
            )
        if target in ("date", "timestamp", "timestamptz"):
            converted = self._as_time(value)
            if converted.is_constant:
                converted = replace(converted, data=_to_type(converted.data, target))
            else:
                converted = self._on_series(functools.partial(_to_type, target=target), [converted])
        elif value.kind == "text":
            read = functools.partial(text.to_number, target=target)
            converted = self.context.map_distinct(read, [value], self.size, np.dtype(target))
        else:
            return arithmetic.cast_number(value, target, lenient=lenient)
        return replace(converted, faults=value.faults) if lenient else converted


def _to_type(times: Any, target: str) -> Any:
    """A Series or a Timestamp as a date, or as a timestamp with or without a zone."""

    def fields(times: Any) -> Any:
        return times.dt if isinstance(times, pd.Series) else times

    if target == "timestamptz":
        return times if fields(times).tz is not None else fields(times).tz_localize("UTC")
    local = fields(times).tz_localize(None)
    return fields(local).normalize() if target == "date" else local


def _in_set(value: Value, members: KeySet) -> Value:
    key = number(value, "").data
    offsets = apply("subtract", key.astype(np.promote_types(key.dtype, np.int32)), members.low - 1)
    return Value(program.lookup(members.flags, offsets))
