"""pandas' dtypes as the engine's types, and arrays from one to the other."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tpuapps.db.columns import frames
from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.frames import array_of
from tpuapps.db.columns.types import BIGINT, Type

OBJECT = np.dtype(object)
TEXT_DTYPE = pd.Index([""]).dtype
# What pandas calls the contents of an object column, and the kind of type that holds them without loss.
_OBJECTS = {"string": "text", "boolean": "boolean", "decimal": "decimal", "date": "date", "floating": "float"}
_GUESSED_FROM = 256


@dataclass(frozen=True)
class Kind:
    """A dtype, and the type of its values in a plan. Whatever pandas takes for missing is null there.

    A categorical has the type of its categories. `null` is how objects spell a missing value. No type holds
    an opaque column, such as one of periods or of mixed objects: a plan has only its row numbers.
    """

    dtype: Any
    type: Type
    null: Any = np.nan
    is_opaque: bool = False

    @property
    def is_numpy(self) -> bool:
        return isinstance(self.dtype, np.dtype)

    @property
    def is_categorical(self) -> bool:
        return isinstance(self.dtype, pd.CategoricalDtype)

    @property
    def holds_nulls(self) -> bool:
        return not (self.is_numpy and self.dtype.kind in "biu")

    @property
    def keeps_nan(self) -> bool:
        """Whether NaN is a value apart from the missing ones."""
        return self.type.kind == "float" and self.dtype.kind == "f" and _keeps_nan(self.dtype)


@functools.cache
def _keeps_nan(dtype: Any) -> bool:
    return not (pd.Series([0.0], dtype=dtype) / 0).isna().item()


def series_of(values: Any) -> pd.Series:
    """Naming the dtype keeps pandas from reading objects as text or times."""
    return pd.Series(values, dtype=values.dtype, copy=False)


def _is_typed(dtype: Any) -> bool:
    if isinstance(dtype, np.dtype):
        return dtype.isnative and (dtype.kind in "biuMm" or dtype.char in "fd")
    if isinstance(dtype, pd.CategoricalDtype):
        return len(dtype.categories) > 0 and not encoded(array_of(dtype.categories))[0].is_opaque
    is_nullable = dtype.kind in "biuf" and hasattr(dtype, "__from_arrow__")
    return is_nullable or isinstance(dtype, pd.StringDtype | pd.DatetimeTZDtype | pd.ArrowDtype)


def encoded(values: Any) -> tuple[Kind, pa.Array | pa.ChunkedArray | None]:
    """An array's kind, and unless that is opaque its values."""
    opaque = Kind(values.dtype, BIGINT, is_opaque=True), None
    if values.dtype != OBJECT:
        if not _is_typed(values.dtype):
            return opaque
        found = frames.to_arrow(values)
        return Kind(values.dtype, Type.from_arrow(found.type)), found
    expected = _OBJECTS.get(pd.api.types.infer_dtype(values))
    if expected is None and not pd.isna(values).all():
        return opaque
    try:
        found = frames.to_arrow(values)
    except UnicodeEncodeError:
        return opaque
    null = values[found.is_null().index(True).as_py()] if found.null_count else np.nan
    kind = Kind(OBJECT, Type.from_arrow(found.type), np.nan if isinstance(null, float) else null)
    return (kind, found) if kind.type.kind in (expected, "null") else opaque


def kind_of(values: Any) -> Kind:
    """For a long array of objects this is a guess."""
    if values.dtype == OBJECT:
        return encoded(values[:: len(values) // _GUESSED_FROM + 1])[0]
    return _numpy_kind(values.dtype) if isinstance(values.dtype, np.dtype) else encoded(values[:0])[0]


@functools.cache
def _numpy_kind(dtype: np.dtype) -> Kind:
    return encoded(np.zeros(0, dtype))[0]


def decoded(values: pa.Array, kind: Kind) -> Any:
    """A NumPy array or an extension array, in memory that may be written to."""
    dtype = kind.dtype
    if kind.is_categorical:
        plain = decoded(values.drop_null(), replace(kind, dtype=dtype.categories.dtype))
        codes = np.full(len(values), -1)
        codes[values.is_valid().to_numpy(zero_copy_only=False)] = dtype.categories.get_indexer(plain)
        return pd.Categorical.from_codes(codes, dtype=dtype)
    if isinstance(dtype, pd.ArrowDtype):
        values = values.dictionary_encode() if pa.types.is_dictionary(dtype.pyarrow_dtype) else values
        return pd.arrays.ArrowExtensionArray(values.cast(dtype.pyarrow_dtype))
    if not kind.is_numpy:
        array = dtype.__from_arrow__(values)
        return array if kind.type.is_coded else array.copy()
    array = values.to_numpy(zero_copy_only=False, writable=True)
    if not values.null_count or kind.holds_nulls:
        array = array.astype(dtype, copy=False)
    if values.null_count and dtype == OBJECT:
        array[values.is_null().to_numpy(zero_copy_only=False)] = kind.null
    return array


def from_chunk(chunk: Chunk, kind: Kind) -> Any:
    """As `decoded`, which is called only on the dictionary if that is shorter."""
    if chunk.dictionary is None or len(chunk.dictionary) >= len(chunk):
        return decoded(chunk.to_arrow(), kind)
    values = decoded(pa.concat_arrays([chunk.dictionary, pa.nulls(1, chunk.dictionary.type)]), kind)
    return values.take(chunk.words[0] if chunk.valid is None else np.where(chunk.valid, chunk.words[0], -1))


def sample(kind: Kind, *numbers: int | None) -> pd.Series:
    """A row for each 0, 1 or None, to ask pandas which dtype a call gives, or why it refuses."""
    if kind.is_categorical:
        return pd.Series(pd.Categorical.from_codes([0 if one else -1 for one in numbers], dtype=kind.dtype))
    if kind.is_numpy and kind.dtype.kind in "biuf":
        return pd.Series(np.array(numbers, kind.dtype))
    values = pa.array(numbers, pa.int64())
    if kind.type.kind in ("text", "float"):
        return series_of(decoded(values.cast(kind.type.to_arrow()), kind))
    chunk = Chunk(kind.type, (values.fill_null(0).to_numpy(),), np.array([x is not None for x in numbers]))
    return series_of(decoded(chunk.to_arrow(), kind))
