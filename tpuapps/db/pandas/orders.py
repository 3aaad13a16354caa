"""Sorting rows and choosing among them, on the engine. Each function gives row numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tpuapps.db.columns.types import BIGINT
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Ref
from tpuapps.db.logical.measures import SortKey
from tpuapps.db.pandas import parts, plans
from tpuapps.db.pandas.plans import Numbers


def _rows_of(node: plan.Node, row: Ref, strategy: str) -> np.ndarray:
    return plans.run(node, [row], strategy)[0].as_rows()


def sorted_rows(
    keys: Sequence[Numbers | np.ndarray],
    strategy: str,
    ascending: Sequence[bool] | None = None,
    *,
    nulls_first: bool = False,
    limit: int | None = None,
) -> np.ndarray:
    """The rows in the order of the keys, of which the first is the most significant. Ties stay as they are.

    >>> sorted_rows([np.array([1, 0, 1]), np.array([np.nan, 5.0, -1.0])], "auto").tolist()
    [1, 2, 0]
    """
    columns = [key if isinstance(key, Numbers) else Numbers(key) for key in keys]
    most = plans.most_rows(len(columns[0].values), len(keys))
    if len(columns[0].values) > most and (limit is None or limit > most):

        def in_order(rows: np.ndarray) -> np.ndarray:
            own = [column.take(rows) for column in columns]
            return rows if len(rows) > most else rows[_sorted(own, strategy, ascending, nulls_first, None)]

        return np.concatenate(list(map(in_order, parts.by_key(keys, most, ascending, nulls_first))))[:limit]
    return _sorted(columns, strategy, ascending, nulls_first, limit)


def _sorted(
    keys: Sequence[Numbers],
    strategy: str,
    ascending: Sequence[bool] | None,
    nulls_first: bool,
    limit: int | None,
) -> np.ndarray:
    table, refs = plans.scan(*keys)
    directions = zip(refs, ascending or [True] * len(refs), strict=True)
    row = Ref("row", BIGINT)
    node = plan.Sort(
        plan.Number(table, row), tuple(SortKey(ref, not up, nulls_first) for ref, up in directions)
    )
    return _rows_of(node if limit is None else plan.Limit(node, 0, limit), row, strategy)


def unique_rows(codes: Sequence[np.ndarray], keep: str | bool, strategy: str) -> np.ndarray:
    """The "first" or "last" row with each combination of codes, or with False those that occur once."""
    (table, refs), row = plans.scan(*codes), Ref("row", BIGINT)
    return _rows_of(plan.Unique(plan.Number(table, row), tuple(refs), keep), row, strategy)
