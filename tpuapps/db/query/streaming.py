"""Plans over files that are larger than memory.

A plan is *split* into one plan for each part of a file. That works through filters, computed columns and
joins to tables in memory, since each row of the file then adds its own rows to the result. The parts are
grouped into partitions, each of which one thread or one worker of a cluster reads and works on.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Generic, TypeVar

import pandas as pd

from tpuapps.db.query import plan
from tpuapps.db.query.context import Context
from tpuapps.db.query.expressions import Call, Expression, Literal, Ref, conjuncts, rewrite
from tpuapps.db.query.limits import CELL_BYTES, refuse_rows, working_bytes
from tpuapps.db.query.table import Column, Table, Values, concatenated, unwrapped
from tpuapps.db.query.values import for_sql
from tpuapps.runtime.executors.partitions import (
    are_workers_remote,
    combine_partitions,
    partition_workers,
    prefetched,
)
from tpuapps.runtime.planning.plans import current_explanation
from tpuapps.storage.like_pandas import PandasSource
from tpuapps.storage.parts import Bound
from tpuapps.storage.tables import Source

Result = TypeVar("Result")
# Takes a plan for each part of a partition. It and its result may travel between processes.
Work = Callable[[Iterator[plan.Node], Context], Result]

_SIGNS = {"eq": "=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_TURNED = {"eq": "eq", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
# Enough that no worker waits long for the last one. Threads are alike, and need fewer.
_PARTITIONS_PER_WORKER = 4
_PARTITIONS_PER_THREAD = 2


def is_streamed(node: plan.Node, *, ordered: bool) -> bool:
    """Whether `split` applies. Unless `ordered`, the file may be on either side of a join."""
    if isinstance(node, plan.Filter | plan.Compute):
        return is_streamed(node.child, ordered=ordered)
    if isinstance(node, plan.Join):
        return _streamed_side(node, ordered) is not None
    return isinstance(node, plan.FileScan)


def _streamed_side(node: plan.Join, ordered: bool) -> str | None:
    sides = ["left"] if node.kind in ("inner", "left", "semi", "anti") else []
    if node.kind in ("inner", "right") and not (ordered and node.pandas):
        sides.append("right")
    streamed = [side for side in sides if is_streamed(getattr(node, side), ordered=ordered)]
    return max(streamed, key=lambda side: _file_rows(getattr(node, side)), default=None)


def _file_rows(node: plan.Node) -> int:
    return node.file.rows if isinstance(node, plan.FileScan) else sum(map(_file_rows, plan.children(node)))


@dataclass(frozen=True)
class _Slot:
    """Where the parts of the file go in a plan."""

    name: str
    columns: Mapping[Ref, Hashable]
    index: Mapping[Ref, int]
    tidy: bool

    def scan(self, frame: pd.DataFrame) -> plan.Scan:
        def load(name: Hashable) -> Values:
            return for_sql(unwrapped(frame[name])) if self.tidy else unwrapped(frame[name])

        loaders: dict[Ref, Callable[[], Any]] = {
            **{ref: functools.partial(load, name) for ref, name in self.columns.items()},
            **{
                ref: functools.partial(frame.index.get_level_values, level)
                for ref, level in self.index.items()
            },
        }
        return plan.Scan(self.name, len(frame), loaders)


def _filled(node: Any, frame: pd.DataFrame) -> plan.Node:
    return plan.transformed(
        node,
        lambda part: (
            part.scan(frame) if isinstance(part, _Slot) else part if isinstance(part, plan.Scan) else None
        ),
    )


@dataclass(frozen=True)
class _Job(Generic[Result]):
    """Reads one partition and works on it. `header` stands in for a partition without rows."""

    node: Any
    work: Work[Result]
    context: Context
    reads_ahead: bool
    header: pd.DataFrame

    def __call__(self, partition: Sequence[Any]) -> Result:
        frames: Any = (frame for part in partition for frame in part.frames())
        frames = prefetched(frames) if self.reads_ahead else frames
        with contextlib.closing(frames):
            first = [next(frames, self.header)]
            wanted = itertools.chain(map(list.pop, [first]), frames if current_explanation() is None else ())
            return self.work(self._plans(wanted), self.context)

    def _plans(self, frames: Iterator[pd.DataFrame]) -> Iterator[plan.Node]:
        for frame in frames:
            yield _filled(self.node, frame)
            # JAX lets go of the host arrays that it has read only when Python collects garbage.
            del frame
            gc.collect(0)


@dataclass(frozen=True)
class Stream:
    """A plan in which all the inputs but one file have been computed."""

    node: Any
    file: Source
    slot: _Slot
    bounds: Sequence[Bound]

    @classmethod
    def of(
        cls, node: plan.Node, context: Context, *, ordered: bool, above: Sequence[Expression] = ()
    ) -> Stream:
        if isinstance(node, plan.FileScan):
            bounds = (_as_bound(part, node) for predicate in above for part in conjuncts(predicate))
            slot = _Slot(node.name, node.columns, node.index, not isinstance(node.file, PandasSource))
            return cls(slot, node.file, slot, [bound for bound in bounds if bound])
        if isinstance(node, plan.Join):
            side = str(_streamed_side(node, ordered))
            other = "right" if side == "left" else "left"
            stream = cls.of(getattr(node, side), context, ordered=ordered)
            sides: dict[str, Any] = {side: stream.node, other: _loaded(getattr(node, other), context)}
            return replace(stream, node=replace(node, **sides))
        assert isinstance(node, plan.Filter | plan.Compute)
        stream = cls.of(node.child, context, ordered=ordered, above=getattr(node, "predicates", ()))
        return replace(stream, node=replace(node, child=stream.node))

    def run(
        self,
        work: Work[Result],
        combine: Callable[[Iterator[Result]], Table],
        context: Context,
        *,
        in_one: bool = False,
    ) -> Table:
        """`combine` the results of `work` on the partitions, of which there is at least one, in order."""
        is_remote = are_workers_remote()
        in_one = in_one or current_explanation() is not None
        workers = 1 if in_one else partition_workers()
        count = workers * (_PARTITIONS_PER_WORKER if is_remote else _PARTITIONS_PER_THREAD)
        names = list(dict.fromkeys(self.slot.columns.values()))
        # The memory holds a part for each thread, or one that is worked on and one that is being read.
        share = 8 * len(names) * self.file.rows // (count if is_remote else workers) + 1
        parts = self.file.parts(names, self.bounds, min(working_bytes() // max(workers, 2), share))
        step = max(-(-len(parts) // (1 if workers == 1 and not is_remote else count)), 1)
        partitions = [parts[start : start + step] for start in range(0, max(len(parts), 1), step)]
        node = with_subqueries_run(self.node, context)
        job = _Job(
            node,
            work,
            replace(context, subqueries={}, is_part=len(partitions) > 1),
            reads_ahead=len(partitions) == 1 and not in_one,
            header=self.file.header[names],
        )
        return combine_partitions("db.read", job, partitions, combine)


def _given(values: Values) -> Values:
    return values


def _in_memory(columns: Mapping[Ref, Column], size: int) -> plan.Scan:
    loaders = {ref: functools.partial(_given, column.values) for ref, column in columns.items()}
    return plan.Scan("rows in memory", size, loaders)


def _loaded(node: plan.Node, context: Context) -> plan.Node:
    """Compute the inputs of some joins once. The joins themselves stay, so that they can still be fused."""
    if isinstance(node, plan.Join) and node.kind == "inner":
        return replace(node, left=_loaded(node.left, context), right=_loaded(node.right, context))
    table = context.execute(node)
    return _in_memory(table.columns, table.size)


def with_subqueries_run(value: Result, context: Context) -> Result:
    """Part of a plan with each subquery's result in its place, so that no partition runs it again."""

    def run(part: Expression) -> Expression | None:
        if not (isinstance(part, Call) and isinstance(part.option, plan.Relation)):
            return None
        ref, column = Ref("value"), context.subquery(part.option)[0]
        relation = plan.Relation(_in_memory({ref: column}, column.size), ((ref.name, ref),))
        return Call(part.function, tuple(rewrite(one, run) for one in part.arguments), relation)

    return plan.transformed(value, lambda part: rewrite(part, run) if isinstance(part, Call) else None)


def _as_bound(predicate: Expression, node: plan.FileScan) -> Bound | None:
    comparison = predicate.function.strip("._") if isinstance(predicate, Call) else ""
    if not isinstance(predicate, Call) or comparison not in _TURNED:
        return None
    column, value = predicate.arguments
    if column not in node.columns:
        column, value, comparison = value, column, _TURNED[comparison]
    if column not in node.columns or not isinstance(value, Literal):
        return None
    constant = float(value.value) if isinstance(value.value, Decimal) else value.value
    return node.columns[column], _SIGNS[comparison], constant  # type: ignore[index,return-value]


def _refuse_size(size: int, width: int) -> None:
    refuse_rows(size, 2 * CELL_BYTES * width, "the result has at least")


def _rows(
    refs: Sequence[Ref], limit: int | None, plans: Iterable[plan.Node], context: Context
) -> list[tuple[int, list[Values]]]:
    """The size and the columns of each plan's rows. Copying what was chosen lets the rest of a part go."""
    parts = []
    size = 0
    for node in plans:
        table = context.execute(node if limit is None else plan.Limit(node, 0, limit - size))
        size += table.size
        _refuse_size(size, len(refs))
        parts.append((table.size, [table.columns[ref].values for ref in refs]))
        if limit is not None and size >= limit:
            break
    return parts


def gathered(node: plan.Node, context: Context, limit: int | None) -> Table:
    """The rows of all the parts, or of enough of them to reach a `limit`."""
    refs = list(plan.outputs(node))

    def stacked(results: Iterator[list[tuple[int, list[Values]]]]) -> Table:
        parts: list[list[Values]] = []
        size = 0
        for rows, values in itertools.chain.from_iterable(results):
            parts.append(values)
            size += rows
            _refuse_size(size, len(refs))
            if limit is not None and size >= limit:
                break
        columns = zip(refs, zip(*parts, strict=True), strict=True)
        return Table({ref: Column.of(concatenated(arrays)) for ref, arrays in columns}, size)

    stream = Stream.of(node, context, ordered=True)
    return stream.run(functools.partial(_rows, refs, limit), stacked, context, in_one=limit is not None)
