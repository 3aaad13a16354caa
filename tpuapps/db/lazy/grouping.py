"""`groupby` on lazy frames: pandas' ways of asking for aggregates, and the names of the result."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from tpuapps.db.lazy import steps
from tpuapps.db.lazy.aggregation import Request, aggregated
from tpuapps.db.lazy.chain import Chain, as_list
from tpuapps.db.lazy.series import LazySeries
from tpuapps.db.lazy.state import Binder, NeedsRows

if TYPE_CHECKING:
    from tpuapps.db.lazy.frame import LazyFrame

_FUNCTIONS = (
    *("sum", "count", "size", "mean", "min", "max", "var", "std", "prod"),
    *("first", "last", "any", "all", "nunique", "median", "quantile"),
)
_INDEX_FUNCTIONS = ("idxmin", "idxmax")
# pandas' `agg` takes these too, but they give a row for each row and not for each group.
_ROW_FUNCTIONS = (
    *("cumsum", "cumprod", "cummin", "cummax", "cumcount", "ngroup", "rank", "shift", "diff"),
    *("pct_change", "ffill", "bfill", "fillna", "head", "tail", "nth", "sample"),
)
_FIRST_OPTION = {"var": "ddof", "std": "ddof", "quantile": "q"}


@dataclass(frozen=True, repr=False)
class LazyGroupBy:
    """The groups of a lazy frame. It has pandas' `agg`, and `sum`, `count`, `mean` and the other reductions.

    >>> import pandas as pd
    >>> from tpuapps import db
    >>> groups = db.lazy(pd.DataFrame({"k": [1, 1, 2], "v": [3, 4, 5]})).groupby("k")
    >>> groups.agg(total=("v", "sum"), rows=("v", "size")).collect().to_dict("list")
    {'total': [7, 5], 'rows': [2, 1]}
    """

    _chain: Chain
    _keys: tuple[Hashable, ...]
    _as_index: bool
    _options: Mapping[str, bool]
    _selection: Any = None

    def __getitem__(self, columns: Any) -> LazyGroupBy:
        for name in as_list(columns):
            self._chain.column(name, "groupby")
        return replace(self, _selection=columns if isinstance(columns, Hashable) else list(columns))

    def __getattr__(self, name: str) -> Any:
        if name in _FUNCTIONS or name in _INDEX_FUNCTIONS:
            return functools.partial(self._reduce, name)
        if not name.startswith("_") and name in self._chain.names:
            return self[name]
        raise AttributeError(f"lazy groups have no {name!r}. Use agg, or call collect() before groupby.")

    @property
    def _is_series(self) -> bool:
        return self._selection is not None and not isinstance(self._selection, list)

    @property
    def _columns(self) -> list[Hashable]:
        if self._selection is not None:
            return as_list(self._selection)
        return [name for name in self._chain.names if name not in self._keys]

    def agg(self, func: Any = None, /, **named: Any) -> LazyFrame | LazySeries:
        """Aggregate as `DataFrameGroupBy.agg` does: by name, list, dict or keywords."""
        if func is None:
            return self._frame([self._named_request(name, spec) for name, spec in named.items()])
        if isinstance(func, str) or callable(func):
            return self._reduce(func, **named)
        if named:
            raise TypeError("db.lazy agg: give a list or dict of functions, or keywords, but not both.")
        if self._is_series:
            if isinstance(func, Mapping):
                raise TypeError("db.lazy agg: one column takes a list of functions or keywords, not a dict.")
            return self._frame([Request(name, self._selection, one) for name, one in _with_names(func)])
        specs = func if isinstance(func, Mapping) else dict.fromkeys(self._columns, func)
        if not any(isinstance(spec, list | tuple) for spec in specs.values()):
            return self._frame([Request(column, column, spec) for column, spec in specs.items()])
        pairs = [(column, *pair) for column, spec in specs.items() for pair in _with_names(spec)]
        return self._frame([Request((column, name), column, one) for column, name, one in pairs])

    aggregate = agg

    def head(self, n: int = 5) -> LazyFrame | LazySeries:
        """The first rows of each group, in their own order."""
        from tpuapps.db.lazy.frame import LazyFrame

        if operator.index(n) < 0:
            raise ValueError(
                f"db.lazy head: n must not be negative, but is {n}. Call collect() before groupby."
            )
        keys = [self._chain.column(key, "groupby", or_index=True) for key in self._keys]
        step = functools.partial(steps.group_heads, most=int(n), dropna=self._options["dropna"])
        frame = LazyFrame(self._chain.then(step, *keys))
        return frame if self._selection is None else frame[self._selection]

    def _named_request(self, name: str, spec: Any) -> Request:
        if self._is_series:
            return Request(name, self._selection, spec)
        if isinstance(spec, pd.NamedAgg):
            if getattr(spec, "args", ()):
                raise TypeError(f"db.lazy agg: give the arguments of {name} by keyword.")
            return Request(name, spec.column, spec.aggfunc, tuple(getattr(spec, "kwargs", {}).items()))
        if not isinstance(spec, tuple) or len(spec) != 2:
            raise TypeError(f"db.lazy agg: {name} must be a pair (column, function), not {spec!r}.")
        return Request(name, *spec)

    def _reduce(self, function: Any, *arguments: Any, **options: Any) -> LazyFrame | LazySeries:
        if arguments:
            if function not in _FIRST_OPTION or len(arguments) > 1:
                raise TypeError(f"db.lazy {function}: give its options by keyword.")
            options[_FIRST_OPTION[function]] = arguments[0]
        if pd.api.types.is_list_like(options.get("q")):
            raise TypeError("db.lazy quantile: give one q, or call collect() before groupby.")
        columns = self._numeric_columns() if options.pop("numeric_only", False) else self._columns
        if function == "size":
            requests = [
                Request(
                    "size",
                    self._selection if self._is_series else self._keys[0],
                    "size",
                    has_column=self._is_series,
                )
            ]
        else:
            requests = [Request(name, name, function, tuple(options.items())) for name in columns]
        frame = self._frame(requests, keeps_columns_name=function != "size")
        if not self._as_index or not (self._is_series or function == "size"):
            return frame
        return LazySeries(
            frame._chain, frame._chain.columns[0][1], self._selection if self._is_series else None
        )

    def _numeric_columns(self) -> list[Hashable]:
        chain = replace(
            self._chain, columns=tuple((name, self._chain.column(name, "groupby")) for name in self._columns)
        )
        try:
            values = chain.bound(Binder("auto", is_dry=True)).columns
        except NeedsRows as step:
            raise TypeError(
                f"db.lazy: numeric_only needs dtypes that depend on the rows ({step}). Select the columns."
            ) from None
        pairs = zip(self._columns, values, strict=True)
        return [name for name, value in pairs if pd.api.types.is_numeric_dtype(value.kind.dtype)]

    def _frame(self, requests: Sequence[Request], *, keeps_columns_name: bool = False) -> LazyFrame:
        from tpuapps.db.lazy.frame import LazyFrame

        if not requests:
            raise TypeError("db.lazy agg: there is nothing to aggregate. Give name=(column, function).")
        for request in requests:
            self._chain.column(request.column, "agg", or_index=True)
            if request.function in _ROW_FUNCTIONS:
                raise ValueError(
                    f"db.lazy agg: {request.function!r} does not aggregate. Call collect() before groupby."
                )
            if not callable(request.function) and not hasattr(
                pd.api.typing.SeriesGroupBy, str(request.function)
            ):
                raise ValueError(f"db.lazy agg: {request.function!r} is not one of {', '.join(_FUNCTIONS)}.")
        rows = functools.partial(aggregated, self._chain, self._keys, tuple(requests), self._options)
        title = self._chain.columns_name if keeps_columns_name else None
        chain = Chain.of(rows, [request.name for request in requests], self._keys, title)
        if not self._as_index:
            keys = tuple((chain.label(name), key) for name, key in chain.index if name not in chain.names)
            chain = replace(chain, columns=keys + chain.columns).renumbered()
        return LazyFrame(chain)


def _with_names(functions: Any) -> list[tuple[Hashable, Callable[..., Any] | str]]:
    """Each function with pandas' name for its result."""
    functions = list(functions) if isinstance(functions, list | tuple) else [functions]
    pairs = [one if isinstance(one, tuple) else (getattr(one, "__name__", one), one) for one in functions]
    lambdas = [position for position, (name, _) in enumerate(pairs) if name == "<lambda>"]
    for number, position in enumerate(lambdas if len(pairs) > 1 else []):
        pairs[position] = (f"<lambda_{number}>", pairs[position][1])
    return pairs
