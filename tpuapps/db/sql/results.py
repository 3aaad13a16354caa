"""The result of a query as a DataFrame, in memory of its own."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.sources import on_threads
from tpuapps.db.columns.types import Type

# By the identities of a dictionary and a dtype. Holding the dtype keeps its identity from being used again.
_codes: dict[tuple[int, int], tuple[pd.CategoricalDtype, np.ndarray | None]] = {}


def frame(types: Mapping[str, Type], chunks: Sequence[Chunk], *, is_exact: bool = False) -> pd.DataFrame:
    """With `is_exact`, dates and nested values stay as they are, and NaN apart from null, as a file needs."""
    rows, typed = len(chunks[0]), list(zip(chunks, types.values(), strict=True))
    columns = on_threads(lambda pair: _values(*pair, is_exact), typed, rows)
    return pd.DataFrame(dict(zip(types, columns, strict=True)), index=pd.RangeIndex(rows), copy=False)


def _category_codes(dictionary: pa.Array, dtype: pd.CategoricalDtype) -> np.ndarray | None:
    """The category of each entry, or None if that is its own place. It is kept while the dictionary is."""
    key = id(dictionary), id(dtype)
    if key not in _codes:
        categories, codes = pa.array(dtype.categories, dictionary.type), None
        if not categories.equals(dictionary):
            found = pc.index_in(dictionary, categories).fill_null(-1).to_numpy()
            codes = pd.Categorical.from_codes(np.append(found, -1), dtype=dtype, validate=False).codes
        _codes[key] = dtype, codes
        weakref.finalize(dictionary, _codes.pop, key, None)
    return _codes[key][1]


def _categorical(chunk: Chunk, dtype: pd.CategoricalDtype) -> pd.Categorical:
    known = _category_codes(chunk.dictionary, dtype)
    codes = chunk.words[0].copy() if known is None else known.take(chunk.words[0], mode="clip")
    if chunk.valid is not None:
        codes |= chunk.valid.view(np.int8) - 1
    return pd.Categorical.from_codes(codes, dtype=dtype, validate=False)


def _values(chunk: Chunk, type_: Type, is_exact: bool) -> Any:
    """As in DuckDB, integers are nullable only if they hold a null, and a date is a time at midnight."""
    if type_.enum is not None:
        return _categorical(chunk, type_.enum)
    values, kind = chunk.to_arrow(), type_.kind
    if is_exact and (values.type.num_fields or "binary" in str(values.type)):
        return pd.arrays.ArrowExtensionArray(values)
    if kind == "decimal" or (is_exact and (kind == "date" or (kind == "float" and _has_nan(values)))):
        return pd.arrays.ArrowExtensionArray(values)
    if pa.types.is_decimal(values.type) and kind == "integer":
        return np.array([None if n is None else int(n) for n in values.to_pylist()], object)
    if kind in ("integer", "boolean") and values.null_count:
        masked = pd.arrays.BooleanArray if kind == "boolean" else pd.arrays.IntegerArray
        filled = values.fill_null(False if kind == "boolean" else 0)
        return masked(_copied(filled), _copied(values.is_null()))
    if values.type.num_fields:  # integers beside nulls would become floats
        return values.to_pandas(integer_object_nulls=True).to_numpy(copy=True)
    if kind == "date":
        values = values.cast(pa.timestamp("us"))
    if kind == "text" and (dtype := pd.api.types.pandas_dtype("str")).kind == "O":
        return dtype.__from_arrow__(values)  # pandas 3's; before it, text is objects
    return values.to_pandas().array.copy() if type_.zone else _copied(values)


def _copied(values: pa.Array) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False, writable=True)


def _has_nan(values: pa.Array) -> bool:
    return bool(pc.any(pc.is_nan(values)).as_py())
