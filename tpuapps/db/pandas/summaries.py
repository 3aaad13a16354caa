"""`db.pivot_table`, `db.crosstab` and `db.value_counts`: pandas' own, over accelerated group-bys."""

from __future__ import annotations

from typing import Any

import pandas as pd

from tpuapps.db.pandas.errors import naming_missing_columns, require_table
from tpuapps.db.pandas.grouping import GROUP_STRATEGIES
from tpuapps.db.pandas.routing import Route, check_strategy, routed
from tpuapps.runtime import explainable


@explainable
def pivot_table(data: pd.DataFrame, *args: Any, strategy: str = "auto", **options: Any) -> pd.DataFrame:
    """`pandas.pivot_table`, with the strategies of `db.groupby`.

    >>> import pandas as pd
    >>> sales = pd.DataFrame({"shop": ["a", "a", "b"], "year": [1, 2, 1], "items": [3, 4, 5]})
    >>> pivot_table(sales, "items", "shop", "year", aggfunc="sum", fill_value=0).to_numpy().tolist()
    [[3, 4], [5, 0]]
    """
    check_strategy("db.pivot_table", strategy, GROUP_STRATEGIES)
    require_table("db.pivot_table", data)
    with naming_missing_columns("db.pivot_table", data=data), routed(Route(strategy)):
        return pd.pivot_table(data, *args, **options)


@explainable
def crosstab(index: Any, columns: Any, *args: Any, strategy: str = "auto", **options: Any) -> pd.DataFrame:
    """`pandas.crosstab`, with the strategies of `db.groupby`.

    >>> import pandas as pd
    >>> crosstab(pd.Series(["a", "a", "b"]), pd.Series([1, 1, 2])).to_numpy().tolist()
    [[2, 0], [0, 1]]
    """
    check_strategy("db.crosstab", strategy, GROUP_STRATEGIES)
    with routed(Route(strategy)):
        return pd.crosstab(index, columns, *args, **options)


@explainable
def value_counts(values: Any, *args: Any, strategy: str = "auto", **options: Any) -> pd.Series:
    """The `value_counts` of a Series, a DataFrame or a list of values, with the strategies of `db.groupby`.

    >>> value_counts(["a", "b", "b"]).to_dict()
    {'b': 2, 'a': 1}
    """
    check_strategy("db.value_counts", strategy, GROUP_STRATEGIES)
    table = values if isinstance(values, pd.DataFrame | pd.Series) else pd.Series(values)
    with naming_missing_columns("db.value_counts", table=table), routed(Route(strategy)):
        return table.value_counts(*args, **options)
