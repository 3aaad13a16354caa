"""Where a chain starts: a DataFrame, or columns that have been persisted."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tpuapps.db.columns import chunks, frames, sources
from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.sources import Arrays, Batch, Batches, Source
from tpuapps.db.columns.types import BIGINT
from tpuapps.db.functions.like_pandas import wrapping
from tpuapps.db.lazy import kinds
from tpuapps.db.lazy.kinds import Kind
from tpuapps.db.lazy.state import INT64, Binder, Rebind, State, Value, rows_of, taken
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Literal, Ref, substitute

ROW = "\0row"  # the name of the row numbers among a source's columns


class Table(ABC):
    @abstractmethod
    def scan(self, binder: Binder) -> State:
        """All the rows, under new column names each time."""

    @abstractmethod
    def for_sql(self) -> Source:
        """The table as `db.sql` reads it."""

    def persisted(self, binder: Binder) -> Persisted | None:
        """The table as resident columns, if no query is needed for that."""
        return None


def scanned(
    source: Source,
    names: Mapping[str, str],
    values: Callable[[Mapping[str, Ref]], Sequence[Value]],
    width: int,
    index: pd.Index | None,
) -> State:
    """`values` makes the columns, `width` of them, and then the levels of any `index` but a RangeIndex."""
    refs = {name: Ref(names.get(name, "row"), type_) for name, type_ in source.types.items()}
    row, own = refs[ROW], tuple(values(refs))
    if isinstance(index, pd.RangeIndex):
        numbers: Expression = row
        for operation, number, neutral in (("mul", index.step, 1), ("add", index.start, 0)):
            numbers = numbers if number == neutral else wrapping(operation, numbers, Literal(number, BIGINT))
        own += (Value(INT64, numbers),)
    labels = None if index is None else Value(replace(INT64, is_opaque=True), row, index, row)
    node = plan.Scan(source, {ref: name for name, ref in refs.items()})
    return State(node, own[:width], own[width:], labels, (row, source.rows))


def arrays_of(frame: pd.DataFrame, *, with_index: bool = True) -> dict[str, Any]:
    """The columns, then the levels of the index, each named by its place."""
    levels = range(frame.index.nlevels if with_index else 0)
    arrays = [frames.array_of(column) for _, column in frame.items()]
    arrays += [frames.array_of(frame.index.get_level_values(level)) for level in levels]
    return {str(place): array for place, array in enumerate(arrays)}


def names_of(frame: pd.DataFrame) -> dict[str, str]:
    return {str(place): str(label) for place, label in enumerate([*frame.columns, *frame.index.names])}


class FrameTable(Table):
    """The kind of a column of objects is guessed from a few of them, and checked if a query reads it."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame.copy(deep=False)

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        return arrays_of(self._frame, with_index=not isinstance(self._frame.index, pd.RangeIndex))

    @cached_property
    def _kinds(self) -> dict[str, Kind]:
        return {name: kinds.kind_of(array) for name, array in self._arrays.items()}

    def for_sql(self) -> Source:
        return frames.source_of(self._frame, "frame")

    def scan(self, binder: Binder) -> State:
        frame, guessed = self._frame, dict(self._kinds)

        def fetch(name: str) -> Any:
            if name == ROW:
                return pa.array(np.arange(len(frame)))
            kind, array = binder.once((self, name), functools.partial(kinds.encoded, self._arrays[name]))
            if kind.dtype == kinds.OBJECT and (kind.type, id(kind.null), kind.is_opaque) != (
                guessed[name].type,
                id(guessed[name].null),
                False,
            ):
                self._kinds[name] = kind
                raise Rebind
            return array

        def values(refs: Mapping[str, Ref]) -> list[Value]:
            pools = self._arrays
            return [
                Value(x, refs.get(name, refs[ROW]), pools[name], refs[ROW]) for name, x in guessed.items()
            ]

        types = {name: kind.type for name, kind in guessed.items() if not kind.is_opaque}
        source = Arrays("frame", len(frame), {**types, ROW: BIGINT}, fetch)
        return scanned(source, names_of(frame), values, frame.shape[1], frame.index)


@dataclass(frozen=True, eq=False)
class Persisted(Table):
    """A scan of resident columns. `table` holds the same ones, under the names that `db.sql` knows."""

    state: State
    table: sources.Table

    def scan(self, binder: Binder) -> State:
        node, renamed = plan.with_new_refs(self.state.plan)
        return self.state.over(node, lambda one: substitute(one, renamed))

    def for_sql(self) -> Source:
        return self.table

    def persisted(self, binder: Binder) -> Persisted:
        return self


def _without_pool(value: Value) -> Value:
    return value if value.kind.is_opaque else Value(value.kind, value.expression)


def _computed(binder: Binder, state: State) -> State:
    """A scan of the rows, which the engine has worked out."""
    number = state.index[0].expression if state.counts_rows else None
    outputs = [one for one in replace(state, order=None).expressions() if one is not number]
    found = binder.run(state.plan, outputs or [Literal(1, BIGINT)])
    rows, row = len(found[0]), Ref("row", BIGINT)
    columns = {str(place): chunk for place, chunk in enumerate(found[: len(outputs)])}
    columns[ROW] = Chunk(BIGINT, (np.arange(rows),))
    source = Batches("persisted", {name: one.type for name, one in columns.items()}, [Batch(rows, columns)])
    refs = {one: Ref(str(one)[:60], one.type) for one in outputs}
    node = plan.Scan(source, dict(zip([*refs.values(), row], columns, strict=True)))
    state = replace(state.over(node, lambda one: refs.get(one, row)), order=(row, rows))
    return replace(state, labels=Value(INT64, row, pd.RangeIndex(rows), row)) if number else state


def persisted(
    binder: Binder, state: State, names: Sequence[Hashable], levels: Sequence[Hashable]
) -> Persisted:
    """Only opaque columns and the index keep their pools, and of those a copy."""
    columns, index = (tuple(map(_without_pool, own)) for own in (state.columns, state.index))
    state = replace(state, columns=columns, index=index)
    if not (isinstance(state.plan, plan.Scan) and all(isinstance(x, Ref) for x in state.expressions())):
        state = _computed(binder, state)
    scan = state.plan
    assert isinstance(scan, plan.Scan)
    stored = {ref: name for ref, name in scan.columns.items() if ref in set(state.expressions())}
    table = sources.persisted(scan.source.load(list(stored.values())))

    def column(value: Value) -> Any:
        name = stored[value.expression]  # type: ignore[index]
        if not value.kind.is_opaque:
            return replace(table.columns[name], type=frames.with_enum(table.types[name], value.kind.dtype))
        array = frames.to_arrow(taken(value.pool, rows_of(table.read([name], ())[0].columns[name])))
        return chunks.encode(array, frames.type_of(array))

    named = [pair for pair in zip(levels, state.index, strict=True) if pair[0] not in (None, *names)]
    named += zip(names, state.columns, strict=True)
    visible = dict(
        zip(frames.distinct_names(one[0] for one in named), (column(x) for _, x in named), strict=True)
    )
    columns = tuple(replace(x, pool=x.pool.copy()) if x.kind.is_opaque else x for x in state.columns)
    return Persisted(
        replace(state, plan=plan.Scan(table, stored), columns=columns),
        sources.persisted(replace(table, columns=visible)),
    )
