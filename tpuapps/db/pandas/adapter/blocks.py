"""One of pandas' group-by kernels, on one block of columns, on the engine."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpuapps.db.columns.types import BIGINT
from tpuapps.db.functions import call, cast
from tpuapps.db.logical.expressions import Expression, Ref
from tpuapps.db.pandas import windows
from tpuapps.db.pandas.adapter import dtypes
from tpuapps.db.pandas.adapter.dtypes import Block
from tpuapps.db.pandas.adapter.groupers import GroupedRows
from tpuapps.db.pandas.plans import Numbers, in_one_word, row_numbers
from tpuapps.db.pandas.reductions import Measures, or_neutral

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
        return max(self.min_count, 0 if self.how in ("sum", "prod") else 1)

    def lowered(self, measures: Measures, given: Ref, *more: Ref, has_nulls: bool) -> list[Expression]:
        """One result, or one for each quantile. `more` are the row numbers, or the rest of a summand."""
        how = self.how
        if how == "quantile":
            return [
                measures.statistic(how, given, q=q, interpolation=self.interpolation) for q in self.quantiles
            ]
        is_whole = (
            call("eq", measures.add("count"), measures.add("count", given)) if self._counts_nulls else None
        )
        if how in ("count", "nunique"):
            result = measures.add("count", given, distinct=how == "nunique")
            return [result if is_whole is None else call("add", result, cast(call("not", is_whole), BIGINT))]
        if how in ("idxmin", "idxmax"):
            result = measures.add("first" if how == "idxmin" else "last", more[0], by=given)
        elif how in ("min", "max", "first", "last"):
            result = measures.add(how, given)
        else:
            results = [
                measures.total(how, part)
                if how in ("sum", "prod")
                else measures.statistic(how, part, self.ddof)
                for part in (given, *more)
            ]
            result = in_one_word(functools.reduce(functools.partial(call, "add"), results))
        if how in ("sum", "prod") and self.fewest_rows == 0 and has_nulls:
            result = or_neutral(how, result)
        result = measures.with_at_least(self.fewest_rows, given, result)
        return [result if is_whole is None else call("case", is_whole, result)]

    @property
    def _counts_nulls(self) -> bool:
        return self.keeps_nulls or not self.skipna


def reduce_block(block: Block, reduction: Reduction, rows: GroupedRows) -> Block:
    """The reduction of each column, with one result for each row of the result index (and each quantile)."""
    how = reduction.how
    if dtypes.family(block) == "arrow" and how != "count":
        return dtypes.to_arrow(reduce_block(dtypes.from_arrow(block), reduction, rows))
    if block.dtype == object and how in ("min", "max"):
        reduction = replace(reduction, min_count=-1)  # pandas compares objects in Python, and ignores it
    results = [_reduce_column(column, reduction, rows) for column in dtypes.columns_of(block)]
    values, missing = (np.stack(arrays) if arrays[1:] else arrays[0] for arrays in zip(*results, strict=True))
    shape = (*block.shape[:-1], values.shape[-1])
    values, missing = values.reshape(shape), missing.reshape(shape)
    if how == "quantile":
        values = dtypes.quantile_values(block, values, missing, reduction.interpolation)
    return dtypes.restore(how, block, values, missing)


def _summands(column: np.ndarray) -> list[np.ndarray]:
    """The column, or two that add up to it if large values of both signs could cancel and swamp small ones.

    Rounding to the grid of a large power of two gives a part whose sums are exact in any order, and the rest
    is tiny (Rump's extraction). That keeps the digits that pandas' compensated sums keep.
    """
    if column.dtype != np.float64 or len(column) > _LONGEST_COMPENSATED:
        return [column]
    sizes = np.abs(column[(column != 0) & ~np.isnan(column)])
    has_both_signs = (column < 0).any() and (column > 0).any()
    if not has_both_signs or not 1e-280 < sizes.max() < 1e280 or sizes.max() < _WIDE_RANGE * sizes.min():
        return [column]
    grid = 2.0 ** np.ceil(np.log2(2 * sizes.sum()))
    leading = (column + grid) - grid
    return [leading, column - leading]


def _reduce_column(column: Block, reduction: Reduction, rows: GroupedRows) -> tuple[np.ndarray, np.ndarray]:
    """The results in the order of the result index, and where they are missing."""
    numbers = dtypes.to_numbers(reduction.how, column).without_nan()
    if dtypes.family(column) == "other" and reduction.how in ("min", "max"):
        reduction = replace(reduction, how=f"idx{reduction.how}")
    how, given, columns = reduction.how, numbers.values.dtype, [numbers]
    if how in ("idxmin", "idxmax"):
        columns.append(Numbers(row_numbers(len(column))))
    elif how in ("sum", "mean") and len(parts := _summands(numbers.values)) > 1:
        columns = [Numbers(part, numbers.valid) for part in parts]
    lower = functools.partial(reduction.lowered, has_nulls=numbers.valid is not None)
    if how in ("min", "max", "first", "last"):
        dtype = given
    elif how in ("sum", "prod"):
        dtype = np.dtype("i8" if given.kind == "b" else f"{given.kind}8")
    else:
        exact = how in ("count", "nunique", "idxmin", "idxmax")
        dtype = np.dtype(bool if how in ("any", "all") else np.int64 if exact else np.float64)
    neutral = int(how in ("prod", "all")) if reduction.fewest_rows == 0 else None
    found = rows.aggregate(columns, lower, dtype, neutral)
    values, missing = (np.stack(x, axis=1).ravel() if x[1:] else x[0] for x in zip(*found, strict=True))
    return values, missing


def transform_block(block: Block, how: str, options: dict[str, Any], rows: GroupedRows) -> Block:
    """The "cumsum" or "rank" of each column within its groups."""
    family = dtypes.family(block)
    if family == "arrow":
        return dtypes.to_arrow(transform_block(dtypes.from_arrow(block), how, options, rows))
    columns = [dtypes.to_numbers(how, column).without_nan() for column in dtypes.columns_of(block)]
    dropped = np.zeros(len(rows.codes), bool) if rows.dropped is None else rows.dropped
    if how == "rank":
        rules = [options[name] for name in ("ties_method", "ascending", "na_option", "pct")]
        ranks = np.stack([windows.ranks(rows.codes, one, *rules, rows.strategy) for one in columns])  # type: ignore[call-arg]
        ranks[:, dropped] = np.nan
        return ranks.reshape(block.shape)
    # pandas makes room for the NaN of a row without a group by adding in float64.
    as_floats = rows.dropped is not None and family != "nullable"
    totals, gaps = [], []
    for values, valid in columns:
        parts = _summands(values.astype(np.float64) if as_floats else values)
        running: Any = sum(
            windows.running_sums(rows.codes, Numbers(part, valid), rows.strategy) for part in parts
        )
        totals.append(running.view(np.uint64) if parts[0].dtype.kind == "u" else running)
        gaps.append(dropped if valid is None else dropped | ~valid)
    return dtypes.restore(how, block, *(np.stack(part).reshape(block.shape) for part in (totals, gaps)))
