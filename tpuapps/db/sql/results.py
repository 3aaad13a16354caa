"""The result of a query as a DataFrame, in memory of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.types import Type


def frame(types: Mapping[str, Type], chunks: Sequence[Chunk], *, is_exact: bool = False) -> pd.DataFrame:
    """With `is_exact`, dates and nested values stay as they are, and NaN apart from null, as a file needs."""
    columns = {name: _values(chunk, types[name], is_exact) for name, chunk in zip(types, chunks, strict=True)}
    return pd.DataFrame(columns, index=pd.RangeIndex(len(chunks[0])), copy=False)


def _values(chunk: Chunk, type_: Type, is_exact: bool) -> Any:
    """As in DuckDB, integers are nullable only if they hold a null, and a date is a time at midnight."""
    values, kind = chunk.to_arrow(), type_.kind
    if type_.enum is not None:
        codes = pc.index_in(values, pa.array(type_.enum.categories, values.type)).fill_null(-1)
        return pd.Categorical.from_codes(_copied(codes), dtype=type_.enum)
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
