"""From a logical plan to its result: read the tables, apply the rules, and run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.sources import Batch, Batches, Source, Table
from tpuapps.db.errors import NotFactorable
from tpuapps.db.logical import plan, rules
from tpuapps.db.logical.estimates import Estimates
from tpuapps.db.logical.expressions import Expression, refs_of
from tpuapps.db.logical.plan import Node
from tpuapps.db.logical.rules.ordering import restore_orders
from tpuapps.db.physical import collecting, streaming, trials
from tpuapps.db.physical.comparisons import Partners, comparisons, only_compared
from tpuapps.db.physical.operators import Operators
from tpuapps.db.physical.query import STRATEGIES, BeyondDevice, Query, budget_for, reads_in_place
from tpuapps.db.physical.recordings import Recorder, Recordings
from tpuapps.runtime import UnsupportedError, config, settings
from tpuapps.runtime.fused import KernelError
from tpuapps.runtime.planning.plans import PlanEnds, PlanStep, current_explanation
from tpuapps.runtime.report import profiling

# A smaller table is not worth dealing out to devices.
_FEWEST_SHARED_ROWS = 1 << 16
# Partitions differ in their sizes and ranges, so only about so many can count on sharing a program.
_MOST_RUNS_PER_PROGRAM = 8


class _Recorded(NamedTuple):
    """The recordings of a plan, and the tables that it reads this time."""

    recordings: Recordings
    tables: Sequence[Table]

    @staticmethod
    def of(recordings: Recordings | None, node: Node) -> _Recorded | None:
        """None if a table is in partitions."""
        if recordings is None:
            return None
        sources = [part.source for part in plan.nodes_in(node) if isinstance(part, plan.Scan)]
        tables = [source for source in sources if isinstance(source, Table)]
        return _Recorded(recordings, list(dict.fromkeys(tables))) if len(tables) == len(sources) else None

    def run(self) -> Batch | None:
        return self.recordings.run(self.tables)


@dataclass(frozen=True, eq=False)
class Simplified:
    """A plan that is ready for its tables to be read. With `recordings`, its runs share their programs."""

    node: Node
    outputs: Sequence[Expression]
    strategy: str
    recordings: Recordings | None = None

    @staticmethod
    def of(node: Node, outputs: Sequence[Expression], strategy: str) -> Simplified:
        with configured(strategy):
            return Simplified(*rules.simplified(node, outputs), strategy)

    def over(self, sources: Mapping[Source, Source]) -> Simplified:
        """The same plan with other sources in the place of some."""

        def swapped(part: Node) -> Node:
            if isinstance(part, plan.Scan) and part.source in sources:
                return replace(part, source=sources[part.source])
            return part

        return replace(self, node=plan.bottom_up(self.node, swapped))

    def prepared(self) -> Prepared:
        nodes = plan.nodes_in(self.node)
        scans = [part for part in nodes if isinstance(part, plan.Scan)]
        with configured(self.strategy):
            with config(cluster=None) if settings().cluster is not None else contextlib.nullcontext():
                budget = budget_for(sum(scan.source.rows * len(scan.columns) for scan in scans))
            # Other rows may go to the result as they are, and a program would only copy them there.
            borrows = reads_in_place(budget) and any(isinstance(part, plan.Aggregate) for part in nodes)
            opened = _opened(scans, budget.nbytes, comparisons(nodes, self.outputs) if borrows else None)
        node = plan.bottom_up(self.node, lambda part: opened.get(part, part))
        products = "matmul" in STRATEGIES[self.strategy] or None
        return Prepared(node, self.outputs, self.strategy, budget.nbytes, products, borrows, self.recordings)


@dataclass(frozen=True, eq=False)
class Prepared:
    """A plan with its tables encoded. It holds no result, and can run many times."""

    simplified: Node
    outputs: Sequence[Expression]
    strategy: str
    memory: int
    products: bool | None
    borrows: bool = False
    recordings: Recordings | None = None

    @functools.cached_property
    def _recorded(self) -> _Recorded | None:
        return _Recorded.of(self.recordings, self.simplified)

    @functools.cached_property
    def _optimized(self) -> tuple[Node, Estimates]:
        node = rules.optimized(self.simplified, products=self.products)
        node = streaming.with_large_joins_split(node, Estimates(node), self.memory)
        node = restore_orders(node, streaming.streams) if streaming.streams(node) else node
        return node, Estimates(node)

    def reading(self, tables: Sequence[Source]) -> Prepared:
        """The same plan on other rows, for the tables that have these ones' names."""
        named = {table.name: table for table in tables}
        scans = {
            part: replace(part, source=named[part.source.name])
            for part in plan.nodes_in(self.simplified)
            if isinstance(part, plan.Scan) and part.source.name in named
        }
        with configured(self.strategy):
            opened = _opened(list(scans.values()), self.memory)
        node = plan.bottom_up(self.simplified, lambda part: opened[scans[part]] if part in scans else part)
        return replace(self, simplified=node)

    def run(self) -> list[Chunk]:
        """The output columns. Under `explain` this lists the physical plan, and ends the call."""
        with configured(self.strategy):
            if self._recorded and (batch := self._recorded.run()):
                return list(batch.columns.values())
            with contextlib.suppress(NotFactorable):
                return self._run()
            return replace(self, products=False)._run()

    def _run(self) -> list[Chunk]:
        node, estimates = self._optimized
        streams = streaming.streams(node)
        if (explanation := current_explanation()) is not None:
            for one in streams:
                reason = f"{one.name} in partitions, of which the first is planned"
                explanation.plan.steps.append(
                    PlanStep("db.read", "partitions", "cpu", reason, len(one.parts))
                )
            _run_whole(
                self.strategy,
                streaming.with_partition(node, {s.tag: s.parts[0] for s in streams}),
                self.outputs,
            )
            raise PlanEnds
        if not streams:
            batch = _run_whole(self.strategy, node, self.outputs, estimates, self._recorded)
            return list(batch.columns.values())
        stream = streaming.Streaming(
            functools.partial(_run_partition, self.strategy), self.memory, self.borrows
        )
        batches = stream.batches(stream.split(node, refs_of(self.outputs)), self.outputs)
        if len(batches) > 1:
            types = {str(place): output.type for place, output in enumerate(self.outputs)}
            batches = Batches("the result", types, batches).load(list(types)).read(list(types), ())
        return list(batches[0].columns.values())


def configured(strategy: str) -> contextlib.AbstractContextManager[object]:
    if strategy not in STRATEGIES:
        known = ", ".join(f'"{name}"' for name in STRATEGIES)
        raise ValueError(f"there is no strategy {strategy!r}. Choose one of {known}.")
    return (
        config(backend="numpy", device="cpu", plan_for=None)
        if strategy == "host"
        else contextlib.nullcontext()
    )


def prepare(node: Node, outputs: Sequence[Expression], strategy: str = "auto") -> Prepared:
    return Simplified.of(node, outputs, strategy).prepared()


def run(node: Node, outputs: Sequence[Expression], strategy: str = "auto") -> list[Chunk]:
    """The values of `outputs` in each row of a plan. They may share a table's memory, so only read them."""
    return prepare(node, outputs, strategy).run()


def _opened(scans: Sequence[plan.Scan], memory: int, partners: Partners | None = None) -> dict[Node, Node]:
    """Each scan with its table encoded, or in partitions. A table that is scanned twice is read once.

    With `partners`, the tables borrow their columns.
    """
    opened: dict[Node, Node] = {}
    if scans and (workers := streaming.workers()):
        largest = max(scans, key=lambda scan: scan.source.rows)
        fewest = _FEWEST_SHARED_ROWS if settings().cluster is None else 1
        is_resident = settings().cluster is not None and isinstance(largest.source, Table)
        if largest.source.rows >= fewest and not is_resident:
            opened[largest] = streaming.partitioned(largest, memory, 2 * workers)
    uses: dict[Source, list[plan.Scan]] = {}
    for scan in scans:
        if scan not in opened and _nbytes(scan) > memory // 2:
            opened[scan] = streaming.partitioned(scan, memory)
        elif scan not in opened:
            uses.setdefault(scan.source, []).append(scan)
    stored: dict[Expression, Column] = {}
    for source, own in sorted(uses.items(), key=lambda use: use[0].rows):
        names = list(dict.fromkeys(name for scan in own for name in scan.columns.values()))
        with profiling.step() as step:
            bounds = [bound for bound in own[0].bounds if all(bound in scan.bounds for scan in own)]
            compared = only_compared(own, partners, stored) if partners else ()
            table = source.load(names, bounds, borrows=partners is not None, compared=compared)
            if step and table is not source and names:
                step.describe("db.read", "encode", f"{len(names)} columns of {source.name}")
        opened.update((scan, replace(scan, source=table)) for scan in own)
        stored.update((ref, table.columns[name]) for scan in own for ref, name in scan.columns.items())
    return opened


def _nbytes(scan: plan.Scan) -> int:
    if not isinstance(scan.source, Table):
        return 8 * scan.source.rows * (len(scan.columns) + 1)
    columns = [scan.source.columns[name] for name in scan.columns.values()]
    return scan.source.rows * (
        4 + sum(word.dtype.itemsize for column in columns for word in column.data.words)
    )


def _run_partition(
    strategy: str, node: Node, outputs: Sequence[Expression], runs: int, recordings: Recordings | None
) -> Batch:
    recorded = _Recorded.of(recordings, node)
    return (recorded and recorded.run()) or _run_whole(strategy, node, outputs, None, recorded, runs)


def _run_whole(
    strategy: str,
    node: Node,
    outputs: Sequence[Expression],
    estimates: Estimates | None = None,
    recorded: _Recorded | None = None,
    runs: int = 1,
) -> Batch:
    """So many `runs`, on other partitions, share the cost of compiling."""
    estimates = estimates or Estimates(node)
    try:
        return _run_on_device(strategy, node, outputs, estimates, recorded, runs)
    except BeyondDevice as beyond:
        reason = str(beyond)
    if settings().strict:
        raise UnsupportedError(
            f"the query has {reason}. Turn off strict to run it on the CPU, or scale them."
        )
    with config(device="cpu", plan_for=None), profiling.step() as step:
        if step:
            step.describe("db.query", "host", f"runs again on the CPU: {reason}")
        return _run_on_device("auto" if strategy == "fused" else strategy, node, outputs, estimates)


def _run_on_device(
    strategy: str,
    node: Node,
    outputs: Sequence[Expression],
    estimates: Estimates,
    recorded: _Recorded | None = None,
    runs: int = 1,
) -> Batch:
    recorded = recorded if recorded and recorded.recordings.wants_more else None
    with config(cluster=None) if settings().cluster is not None else contextlib.nullcontext():
        values = sum(
            estimates.rows(part) * max(len(plan.made_by(part)), 1)
            for part in plan.nodes_in(node)
            if isinstance(part, plan.Scan | plan.Join)
        )
        budget = budget_for(values * min(runs, _MOST_RUNS_PER_PROGRAM), strategy)
        try:
            query = Recorder(strategy, budget, recorded.tables) if recorded else Query(strategy, budget)
            batch, layout = _result(Operators(query, estimates), node, outputs)
        except KernelError as error:
            if strategy == "fused":
                raise
            trials.distrust(budget, error)
            return _result(Operators(Query(strategy, budget), estimates), node, outputs)[0]
    if recorded and isinstance(query, Recorder):
        recorded.recordings.add(query.recording(layout))
    return batch


def _result(
    operators: Operators, node: Node, outputs: Sequence[Expression]
) -> tuple[Batch, collecting.Layout]:
    needed = frozenset[Expression](refs_of(outputs))
    table = collecting.for_result(operators.table(node, needed), needed)
    table, columns = operators.with_host_calls(table, outputs, needed).evaluate(outputs)
    arrays, layout = collecting.laid_out(table, columns)
    return layout.batch(operators.query.fetch(arrays, is_last=True)), layout
