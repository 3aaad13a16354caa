"""A chain when it is about to run: a typed plan, and what pandas calls each of its columns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from tpuapps.db import functions
from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.sources import on_threads
from tpuapps.db.columns.types import BIGINT
from tpuapps.db.functions.like_pandas import BeyondFactors
from tpuapps.db.lazy.kinds import Kind, from_chunk, series_of
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Literal, Ref, column_for, refs_of
from tpuapps.db.logical.plan import Node
from tpuapps.db.pandas.routing import unrouted
from tpuapps.db.physical import execution
from tpuapps.runtime.planning.plans import current_explanation

Result = TypeVar("Result")
INT64 = Kind(np.dtype(np.int64), BIGINT)


@dataclass(frozen=True, eq=False)
class Value:
    """A column. If it only repeats an array of the host, it is also `pool[place]`.

    A result takes such a column from its pool, so it is never encoded unless a step reads it.
    An opaque column always has a pool, and its expression is its place.
    """

    kind: Kind
    expression: Expression
    pool: Any = None
    place: Expression | None = None

    def map(self, change: Callable[[Expression], Expression]) -> Value:
        return replace(self, expression=change(self.expression), place=self.place and change(self.place))


@dataclass(frozen=True, eq=False)
class State:
    """`labels` is the index as one column, if it comes from an index that exists.

    `order`, if known, ascends with the rows, and is at least 0 and below the number beside it.
    """

    plan: Node
    columns: tuple[Value, ...]
    index: tuple[Value, ...] = ()
    labels: Value | None = None
    order: tuple[Expression, int] | None = None

    def values(self) -> Iterator[Value]:
        return filter(None, (*self.columns, *self.index, self.labels))

    def expressions(self) -> list[Expression]:
        found = [part for value in self.values() for part in (value.expression, value.place) if part]
        return list(dict.fromkeys([*found, *(self.order or ())[:1]]))

    def over(self, node: Node, change: Callable[[Expression], Expression]) -> State:
        """The same rows from another plan, which has `change(one)` for each of the `expressions`."""
        columns, index = (tuple(one.map(change) for one in own) for own in (self.columns, self.index))
        order = self.order and (change(self.order[0]), self.order[1])
        return State(node, columns, index, self.labels and self.labels.map(change), order)

    def computed(self) -> State:
        """With nothing but columns of the plan, for a join that may make them null."""
        refs: dict[Expression, Any] = {
            one: column_for(one) for one in self.expressions() if not isinstance(one, Ref)
        }
        node = plan.Compute(self.plan, {ref: one for one, ref in refs.items()}) if refs else self.plan
        return self.over(node, lambda one: refs.get(one, one))

    def renumbered(self) -> State:
        number = Ref("index", BIGINT)
        return State(plan.Number(self.plan, number), self.columns, (Value(INT64, number),), None, self.order)

    @property
    def counts_rows(self) -> bool:
        """Whether the index is 0, 1, 2 and so on."""
        return isinstance(self.plan, plan.Number) and self.index[0].expression is self.plan.ref


class Rebind(Exception):
    """A guess at a column's kind has been corrected, so the plan must be made again."""


class NeedsRows(Exception):
    """The plan cannot be made without running this step."""


@dataclass(eq=False)
class Binder:
    """Makes a chain's plan. pandas' dtypes depend on the values, so it may ask the engine a few questions.

    Under `explain`, or if it `is_dry`, it asks none, and assumes that no value changes a dtype.
    """

    strategy: str
    is_dry: bool = False
    takes_factors: bool = True
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def settled(self, work: Callable[[Binder], Result]) -> Result:
        """Do the work, and again for as long as it meets values that its plan did not expect."""
        with execution.configured(self.strategy), unrouted():
            while True:
                try:
                    return work(self)
                except BeyondFactors:
                    self.takes_factors = False
                except Rebind:
                    continue

    def once(self, key: Hashable, make: Callable[[], Result]) -> Result:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    @property
    def can_ask(self) -> bool:
        return not self.is_dry and current_explanation() is None

    def run(self, node: Node, outputs: Sequence[Expression]) -> list[Chunk]:
        return execution.run(relaxed(node, refs_of(outputs)), outputs, self.strategy)

    def has_rows(self, node: Node) -> bool:
        first = plan.Limit(relaxed(node, frozenset(), is_ordered=False), 0, 1)
        return self.can_ask and len(self.run(first, [Literal(1, BIGINT)])[0]) > 0

    def frame(self, state: State) -> pd.DataFrame:
        """The rows, without names. They share no memory with an input."""
        index = () if state.counts_rows else (state.labels,) if state.labels else state.index
        values = [*state.columns, *index]
        # Nothing has happened to the rows of a scan, so its pools are its columns.
        whole = state.order[0] if isinstance(state.plan, plan.Scan) and state.order else None
        outputs = [one.place or one.expression for one in values if whole is None or one.place is not whole]
        outputs = list(dict.fromkeys(outputs if values else [Literal(1, BIGINT)]))
        chunks = dict(zip(outputs, self.run(state.plan, outputs) if outputs else (), strict=True))

        places = {one: rows_of(chunks[one]) for one in {value.place for value in values} if one in chunks}

        def array(value: Value) -> Any:
            if value.place is None:
                return from_chunk(chunks[value.expression], value.kind)
            return value.pool.copy() if value.place is whole else taken(value.pool, places[value.place])

        arrays = on_threads(array, values, len(chunks[outputs[0]]) if outputs else 0)
        levels = [
            one if isinstance(one, pd.Index) else pd.Index(one, dtype=one.dtype, tupleize_cols=False)
            for one in arrays[len(state.columns) :]
        ] or [pd.RangeIndex(len(chunks[outputs[0]]))]
        frame = frame_of(arrays[: len(state.columns)], len(levels[0]))
        frame.index = levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
        return frame


def frame_of(arrays: Sequence[Any], rows: int) -> pd.DataFrame:
    """Plain numbers need no Series, as pandas infers nothing from them."""
    columns = (x if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else series_of(x) for x in arrays)
    return pd.DataFrame(dict(enumerate(columns)), index=pd.RangeIndex(rows), copy=False)


def rows_of(places: Chunk) -> np.ndarray:
    """−1 stands for null."""
    rows = places.words[0].astype(np.intp, copy=False)
    return rows if places.valid is None else np.where(places.valid, rows, -1)


def taken(pool: Any, rows: np.ndarray) -> Any:
    is_whole = rows.min(initial=0) >= 0
    return pool.take(rows) if is_whole else pd.api.extensions.take(pool, rows, allow_fill=True)


def relaxed(node: Node, needed: frozenset[Ref], *, is_ordered: bool = True) -> Node:
    """Without the row numbers and the order that pandas keeps at every step, where nothing reads them."""
    while (isinstance(node, plan.Number) and node.ref not in needed) or (
        isinstance(node, plan.Sort) and not is_ordered
    ):
        node = node.child
    match node:
        case plan.Shared():
            return node
        case plan.Aggregate():
            is_ordered = any(one.function in ("first", "last") for one in node.measures.values())
        case plan.Filter():
            # Only an ordered join keeps such a predicate from the rows that have no partner.
            is_ordered |= any(map(functions.can_fail, node.predicates))
        case plan.Join():
            node = replace(node, is_ordered=node.is_ordered and is_ordered)
        case plan.Number() | plan.Limit() | plan.Unique() | plan.Window():
            is_ordered = True
    needed |= plan.reads(node)
    return plan.with_children(node, (relaxed(x, needed, is_ordered=is_ordered) for x in plan.children(node)))
