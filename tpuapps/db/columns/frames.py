"""DataFrames as tables, with DuckDB's reading of their dtypes."""

from __future__ import annotations

import datetime
import decimal
import functools
import itertools
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tpuapps.db.columns.sources import Arrays
from tpuapps.db.columns.types import HUGEINT, MOST_DIGITS, TEXT, Type

_SAMPLED_OBJECTS = 1000


def source_of(frame: pd.DataFrame, name: str) -> Arrays:
    """The named levels of the index, then the columns. NaN is null. Only what is read is converted."""
    levels = [
        (label, frame.index.get_level_values(place))
        for place, label in enumerate(frame.index.names)
        if label is not None and label not in frame.columns
    ]
    labelled = [*levels, *((label, array_of(column)) for label, column in frame.items())]
    columns = dict(zip(distinct_names(one[0] for one in labelled), (one[1] for one in labelled), strict=True))
    fetch = functools.cache(lambda name: to_arrow(columns[name]))
    types = {name: _plain_type(values) or type_of(fetch(name)) for name, values in columns.items()}
    types = {name: with_enum(type_, columns[name].dtype) for name, type_ in types.items()}
    return Arrays(name, len(frame), types, fetch)


def with_enum(type_: Type, dtype: Any) -> Type:
    """For SQL, categories of text are an ENUM."""
    is_enum = isinstance(dtype, pd.CategoricalDtype) and dtype.categories.inferred_type == "string"
    return replace(type_, enum=dtype) if is_enum and type_ == TEXT else type_


def array_of(labelled: pd.Series | pd.Index) -> Any:
    """The NumPy array or the extension array behind the labels."""
    values = labelled.array
    return np.asarray(values) if type(values) is pd.arrays.NumpyExtensionArray else values


def distinct_names(labels: Iterable[Hashable]) -> list[str]:
    """As in DuckDB, a name that has occurred before, in either case, gets a number."""
    names: dict[str, str] = {}
    for label in map(str, labels):
        numbered = (f"{label}_{number}" if number else label for number in itertools.count())
        name = next(name for name in numbered if name.lower() not in names)
        names[name.lower()] = name
    return list(names.values())


def type_of(values: pa.Array | pa.ChunkedArray) -> Type:
    """The type of what `to_arrow` gives."""
    return HUGEINT if values.type == HUGEINT.to_arrow() else Type.from_arrow(values.type)


def _plain_type(values: Any) -> Type | None:
    """The type, if it shows without converting the values."""
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return _plain_type(dtype.categories)
    if dtype == object:
        sample = values[:: len(values) // _SAMPLED_OBJECTS + 1]
        return TEXT if any(isinstance(value, str) for value in sample) else None
    return None if isinstance(dtype, pd.SparseDtype) else _dtype_type(dtype)


@functools.lru_cache(maxsize=256)
def _dtype_type(dtype: Any) -> Type:
    return type_of(to_arrow(np.zeros(0, dtype) if isinstance(dtype, np.dtype) else pd.array([], dtype)))


def to_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    """An array or an index of pandas. It may share their memory."""
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        categories = to_arrow(dtype.categories)
        whole = categories.combine_chunks() if isinstance(categories, pa.ChunkedArray) else categories
        return pa.DictionaryArray.from_arrays(values.codes, whole, mask=values.codes < 0, safe=False)
    if isinstance(dtype, pd.SparseDtype):
        return to_arrow(np.asarray(values))
    if isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype) or dtype.kind == "c":
        return _texts(np.asarray(values, object))
    if not isinstance(dtype, np.dtype):
        values = values.array if isinstance(values, pd.Index) else values
        # `pa.array` would unwrap a single chunk, and the codes of text are remembered by the whole.
        return (
            values.__arrow_array__()
            if isinstance(values, pd.arrays.ArrowExtensionArray)
            else pa.array(values)
        )
    if dtype.kind == "O":
        return _from_objects(np.asarray(values))
    if dtype.kind == "f":
        dtype = np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    values = np.asarray(values, dtype.newbyteorder("="))
    return pa.array(values, from_pandas=dtype.kind != "f" or bool(np.isnan(values.min(initial=0))))


def _from_objects(values: np.ndarray) -> pa.Array | pa.ChunkedArray:
    """Objects that have no one type are read as text."""
    if pd.api.types.infer_dtype(values) == "string":
        return pa.array(values, pa.large_string(), from_pandas=True)
    nulls = pd.isna(values)
    kinds = set(map(type, values[~nulls]))
    if any(issubclass(kind, str) for kind in kinds):
        return _texts(values)
    if datetime.date in kinds and any(issubclass(kind, datetime.datetime) for kind in kinds):
        return to_arrow(pd.to_datetime(values, utc=any(getattr(one, "tzinfo", None) for one in values)))
    if decimal.Decimal in kinds and any(issubclass(kind, float) for kind in kinds):
        return to_arrow(np.where(nulls, np.nan, values).astype(np.float64))
    present = np.where(nulls, np.array(None), values)
    try:
        found = pa.array(present)
    except (OverflowError, pa.ArrowInvalid, pa.ArrowTypeError):
        if not all(issubclass(kind, int | float | np.number | decimal.Decimal) for kind in kinds):
            return _texts(values)
        if kinds == {int} and max(map(abs, values[~nulls])) <= HUGEINT.limits[1]:
            return pa.array(present, HUGEINT.to_arrow())
    else:
        if not (pa.types.is_decimal(found.type) and found.type.precision > MOST_DIGITS):
            return found
    return to_arrow(np.where(nulls, np.nan, values).astype(np.float64))


def _texts(values: np.ndarray) -> pa.Array:
    return pa.array(list(map(str, values)), pa.large_string(), mask=pd.isna(values))
