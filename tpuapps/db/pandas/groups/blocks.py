"""One of pandas' group-by kernels, on one block of columns, as tensor programs."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpuapps.db.pandas.groups import dtypes
from tpuapps.db.pandas.groups.dtypes import Block
from tpuapps.db.pandas.groups.reductions import cumulative, reduce, sum_alone
from tpuapps.db.pandas.groups.rows import GroupedRows

_NEVER_MISSING = frozenset({"count", "nunique", "any", "all"})
# On a longer column, looking for cancellation would cost as much as the sum.
_LONGEST_COMPENSATED = 1 << 16
_WIDE_RANGE = 2.0**26


@dataclass(frozen=True)
class Reduction:
    """A reduction with pandas' options. `keeps_nulls` is for nunique: a null counts as one more value."""

    how: str
    min_count: int = -1
    skipna: bool = True
    ddof: int = 1
    keeps_nulls: bool = False
    quantiles: Any = None
    interpolation: str = "linear"

    @property
    def fewest_rows(self) -> int:
        """A group with fewer valid rows has no result."""
        if self.how in _NEVER_MISSING:
            return 0
        if self.how in ("var", "std"):
            return max(self.ddof + 1, 1)
        return max(self.min_count, 0 if self.how in ("sum", "prod") else 1)


def reduce_block(block: Block, reduction: Reduction, rows: GroupedRows) -> Block:
    """The reduction of each column, with one result for each row of the result index (and each quantile)."""
    how = reduction.how
    if dtypes.family(block) == "arrow" and how != "count":
        return dtypes.to_arrow(reduce_block(dtypes.from_arrow(block), reduction, rows))
    if block.dtype == object and how in ("min", "max"):
        reduction = replace(reduction, min_count=-1)  # pandas compares objects in Python, and ignores it
    results = [_reduce_by_parts(column, reduction, rows) for column in dtypes.columns_of(block)]
    values, missing = (
        np.stack([array[rows.order].ravel() for array in arrays]) for arrays in zip(*results, strict=True)
    )
    shape = (*block.shape[:-1], values.shape[-1])
    values, missing = values.reshape(shape), missing.reshape(shape)
    if how == "quantile":
        values = dtypes.quantile_values(block, values, missing, reduction.interpolation)
    return dtypes.restore(how, block, values, missing)


def _summands(column: Block) -> list[Block]:
    """The column, or two that add up to it if large values of both signs could cancel and swamp small ones.

    Rounding to the grid of a large power of two gives a part whose sums are exact in any order, and the rest
    is tiny (Rump's extraction). That keeps the digits that pandas' compensated sums keep.
    """
    is_float64 = isinstance(column, np.ndarray) and column.dtype == np.float64
    if not is_float64 or len(column) > _LONGEST_COMPENSATED:
        return [column]
    sizes = np.abs(column[(column != 0) & ~np.isnan(column)])
    has_both_signs = (column < 0).any() and (column > 0).any()
    if not has_both_signs or not 1e-280 < sizes.max() < 1e280 or sizes.max() < _WIDE_RANGE * sizes.min():
        return [column]
    grid = 2.0 ** np.ceil(np.log2(2 * sizes.sum()))
    leading = (column + grid) - grid
    return [leading, column - leading]


def _reduce_by_parts(column: Block, reduction: Reduction, rows: GroupedRows) -> tuple[np.ndarray, np.ndarray]:
    parts = _summands(column) if reduction.how in ("sum", "mean") else [column]
    values, missing = zip(*(_reduce_column(part, reduction, rows) for part in parts), strict=True)
    return functools.reduce(np.add, values), missing[0]


def _reduce_column(column: Block, reduction: Reduction, rows: GroupedRows) -> tuple[np.ndarray, np.ndarray]:
    """A value for each code, and where it is missing."""
    how = reduction.how
    values, valid = dtypes.to_numbers(how, column)
    is_label = dtypes.family(column) == "other"
    if how == "sum" and reduction.fewest_rows == 0 and reduction.skipna:
        assert values is not None
        totals = sum_alone(values, rows.codes, rows.count, valid=valid, strategy=rows.strategy)
        rows.note_used(totals != 0)
        return totals, np.zeros(rows.count, bool)
    result = reduce(
        f"idx{how}" if is_label and how in ("min", "max") else how,
        values,
        rows.codes,
        rows.count,
        valid=valid,
        strategy=rows.strategy,
        ddof=reduction.ddof,
        q=reduction.quantiles,
        interpolation=reduction.interpolation,
    )
    can_skip = valid is not None or (values is not None and values.dtype.kind == "f")
    if can_skip:
        rows.note_used(result.counts > 0)
    else:
        rows.sizes = result.counts
    if reduction.keeps_nulls:
        return result.values + (rows.sizes > result.counts), np.zeros(rows.count, bool)
    missing = result.counts < reduction.fewest_rows
    if not reduction.skipna:
        missing |= rows.sizes > result.counts
    if how == "quantile":
        missing = np.broadcast_to(missing[:, None], result.values.shape)
    return result.values, missing


def accumulate_block(block: Block, rows: GroupedRows) -> Block:
    """The running sum of each column within its groups."""
    family = dtypes.family(block)
    if family == "arrow":
        return dtypes.to_arrow(accumulate_block(dtypes.from_arrow(block), rows))
    # pandas makes room for the NaN of a row without a group by adding in float64.
    as_floats = rows.drops_rows and family != "nullable"
    totals, gaps = [], []
    for column in dtypes.columns_of(block):
        values, valid = dtypes.to_numbers("cumsum", column)
        assert values is not None
        if as_floats and values.dtype.kind != "f":
            values = values.astype(np.float64)
        missing = rows.codes < 0 if valid is None else (rows.codes < 0) | ~valid
        gaps.append(missing | np.isnan(values) if values.dtype.kind == "f" else missing)
        running = [
            cumulative("cumsum", part, rows.codes, rows.count, valid=valid, strategy=rows.strategy)
            for part in _summands(values)
        ]
        totals.append(functools.reduce(np.add, running))
    return dtypes.restore("cumsum", block, *(np.stack(part).reshape(block.shape) for part in (totals, gaps)))
