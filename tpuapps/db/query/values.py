"""The value of an expression while it is being worked out, and SQL's view of pandas' dtypes."""

from __future__ import annotations

import datetime
import decimal
import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db.query import program
from tpuapps.db.query.program import Term
from tpuapps.db.query.table import MASKED, Column, Values, as_series, unwrapped, with_nulls

INT64_MAX = 2**63 - 1


@dataclass(frozen=True)
class Fault:
    """The rows in which an expression has no answer. It is an error only if such a row is used."""

    rows: Term
    message: str


@dataclass(frozen=True)
class Value:
    """Numbers as a term, a column on the host, or a Python constant (None is NULL).

    A term's nulls are NaN if it is a float, and else the rows where `valid` is false.
    """

    data: Any
    valid: Term | None = None
    faults: tuple[Fault, ...] = ()

    @property
    def is_constant(self) -> bool:
        return not isinstance(self.data, Term | Column)

    @functools.cached_property
    def kind(self) -> str:
        """null, number, text, time, duration, big (integers past 64 bits) or other."""
        if isinstance(self.data, Term):
            return "number"
        if self.is_constant:
            return _constant_kind(self.data)
        dtype = self.data.dtype
        is_plain = dtype.kind in "bif" or (dtype.kind == "u" and dtype.itemsize < 8)
        return "number" if is_plain else kind_of(self.data.dictionary()[0])

    def failing(self, rows: Term, message: str) -> Value:
        rows = rows if self.valid is None else rows & self.valid
        return replace(self, faults=(*self.faults, Fault(rows, message)))


def _constant_kind(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, int) and not -INT64_MAX - 1 <= value <= INT64_MAX:
        return "big"
    kinds = {
        "number": (int, float),
        "text": str,
        "time": pd.Timestamp,
        "duration": (pd.Timedelta, pd.DateOffset),
    }
    return next((kind for kind, types in kinds.items() if isinstance(value, types)), "other")  # type: ignore[arg-type]


def kind_of(values: Values) -> str:
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return "text" if kind_of(unwrapped(dtype.categories)) in ("text", "null") else "other"
    if dtype.kind == "u" and dtype.itemsize == 8:
        return "big" if (values[~pd.isna(values)] > INT64_MAX).any() else "number"
    if dtype == object:
        inferred = pd.api.types.infer_dtype(values, skipna=True)
        if inferred != "string" and pd.isna(values).all():
            return "null"
        return {"string": "text", "integer": "big"}.get(inferred, "other")
    if isinstance(dtype, pd.StringDtype):
        return "text"
    return {"M": "time", "m": "duration", "U": "text"}.get(
        dtype.kind, "number" if dtype.kind in "biuf" else "other"
    )


def for_sql(values: Values) -> Values:
    """A column in the dtypes that queries work in: NumPy's numbers, masked integers, text and times."""
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        if kind_of(values) == "text":
            return values
        categories = Column.of(for_sql(unwrapped(dtype.categories)))
        codes = np.where(values.codes < 0, categories.size, values.codes.astype(np.int64))
        return for_sql(categories.take_or_null(codes, pandas=False).values)
    if isinstance(dtype, pd.SparseDtype):
        return for_sql(values.to_dense())
    if isinstance(dtype, pd.ArrowDtype) and dtype.kind != "U":
        if dtype.kind in "biu":
            return with_nulls(
                values.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0)), values.isna()
            )
        return for_sql(unwrapped(values.__arrow_array__().to_pandas()))
    if dtype.kind == "f":
        wide = np.float32 if dtype.itemsize <= 4 else np.float64
        return (
            values.to_numpy(wide, na_value=np.nan) if isinstance(values, MASKED) else np.asarray(values, wide)
        )
    if isinstance(values, MASKED):
        return with_nulls(
            values.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0)), values.isna()
        )
    if dtype == object:
        return _from_objects(values)
    return (
        values.astype(dtype.newbyteorder("="))
        if isinstance(values, np.ndarray) and not dtype.isnative
        else values
    )


def _from_objects(values: np.ndarray) -> Values:
    inferred = pd.api.types.infer_dtype(values, skipna=True)
    if inferred in ("integer", "boolean"):
        nulls = pd.isna(values)
        filled = np.where(nulls, 0, values)
        if inferred == "integer" and (filled.max() > INT64_MAX or filled.min() < -INT64_MAX - 1):
            return values
        return with_nulls(filled.astype(bool if inferred == "boolean" else np.int64), nulls)
    if inferred in ("floating", "mixed-integer-float", "decimal") and not pd.isna(values).all():
        return np.where(pd.isna(values), np.nan, values).astype(np.float64)
    if inferred in ("date", "datetime"):
        first = values[~pd.isna(values)][:1]
        has_zone = any(getattr(value, "tzinfo", None) for value in first)
        return pd.to_datetime(values, utc=has_zone).array
    return pd.to_timedelta(values).array if inferred == "timedelta" else values


def holds_dates(values: Values) -> bool:
    """Whether a column has dates without times of day, which pandas has no dtype of its own for."""
    if values.dtype == object:
        return any(type(value) is datetime.date for value in values[:100])
    return str(values.dtype).startswith("date32")


def literal(value: Any) -> Value:
    return Value(float(value) if isinstance(value, decimal.Decimal) else value)


def number(value: Value, purpose: str) -> Value:
    """The value as a term."""
    if isinstance(value.data, Term):
        return value
    if value.kind == "null":
        return Value(program.constant(0), program.constant(False), value.faults)
    if value.kind not in ("number", "big"):
        raise TypeError(f"{purpose} needs numbers, but got {described(value)}. Use CAST or TRY_CAST.")
    if value.is_constant:
        return replace(value, data=program.constant(float(value.data) if value.kind == "big" else value.data))
    values = unwrapped(value.data.values)
    if value.kind == "big":
        values = as_series(values).to_numpy(np.float64, na_value=np.nan)
    values = for_sql(values)
    if isinstance(values, np.ndarray):
        return replace(value, data=program.column(values))
    plain = values.to_numpy(values.dtype.numpy_dtype, na_value=values.dtype.numpy_dtype.type(0))
    return Value(program.column(plain), program.column(~values.isna()), value.faults)


def described(value: Value) -> str:
    """A value's type with an example: for text, one that is not a number."""
    if value.kind == "number":
        return "a number"
    if value.is_constant:
        return f"{value.kind} ({value.data!r})"
    examples = as_series(value.data.dictionary()[0]).dropna()
    if value.kind == "text":
        examples = examples.astype(object)
        examples = pd.concat([examples[pd.to_numeric(examples, errors="coerce").isna()], examples[:1]])
    return f"{value.kind} such as {examples.iloc[0]!r}" if len(examples) else value.kind


def all_of(conditions: Iterable[Term | None]) -> Term | None:
    """None stands for a condition that always holds."""
    present = [condition for condition in conditions if condition is not None]
    return functools.reduce(operator.and_, present) if present else None


def presence(value: Value) -> Term | None:
    """Where a value is not null, or None if that is everywhere."""
    if isinstance(value.data, Term):
        return ~program.apply("isnan", value.data) if value.data.dtype.kind == "f" else value.valid
    if value.is_constant:
        return program.constant(False) if value.data is None else None
    if isinstance(value.data.dtype, np.dtype) and value.data.dtype.kind in "biu":
        return None
    values, rows = value.data.dictionary()
    nulls = np.asarray(pd.isna(values))
    if not nulls.any():
        return None
    return program.column(~nulls if rows is None else (~nulls).take(rows))


def result(data: Term, valid: Term | None, operands: Sequence[Value]) -> Value:
    """A computed value, which inherits its operands' faults."""
    faults = tuple(dict.fromkeys(fault for operand in operands for fault in operand.faults))
    if data.dtype.kind == "f" and valid is not None:
        return Value(program.where(valid, data, np.nan), None, faults)
    return Value(data, valid, faults)


def from_python(results: Sequence[Any], dtype: Any) -> Values:
    """An array of Python values, where None is null."""
    if dtype in ("time", "duration"):
        converted = pd.to_datetime(list(results)) if dtype == "time" else pd.to_timedelta(list(results))
        return (converted if any(item is not None for item in results) else converted.as_unit("us")).array
    objects = np.empty(len(results), object)
    objects[:] = results
    if dtype == "text":
        return pd.array(objects, dtype="string")
    nulls = pd.isna(objects)
    return objects if dtype is object else with_nulls(np.where(nulls, 0, objects).astype(dtype), nulls)
