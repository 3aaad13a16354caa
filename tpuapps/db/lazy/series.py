"""A column of a lazy frame. Operations on it are recorded as an expression."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pandas as pd

from tpuapps.db.query.expressions import Call, Expression, Literal
from tpuapps.db.lazy.state import State
from tpuapps.db.query.pandas_rules import ATTRIBUTE
from tpuapps.runtime import Plan, explainable

if TYPE_CHECKING:
    from tpuapps.db.lazy.frame import LazyFrame

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# A row's result depends on that row alone. The dtype of the second kind also depends on the other rows.
_STEADY_METHODS = {"abs", "round", "isna", "notna", "isnull", "notnull", "isin", "between", "fillna"}
_UNSTEADY_METHODS = {"astype", "where", "mask", "clip", "map", "replace"}
_ACCESSOR_METHODS = {
    "str": {
        *("lower", "upper", "title", "strip", "lstrip", "rstrip", "slice", "zfill", "replace", "len"),
        *("contains", "startswith", "endswith", "match", "fullmatch"),
    },
    "dt": {"floor", "ceil", "normalize", "day_name", "month_name", "strftime", "total_seconds"},
}
_DATE_ATTRIBUTES = {
    *("year", "quarter", "month", "day", "hour", "minute", "second", "date", "days"),
    *("dayofweek", "day_of_week", "weekday", "dayofyear", "day_of_year"),
}
ROW_WISE_NAMES = frozenset(
    {*_STEADY_METHODS, *_UNSTEADY_METHODS, *_DATE_ATTRIBUTES}.union(
        _ACCESSOR_METHODS, *_ACCESSOR_METHODS.values()
    )
)


class LazySeries:
    """One column of a query, as given by `query["name"]` or by aggregating one column.

    >>> import pandas as pd
    >>> from tpuapps import db
    >>> query = db.lazy(pd.DataFrame({"v": [1, 2, 3]}))
    >>> (query["v"] * 10).head(2).collect().tolist()
    [10, 20]
    """

    __pandas_priority__ = 5000
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, state: State, expression: Expression, name: Hashable, *, pinned: bool = False) -> None:
        self._state = state
        self._expression = expression
        self._pinned = pinned
        self.name = name

    def _added_to(self, state: State) -> tuple[State, Expression]:
        """The expression, for use in a frame with the same rows."""
        if state.plan is not self._state.plan:
            raise TypeError(
                "db.lazy: the column belongs to another step of the query. Use `lambda t: t.name`."
            )
        return state.computed(self._expression, pinned=True) if self._pinned else (state, self._expression)

    def to_frame(self, name: Hashable = None) -> LazyFrame:
        """A lazy frame of this one column."""
        from tpuapps.db.lazy.frame import LazyFrame

        state, expression = self._added_to(self._state)
        label = next(label for label in (name, self.name, 0) if label is not None)
        return LazyFrame(state.but(columns=((label, expression),), columns_name=None))

    def _from_frame(self, frame: LazyFrame) -> LazySeries:
        return LazySeries(frame._state, frame._state.columns[0][1], self.name)

    @explainable
    def collect(self, strategy: str = "auto") -> pd.Series:
        """Run the query."""
        return self.to_frame().collect(strategy).iloc[:, 0].rename(self.name)

    def explain(self, strategy: str = "auto", **options: Any) -> Plan:
        """The steps that `collect` would take; `options` are those of `tpuapps.explain`."""
        return self.to_frame().explain(strategy, **options)

    def rename(self, name: Hashable) -> LazySeries:
        """The same column under another name."""
        if callable(name):
            raise TypeError("db.lazy rename: give the new name; index labels cannot be renamed lazily.")
        return LazySeries(self._state, self._expression, name, pinned=self._pinned)

    def head(self, n: int = 5) -> LazySeries:
        """The first rows."""
        return self._from_frame(self.to_frame().head(n))

    def dropna(self) -> LazySeries:
        """Drop the nulls."""
        return self._from_frame(self.to_frame().dropna())

    def sort_values(self, **options: Any) -> LazySeries:
        """Sort the values, with the options of a lazy frame's `sort_values`."""
        frame = self.to_frame("values to sort")
        return self._from_frame(frame.sort_values("values to sort", **options))

    def reset_index(self, *, drop: bool = False, name: Hashable = None) -> LazyFrame | LazySeries:
        """Number the rows from 0, and unless `drop` give a frame with the old index as columns."""
        frame = self.to_frame(name).reset_index(drop=drop)
        return self._from_frame(frame) if drop else frame

    def _call(self, function: str, *operands: Any, option: Hashable = (), pinned: bool = False) -> LazySeries:
        series = [operand for operand in operands if isinstance(operand, LazySeries)]
        if any(one._state.plan is not self._state.plan for one in series):
            raise TypeError(
                "db.lazy: columns of different queries cannot be combined. Merge the queries first."
            )
        arguments = tuple(
            operand._expression if isinstance(operand, LazySeries) else _constant(operand, function)
            for operand in operands
        )
        same_name = all(one.name == self.name for one in series) or function in (
            "where",
            "mask",
            "fillna",
            "clip",
        )
        pinned = pinned or any(one._pinned for one in series)
        name = self.name if same_name else None
        return LazySeries(self._state, Call("." + function, arguments, option), name, pinned=pinned)

    def _method(self, function: str, pinned: bool) -> Callable[..., LazySeries]:
        def record(*arguments: Any, **keywords: Any) -> LazySeries:
            if keywords.keys() & {"method", "limit", "inplace"} or (function == "replace" and not arguments):
                raise TypeError(f"db.lazy: this form of {function} does not work row by row.")
            if function in ("isin", "map") and any(isinstance(value, LazySeries) for value in arguments):
                raise TypeError(f"db.lazy: {function} needs constant values, not a lazy column.")
            steady = function == "astype" and arguments in ((float,), ("float64",), (np.float64,))
            steady = steady and all(self._is_known(ref, "iufb") for ref in self._expression.refs)
            operands = (self, *arguments, *keywords.values())
            return self._call(function, *operands, option=tuple(keywords), pinned=pinned and not steady)

        return record

    def _is_known(self, column: Expression, kinds: str) -> bool:
        dtype = self._state.dtype(column)
        return dtype is not None and dtype.kind in kinds

    def _may_be_null(self) -> bool:
        sources = self._state.sources
        return any(ref not in sources or pd.isna(sources[ref]()).any() for ref in self._expression.refs)

    def __getattr__(self, name: str) -> Any:
        if name in _STEADY_METHODS or name in _UNSTEADY_METHODS:
            return self._method(name, name in _UNSTEADY_METHODS)
        if name in _ACCESSOR_METHODS:
            return _Accessor(self, name)
        raise AttributeError(f"a lazy column has no {name!r}. Call collect() first, or use it in a lambda.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords or ufunc.nout != 1 or ufunc.signature:
            return NotImplemented
        return self._call("numpy", *inputs, option=ufunc, pinned=ufunc in (np.floor_divide, np.remainder))

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function is not np.where or len(arguments) != 3:
            return NotImplemented
        return self._call("numpy", *arguments, option=np.where).rename(None)

    def _no_values(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            "a lazy column has no values yet. Call collect() first; combine conditions with & and |."
        )

    __bool__ = __len__ = __iter__ = __array__ = _no_values

    def __repr__(self) -> str:
        return f"<lazy column {self._expression}>"


class _Accessor:
    """`.str` and `.dt`."""

    def __init__(self, series: LazySeries, name: str) -> None:
        self._series = series
        self._name = name

    def __getattr__(self, name: str) -> Any:
        series, function = self._series, f"{self._name}.{name}"
        if self._name == "dt" and name in _DATE_ATTRIBUTES:
            return series._call(function, series, option=ATTRIBUTE, pinned=series._may_be_null())
        if name not in _ACCESSOR_METHODS[self._name]:
            raise AttributeError(f"a lazy column has no {function!r}. Call collect() first.")
        dtypes = [series._state.dtype(ref) for ref in series._expression.refs]
        keeps_dtype = name != "len" and all(isinstance(dtype, pd.StringDtype) for dtype in dtypes)
        return series._method(function, not keeps_dtype and series._may_be_null())


def _constant(value: Any, function: str) -> Literal:
    """Collections are copied, since they are read only when the query runs."""
    if function == "map" and callable(value):
        raise TypeError("db.lazy: a Python function needs the values themselves. Use it inside a lambda.")
    if function in ("isin", "map", "replace", "astype", "str.startswith", "str.endswith"):
        if isinstance(value, list | set | dict | np.ndarray | pd.Series | pd.Index):
            return Literal(value.copy())
        return Literal(list(value) if function == "isin" and hasattr(value, "__next__") else value)
    if pd.api.types.is_list_like(value) or callable(value):
        raise TypeError(f"db.lazy: a lazy column cannot be combined with a {type(value).__name__}.")
    return Literal(value)


def _operator(name: str, *, reflected: bool) -> Callable[..., LazySeries]:
    def record(self: LazySeries, *other: Any) -> LazySeries:
        operands = (*other, self) if reflected else (self, *other)
        # Integers divided by zero become floats, and refuse a negative power.
        risky = name in ("floordiv", "mod", "pow") and not (
            isinstance(operands[1], int | float) and operands[1] > 0
        )
        # An object column may hold text among its numbers, in rows that an earlier step drops.
        if name not in ("eq", "ne") and any(isinstance(operand, int | float) for operand in other):
            risky = risky or self._state.dtype(self._expression) == np.dtype(object)
        return self._call(f"__{name}__", *operands, pinned=risky)

    return record


for _name in (*_ARITHMETIC, *_COMPARISONS, "neg", "pos", "invert", "abs"):
    setattr(LazySeries, f"__{_name}__", _operator(_name, reflected=False))
for _name in _ARITHMETIC:
    setattr(LazySeries, f"__r{_name}__", _operator(_name, reflected=True))
