"""The lazy frame: each method gives a new frame with one more step in its plan."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import pandas as pd

from tpuapps.db.columns.sources import Source
from tpuapps.db.errors import reported_as
from tpuapps.db.lazy import steps, tables
from tpuapps.db.lazy.chain import Chain, MissingColumnError, as_list, on_frames
from tpuapps.db.lazy.grouping import LazyGroupBy
from tpuapps.db.lazy.merging import merged
from tpuapps.db.lazy.query_text import parse_query
from tpuapps.db.lazy.recording import Method, Operation, Recorded, constant
from tpuapps.db.lazy.series import LazySeries
from tpuapps.db.lazy.state import Binder, NeedsRows, relaxed
from tpuapps.db.logical import printing, rules
from tpuapps.db.logical.expressions import refs_of
from tpuapps.runtime import Plan, explain, explainable, fall_back


class LazyFrame:
    """A query in pandas' words. Its methods take the arguments of the DataFrame methods of the same names.

    >>> import pandas as pd
    >>> from tpuapps import db
    >>> query = db.lazy(pd.DataFrame({"v": [3, 1, 2]})).query("v > 1").assign(w=lambda t: t.v * 10)
    >>> query.sort_values("v").collect().to_dict("list")
    {'v': [2, 3], 'w': [20, 30]}
    """

    def __init__(self, chain: Chain, table: tables.Table | None = None) -> None:
        """`table` is given if the chain has no steps yet."""
        self._chain, self._table = chain, table

    @classmethod
    def _scanning(cls, table: tables.Table, like: pd.DataFrame) -> LazyFrame:
        return cls(Chain.of(table.scan, list(like.columns), like.index.names, like.columns.name), table)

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
        return cls._scanning(tables.FrameTable(source), source)

    @explainable
    def collect(self, strategy: str = "auto") -> pd.DataFrame:
        """Run the query. `strategy` is "auto", "matmul", "blocked", "fused", "gather", "sort" or "host"."""
        with reported_as("db.lazy"):
            return Binder(strategy).settled(self._chain.collect)

    @explainable
    def persist(self, strategy: str = "auto") -> LazyFrame:
        """Run the query now, and keep its encoded columns on the device for later chains and for `db.sql`.

        >>> import pandas as pd
        >>> from tpuapps import db
        >>> sales = db.lazy(pd.DataFrame({"item": ["tea", "jam", "tea"], "n": [3, 4, 5]})).persist()
        >>> sales.groupby("item").n.sum().collect().to_dict()
        {'jam': 4, 'tea': 8}
        >>> db.sql("SELECT MAX(n) AS most FROM sales", sales=sales).most.item()
        5
        """
        chain, own = self._chain, self._table

        def work(binder: Binder) -> tables.Table:
            ready = own and own.persisted(binder)
            return ready or tables.persisted(binder, chain.bound(binder), chain.names, chain.levels)

        with reported_as("db.lazy"):
            table = Binder(strategy).settled(work)
        return LazyFrame(Chain.of(table.scan, chain.names, chain.levels, chain.columns_name), table)

    def _source(self, strategy: str) -> Source:
        """The table that `db.sql` reads."""
        if self._table is not None:
            return self._table.for_sql()
        table: Any = self.persist(strategy)._source(strategy)
        return replace(table, is_persisted=False)  # it serves only one query

    def explain(self, strategy: str = "auto", **options: Any) -> Plan:
        """The steps that `collect` would take; `options` are those of `tpuapps.explain`."""
        return explain(self.collect, strategy=strategy, **options)

    @property
    def columns(self) -> pd.Index:
        return pd.Index(self._chain.names)

    def __repr__(self) -> str:
        try:
            state = self._chain.bound(Binder("auto", is_dry=True))
        except NeedsRows as step:
            return f"LazyFrame of {self._chain.names}\nthe plan depends on the rows: {step}"
        outputs = [one.expression for one in (*state.columns, *(() if state.counts_rows else state.index))]
        node, _ = rules.simplified(relaxed(state.plan, refs_of(outputs)), outputs)
        return f"LazyFrame of {self._chain.names}\n{printing.describe(node)}"

    def _no_rows(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a lazy frame has no rows yet. Call collect() first.")

    __len__ = __iter__ = __array__ = _no_rows

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, LazySeries) or callable(key):
            return self.loc[key]
        if isinstance(key, slice):
            raise TypeError("db.lazy: rows cannot be sliced. Use head or tail.")
        if isinstance(key, Hashable):
            return LazySeries(self._chain, self._chain.column(key, "[]"), key)
        names = list(key)
        if names and all(pd.api.types.is_bool(name) for name in names):
            return self.loc[key]
        return self._but(columns=tuple((name, self._chain.column(name, "[]")) for name in names))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(pd.DataFrame, name):
            raise AttributeError(f"a lazy frame has no {name!r}. Call collect() first.")
        return self[name]

    @property
    def loc(self) -> _Locator:
        """`loc[condition]` or `loc[condition, columns]`, where the condition is a function of the frame."""
        return _Locator(self)

    def _but(self, **changes: Any) -> LazyFrame:
        return LazyFrame(replace(self._chain, **changes))

    def _recorded(self, value: Any) -> Recorded | None:
        """What a function computes, or None if it needs the values themselves."""
        if isinstance(value, LazySeries):
            return value._within(self._chain)
        if not callable(value):
            return None
        try:
            result = value(self)
            return result._within(self._chain) if isinstance(result, LazySeries) else None
        except MissingColumnError:
            raise
        except (AttributeError, TypeError):
            # Lazy frames and columns refuse with these. A real mistake is raised again on the real frame.
            return None

    def _in_pandas(
        self, step: str, function: Callable[[pd.DataFrame], Any], names: Sequence[Any]
    ) -> LazyFrame:
        reason = f"{step} got a value or function that cannot be recorded row by row"

        def on_host(frame: pd.DataFrame, *, strategy: str) -> Any:
            return fall_back("db.lazy", reason, lambda: function(frame))

        return LazyFrame(on_frames([self._chain], on_host, f"{step} in pandas", names, self._chain.levels))

    def assign(self, **columns: Any) -> LazyFrame:
        """Add or replace columns. A value is a constant or a function of the frame."""
        frame = self
        for name, value in columns.items():
            recorded = constant(value) if pd.api.types.is_scalar(value) else frame._recorded(value)
            chain = frame._chain.with_column(name, recorded or constant(None))
            in_pandas = operator.methodcaller("assign", **{name: value})
            frame = LazyFrame(chain) if recorded else frame._in_pandas("assign", in_pandas, chain.names)
        return frame

    def _where(self, condition: Any) -> LazyFrame:
        if recorded := self._recorded(condition):
            return self._then(steps.filtered, recorded)
        return self._in_pandas("loc", lambda frame: frame.loc[condition], self._chain.names)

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
        other = LazyFrame.of(right, "db.lazy merge")._chain
        options = dict(left_index=left_index, right_index=right_index, sort=sort, suffixes=suffixes)
        return LazyFrame(
            merged(self._chain, other, how, keys, **options, indicator=indicator, validate=validate)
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
            self._chain.column(key, "groupby", or_index=True)
        options = {"sort": sort, "dropna": dropna} | ({} if observed is None else {"observed": observed})
        return LazyGroupBy(self._chain, keys, as_index, options)

    def rename(self, *, columns: Mapping[Hashable, Hashable] | Callable[[Any], Hashable]) -> LazyFrame:
        """Rename columns."""
        names = self._chain.one_row().rename(columns=columns).columns
        return self._but(columns=tuple(zip(names, (value for _, value in self._chain.columns), strict=True)))

    def drop(self, *, columns: Any) -> LazyFrame:
        """Leave columns out."""
        names = as_list(columns)
        for name in names:
            self._chain.column(name, "drop")
        return self._but(columns=tuple(column for column in self._chain.columns if column[0] not in names))

    def _subset(self, subset: Any, operation: str) -> list[Recorded]:
        if subset is None:
            return [recorded for _, recorded in self._chain.columns]
        return [self._chain.column(name, operation) for name in as_list(subset)]

    def _then(
        self, step: Callable[..., Any], *read: Recorded, ignore_index: bool = False, **options: Any
    ) -> LazyFrame:
        chain = self._chain.then(functools.partial(step, **options), *read)
        return LazyFrame(chain.renumbered() if ignore_index else chain)

    def dropna(
        self, *, how: str = "any", thresh: int | None = None, subset: Any = None, ignore_index: bool = False
    ) -> LazyFrame:
        """Drop the rows with nulls."""
        if how not in ("any", "all"):
            raise ValueError(f"db.lazy dropna: how must be 'any' or 'all', not {how!r}.")
        read = self._subset(subset, "dropna")
        fewest = thresh if thresh is not None else 1 if how == "all" else len(read)
        return self._then(steps.without_nulls, *read, fewest=fewest, ignore_index=ignore_index)

    def drop_duplicates(
        self, subset: Any = None, *, keep: str | bool = "first", ignore_index: bool = False
    ) -> LazyFrame:
        """Keep one row of each combination of values."""
        if keep not in ("first", "last", False):
            raise ValueError(f"db.lazy drop_duplicates: keep must be 'first', 'last' or False, not {keep!r}.")
        keys = self._subset(subset, "drop_duplicates")
        return self._then(steps.without_duplicates, *keys, keep=keep, ignore_index=ignore_index)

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
        keys = [self._chain.column(name, "sort_values", or_index=True) for name in names]
        options = {"ascending": directions, "nulls_first": na_position == "first"}
        return self._then(steps.in_order, *keys, ignore_index=ignore_index, **options)

    def nlargest(self, n: int, columns: Any, keep: str = "first") -> LazyFrame:
        """The `n` rows with the greatest values."""
        return self._best("nlargest", n, columns, keep)

    def nsmallest(self, n: int, columns: Any, keep: str = "first") -> LazyFrame:
        """The `n` rows with the least values."""
        return self._best("nsmallest", n, columns, keep)

    def _best(self, method: str, n: int, columns: Any, keep: str) -> LazyFrame:
        if keep not in ("first", "last", "all"):
            raise ValueError(f"db.lazy {method}: keep must be 'first', 'last' or 'all', not {keep!r}.")
        keys = [self._chain.column(name, method) for name in as_list(columns)]
        if keep != "first":  # pandas orders their ties by the number of rows
            step = f"{method}(keep={keep!r})"
            return self._in_pandas(step, operator.methodcaller(method, n, columns, keep), self._chain.names)
        return self._then(steps.best_first, *keys, method=method).head(max(operator.index(n), 0))

    def head(self, n: int = 5) -> LazyFrame:
        """The first rows."""
        return self._then(steps.sliced, start=0, stop=operator.index(n))

    def tail(self, n: int = 5) -> LazyFrame:
        """The last rows."""
        return self._then(steps.sliced, start=-operator.index(n), stop=None if n else 0)

    def reset_index(self, *, drop: bool = False, names: Any = None) -> LazyFrame:
        """Number the rows from 0, and unless `drop` make columns of the old index."""
        chain = self._chain
        if not drop:
            labels = chain.one_row().reset_index(names=names).columns
            inferred = (Operation(Method("infer_objects"), (level,)) for _, level in chain.index)
            levels = tuple(zip(labels, inferred, strict=False))
            chain = replace(chain, columns=levels + chain.columns)
        return LazyFrame(chain.renumbered())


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
    chain = frame._chain
    is_whole_index = name == "index" and len(chain.index) == 1
    return LazySeries(
        chain, chain.index[0][1] if is_whole_index else chain.column(name, "query", or_index=True), name
    )
