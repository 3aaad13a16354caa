"""Move each predicate down to the first place that has its columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tpuapps.db import functions
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Ref, substitute
from tpuapps.db.logical.plan import Join, Node
from tpuapps.db.logical.rules.join_order import with_keys
from tpuapps.db.logical.rules.predicates import bounds, conjuncts, implied, rejects_nulls

Predicates = list[Expression]


def push_filters(root: Node) -> Node:
    shared: dict[Node, Node] = {}

    def push(node: Node, predicates: Predicates) -> Node:
        while isinstance(node, plan.Filter):
            predicates = [*node.predicates, *predicates]
            node = node.child
        predicates = conjuncts(predicates)
        match node:
            case plan.Scan():
                return plan.filtered(
                    replace(node, bounds=tuple(bounds(predicates, node.columns))), predicates
                )
            case plan.Shared():
                if node.plan not in shared:
                    shared[node.plan] = push(node.plan, [])
                return plan.filtered(replace(node, plan=shared[node.plan]), predicates)
            case plan.Stack():
                own = [
                    {ref: parts[place] for ref, parts in node.columns.items()}
                    for place in range(len(node.inputs))
                ]
                below = [[substitute(one, columns) for one in predicates] for columns in own]
                return plan.with_children(node, map(push, node.inputs, below))
            case Join():
                node, below, predicates = _through_join(node, predicates)
                return plan.filtered(
                    plan.with_children(node, map(push, plan.children(node), below)), predicates
                )
            case plan.Aggregate() if node.keys:
                # The two zeros of a float are one key, but not one value.
                keys = frozenset(ref for ref in node.keys if ref.type.kind != "float")
                (passed,), predicates = _split(predicates, [keys])
                passed = [substitute(one, node.keys) for one in passed]
            case plan.Compute() | plan.Sort():
                (passed,), predicates = _split(predicates, [plan.outputs(node.child)])
            case _:
                passed = []
        return plan.filtered(replace(node, child=push(node.child, passed)), predicates)

    return push(root, [])


def _split(
    predicates: Predicates, places: Sequence[frozenset[Ref] | None], *, moves_failing: bool = True
) -> tuple[list[Predicates], Predicates]:
    """The predicates for each place with these columns, and those that stay.

    One that can fail does not overtake another that may have been written to guard it.
    """
    moved: list[Predicates] = [[] for _ in places]
    staying: Predicates = []
    is_guarded = not moves_failing
    for one in predicates:
        own = [to for to, refs in zip(moved, places, strict=True) if refs is not None and one.refs <= refs]
        if own and not (is_guarded and functions.can_fail(one)):
            own[0].append(one)
        else:
            staying.append(one)
            is_guarded |= len(places) < 2 or not (isinstance(one, Call) and one.function == "eq")
    return moved, staying


def _through_join(node: Join, predicates: Predicates) -> tuple[Join, list[Predicates], Predicates]:
    """The join, the predicates for each of its sides, and those for its rows."""
    left, right = map(plan.outputs, plan.children(node))
    if node.kind == "left" and any(rejects_nulls(one, right) for one in predicates):
        node = replace(node, kind="inner")
    conditions = conjuncts(node.conditions)
    if node.kind == "inner":
        conditions, predicates = [*conditions, *predicates], []
    # As in DuckDB, a predicate of SQL may fail in a row that has no partner. Those of pandas may not.
    places = [left if node.kind in ("inner", "semi") else None, None if node.kind == "asof" else right]
    sides, conditions = _split(conditions, places, moves_failing=not node.is_ordered)
    for side, refs in zip(sides, places, strict=True):
        side += [term for one in conditions if refs for term in implied(one, refs)]
    (passed,), predicates = _split(predicates, [left], moves_failing=node.kind in ("left", "asof", "mark"))
    sides[0] += passed
    return with_keys(replace(node, conditions=tuple(conditions))), sides, predicates
