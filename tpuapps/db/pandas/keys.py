"""Key columns of any dtype as narrow integer codes, on the host and on all cores.

Integers of small range are their own codes, and Arrow hashes the rest: objects by their addresses, which
needs no Python. pandas then looks only at the distinct values, so its rules for what is equal hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from tpuapps.db.columns import dictionaries
from tpuapps.db.columns.chunks import extremes
from tpuapps.db.columns.statistics import SAMPLE_ROWS, sample_rows
from tpuapps.db.columns.threads import by_blocks

Values = Any  # a NumPy array or an ExtensionArray

_ALWAYS_DENSE = 65_536
# The distinct values are hashed twice more, on one core.
_ROWS_PER_HASHED_VALUE = 8
_FIRST_BLOCK = 4096
_LONGEST_BLOCK = 1 << 18


@dataclass(frozen=True)
class Codes:
    """A code in [0, count) for each row, null included. Some codes may belong to no row.

    `labels(codes)` gives the values behind some codes. Unless `is_distinct`, two codes may have equal values.
    With `is_in_order`, the codes were given out as their values first appeared.
    """

    codes: np.ndarray
    count: int
    labels: Callable[[np.ndarray], Values]
    is_distinct: bool = True
    is_in_order: bool = False

    @property
    def all_labels(self) -> Values:
        return self.labels(np.arange(self.count))


@dataclass(frozen=True)
class Survey:
    """What a sample shows: the quick way to encode a column, if any, and about how many values it has."""

    method: Literal["range", "categories", "hash"] | None
    distinct: float


def dense_limit(rows: int) -> int:
    """The most codes worth keeping, used or not, for a table of this length."""
    return max(2 * rows, _ALWAYS_DENSE)


def is_integer_array(values: Values) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "iub" and values.dtype.isnative


def is_text(values: Values) -> bool:
    dtype = values.dtype
    return isinstance(dtype, pd.StringDtype) or (isinstance(dtype, pd.ArrowDtype) and dtype.kind == "U")


def is_in_arrow(values: Values) -> bool:
    return isinstance(values, pd.arrays.ArrowExtensionArray)


def seems_sorted(values: Values) -> bool:
    """Whether a column is of numbers, and a sample of it ascends."""
    if not (isinstance(values, np.ndarray) and values.dtype.kind in "iuf"):
        return False
    sample = values[:: len(values) // 1024 + 1]
    return bool((sample[:-1] <= sample[1:]).all())


def _hashable(values: Values) -> Any:
    """Arrow's array, or integers that are equal only where the values are the same. It copies nothing."""
    if is_in_arrow(values):
        return values.__arrow_array__() if is_text(values) or values.dtype.kind in "iumM" else None
    if isinstance(values, pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray):
        return values.asi8
    values = np.asarray(values) if is_text(values) else values
    if not isinstance(values, np.ndarray) or not values.dtype.isnative:
        return None
    if values.dtype == object:
        return np.frombuffer(values, np.intp) if values.flags.c_contiguous and len(values) else None
    return (
        values.view(f"i{values.itemsize}") if values.dtype.kind in "iufmM" and values.itemsize <= 8 else None
    )


def _sampled_distinct(hashable: Any) -> float:
    """Chao's estimate, which a few common values do not mislead."""
    rows = sample_rows(len(hashable))
    if isinstance(hashable, np.ndarray):
        counts = np.unique(hashable[rows], return_counts=True)[1]
    else:
        counts = dictionaries.sample_counts(hashable)
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    return len(counts) + min(once * (once - 1) / (2 * twice + 1), once * (len(hashable) / len(rows) - 1))


def survey(values: Values) -> Survey:
    rows = len(values)
    if isinstance(values, pd.Categorical):
        return Survey("categories", len(values.categories))
    if rows and is_integer_array(values):
        sample = values[:: rows // 1024 + 1]
        if (span := int(sample.max()) - int(sample.min()) + 1) <= dense_limit(rows):
            return Survey("range", span if span <= 256 else min(span, _sampled_distinct(values)))
    if not rows or (hashable := _hashable(values)) is None:
        return Survey(None, rows)
    distinct = _sampled_distinct(hashable)
    return Survey(
        "hash" if rows <= SAMPLE_ROWS or distinct * _ROWS_PER_HASHED_VALUE <= rows else None, distinct
    )


def repeats(values: Values) -> Codes | None:
    """The codes that are quick to find, if the column has such."""
    found = survey(values)
    if found.method == "categories":
        codes = _shifted(values.codes, -1, len(values.categories) + 1)
        return Codes(
            codes,
            len(values.categories) + 1,
            lambda own: pd.Categorical.from_codes(own.astype(np.intp) - 1, dtype=values.dtype),
        )
    if found.method == "range":
        return _own_codes(values)
    return _hashed(values, found.distinct) if found.method else None


def _own_codes(values: np.ndarray) -> Codes | None:
    low, high = extremes(values) or (0, 0)
    if high - low >= dense_limit(len(values)):
        return None
    dtype, wide = values.dtype, np.uint64 if values.dtype.kind == "u" else np.int64
    codes = _shifted(values, low, high - low + 1)
    return Codes(codes, high - low + 1, lambda own: (own.astype(wide) + wide(low)).astype(dtype, copy=False))


def _empty_codes(rows: int, count: int) -> np.ndarray:
    return np.empty(rows, np.min_scalar_type(-max(count, 1)))


def _shifted(values: np.ndarray, low: int, count: int) -> np.ndarray:
    codes = _empty_codes(len(values), count)
    # Both operands wrap round in the same way, and the difference is known to fit.
    offset = np.array(low % 2**64, np.uint64).astype(codes.dtype)
    by_blocks(
        lambda rows: np.subtract(values[rows], offset, codes[rows], dtype=codes.dtype, casting="unsafe"),
        len(values),
    )
    return codes


def _hashed(values: Values, distinct: float) -> Codes:
    hashable = _hashable(values)
    if is_in_arrow(values):
        # Numbers may share their memory with an array that can change.
        codes, found = (dictionaries.remembered if is_text(values) else dictionaries.encode)(
            hashable, distinct
        )
        labels = values.dtype.__from_arrow__(pa.chunked_array([found]))
    else:
        codes, found = dictionaries.encode(pa.array(hashable), distinct)
        labels = values.take(first_rows(codes, len(found), len(found))[1])
    return Codes(codes, len(found), labels.take, is_in_arrow(values) or is_integer_array(values), True)


def encode(values: Values) -> Codes:
    """Codes that are equal where pandas takes the values for equal.

    >>> found = encode(np.array(["b", "a", None, "b", np.nan], dtype=object))
    >>> found.codes.tolist(), found.all_labels.tolist()
    ([0, 1, 2, 0, 2], ['b', 'a', nan])
    """
    found = repeats(values)
    if found is not None and found.is_distinct:
        return found
    codes, labels = pd.factorize(values if found is None else found.all_labels, use_na_sentinel=False)
    merged = Codes(codes, len(labels), labels.take, is_in_order=True)
    if found is None:
        return merged
    is_same = len(labels) == found.count
    return replace(
        merged, codes=found.codes if is_same else taken(codes.astype(found.codes.dtype), found.codes)
    )


def taken(table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """`table[codes]`, where -1 is the last entry."""
    result = np.empty(len(codes), table.dtype)
    by_blocks(lambda rows: table.take(codes[rows], out=result[rows], mode="wrap"), len(codes))
    return result


def first_rows(codes: np.ndarray, count: int, used: int) -> tuple[np.ndarray, np.ndarray]:
    """The codes in order of appearance, and the first row of each. It stops once it has seen `used` of them.

    >>> [part.tolist() for part in first_rows(np.array([2, 2, 0, 2]), 3, 2)]
    [[2, 0], [0, 2]]
    """
    first, found = np.full(count, len(codes)), [np.zeros(0, np.intp)]
    start, size = 0, _FIRST_BLOCK
    while used > 0 and start < len(codes):
        block = codes[start : start + size].astype(np.intp)
        rows = np.flatnonzero(first[block] == len(codes))
        block, rows = block[rows], rows + start
        np.minimum.at(first, block, rows)
        found.append(rows[first[block] == rows])
        start, size, used = start + size, min(2 * size, _LONGEST_BLOCK), used - len(found[-1])
    rows = np.concatenate(found)
    return codes[rows].astype(np.intp), rows


def mixed(keys: Sequence[Codes]) -> np.ndarray:
    """The codes of several keys as the digits of one number, of which the first is the most significant."""
    if len(keys) == 1:
        return keys[0].codes
    codes = _empty_codes(len(keys[0].codes), math.prod(max(key.count, 1) for key in keys) + 1)

    def fill(rows: slice) -> None:
        block = codes[rows]
        block[:] = keys[0].codes[rows]
        for key in keys[1:]:
            block *= key.count
            np.add(block, key.codes[rows], block, casting="unsafe")

    by_blocks(fill, len(codes))
    return codes
