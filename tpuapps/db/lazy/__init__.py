"""`db.lazy`: pandas' method chains, recorded as a plan and run by `collect`."""

from __future__ import annotations

import os
from typing import Any

import pandas as pd

from tpuapps.db.lazy.files import table_of
from tpuapps.db.lazy.frame import LazyFrame
from tpuapps.storage.tables import Source, open_table

__all__ = ["LazyFrame", "lazy"]


def lazy(
    source: pd.DataFrame | pd.Series | LazyFrame | Source | str | os.PathLike[str], /, **options: Any
) -> LazyFrame:
    """Start a query on a DataFrame, or on a CSV or Parquet file.

    The chain's `collect()` gives what the same chain gives in pandas, but a join that is followed by sums,
    counts, means or extremes is never built. `options` are those of `pandas.read_csv` or `read_parquet`.

    >>> import pandas as pd
    >>> from tpuapps import db
    >>> sales = pd.DataFrame({"item": [1, 1, 2], "count": [3, 4, 5]})
    >>> items = pd.DataFrame({"item": [1, 2], "kind": ["tea", "jam"]})
    >>> db.lazy(sales).merge(items, on="item").groupby("kind")["count"].sum().collect().to_dict()
    {'jam': 5, 'tea': 7}
    """
    is_arrow = hasattr(type(source), "__arrow_c_stream__") and not isinstance(
        source, pd.DataFrame | pd.Series
    )
    if is_arrow or isinstance(source, str | os.PathLike | Source):
        return LazyFrame._scanning(*table_of(open_table(source, like_pandas=True, **options)))
    if options:
        raise TypeError(f"db.lazy: the options {sorted(options)} apply only to a file.")
    return LazyFrame.of(source, "db.lazy")
