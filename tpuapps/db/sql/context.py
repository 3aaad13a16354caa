"""What a query can name, and what all the parts of one statement share while they are bound."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from sqlglot import exp

from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.sources import Source
from tpuapps.db.columns.types import BIGINT, DOUBLE
from tpuapps.db.functions import cast, literal
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Literal, Ref, refs_of
from tpuapps.db.logical.rules.decorrelation import decorrelate, free_refs
from tpuapps.db.physical import execution
from tpuapps.db.sql.expressions import row_values
from tpuapps.db.sql.expressions.scalars import Binder
from tpuapps.db.sql.expressions.subqueries import Subqueries
from tpuapps.db.sql.expressions.summaries import aggregate_name, refuse_summaries
from tpuapps.db.sql.scope import (
    Entry,
    Relation,
    Side,
    check_clauses,
    find,
    one_row,
    unknown,
    unsupported,
    visible,
)
from tpuapps.db.sql.syntax.parsing import Statement


@dataclass
class Progress:
    """A plan `is_reusable` unless it holds a result, or a seed that must be new for each call."""

    strategy: str
    stored: Mapping[str, Callable[[], Relation]]  # the caller's tables, which no WITH hides from `main.name`
    is_reusable: bool = True
    tables: Iterator[int] = field(default_factory=lambda: count(1))


@dataclass(frozen=True)
class Context:
    """Each entry of `tables` makes a new plan whenever it is called.

    `changing` are the tables that stand for a recursion's last rows. `before` is what FROM has joined so far.
    """

    statement: Statement
    tables: Mapping[str, Callable[[], Relation]]
    parameters: Mapping[str, Any]
    bind_query: Callable[[exp.Expression, Context], Relation]
    progress: Progress
    outer: Binder | None = None
    changing: tuple[Source, ...] = ()
    before: plan.Node | None = None

    def binder(self, scope: list[Entry], aliases: Callable[[str], Expression | None] | None = None) -> Binder:
        """A binder of row-wise expressions.

        Columns come first, then the `aliases` of the select list, then the names of enclosing queries.
        """

        def column(node: exp.Column) -> Expression:
            check_clauses(node, "this", "table")
            entry = find(scope, node.name, node.table)
            if entry is not None:
                return entry.expression
            if aliases and not node.table and (aliased := aliases(node.name)):
                return aliased
            if self.outer:
                with contextlib.suppress(KeyError):
                    return self.outer.column(node)
            if node.table and not visible(scope, node.table):
                raise unknown("table", node.table, (entry.table for entry in scope if entry.table))
            error = unknown("column", node.name, (entry.name for entry in visible(scope, node.table)))
            is_quoted = node.this.args.get("quoted") and not node.table
            raise KeyError(f"{error.args[0]} Text goes in single quotes.") if is_quoted else error

        def query(node: exp.Expression, binder: Binder) -> Relation:
            return self.bind_query(node, replace(self, outer=binder))

        def special(binder: Binder, node: exp.Expression) -> Expression | None:
            return self.special(scope, binder, node) or refuse_summaries(binder, node)  # type: ignore[func-returns-value]

        return Binder(column, self.parameters, query, Subqueries(), special)

    def special(self, scope: list[Entry], binder: Binder, node: exp.Expression) -> Expression | None:
        """The expressions that are not functions of their arguments' values."""
        if isinstance(node, exp.Rand):
            check_clauses(node)
            return self.draw(binder.subqueries.row_number())
        if isinstance(node, exp.PositionalColumn):
            columns, place = visible(scope), int(node.name)
            if not 1 <= place <= len(columns):
                raise ValueError(f"there is no column #{place}: FROM gives {len(columns)}.")
            return columns[place - 1].expression
        return row_values.bind(binder, node) or self._outer_aggregate(scope, node)

    def _outer_aggregate(self, scope: list[Entry], node: exp.Expression) -> Expression | None:
        """An aggregate that reads only the columns of an enclosing query belongs to that query."""
        if self.outer is None or not aggregate_name(node) or node.find(exp.Select):
            return None
        columns = list(node.find_all(exp.Column))
        if not columns or any(find(scope, column.name, column.table) for column in columns):
            return None
        for column in columns:
            self.binder(scope).column(column)
        return self.outer.bind(node)

    def beside(self, side: Side) -> Context:
        """For a table in FROM, which may read the ones before it, with or without LATERAL."""
        return replace(self, outer=self.binder(side[1]), before=side[0])

    def with_table(self, name: str, table: Callable[[], Relation]) -> Context:
        others = {other: one for other, one in self.tables.items() if other.lower() != name.lower()}
        return replace(self, tables={**others, name: table})

    def draw(self, row_number: Ref, seed: int | None = None) -> Expression:
        """A random DOUBLE in [0, 1) for each row."""
        self.progress.is_reusable &= seed is not None
        # With its top bit set, every seed has the same width, and so the same program.
        key = (secrets.randbits(62) if seed is None else seed % 2**62) + 2**62
        return Call("_draw", (row_number, Literal(key, BIGINT)), DOUBLE)

    def prepared(
        self, node: plan.Node, values: Sequence[Expression], reason: exp.Expression
    ) -> execution.Prepared:
        """A query that must run before the rest can be planned, because of the syntax `reason`."""
        sources = {part.source for part in plan.nodes_in(node) if isinstance(part, plan.Scan)}
        if free_refs(node) or refs_of(values) - plan.outputs(node) or sources.intersection(self.changing):
            raise unsupported(reason, "reading the rows of an enclosing query here")
        self.progress.is_reusable = False
        return execution.prepare(decorrelate(node), values, self.progress.strategy)

    def fetch(self, node: plan.Node, values: Sequence[Expression], reason: exp.Expression) -> list[Chunk]:
        return self.prepared(node, values, reason).run()

    def known(self, node: exp.Expression) -> Expression:
        """An expression outside any table. Unless it reads an enclosing query, its subqueries run now."""
        binder = self.binder([])
        value = binder.bind(node)
        if not binder.subqueries.steps:
            return value
        (chunk,) = self.fetch(binder.subqueries.attached(one_row(), value.refs), [value], node)
        return cast(literal(chunk.to_arrow()[0].as_py()), value.type)
