"""`db.merge`: pandas' merge, with the row pairs found by a tensor program."""

from __future__ import annotations

from typing import Any

import pandas as pd

from tpuapps.db.pandas import adapter  # noqa: F401 (registers the hooks)
from tpuapps.db.pandas.errors import naming_missing_columns, require_table
from tpuapps.db.pandas.routing import Route, check_strategy, routed
from tpuapps.runtime import explainable


@explainable
def merge(
    left: pd.DataFrame | pd.Series,
    right: pd.DataFrame | pd.Series,
    how: str = "inner",
    on: Any = None,
    left_on: Any = None,
    right_on: Any = None,
    left_index: bool = False,
    right_index: bool = False,
    sort: bool = False,
    suffixes: Any = ("_x", "_y"),
    copy: bool | None = None,
    indicator: str | bool = False,
    validate: str | None = None,
    *,
    strategy: str = "auto",
) -> pd.DataFrame:
    """`pandas.merge`, whose result it equals in values, dtypes, labels and order.

    `strategy` is "auto", "matmul" (a blocked one-hot product), "gather", "sort" or "host".

    >>> import pandas as pd
    >>> orders = pd.DataFrame({"user": [2, 1, 2], "items": [5, 6, 7]})
    >>> users = pd.DataFrame({"user": [1, 2], "city": ["Oslo", "Lima"]})
    >>> merge(orders, users, on="user")["city"].tolist()
    ['Lima', 'Oslo', 'Lima']
    """
    check_strategy("db.merge", strategy, ("matmul", "gather", "sort"))
    require_table("db.merge", left)
    require_table("db.merge", right)
    options: dict[str, Any] = {
        "sort": sort,
        "suffixes": suffixes,
        "indicator": indicator,
        "validate": validate,
    }
    if copy is not None:  # pandas 3 warns if it is given at all
        options["copy"] = copy
    with naming_missing_columns("db.merge", left=left, right=right), routed(Route(strategy)):
        return pd.merge(left, right, how, on, left_on, right_on, left_index, right_index, **options)
