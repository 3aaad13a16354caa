"""Semi joins as filters: move those of the query down, and add some where they spare an aggregate rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tpuapps.db import functions
from tpuapps.db.logical import plan
from tpuapps.db.logical.estimates import Estimates
from tpuapps.db.logical.expressions import Expression, Ref, refs_of
from tpuapps.db.logical.plan import Join, JoinKey, Node
from tpuapps.db.logical.rules.join_order import is_free

_MOST_KEPT = 1 / 8


def push_semi_joins(node: Node) -> Node:
    """A semi or anti join on keys alone is a cheap filter, so it goes to the one table that it tests."""
    if not (isinstance(node, Join) and node.kind in ("semi", "anti") and node.keys and not node.conditions):
        return node
    tested = [key.left for key in node.keys]
    if not is_free(node.left) or any(map(functions.can_fail, tested)):
        return node
    sides = plan.children(node.left)
    pushed = [
        push_semi_joins(replace(node, left=side)) if refs_of(tested) <= plan.outputs(side) else side
        for side in sides
    ]
    return node if pushed == list(sides) else plan.with_children(node.left, pushed)


def _supersets(node: Node, column: Expression) -> Iterator[tuple[plan.Filter, Ref]]:
    """Filtered tables, each with a column that has all the values of this one."""
    if isinstance(node, plan.Filter) and isinstance(node.child, plan.Scan):
        yield from ((node, ref) for ref in node.child.columns if ref is column)
    elif isinstance(node, plan.Filter | plan.Compute | Join):
        yield from _supersets(plan.children(node)[0], column)
    if isinstance(node, Join) and node.kind in ("inner", "semi"):
        yield from _supersets(node.right, column)
        for key in node.keys:
            if key.left is column:
                yield from _supersets(node.right, key.right)
            elif key.right is column:
                yield from _supersets(node.left, key.left)


def reduce_aggregates(node: Node, estimates: Estimates) -> Node:
    """Where few of its groups can find a partner, aggregate only the rows of those."""
    if not (isinstance(node, Join) and isinstance(groups := node.right, plan.Aggregate)):
        return node
    options = [
        (estimates.rows(table) / estimates.distinct(key.right), groups.keys[key.right], table, column)
        for key in node.keys
        if isinstance(key.right, Ref) and key.right in groups.keys and not key.nulls_match
        for table, column in _supersets(node.left, key.left)
    ]
    if not any(option[0] <= _MOST_KEPT for option in options):
        return node
    _, key, table, column = min(options, key=lambda option: option[0])
    copy, renamed = plan.with_new_refs(table)
    reduced = Join(groups.child, copy, "semi", (JoinKey(key, renamed[column]),))
    estimates.learn(reduced)
    return replace(node, right=replace(groups, child=reduced))
