"""`groupby` on lazy frames: pandas' ways of asking for aggregates, and the names of the result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from tpuapps.db.grouping import groupby
from tpuapps.db.query import plan
from tpuapps.db.query.context import Context
from tpuapps.db.query.expressions import Ref
from tpuapps.db.lazy.series import LazySeries
from tpuapps.db.lazy.state import State, as_list, frame_call

if TYPE_CHECKING:
    from tpuapps.db.lazy.frame import LazyFrame

_FUNCTIONS = (
    *("sum", "count", "size", "mean", "min", "max", "var", "std", "prod"),
    *("first", "last", "any", "all", "nunique", "median", "quantile"),
)
# These read the index, so they get whole frames, as Python functions do.
_INDEX_FUNCTIONS = ("idxmin", "idxmax")
# pandas' `agg` takes these too, but they give a row for each row and not for each group.
_ROW_FUNCTIONS = (
    *("cumsum", "cumprod", "cummin", "cummax", "cumcount", "ngroup", "rank", "shift", "diff"),
    *("pct_change", "ffill", "bfill", "fillna", "head", "tail", "nth", "sample"),
)
_FIRST_OPTION = {"var": "ddof", "std": "ddof", "quantile": "q"}


@dataclass(frozen=True)
class _Request:
    name: Hashable
    column: Hashable
    function: Any
    options: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True, repr=False)
class LazyGroupBy:
    """The groups of a lazy frame. It has pandas' `agg`, and `sum`, `count`, `mean` and the other reductions.

    >>> import pandas as pd
    >>> from tpuapps import db
    >>> groups = db.lazy(pd.DataFrame({"k": [1, 1, 2], "v": [3, 4, 5]})).groupby("k")
    >>> groups.agg(total=("v", "sum"), rows=("v", "size")).collect().to_dict("list")
    {'total': [7, 5], 'rows': [2, 1]}
    """

    _state: State
    _keys: tuple[Hashable, ...]
    _as_index: bool
    _options: Mapping[str, bool]
    _selection: Any = None

    def __getitem__(self, columns: Any) -> LazyGroupBy:
        for name in as_list(columns):
            self._state.column(name, "groupby")
        return replace(self, _selection=columns if isinstance(columns, Hashable) else list(columns))

    def __getattr__(self, name: str) -> Any:
        if name in _FUNCTIONS or name in _INDEX_FUNCTIONS:
            return functools.partial(self._reduce, name)
        if not name.startswith("_") and name in self._state.names:
            return self[name]
        raise AttributeError(f"lazy groups have no {name!r}. Use agg, or call collect() before groupby.")

    @property
    def _is_series(self) -> bool:
        return self._selection is not None and not isinstance(self._selection, list)

    @property
    def _columns(self) -> list[Hashable]:
        if self._selection is not None:
            return as_list(self._selection)
        return [name for name in self._state.names if name not in self._keys]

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
            return self._frame([_Request(name, self._selection, one) for name, one in _with_names(func)])
        specs = func if isinstance(func, Mapping) else dict.fromkeys(self._columns, func)
        if not any(isinstance(spec, list | tuple) for spec in specs.values()):
            return self._frame([_Request(column, column, spec) for column, spec in specs.items()])
        pairs = [(column, *pair) for column, spec in specs.items() for pair in _with_names(spec)]
        return self._frame([_Request((column, name), column, one) for column, name, one in pairs])

    aggregate = agg

    def _named_request(self, name: str, spec: Any) -> _Request:
        if self._is_series:
            return _Request(name, self._selection, spec)
        if isinstance(spec, pd.NamedAgg):
            if getattr(spec, "args", ()):
                raise TypeError(f"db.lazy agg: give the arguments of {name} by keyword.")
            return _Request(name, spec.column, spec.aggfunc, tuple(getattr(spec, "kwargs", {}).items()))
        if not isinstance(spec, tuple) or len(spec) != 2:
            raise TypeError(f"db.lazy agg: {name} must be a pair (column, function), not {spec!r}.")
        return _Request(name, *spec)

    def _reduce(self, function: Any, *arguments: Any, **options: Any) -> LazyFrame | LazySeries:
        if arguments:
            if function not in _FIRST_OPTION or len(arguments) > 1:
                raise TypeError(f"db.lazy {function}: give its options by keyword.")
            options[_FIRST_OPTION[function]] = arguments[0]
        if pd.api.types.is_list_like(options.get("q")):
            raise TypeError("db.lazy quantile: give one q, or call collect() before groupby.")
        columns = self._numeric_columns() if options.pop("numeric_only", False) else self._columns
        if function == "size":
            requests = [_Request("size", self._keys[0], "size")]
        else:
            requests = [_Request(name, name, function, tuple(options.items())) for name in columns]
        frame = self._frame(requests, keeps_columns_name=function != "size")
        if not self._as_index or not (self._is_series or function == "size"):
            return frame
        return LazySeries(
            frame._state, frame._state.columns[0][1], self._selection if self._is_series else None
        )

    def _numeric_columns(self) -> list[Hashable]:
        dtypes = {name: self._state.dtype(self._state.column(name, "groupby")) for name in self._columns}
        if unknown := [name for name, dtype in dtypes.items() if dtype is None]:
            raise TypeError(
                f"db.lazy: numeric_only needs the dtypes of {unknown}. Select the columns instead."
            )
        return [name for name, dtype in dtypes.items() if pd.api.types.is_numeric_dtype(dtype)]

    def _frame(self, requests: Sequence[_Request], *, keeps_columns_name: bool = False) -> LazyFrame:
        from tpuapps.db.lazy.frame import LazyFrame

        if not requests:
            raise TypeError("db.lazy agg: there is nothing to aggregate. Give name=(column, function).")
        for request in requests:
            self._state.column(request.column, "agg", or_index=True)
            if request.function in _ROW_FUNCTIONS:
                raise ValueError(
                    f"db.lazy agg: {request.function!r} does not aggregate. Call collect() before groupby."
                )
            if not callable(request.function) and not hasattr(
                pd.api.typing.SeriesGroupBy, str(request.function)
            ):
                raise ValueError(f"db.lazy agg: {request.function!r} is not one of {', '.join(_FUNCTIONS)}.")
        if all(request.function in _FUNCTIONS for request in requests):
            state = self._planned(requests)
        else:
            function = functools.partial(self._aggregate_whole_frame, requests)
            names = [request.name for request in requests]
            state = frame_call([self._state], function, "aggregate a whole frame", names, self._keys)
        state = state.but(columns_name=self._state.columns_name if keeps_columns_name else None)
        if not self._as_index:
            keys = tuple((state.label(name), key) for name, key in state.index if name not in state.names)
            state = state.but(columns=keys + state.columns).renumbered()
        return LazyFrame(state)

    def _planned(self, requests: Sequence[_Request]) -> State:
        state = self._state
        keys = {Ref(str(name)): state.column(name, "groupby", or_index=True) for name in self._keys}
        measures = {}
        for request in requests:
            argument = state.column(request.column, "agg", or_index=True)
            # pandas counts the rows of a nullable column in a nullable dtype, so size keeps its column.
            counts_rows = request.function == "size" and request.name == "size" and not self._is_series
            measure = plan.Measure(
                request.function, None if counts_rows else argument, options=request.options
            )
            measures[Ref(str(request.name))] = measure
        columns = tuple(zip([request.name for request in requests], measures, strict=True))
        node = plan.Aggregate(state.plan, keys, measures, self._options)
        return State(node, columns, tuple(zip(self._keys, keys, strict=True)))

    def _aggregate_whole_frame(
        self, requests: Sequence[_Request], frame: pd.DataFrame, *, context: Context
    ) -> Any:
        groups = groupby(frame, list(self._keys), **self._options, strategy=context.others)
        results = [groups[one.column].agg(one.function, **dict(one.options)) for one in requests]
        return pd.concat(results, axis=1)


def _with_names(functions: Any) -> list[tuple[Hashable, Callable[..., Any] | str]]:
    """Each function with pandas' name for its result."""
    functions = list(functions) if isinstance(functions, list | tuple) else [functions]
    pairs = [one if isinstance(one, tuple) else (getattr(one, "__name__", one), one) for one in functions]
    lambdas = [position for position, (name, _) in enumerate(pairs) if name == "<lambda>"]
    for number, position in enumerate(lambdas if len(pairs) > 1 else []):
        pairs[position] = (f"<lambda_{number}>", pairs[position][1])
    return pairs
