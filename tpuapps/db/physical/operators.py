"""Each node of a plan as the rows that it gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db import functions
from tpuapps.db.columns import chunks, terms
from tpuapps.db.columns.column import Column, with_joined_dictionaries
from tpuapps.db.columns.integers import Integers
from tpuapps.db.columns.sources import Table
from tpuapps.db.columns.terms import INT32, Term, or_true, parameter, positions
from tpuapps.db.columns.types import BIGINT
from tpuapps.db.logical import plan, printing
from tpuapps.db.logical.estimates import Estimates
from tpuapps.db.logical.expressions import Call, Expression, calls_in, refs_of
from tpuapps.db.logical.measures import SortKey
from tpuapps.db.physical import collecting, keys, products
from tpuapps.db.physical.aggregates import aggregate
from tpuapps.db.physical.joins import Joining, lookup_keys
from tpuapps.db.physical.query import PROGRAM, Query
from tpuapps.db.physical.rows import Rows, Selection, total_of
from tpuapps.db.physical.totals import unique_flags
from tpuapps.db.physical.windows import with_windows
from tpuapps.runtime.report import profiling

Names = frozenset[Expression]
# A table with a smaller share of its rows left is quicker to collect than to work on whole.
_SPARSE = 1 / 256
_FEW_ROWS = 1 << 18
_MOST_TOP_ROWS = 1024


class Operators:
    def __init__(self, query: Query, estimates: Estimates) -> None:
        self.query, self.estimates = query, estimates
        self._shared: dict[plan.Node, Rows] = {}

    def rows(self, node: plan.Node, needed: Names, *, whole: bool = False) -> Rows:
        """The node's rows, with at least the `needed` columns. `whole` asks for no loop over blocks."""
        if node in self._shared:
            return self._shared[node]
        below = needed | plan.reads(node)
        match node:
            case plan.Scan():
                assert isinstance(node.source, Table)
                self.query.note("db.scan", PROGRAM, lambda: printing.title(node))
                columns = {
                    ref: node.source.columns[name] for ref, name in node.columns.items() if ref in needed
                }
                table = Rows.table(self.query, columns, node.source.rows)
                return table if whole else table.in_blocks()
            case plan.Shared():
                table = self.shared(node.plan)
                return replace(
                    table, entries={ref: table.entries[inner] for ref, inner in node.columns.items()}
                )
            case plan.Filter():
                rows = self.rows(node.child, below, whole=whole)
                self.query.note("db.filter", PROGRAM, lambda: printing.title(node))
                for predicates in _stages(node.predicates):
                    rows = self.with_host_calls(rows, predicates, below).filtered(predicates)
                return self._estimated(rows, node).only(needed)
            case plan.Compute():
                expressions = list(node.columns.values())
                rows = self.with_host_calls(self.rows(node.child, below, whole=whole), expressions, below)
                rows, values = rows.evaluate(expressions)
                return rows.beside(dict(zip(node.columns, values, strict=True))).only(needed)
            case plan.Join():
                return self._estimated(self._join(node, needed, whole), node).only(needed)
            case plan.Aggregate():
                if node.is_product and (groups := products.product(self, node)):
                    return groups
                return aggregate(self.input_of(node, frozenset()), node, self.estimates)
            case plan.Stack():
                return self._stack(node)
            case plan.Limit():
                return self._limit(node, needed)
            case plan.Sort():
                return self._sorted(node, needed)
        table = self.input_of(node, needed, is_table=True)
        self.query.note(f"db.{type(node).__name__.lower()}", PROGRAM, lambda: printing.title(node))
        match node:
            case plan.Number():
                numbers = (
                    keys.running(table.mask.astype(INT32)) - 1
                    if table.count is None
                    else positions(table.size)
                )
                return table.beside(
                    {node.ref: Column(BIGINT, Integers((numbers,), 0, max(table.bound - 1, 0)))}
                )
            case plan.Window():
                return with_windows(table, node)
        table, values = table.evaluate(node.keys)
        flags = unique_flags(
            table, list(map(keys.group_key, values)), node.keep, lambda: printing.title(node)
        )
        return self._estimated(table.where(flags), node)

    def _sorted(self, node: plan.Sort, needed: Names, limit: int | None = None) -> Rows:
        """Rows after `limit` may be left out."""
        below = needed | plan.reads(node)
        table = self.table(node.child, below)
        self.query.note("db.sort", PROGRAM, lambda: printing.title(node))

        def ranked(table: Rows, wanted: Sequence[SortKey]) -> tuple[Rows, list[Integers]]:
            expressions = [key.expression for key in wanted]
            table, values = self.with_host_calls(table, expressions, below).evaluate(expressions)
            return table, [
                keys.sort_key(column, descending=key.descending, nulls_first=key.nulls_first)
                for column, key in zip(values, wanted, strict=True)
            ]

        if table.size > collecting.SMALL_TABLE_ROWS:
            if limit and limit <= _MOST_TOP_ROWS and node.keys:
                table, (rank,) = ranked(table, node.keys[:1])
                table = table.where(keys.may_lead(table, rank, limit), min(table.estimate, 2 * limit))
            table = collecting.packed(table, below)
        table, ranks = ranked(table, node.keys)
        count = total_of(table.mask) if table.count is None else table.count
        return table.first(Selection(keys.sorted_rows(table, ranks)), table.size, count)

    def _estimated(self, rows: Rows, node: plan.Node) -> Rows:
        return replace(rows, estimate=min(self.estimates.rows(node), rows.bound))

    def _is_masked_table(self, node: plan.Node) -> bool:
        """Whether the node's rows are best found as a mask on its first table."""
        first, has_lookups = node, False
        while isinstance(first, plan.Filter | plan.Compute | plan.Join):
            if isinstance(first, plan.Join):
                found_by = [key.right for key in lookup_keys(first, self.estimates)[0]]
                only_tests = first.kind == "asof" or not (first.gives_right or first.conditions)
                if not only_tests and not self.estimates.is_unique(first.right, found_by):
                    return False
                has_lookups = True
            first = plan.children(first)[0]
        rows = self.estimates.rows(first)
        return not has_lookups or rows <= _FEW_ROWS or self.estimates.rows(node) >= _SPARSE * rows

    def table(self, node: plan.Node, needed: Names, limit: int | None = None) -> Rows:
        """The node's rows without loops. Those after `limit` may be left out."""
        return collecting.as_table(self.rows(node, needed, whole=self._is_masked_table(node)), needed, limit)

    def shared(self, node: plan.Node) -> Rows:
        """A table with all the node's columns, which serves every later use of the node."""
        if node not in self._shared:
            self._shared[node] = self.table(node, frozenset(plan.outputs(node)))
        return self._shared[node]

    def input_of(self, node: plan.Node, needed: Names, *, is_table: bool = False) -> Rows:
        """The rows of the only child, ready for the node's expressions. A table has few gaps."""
        (child,), below = plan.children(node), needed | plan.reads(node)
        if is_table:
            rows = self.table(child, below)
        elif isinstance(child, plan.Scan) and child not in self._shared:
            rows = self.rows(child, below, whole=True).in_blocks(are_short=True)
        else:
            rows = self.rows(child, below)
        if is_table and not isinstance(node, plan.Number) and rows.size > collecting.SMALL_TABLE_ROWS:
            rows = collecting.packed(rows, below)
        return self.with_host_calls(rows, plan.expressions_of(node), below)

    def with_host_calls(self, rows: Rows, expressions: Sequence[Expression], needed: Names) -> Rows:
        """The rows with a column for each call that the host must work out row by row."""
        for call in calls_in(*expressions):
            if call not in rows.entries and functions.needs_rows(call):
                rows = collecting.packed(
                    rows, needed.union(name for name in rows.entries if isinstance(name, Call))
                )
                rows = rows.beside({call: self._on_host(rows, call)})
        return rows

    def _on_host(self, table: Rows, call: Call) -> Column:
        operands = [table.evaluator.value(argument) for argument in call.arguments]
        count, fetched = collecting.fetched(table, operands)
        if self.query.explanation:
            self.query.note("db.evaluate", "host", f"{call.label}: no device holds text")
            return chunks.encode(pa.nulls(1, call.type.to_arrow()), call.type).map(
                lambda x: x.take(positions(table.size))
            )
        with profiling.step() as step:
            column = functions.on_host(call, [chunk.to_arrow() for chunk in fetched])
            if step and count:
                step.describe("db.evaluate", "host", f"{call.label}: no device holds text")
        places = positions(table.size)
        own = [fault._replace(rows=fault.rows.take(places)) for fault in column.faults]
        faults = (*(fault for operand in operands for fault in operand.faults), *own)
        return replace(column.map(lambda values: values.take(places)), faults=faults)

    def _join(self, node: plan.Join, needed: Names, whole: bool) -> Rows:
        below = needed | plan.reads(node)
        right = self.table(node.right, below & plan.outputs(node.right))
        left = self.rows(node.left, below & plan.outputs(node.left), whole=whole)
        return Joining(node, self.estimates, left, right, compacts=not whole).rows()

    def _limit(self, node: plan.Limit, needed: Names) -> Rows:
        limit = node.stop if node.stop is not None and min(node.start, node.stop) >= 0 else None
        if isinstance(node.child, plan.Sort):
            table = self._sorted(node.child, needed, limit)
        else:
            table = collecting.packed(self.table(node.child, needed, limit), needed, limit)
        self.query.note("db.limit", PROGRAM, lambda: printing.title(node))
        if isinstance(table.count, int):
            kept = range(table.count)[node.start : node.stop]
            size = terms.padded_size(len(kept))
            return table.first(Selection(positions(size) + parameter(kept.start)), size, len(kept))

        def place(offset: int) -> Term:
            given = parameter(min(max(offset, -table.size), table.size))
            return terms.apply(core.clip, given + table.count if offset < 0 else given, 0, table.count)

        start, stop = place(node.start), place(table.size if node.stop is None else node.stop)
        size = table.size if limit is None else min(table.size, terms.padded_size(limit - node.start))
        return table.first(
            Selection(positions(size) + start), size, terms.apply(core.maximum, stop - start, 0)
        )

    def _stack(self, node: plan.Stack) -> Rows:
        tables, parts = [], []
        for place, child in enumerate(node.inputs):
            expressions = [own[place] for own in node.columns.values()]
            needed = frozenset(refs_of(expressions))
            table, columns = self.with_host_calls(self.table(child, needed), expressions, needed).evaluate(
                expressions
            )
            tables.append(table)
            parts.append(columns)
        self.query.note("db.stack", PROGRAM, f"{len(tables)} tables")
        sizes = tuple(table.size for table in tables)
        size = terms.padded_size(sum(sizes))

        def joined(arrays: Sequence[Term]) -> Term:
            return terms.apply(_end_to_end, *arrays, options=(sizes, size))

        def stacked(columns: Sequence[Column]) -> Column:
            columns = with_joined_dictionaries(columns)
            low, high = min(one.data.low for one in columns), max(one.data.high for one in columns)
            words = map(joined, zip(*(one.data.words_for(low, high) for one in columns), strict=True))
            has_nulls = any(one.valid is not None for one in columns)
            valid = joined([or_true(one.valid) for one in columns]) if has_nulls else None
            return Column(columns[0].type, Integers(tuple(words), low, high), valid, columns[0].dictionary)

        entries = {
            ref: (stacked(own), None) for ref, own in zip(node.columns, zip(*parts, strict=True), strict=True)
        }
        bound, estimate = sum(table.bound for table in tables), sum(table.estimate for table in tables)
        return Rows(
            self.query, entries, size, joined([table.mask for table in tables]), bound, estimate, size
        )


def _end_to_end(*rest: Any) -> Array:
    *arrays, sizes, size = rest
    parts = [core.broadcast_to(array, (own,)) for array, own in zip(arrays, sizes, strict=True)]
    return core.pad_constant(core.concat(parts), [(0, size - sum(sizes))], 0)


def _stages(predicates: Sequence[Expression]) -> list[list[Expression]]:
    """A predicate that needs the host starts a stage, so that it sees only the rows that are left."""
    stages: list[list[Expression]] = [[]]
    for predicate in predicates:
        if stages[-1] and any(map(functions.needs_rows, calls_in(predicate))):
            stages.append([])
        stages[-1].append(predicate)
    return stages
