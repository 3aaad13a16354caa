"""The result of a query as a DataFrame, in memory of its own."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.core import ceil_divide
from tpuapps.db.columns.chunks import Chunk, empty
from tpuapps.db.columns.sources import on_threads
from tpuapps.db.columns.threads import by_shares
from tpuapps.db.columns.types import TEXT, Type
from tpuapps.runtime import cores, spans

_FEWEST_SHARED_ROWS = 1 << 18
# By the identities of a dictionary and a dtype. Holding the dtype keeps its identity from being used again.
_codes: dict[tuple[int, int], tuple[pd.CategoricalDtype, np.ndarray | None]] = {}


def frame(types: Mapping[str, Type], chunks: Sequence[Chunk], *, is_exact: bool = False) -> pd.DataFrame:
    """With `is_exact`, dates and nested values stay as they are, and NaN apart from null, as a file needs."""
    rows, own = len(chunks[0]), dict(zip(types, chunks, strict=True))
    text_dtype = pd.api.types.pandas_dtype("str")  # pandas 3's; before it, text is objects
    texts = [
        name for name, one in types.items() if one == TEXT and one.enum is None and text_dtype.kind == "O"
    ]
    others = [name for name in types if name not in texts]
    numbers = [name for name in others if _is_number(own[name], types[name], is_exact)]
    others = [name for name in others if name not in numbers]
    found = on_threads(lambda name: _values(own[name], types[name], is_exact), others, rows)
    columns = dict(
        zip(numbers + others, _numbers([own[name] for name in numbers], rows) + found, strict=True)
    )
    columns |= {name: text_dtype.__from_arrow__(_texts(own[name])) for name in texts}
    return pd.DataFrame({name: columns[name] for name in types}, index=pd.RangeIndex(rows), copy=False)


def _texts(chunk: Chunk) -> pa.Array | pa.ChunkedArray:
    """Text costs far more than numbers, so all cores share each column. Arrow's memory needs no copy."""
    (codes,), rows = chunk.words, len(chunk)
    is_whole = rows and chunk.valid is None and codes[0] == 0 and codes[-1] == rows - 1
    if is_whole and (codes[1:] > codes[:-1]).all():
        return chunk.dictionary[:rows]  # type: ignore[index]

    def part(span: slice) -> pa.Array:
        valid = None if chunk.valid is None else chunk.valid[span]
        return replace(chunk, words=(codes[span],), valid=valid).to_arrow()

    runs = spans(rows, max(ceil_divide(rows, cores()), _FEWEST_SHARED_ROWS))
    return pa.chunked_array(on_threads(part, runs, rows), TEXT.to_arrow())


def _is_number(chunk: Chunk, type_: Type, is_exact: bool) -> bool:
    return len(chunk.words) == 1 and (type_.kind == "integer" or (type_.kind == "float" and not is_exact))


def _dtype(type_: Type) -> np.dtype:
    kind = "f" if type_.kind == "float" else "i" if type_.is_signed else "u"
    return np.dtype(f"{kind}{min(type_.bits, 64) // 8}")


def _numbers(chunks: Sequence[Chunk], rows: int) -> list[Any]:
    """Each core copies a share of every column."""
    arrays = [empty(rows, _dtype(chunk.type)) for chunk in chunks]
    nulls = [None if chunk.valid is None or chunk.valid.all() else ~chunk.valid for chunk in chunks]

    def copy(share: slice) -> None:
        for chunk, values, own in zip(chunks, arrays, nulls, strict=True):
            np.copyto(values[share].view(f"i{values.itemsize}"), chunk.words[0][share], "unsafe")
            if own is not None:
                np.putmask(values[share], own[share], np.nan if values.dtype.kind == "f" else 0)

    by_shares(copy, rows)
    return [
        values if own is None or values.dtype.kind == "f" else pd.arrays.IntegerArray(values, own)
        for values, own in zip(arrays, nulls, strict=True)
    ]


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
    return values.to_pandas().array.copy() if type_.zone else _copied(values)


def _copied(values: pa.Array) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False, writable=True)


def _has_nan(values: pa.Array) -> bool:
    return bool(pc.any(pc.is_nan(values)).as_py())
