"""Sorting the rows of a table, and finding the rows that repeat."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tpuapps.db import keys
from tpuapps.db.query.context import Context
from tpuapps.db.query.elimination import combined_codes
from tpuapps.db.query.evaluation import evaluate
from tpuapps.db.query.plan import SortKey
from tpuapps.db.query.table import Column, Table
from tpuapps.db.reductions import reduce
from tpuapps.db.sorting import Ordering, order_rows


def group_codes(columns: Sequence[Column], size: int) -> keys.Groups:
    """A code for each distinct row of the columns. Nulls are equal to each other."""
    encoded = [column.encode(sort=False) for column in columns]
    return combined_codes([one.codes for one in encoded], [one.count for one in encoded], size)


def is_kept(codes: np.ndarray, count: int, keep: str | bool, valid: np.ndarray | None = None) -> np.ndarray:
    """Flags the "first" or "last" valid row of each code, or with False the codes that occur once."""
    flags = np.zeros(len(codes), bool)
    if len(codes):
        chosen = reduce(str(keep or "first"), None, codes, count, valid=valid)
        flags[chosen.values[chosen.counts > 0 if keep else chosen.counts == 1]] = True
    return flags


def _numbers(column: Column, key: SortKey) -> list[tuple[np.ndarray, int | None]]:
    """Arrays that sort ascending as the key does, each with its number of codes if it has few."""
    values, rows = column.dictionary()
    if rows is None and isinstance(values, np.ndarray) and values.dtype.char in "fd":
        nulls = np.isnan(values)
        first = [(~nulls, 2)] if key.nulls_first and nulls.any() else []
        return [*first, (0.0 - values if key.descending else values + 0.0, None)]
    if (
        rows is None
        and keys.is_integer_array(values)
        and (keys.sampled_span(values) or 0) > keys.dense_limit(len(values))
    ):
        return [(~values if key.descending else values, None)]
    groups = keys.encode([values], sort=True, dropna=True)
    codes = groups.codes.astype(np.int64)
    ranks = np.where(
        codes < 0,
        0 if key.nulls_first else groups.count + 1,
        groups.count - codes if key.descending else codes + 1,
    )
    return [(ranks if rows is None else ranks.take(rows), groups.count + 2)]


def ordering(table: Table, sort_keys: Sequence[SortKey], context: Context) -> Ordering:
    """The stable order of the rows. Keys with few codes are packed into one, which sorts much faster."""
    columns = evaluate(table, [key.expression for key in sort_keys], context)
    packed: list[tuple[np.ndarray, int | None]] = []
    for column, key in zip(columns, sort_keys, strict=True):
        for numbers, count in _numbers(column, key):
            major, major_count = packed[-1] if packed else (None, None)
            if major is not None and major_count and count and major_count * count < 2**62:
                packed[-1] = major.astype(np.int64, copy=False) * count + numbers, major_count * count
            else:
                packed.append((numbers, count))
    arrays = [numbers.astype(np.int32) if count and count < 2**31 else numbers for numbers, count in packed]
    first = arrays[0] if arrays else np.zeros(table.size, np.int32)
    if table.size < 2 or (len(arrays) < 2 and bool((first[1:] >= first[:-1]).all())):
        return Ordering(np.arange(table.size), starts_of_runs(first))
    return order_rows(arrays)


def starts_of_runs(values: np.ndarray) -> np.ndarray:
    flags = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=flags[1:])
    return flags


def sorted_table(table: Table, sort_keys: Sequence[SortKey], context: Context) -> Table:
    rows = ordering(table, sort_keys, context).rows
    return table if bool((rows[1:] > rows[:-1]).all()) else table.take(rows)
