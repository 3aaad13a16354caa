"""Turn key columns of any dtype into dense integer codes, on the host.

Integers of small range are their own codes, because hashing them costs more than the work that
follows. Some codes may therefore belong to no row. The code -1 marks a row that takes no part.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

Column = Any  # a Series, an Index, a NumPy array or an ExtensionArray

_ALWAYS_DENSE = 65_536
_SAMPLE_ROWS = 1024


@dataclass(frozen=True)
class Groups:
    """One code below `count` for each row. `codes` may share memory with the key: never write to it.

    `labels(codes)` gives the keys behind some codes, as one Index per key column.
    """

    codes: np.ndarray
    count: int
    labels: Callable[[np.ndarray], list[pd.Index]]


@dataclass(frozen=True)
class PairCodes:
    """Codes below `count` for the rows of two tables; equal keys have equal codes."""

    left: np.ndarray
    right: np.ndarray
    count: int


def encode(columns: Sequence[Column], *, sort: bool = True, dropna: bool = True) -> Groups:
    """Give each distinct combination of `columns` a code. With `sort`, keys ascend, nulls last.

    >>> groups = encode([np.array(["b", "a", None, "b"], dtype=object)])
    >>> groups.codes.tolist(), groups.labels(np.array([1]))[0].tolist()
    ([1, 0, -1, 1], ['b'])
    """
    groups = _encode_column(columns[0], sort, dropna)
    for column in columns[1:]:
        groups = _refine(groups, _encode_column(column, sort, dropna), sort)
    return groups


def combine_pairs(pairs: Sequence[PairCodes], *, sort: bool) -> PairCodes:
    """The codes of a composite join key, from those of its columns."""
    if len(pairs) == 1:
        return pairs[0]
    codes, count = np.concatenate([pairs[0].left, pairs[0].right]), pairs[0].count
    for pair in pairs[1:]:
        codes, count, _ = _mix(codes, count, np.concatenate([pair.left, pair.right]), pair.count, sort)
    left_rows = len(pairs[0].left)
    return PairCodes(codes[:left_rows], codes[left_rows:], count)


def own_pair_codes(left: Column, right: Column) -> PairCodes | None:
    """Two integer columns as their own codes, or None if they are not integers of a small joint range."""
    if not (is_integer_array(left) and is_integer_array(right)):
        return None
    limit = dense_limit(len(left) + len(right))
    left_range = small_range(left, limit)
    right_range = left_range and small_range(right, limit)
    if left_range is None or right_range is None:
        return None
    low = min(left_range[0], right_range[0])
    count = max(left_range[1], right_range[1]) - low + 1
    if count > limit:
        return None
    return PairCodes(_shifted(left, low, count), _shifted(right, low, count), count)


def sampled_span(column: Column) -> int | None:
    """A cheap lower bound on the codes that an integer column needs as its own; None for other types."""
    values = _array(column)
    if not is_integer_array(values) or len(values) == 0:
        return None
    sample = _sample(values)
    return int(sample.max()) - int(sample.min()) + 1


def sampled_distinct(column: Column) -> int:
    """About how many values an integer column holds, by the birthday problem. Skew makes it too few."""
    sample = _sample(_array(column))
    repeats = len(sample) - len(pd.unique(sample))
    return min(len(sample) ** 2 // max(2 * repeats, 1), sampled_span(column) or 0)


def seems_unique(column: Column) -> bool:
    """Whether an integer column has the range for distinct values, and repeats none in its first rows.

    Among n values, some 8√n hold dozens of repeats if each value occurs twice.
    """
    head = _array(column)[: 8 * math.isqrt(len(column))]
    return (sampled_span(column) or 0) >= 0.9 * len(column) and len(pd.unique(head)) == len(head)


def seems_sorted(column: Column) -> bool:
    """Whether a sample of an integer column ascends."""
    sample = _sample(_array(column))
    return bool((sample[:-1] <= sample[1:]).all())


def dense_limit(rows: int) -> int:
    """The most codes worth keeping, used or not, for a table of this length."""
    return max(2 * rows, _ALWAYS_DENSE)


def is_integer_array(values: Column) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "iub" and values.dtype.isnative


def _array(column: Column) -> Any:
    """The NumPy array or ExtensionArray behind a column, without copying."""
    if isinstance(column, pd.MultiIndex):
        return column.to_numpy()
    if isinstance(column, (pd.Series, pd.Index)):
        return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
    return column


def _sample(values: np.ndarray) -> np.ndarray:
    return values[:: max(1, len(values) // _SAMPLE_ROWS)]


def small_range(values: np.ndarray, limit: int) -> tuple[int, int] | None:
    """Bounds of an integer array, if less than `limit` apart. The lower one may be a loose 0."""
    if len(values) == 0:
        return None
    sample = _sample(values)
    low, high = int(sample.min()), int(sample.max())
    if high - low >= limit:
        return None
    if 0 <= low <= high // 8:
        # Read as unsigned, a negative number is huge, so that one pass checks both bounds.
        high = int(values.view(f"u{values.itemsize}").max())
        if high < min(limit, 2 ** (8 * values.itemsize - 1)):
            return 0, high
    low, high = int(values.min()), int(values.max())
    return (low, high) if high - low < limit else None


def _code_dtype(count: int) -> np.dtype:
    return np.dtype(np.int32 if count < 2**31 else np.int64)


def _shifted(values: np.ndarray, low: int, count: int) -> np.ndarray:
    """`values - low` as signed integers."""
    if low == 0 and count <= 2 ** (8 * values.itemsize - 1):
        return values.view(f"i{values.itemsize}")
    # Both operands wrap round in the same way, and the difference is known to fit.
    dtype = _code_dtype(count)
    offset = np.array(low % 2**64, dtype=np.uint64).astype(dtype)
    return np.subtract(values, offset, dtype=dtype, casting="unsafe")


def _encode_column(column: Column, sort: bool, dropna: bool) -> Groups:
    values = _array(column)
    bounds = small_range(values, dense_limit(len(values))) if is_integer_array(values) else None
    if bounds is not None:
        low, high = bounds
        dtype, wide = values.dtype, np.uint64 if values.dtype.kind == "u" else np.int64

        def integer_labels(codes: np.ndarray) -> list[pd.Index]:
            return [pd.Index((codes.astype(wide) + wide(low)).astype(dtype))]

        return Groups(_shifted(values, low, high - low + 1), high - low + 1, integer_labels)

    if isinstance(values, pd.Categorical):
        row_codes = values.codes
        uniques = pd.Categorical.from_codes(np.arange(len(values.categories)), dtype=values.dtype)
    else:
        row_codes, uniques = pd.factorize(values, sort=sort)
    null_code = len(uniques)
    keeps_nulls = not dropna and _has_nulls(row_codes)

    def labels(codes: np.ndarray) -> list[pd.Index]:
        positions = np.where(codes == null_code, -1, codes.astype(np.intp))
        taken = pd.api.extensions.take(uniques, positions, allow_fill=True)
        return [pd.Index(taken, dtype=object if taken.dtype == object else None, tupleize_cols=False)]

    if keeps_nulls:
        row_codes = np.where(row_codes < 0, np.int64(null_code), row_codes)
    return Groups(row_codes, null_code + keeps_nulls, labels)


def _has_nulls(codes: np.ndarray) -> bool:
    return len(codes) > 0 and bool(codes.min() < 0)


def _mix(
    major: np.ndarray, major_count: int, minor: np.ndarray, minor_count: int, sort: bool
) -> tuple[np.ndarray, int, np.ndarray | None]:
    """Codes of pairs of codes, their count and, if they were renumbered, each one's mixed-radix number."""
    count = major_count * minor_count
    codes = np.multiply(major, minor_count, dtype=_code_dtype(max(count, minor_count)), casting="unsafe")
    np.add(codes, minor, out=codes, casting="unsafe")
    if _has_nulls(major) or _has_nulls(minor):
        codes[(major < 0) | (minor < 0)] = -1
    if count <= dense_limit(len(codes)):
        return codes, count, None
    codes, numbers = pd.factorize(pd.arrays.IntegerArray(codes, codes < 0), sort=sort)
    return codes, len(numbers), numbers.to_numpy(dtype=np.int64)


def _refine(major: Groups, minor: Groups, sort: bool) -> Groups:
    row_codes, count, numbers = _mix(major.codes, major.count, minor.codes, minor.count, sort)
    major_labels, minor_labels, radix = major.labels, minor.labels, max(minor.count, 1)

    def labels(codes: np.ndarray) -> list[pd.Index]:
        high, low = np.divmod(codes.astype(np.int64) if numbers is None else numbers[codes], radix)
        return major_labels(high) + minor_labels(low)

    return Groups(row_codes, count, labels)
