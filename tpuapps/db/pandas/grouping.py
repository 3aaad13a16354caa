"""`db.groupby`: pandas' group-by, with its reductions as tensor programs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from tpuapps.db.pandas import adapter  # noqa: F401 (registers the hooks)
from tpuapps.db.pandas.costs import most_host_seconds
from tpuapps.db.pandas.errors import naming_missing_columns, require_table
from tpuapps.db.pandas.routing import Refusal, Route, check_strategy, hand_to_pandas, routed
from tpuapps.runtime import explainable

GROUP_STRATEGIES = ("matmul", "fused", "scatter", "sort")


def groupby(
    table: pd.DataFrame | pd.Series, by: Any = None, *args: Any, strategy: str = "auto", **options: Any
) -> GroupBy:
    """`table.groupby(by, ...)`, whose results equal pandas' in values, dtypes, labels and order.

    `strategy` is "auto", "matmul", "fused", "scatter", "sort" or "host". Each method takes it too.

    >>> import pandas as pd
    >>> sales = pd.DataFrame({"shop": ["b", "a", "b"], "items": [1, 2, 4]})
    >>> groupby(sales, "shop")["items"].sum().to_dict()
    {'a': 2, 'b': 5}
    """
    check_strategy("db.groupby", strategy, GROUP_STRATEGIES)
    require_table("db.groupby", table)
    with naming_missing_columns("db.groupby", table=table):
        return GroupBy(table.groupby(by, *args, **options), strategy)


def _accelerated(name: str) -> Callable[..., Any]:
    def method(self: GroupBy, *args: Any, strategy: str | None = None, **kwargs: Any) -> Any:
        strategy = self._strategy if strategy is None else strategy
        check_strategy(f"db.groupby.{name}", strategy, GROUP_STRATEGIES)
        applied = args[0] if args else kwargs.get("func")
        if (
            name in ("agg", "aggregate", "transform")
            and isinstance(applied, str)
            and applied not in vars(GroupBy)
        ):
            return self._on_pandas(name, f"{applied} has no tensor program", strategy)(*args, **kwargs)
        with routed(Route(strategy), most_host_seconds(self._pandas.obj.size)):
            return getattr(self._pandas, name)(*args, **kwargs)

    method.__name__, method.__qualname__ = name, f"GroupBy.{name}"
    method.__doc__ = f"pandas' `{name}`, which also takes `strategy`."
    return explainable(method)


class GroupBy:
    """What `db.groupby` gives. Any method of pandas' group-by that is not listed here runs on pandas.

    >>> import pandas as pd
    >>> groups = groupby(pd.DataFrame({"k": [1, 1, 2], "v": [1.0, 3.0, 5.0]}), "k")
    >>> groups.agg(top=("v", "max"), rows=("v", "size")).to_dict("list")
    {'top': [3.0, 5.0], 'rows': [2, 1]}
    """

    def __init__(self, pandas_groupby: Any, strategy: str) -> None:
        self._pandas = pandas_groupby
        self._strategy = strategy

    agg = _accelerated("agg")
    aggregate = _accelerated("aggregate")
    all = _accelerated("all")
    any = _accelerated("any")
    count = _accelerated("count")
    cumcount = _accelerated("cumcount")
    cumsum = _accelerated("cumsum")
    diff = _accelerated("diff")
    first = _accelerated("first")
    head = _accelerated("head")
    idxmax = _accelerated("idxmax")
    idxmin = _accelerated("idxmin")
    last = _accelerated("last")
    max = _accelerated("max")
    mean = _accelerated("mean")
    median = _accelerated("median")
    min = _accelerated("min")
    nunique = _accelerated("nunique")
    prod = _accelerated("prod")
    quantile = _accelerated("quantile")
    rank = _accelerated("rank")
    shift = _accelerated("shift")
    size = _accelerated("size")
    std = _accelerated("std")
    sum = _accelerated("sum")
    tail = _accelerated("tail")
    transform = _accelerated("transform")
    value_counts = _accelerated("value_counts")
    var = _accelerated("var")

    def rolling(self, *args: Any, **options: Any) -> Any:
        """pandas' `rolling`, whose methods also take `strategy`."""
        return _Rolling(self._pandas.rolling(*args, **options), self._strategy)

    def __getitem__(self, columns: Any) -> GroupBy:
        with naming_missing_columns("db.groupby", table=self._pandas.obj):
            return GroupBy(self._pandas[columns], self._strategy)

    def __getattr__(self, name: str) -> Any:
        if name in ("_pandas", "_strategy") or name.startswith("__"):
            raise AttributeError(name)
        attribute = getattr(self._pandas, name)
        if isinstance(attribute, pd.api.typing.SeriesGroupBy):
            return GroupBy(attribute, self._strategy)
        if inspect.ismethod(attribute):
            return self._on_pandas(name, f"{name} has no tensor program", self._strategy)
        return attribute

    def _on_pandas(self, name: str, reason: str, strategy: str) -> Callable[..., Any]:
        refusal, method = Refusal(f"db.groupby.{name}", reason), getattr(self._pandas, name)
        return explainable(
            lambda *args, **kwargs: hand_to_pandas(refusal, strategy, lambda: method(*args, **kwargs))
        )

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return iter(self._pandas)

    def __len__(self) -> int:
        return len(self._pandas)

    def __dir__(self) -> list[str]:
        return dir(self._pandas)

    def __repr__(self) -> str:
        return (
            f"<tpuapps.db.GroupBy of a {type(self._pandas.obj).__name__} with {len(self._pandas.obj):,} rows>"
        )


class _Rolling:
    """pandas' grouped windows, whose methods run on a route."""

    def __init__(self, windows: Any, strategy: str) -> None:
        self._pandas = windows
        self._strategy = strategy

    def __getitem__(self, columns: Any) -> _Rolling:
        return _Rolling(self._pandas[columns], self._strategy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self._pandas, name)
        if isinstance(attribute, type(self._pandas)):
            return _Rolling(attribute, self._strategy)

        @explainable
        def method(*args: Any, strategy: str = self._strategy, **options: Any) -> Any:
            check_strategy(f"db.groupby.rolling.{name}", strategy, GROUP_STRATEGIES)
            with routed(Route(strategy)):
                return attribute(*args, **options)

        return method if inspect.ismethod(attribute) else attribute

    def __iter__(self) -> Iterator[Any]:
        return iter(self._pandas)
