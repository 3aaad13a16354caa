"""ROLLUP, CUBE, GROUPING SETS and the function GROUPING.

Each row is copied once for each set, with nulls for the keys that the set lacks, and one aggregate takes all
the copies. Where its measures allow, the rows are first grouped by all the keys, so that few are copied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from sqlglot import exp

from tpuapps.db.columns.types import BIGINT, BOOLEAN
from tpuapps.db.functions import call, literal
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Literal, Ref, column_for, substitute
from tpuapps.db.logical.measures import Measure
from tpuapps.db.logical.plan import Aggregate, Node
from tpuapps.db.logical.rules.decorrelation import used_twice
from tpuapps.db.sql.expressions import enums
from tpuapps.db.sql.scope import check_clauses
from tpuapps.db.sql.tables import constants

MAX_SETS = 4096
Keys = tuple[Expression, ...]
_SEVERAL = exp.Rollup | exp.Cube | exp.GroupingSets


def has_sets(group: exp.Expression | None) -> bool:
    return group is not None and any(isinstance(item, _SEVERAL) for item in group.expressions)


def _within_limit(count: int) -> None:
    if count > MAX_SETS:
        raise ValueError(f"GROUP BY has {count:,} grouping sets, and the limit is {MAX_SETS:,}.")


def grouping_sets(
    group: exp.Expression, bind: Callable[[exp.Expression], Sequence[Expression]]
) -> list[Keys]:
    def keys(node: exp.Expression) -> Keys:
        if isinstance(node, exp.Tuple):
            return sum(map(keys, node.expressions), ())
        return keys(node.this) if isinstance(node, exp.Paren) else tuple(bind(node))

    def product(factors: Sequence[Sequence[Keys]]) -> list[Keys]:
        _within_limit(math.prod(map(len, factors)))
        return [sum(choice, ()) for choice in itertools.product(*factors)]

    def sets(node: exp.Expression) -> list[Keys]:
        if not isinstance(node, _SEVERAL):
            return [keys(node)]
        if not node.expressions:
            raise ValueError("write ROLLUP (a, b) or CUBE (a, b), with the keys in parentheses.")
        if isinstance(node, exp.GroupingSets):
            return [one for part in node.expressions for one in sets(part)]
        parts = list(map(keys, node.expressions))
        if isinstance(node, exp.Cube):
            return product([[part, ()] for part in parts])
        return [sum(parts[:count], ()) for count in range(len(parts), -1, -1)]

    check_clauses(group, "expressions")
    return product(list(map(sets, group.expressions)))


def _bits(arguments: Keys, keys: Keys) -> int:
    """GROUPING has a bit for each argument that is not among a set's keys, the first the highest."""
    return sum((one not in keys) << place for place, one in enumerate(reversed(arguments)))


def grouped(
    rows: Node,
    keys: Mapping[Ref, Expression],
    measures: Mapping[Ref, Measure],
    sets: Sequence[Keys],
    groupings: Mapping[Ref, Keys],
) -> Node:
    """The groups of all the sets, with the columns of the `keys`, the `measures` and the `groupings`."""
    for arguments in groupings.values():
        if stray := [one for one in arguments if one not in keys.values()]:
            raise ValueError(f"GROUPING takes only the keys of GROUP BY, and {stray[0]} is not one.")
    if len(sets) < 2:
        node = Aggregate(rows, keys, measures)
        return plan.Compute(node, dict.fromkeys(groupings, Literal(0, BIGINT))) if groupings else node
    inputs, results = dict(keys), {}
    if keys and all(one.is_mergeable for one in measures.values()):
        partial = {ref: replace(ref) for ref in (*keys, *measures)}
        rows = Aggregate(
            rows,
            {partial[ref]: key for ref, key in keys.items()},
            {partial[ref]: one for ref, one in measures.items()},
        )
        inputs = {ref: partial[ref] for ref in keys}
        merged = {ref: one.merged(partial[ref]) for ref, one in measures.items()}
        totals = {ref: Ref(ref.name, one.type) for ref, one in merged.items()}
        results = {ref: _finished(measures[ref], total) for ref, total in totals.items()}
        measures = {totals[ref]: one for ref, one in merged.items()}

    def part(rows: Node, own: Sequence[Keys], copies: Mapping[Ref, Ref]) -> tuple[Node, Sequence[Expression]]:
        """For sets that all have keys, or that all have none, and so have a group even of no rows."""
        columns: list[constants.Cells] = [(BIGINT, range(len(own)))]
        columns += [(BIGINT, [_bits(arguments, one) for one in own]) for arguments in groupings.values()]
        columns += [(BOOLEAN, [key in one for one in own]) for key in keys.values()]
        names = ["set", *(ref.name for ref in groupings), *(f"by {ref}" for ref in keys)]
        table = constants.table("the grouping sets", names, columns)
        labels, flags = table.values[: 1 + len(groupings)], table.values[1 + len(groupings) :]
        new = {replace(ref): one for ref, one in measures.items()}
        if not own[0]:
            total = plan.with_expressions(Aggregate(rows, {}, new), lambda one: substitute(one, copies))
            nulls = [Literal(None, ref.type) for ref in keys]
            return plan.Join(total, table.node, "inner"), [*labels[1:], *nulls, *new]
        masked = [
            enums.checked(call("case", flag, key, literal(None)))
            for flag, key in zip(flags, inputs.values(), strict=True)
        ]
        by = {column_for(one): one for one in (*labels, *masked)}
        return Aggregate(plan.Join(rows, table.node, "inner", is_ordered=True), by, new), [*by, *new][1:]

    keyed, empty = [one for one in sets if one], [one for one in sets if not one]
    rows, copy, copies = used_twice(rows) if keyed and empty else (rows, rows, {})
    parts = [part(*one) for one in ((rows, keyed, {}), (copy, empty, copies)) if one[1]]
    stacked = zip([*groupings, *keys, *measures], zip(*(one[1] for one in parts), strict=True), strict=True)
    return plan.Compute(plan.Stack(tuple(one[0] for one in parts), dict(stacked)), results)


def _finished(measure: Measure, total: Ref) -> Expression:
    """A measure's result, from that of the measure which merges it."""
    if measure.function not in ("count", "sum"):
        return total
    result = Call("total", (total,), measure.type)
    return call("coalesce", result, Literal(0, BIGINT)) if measure.function == "count" else result
