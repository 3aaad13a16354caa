"""The lazy frame: each method gives a new frame with one more step in its plan."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import pandas as pd

from tpuapps.db.query import plan
from tpuapps.db.errors import reported_as
from tpuapps.db.query.execution import call_python, run
from tpuapps.db.query.expressions import Expression, Literal, call, is_truth_value
from tpuapps.db.lazy.grouping import LazyGroupBy
from tpuapps.db.lazy.merging import merge_states
from tpuapps.db.lazy.query_text import parse_query
from tpuapps.db.lazy.series import LazySeries
from tpuapps.db.lazy.state import MissingColumnError, State, as_list, frame_call
from tpuapps.db.query.optimizer import optimize
from tpuapps.db.query.results import pandas_frame
from tpuapps.runtime import Plan, explain, explainable


class LazyFrame:
    """A query in pandas' words. Its methods take the arguments of the DataFrame methods of the same names.

    >>> import pandas as pd
    >>> from tpuapps import db
    >>> query = db.lazy(pd.DataFrame({"v": [3, 1, 2]})).query("v > 1").assign(w=lambda t: t.v * 10)
    >>> query.sort_values("v").collect().to_dict("list")
    {'v': [2, 3], 'w': [20, 30]}
    """

    def __init__(self, state: State) -> None:
        self._state = state

    @classmethod
    def of(cls, source: Any, operation: str) -> LazyFrame:
        if isinstance(source, LazyFrame):
            return source
        if isinstance(source, pd.Series | LazySeries):
            return cls.of(source.to_frame(), operation)
        if not isinstance(source, pd.DataFrame):
            raise TypeError(
                f"{operation}: expected a DataFrame or a lazy frame, not {type(source).__name__}."
            )
        return cls(State.scan(source, "frame"))

    @explainable
    def collect(self, strategy: str = "auto") -> pd.DataFrame:
        """Run the query. `strategy` is "auto", "matmul", "blocked", "gather", "sort" or "host"."""
        with reported_as("db.lazy"):
            return pandas_frame(self._state, run(self._state, strategy))

    def explain(self, strategy: str = "auto", **options: Any) -> Plan:
        """The steps that `collect` would take; `options` are those of `tpuapps.explain`."""
        return explain(self.collect, strategy=strategy, **options)

    @property
    def columns(self) -> pd.Index:
        return pd.Index(self._state.names)

    def __repr__(self) -> str:
        return f"LazyFrame of {self._state.names}\n{plan.describe(optimize(self._state).plan)}"

    def _no_rows(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a lazy frame has no rows yet. Call collect() first.")

    __len__ = __iter__ = __array__ = _no_rows

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, LazySeries) or callable(key):
            return self.loc[key]
        if isinstance(key, slice):
            raise TypeError("db.lazy: rows cannot be sliced. Use head or tail.")
        if isinstance(key, Hashable):
            return LazySeries(self._state, self._state.column(key, "[]"), key)
        names = list(key)
        if names and all(pd.api.types.is_bool(name) for name in names):
            return self.loc[key]
        return self._but(columns=tuple((name, self._state.column(name, "[]")) for name in names))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(pd.DataFrame, name):
            raise AttributeError(f"a lazy frame has no {name!r}. Call collect() first.")
        return self[name]

    @property
    def loc(self) -> _Locator:
        """`loc[condition]` or `loc[condition, columns]`, where the condition is a function of the frame."""
        return _Locator(self)

    def _but(self, **changes: Any) -> LazyFrame:
        return LazyFrame(self._state.but(**changes))

    def _recorded(self, value: Any) -> tuple[State, Expression] | None:
        """The expression that a function computes, or None if it needs the values themselves."""
        if isinstance(value, LazySeries):
            return value._added_to(self._state)
        if not callable(value):
            return None
        try:
            result = value(self)
            return result._added_to(self._state) if isinstance(result, LazySeries) else None
        except MissingColumnError:
            raise
        except (AttributeError, TypeError):
            # Lazy frames and columns refuse with these. A real mistake is raised again on the real frame.
            return None

    def _in_pandas(
        self, step: str, function: Callable[[pd.DataFrame], Any], names: Sequence[Any]
    ) -> LazyFrame:
        reason = f"{step} got a value or function that cannot be recorded row by row"
        levels = [name for name, _ in self._state.index]
        on_host = functools.partial(call_python, function, reason)
        return LazyFrame(frame_call([self._state], on_host, f"{step} in pandas", names, levels))

    def assign(self, **columns: Any) -> LazyFrame:
        """Add or replace columns. A value is a constant or a function of the frame."""
        frame = self
        for name, value in columns.items():
            if pd.api.types.is_scalar(value):
                frame = LazyFrame(frame._state.with_column(name, call(".constant", Literal(value))))
            elif recorded := frame._recorded(value):
                frame = LazyFrame(recorded[0].with_column(name, recorded[1]))
            else:
                names = frame._state.with_column(name, Literal(None)).names
                frame = frame._in_pandas("assign", operator.methodcaller("assign", **{name: value}), names)
        return frame

    def _where(self, condition: Any) -> LazyFrame:
        if recorded := self._recorded(condition):
            state, predicate = recorded
            predicate = predicate if is_truth_value(predicate) else call(".condition", predicate)
            return LazyFrame(state.but(plan=plan.Filter(state.plan, (predicate,))))
        return self._in_pandas("loc", lambda frame: frame.loc[condition], self._state.names)

    def query(self, expr: str, *, local_dict: Mapping[str, Any] | None = None) -> LazyFrame:
        """Keep the rows for which the text is true. `@name` is a variable of the caller."""
        caller = sys._getframe(1)
        with reported_as("db.lazy query"):
            condition = parse_query(expr, {**caller.f_globals, **(local_dict or caller.f_locals)})
            return self._where(lambda frame: condition(functools.partial(_column_or_index, frame)))

    def merge(
        self,
        right: Any,
        how: str = "inner",
        on: Any = None,
        left_on: Any = None,
        right_on: Any = None,
        left_index: bool = False,
        right_index: bool = False,
        sort: bool = False,
        suffixes: Sequence[str | None] = ("_x", "_y"),
        *,
        indicator: bool | str = False,
        validate: str | None = None,
    ) -> LazyFrame:
        """Join with a DataFrame or another lazy frame."""
        given = {"on": on, "left_on": left_on, "right_on": right_on}
        keys = {name: value for name, value in given.items() if value is not None}
        other = LazyFrame.of(right, "db.lazy merge")._state
        options = dict(left_index=left_index, right_index=right_index, sort=sort, suffixes=suffixes)
        return LazyFrame(
            merge_states(self._state, other, how, keys, **options, indicator=indicator, validate=validate)
        )

    def groupby(
        self,
        by: Any,
        *,
        as_index: bool = True,
        sort: bool = True,
        dropna: bool = True,
        observed: bool | None = None,
    ) -> LazyGroupBy:
        """Group by columns or index levels. `observed` defaults as in the installed pandas."""
        keys = tuple(by) if isinstance(by, list) else (by,)
        if not keys or not all(isinstance(key, Hashable) and not isinstance(key, pd.Grouper) for key in keys):
            raise TypeError(
                "db.lazy groupby: `by` must name one or more columns. Add computed keys with assign."
            )
        for key in keys:
            self._state.column(key, "groupby", or_index=True)
        options = {"sort": sort, "dropna": dropna} | ({} if observed is None else {"observed": observed})
        return LazyGroupBy(self._state, keys, as_index, options)

    def rename(self, *, columns: Mapping[Hashable, Hashable] | Callable[[Any], Hashable]) -> LazyFrame:
        """Rename columns."""
        names = self._state.one_row().rename(columns=columns).columns
        return self._but(columns=tuple(zip(names, (value for _, value in self._state.columns), strict=True)))

    def drop(self, *, columns: Any) -> LazyFrame:
        """Leave columns out."""
        names = as_list(columns)
        for name in names:
            self._state.column(name, "drop")
        return self._but(columns=tuple(column for column in self._state.columns if column[0] not in names))

    def _subset(self, subset: Any, operation: str) -> list[Expression]:
        if subset is None:
            return [expression for _, expression in self._state.columns]
        return [self._state.column(name, operation) for name in as_list(subset)]

    def _then(self, node: plan.Node, ignore_index: bool = False) -> LazyFrame:
        return LazyFrame(self._state.renumbered(node)) if ignore_index else self._but(plan=node)

    def dropna(
        self, *, how: str = "any", thresh: int | None = None, subset: Any = None, ignore_index: bool = False
    ) -> LazyFrame:
        """Drop the rows with nulls."""
        if how not in ("any", "all"):
            raise ValueError(f"db.lazy dropna: how must be 'any' or 'all', not {how!r}.")
        present: list[Expression] = [
            call(".notna", column, option=()) for column in self._subset(subset, "dropna")
        ]
        if how == "all" or thresh is not None:
            flags = (call("cast", flag, option="int32") for flag in present)
            count = functools.reduce(functools.partial(call, "add"), flags, Literal(0))  # type: ignore[arg-type]
            present = [call("ge", count, Literal(1 if thresh is None else thresh))]
        return self._then(plan.Filter(self._state.plan, tuple(present)), ignore_index)

    def drop_duplicates(
        self, subset: Any = None, *, keep: str | bool = "first", ignore_index: bool = False
    ) -> LazyFrame:
        """Keep one row of each combination of values."""
        if keep not in ("first", "last", False):
            raise ValueError(f"db.lazy drop_duplicates: keep must be 'first', 'last' or False, not {keep!r}.")
        keys = tuple(self._subset(subset, "drop_duplicates"))
        return self._then(
            plan.Unique(self._state.plan, keys, keep) if keys else self._state.plan, ignore_index
        )

    def sort_values(
        self,
        by: Any,
        *,
        ascending: bool | Sequence[bool] = True,
        kind: str = "stable",
        na_position: str = "last",
        ignore_index: bool = False,
    ) -> LazyFrame:
        """Sort the rows. Ties keep their order, whatever the `kind`."""
        names = as_list(by)
        directions = list(ascending) if isinstance(ascending, Sequence) else [ascending] * len(names)
        if len(directions) != len(names):
            raise ValueError(
                f"db.lazy sort_values: {len(directions)} directions are given for {len(names)} columns."
            )
        if na_position not in ("first", "last"):
            raise ValueError(
                f"db.lazy sort_values: na_position must be 'first' or 'last', not {na_position!r}."
            )
        keys = tuple(
            plan.SortKey(
                self._state.column(name, "sort_values", or_index=True), not up, na_position == "first"
            )
            for name, up in zip(names, directions, strict=True)
        )
        return self._then(plan.Sort(self._state.plan, keys) if keys else self._state.plan, ignore_index)

    def head(self, n: int = 5) -> LazyFrame:
        """The first rows."""
        return self._then(plan.Limit(self._state.plan, 0, operator.index(n)))

    def tail(self, n: int = 5) -> LazyFrame:
        """The last rows."""
        return self._then(plan.Limit(self._state.plan, -operator.index(n), None if n else 0))

    def reset_index(self, *, drop: bool = False, names: Any = None) -> LazyFrame:
        """Number the rows from 0, and unless `drop` make columns of the old index."""
        state = self._state
        if not drop:
            labels = state.one_row().reset_index(names=names).columns
            levels = tuple(zip(labels, (level for _, level in state.index), strict=False))
            state = state.but(columns=levels + state.columns)
        return LazyFrame(state.renumbered())


class _Locator:
    def __init__(self, frame: LazyFrame) -> None:
        self._frame = frame

    def __getitem__(self, key: Any) -> Any:
        rows, *columns = key if isinstance(key, tuple) else (key,)
        if isinstance(rows, slice) and rows == slice(None):
            frame = self._frame
        elif isinstance(rows, LazySeries) or callable(rows) or pd.api.types.is_list_like(rows):
            frame = self._frame._where(rows)
        else:
            raise TypeError(f"db.lazy loc: expected a condition such as `lambda t: t.v > 0`, not {rows!r}.")
        return frame[columns[0]] if columns else frame


def _column_or_index(frame: LazyFrame | pd.DataFrame, name: str) -> Any:
    if name in frame.columns:
        return frame[name]
    if isinstance(frame, pd.DataFrame):
        level = name if name in frame.index.names else 0
        return frame.index.get_level_values(level).to_series(index=frame.index)
    state = frame._state
    is_whole_index = name == "index" and len(state.index) == 1
    return LazySeries(
        state, state.index[0][1] if is_whole_index else state.column(name, "query", or_index=True), name
    )
