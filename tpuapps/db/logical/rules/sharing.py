"""Run once what a query asks for twice, and share nothing that it asks for once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from typing import Any

from tpuapps.db.columns.sources import Source
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Literal, Ref
from tpuapps.db.logical.plan import Node

_LARGEST_COMPARED = 256


def inline_single_uses(root: Node) -> Node:
    """Filters do not go into a shared plan, so one with a single use is better off without."""
    uses = Counter(node.plan for node in plan.nodes_in(root) if isinstance(node, plan.Shared))
    done: dict[Node, Node] = {}
    for node in plan.children_first(root):
        done[node] = plan.with_children(node, [done[child] for child in plan.children(node)])
        if isinstance(node, plan.Shared) and uses[node.plan] == 1:
            renamed = {new: old for new, old in node.columns.items() if new is not old}
            done[node] = plan.Compute(done[node.plan], renamed)
    return done[root]


def share_aggregates(root: Node) -> Node:
    """Aggregates that differ only in the names of their columns become uses of one shared plan."""
    aggregates = [node for node in plan.nodes_in(root) if isinstance(node, plan.Aggregate)]
    if len(aggregates) < 2:
        return root
    shapes = {node: _shape(node, {}) for node in aggregates}
    counts = Counter(shapes.values())
    firsts: dict[Hashable, Node] = {}
    done: dict[Node, Node] = {}
    for node in plan.children_first(root):
        done[node] = plan.with_children(node, [done[child] for child in plan.children(node)])
        if node in shapes and counts[shapes[node]] > 1:
            if shapes[node] not in firsts:
                firsts[shapes[node]] = plan.with_new_refs(done[node])[0]
            first = firsts[shapes[node]]
            done[node] = plan.Shared(first, dict(zip(plan.made_by(node), plan.made_by(first), strict=True)))
    return done[root]


def _shape(part: Any, numbers: dict[Ref, int]) -> Any:
    """Part of a plan as nested tuples, in which a column is the number of its first appearance."""
    if isinstance(part, Ref):
        return numbers.setdefault(part, len(numbers)), part.type
    if isinstance(part, Source | Literal) or (isinstance(part, Call) and part.size > _LARGEST_COMPARED):
        return part
    if isinstance(part, Call):
        return part.function, part.type, part.option, _shape(part.arguments, numbers)
    if isinstance(part, plan.Shared):
        return part.plan, tuple(part.columns.values()), _shape(tuple(part.columns), numbers)
    if isinstance(part, tuple | dict):
        return tuple(_shape(one, numbers) for one in (part.items() if isinstance(part, dict) else part))
    if is_dataclass(part):
        return type(part), *(_shape(getattr(part, entry.name), numbers) for entry in fields(part))
    return part
