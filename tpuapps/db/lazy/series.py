"""A column of a lazy frame. Operations on it are recorded as an expression."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pandas as pd

from tpuapps.db.lazy.chain import Chain
from tpuapps.db.lazy.recording import Method, Operation, Recorded
from tpuapps.runtime import Plan, explainable

if TYPE_CHECKING:
    from tpuapps.db.lazy.frame import LazyFrame

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UFUNCS = {
    **{"subtract": "sub", "multiply": "mul", "divide": "truediv", "negative": "neg", "absolute": "abs"},
    **{"floor_divide": "floordiv", "remainder": "mod", "power": "pow", "equal": "eq", "not_equal": "ne"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
}
# The methods whose result in a row depends on that row alone, with the parameters that the engine knows.
_METHODS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("abs", "isna", "notna", "isnull", "notnull", "map", "replace"), ()),
    **{"round": ("decimals",), "isin": ("values",), "fillna": ("value",), "astype": ("dtype",)},
    **dict.fromkeys(("where", "mask"), ("cond", "other")),
    **dict.fromkeys(("dt.floor", "dt.ceil"), ("freq",)),
}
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
    {*_METHODS, "between", "clip", *_DATE_ATTRIBUTES}.union(_ACCESSOR_METHODS, *_ACCESSOR_METHODS.values())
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

    def __init__(self, chain: Chain, recorded: Recorded, name: Hashable) -> None:
        self._chain = chain
        self._recorded = recorded
        self.name = name

    def _within(self, chain: Chain) -> Recorded:
        """What was recorded, for use in a frame with the same rows."""
        if chain.rows is not self._chain.rows:
            raise TypeError(
                "db.lazy: the column belongs to another step or another query. Use `lambda t: t.name`, "
                "and merge queries before combining their columns."
            )
        return self._recorded

    def to_frame(self, name: Hashable = None) -> LazyFrame:
        """A lazy frame of this one column."""
        from tpuapps.db.lazy.frame import LazyFrame

        label = next(label for label in (name, self.name, 0) if label is not None)
        return LazyFrame(replace(self._chain, columns=((label, self._recorded),), columns_name=None))

    def _from_frame(self, frame: LazyFrame) -> LazySeries:
        return LazySeries(frame._chain, frame._chain.columns[0][1], self.name)

    @explainable
    def collect(self, strategy: str = "auto") -> pd.Series:
        """Run the query."""
        return self.to_frame().collect(strategy).iloc[:, 0].rename(self.name)

    def explain(self, strategy: str = "auto", **options: Any) -> Plan:
        """The steps that `collect` would take; `options` are those of `tpuapps.explain`."""
        return self.to_frame().explain(strategy, **options)

    def persist(self, strategy: str = "auto") -> LazySeries:
        """Run the query, and keep its column on the device."""
        return self._from_frame(self.to_frame().persist(strategy))

    def rename(self, name: Hashable) -> LazySeries:
        """The same column under another name."""
        if callable(name):
            raise TypeError("db.lazy rename: give the new name; index labels cannot be renamed lazily.")
        return LazySeries(self._chain, self._recorded, name)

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

    def nlargest(self, n: int = 5, keep: str = "first") -> LazySeries:
        """The `n` greatest values."""
        return self._from_frame(self.to_frame("values").nlargest(n, "values", keep))

    def nsmallest(self, n: int = 5, keep: str = "first") -> LazySeries:
        """The `n` least values."""
        return self._from_frame(self.to_frame("values").nsmallest(n, "values", keep))

    def reset_index(self, *, drop: bool = False, name: Hashable = None) -> LazyFrame | LazySeries:
        """Number the rows from 0, and unless `drop` give a frame with the old index as columns."""
        frame = self.to_frame(name).reset_index(drop=drop)
        return self._from_frame(frame) if drop else frame

    def between(self, left: Any, right: Any, inclusive: str = "both") -> LazySeries:
        """Whether each value lies between the bounds."""
        if inclusive not in ("both", "left", "right", "neither"):
            raise ValueError(f"db.lazy between: inclusive cannot be {inclusive!r}.")
        column: Any = self
        above = column >= left if inclusive in ("both", "left") else column > left
        return above & (column <= right if inclusive in ("both", "right") else column < right)

    def clip(self, lower: Any = None, upper: Any = None) -> LazySeries:
        """Move the values beyond a bound onto it. A missing bound is none."""
        bounds = [None if pd.api.types.is_scalar(one) and pd.isna(one) else one for one in (lower, upper)]
        if all(one is not None and pd.api.types.is_scalar(one) for one in bounds):
            bounds.sort()
        column: Any = self
        for bound, within in zip(bounds, (operator.ge, operator.le), strict=True):
            if bound is not None:
                is_kept = column.isna() | within(column, bound)
                column = column.where(
                    is_kept | bound.isna() if isinstance(bound, LazySeries) else is_kept, bound
                )
        return column

    def _call(self, method: Method, *operands: Any) -> LazySeries:
        recorded = tuple(
            one._within(self._chain) if isinstance(one, LazySeries) else _constant(one, method.name)
            for one in operands
        )
        names = [one.name for one in operands if isinstance(one, LazySeries)]
        keeps_name = method.given is None or all(name == self.name for name in names)
        return LazySeries(self._chain, Operation(method, recorded), self.name if keeps_name else None)

    def _method(self, function: str) -> Callable[..., LazySeries]:
        def record(*arguments: Any, **keywords: Any) -> LazySeries:
            known = _METHODS.get(function, ())
            for name in known[len(arguments) :]:
                if name not in keywords:
                    break
                arguments += (keywords.pop(name),)
            if keywords.keys() & {"method", "limit", "inplace"} or (function == "replace" and not arguments):
                raise TypeError(f"db.lazy: this form of {function} does not work row by row.")
            if known and len(arguments) > len(known):
                raise TypeError(f"db.lazy: give the options of {function} by keyword.")
            operands = (*arguments, *keywords.values())
            if function == "isin" and len(operands) == 1 and isinstance(operands[0], LazySeries):
                members = operands[0].to_frame()._chain
                return LazySeries(
                    self._chain, Operation(Method("isin"), (self._recorded, members)), self.name
                )
            if function in ("isin", "map") and any(isinstance(value, LazySeries) for value in operands):
                raise TypeError(f"db.lazy: {function} needs constant values, not a lazy column.")
            return self._call(Method(function, tuple(keywords)), self, *operands)

        return record

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return self._method(name)
        if name in _ACCESSOR_METHODS:
            return _Accessor(self, name)
        raise AttributeError(f"a lazy column has no {name!r}. Call collect() first, or use it in a lambda.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords or ufunc.nout != 1 or ufunc.signature:
            return NotImplemented
        # NumPy's scalars come here as arrays without an axis.
        inputs = tuple(one[()] if isinstance(one, np.ndarray) else one for one in inputs)
        return self._call(Method(_UFUNCS.get(ufunc.__name__, ufunc.__name__), given=ufunc), *inputs)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function is not np.where or len(arguments) != 3:
            return NotImplemented
        return self._call(Method("np.where", given=np.where), *arguments).rename(None)

    def _no_values(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            "a lazy column has no values yet. Call collect() first; combine conditions with & and |."
        )

    __bool__ = __len__ = __iter__ = __array__ = _no_values

    def __repr__(self) -> str:
        return f"<lazy column {self.name!r}>"


class _Accessor:
    """`.str` and `.dt`."""

    def __init__(self, series: LazySeries, name: str) -> None:
        self._series = series
        self._name = name

    def __getattr__(self, name: str) -> Any:
        series, function = self._series, f"{self._name}.{name}"
        if self._name == "dt" and name in _DATE_ATTRIBUTES:
            return series._call(Method(function), series)
        if name not in _ACCESSOR_METHODS[self._name]:
            raise AttributeError(f"a lazy column has no {function!r}. Call collect() first.")
        return series._method(function)


def _constant(value: Any, function: str) -> Any:
    """Collections are copied, since they are read only when the query runs."""
    if function == "map" and callable(value):
        raise TypeError("db.lazy: a Python function needs the values themselves. Use it inside a lambda.")
    if function in ("isin", "map", "replace", "astype", "str.startswith", "str.endswith"):
        if isinstance(value, list | set | dict | np.ndarray | pd.Series | pd.Index):
            return value.copy()
        return list(value) if function == "isin" and hasattr(value, "__next__") else value
    if pd.api.types.is_list_like(value) or callable(value):
        raise TypeError(f"db.lazy: a lazy column cannot be combined with a {type(value).__name__}.")
    return value


def _operator(name: str, *, reflected: bool) -> Callable[..., LazySeries]:
    method = Method(name, given=getattr(operator, f"__{name}__"))

    def record(self: LazySeries, *other: Any) -> LazySeries:
        return self._call(method, *((*other, self) if reflected else (self, *other)))

    return record


for _name in (*_ARITHMETIC, *_COMPARISONS, "neg", "pos", "invert", "abs"):
    setattr(LazySeries, f"__{_name}__", _operator(_name, reflected=False))
for _name in _ARITHMETIC:
    setattr(LazySeries, f"__r{_name}__", _operator(_name, reflected=True))
