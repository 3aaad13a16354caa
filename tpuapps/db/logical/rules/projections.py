"""Compute a column only where it is used, and read only the columns that are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Ref, substitute
from tpuapps.db.logical.plan import Node

_LARGEST_INLINED = 64
Definitions = Mapping[Ref, Expression]


def inline_computes(root: Node, outputs: Sequence[Expression]) -> tuple[Node, list[Expression]]:
    """Put each computed column's expression in the place of its name, so that other rules see through it."""
    shared: dict[Node, Node] = {}

    def visit(node: Node) -> tuple[Node, Definitions]:
        if isinstance(node, plan.Shared):
            if node.plan not in shared:
                shared[node.plan] = _computed(*visit(node.plan))
            return replace(node, plan=shared[node.plan]), {}
        below = list(map(visit, plan.children(node)))
        if isinstance(node, plan.Stack):
            columns = {
                ref: tuple(substitute(one, own) for one, (_, own) in zip(parts, below, strict=True))
                for ref, parts in node.columns.items()
            }
            return plan.Stack(tuple(child for child, _ in below), columns), {}
        if isinstance(node, plan.Join) and node.kind in ("left", "asof"):
            # In a row without a partner the column is null, whatever its expression gives for nulls.
            below[1] = _partly_computed(*below[1], largest=0)
        if isinstance(node, plan.Join) and node.kind == "asof":
            # Its inequality must go on reading both sides, even if one's value is a constant.
            below[0] = _partly_computed(*below[0], largest=0)
        known = {ref: one for _, own in below for ref, one in own.items()}
        node = plan.with_children(node, [child for child, _ in below])
        node = plan.with_expressions(node, lambda one: substitute(one, known)) if known else node
        if isinstance(node, plan.Compute):
            child, own = _partly_computed(node.child, node.columns, _LARGEST_INLINED)
            return child, {**known, **own}
        if isinstance(node, plan.Join) and not node.gives_right:
            return node, below[0][1]
        return node, {} if isinstance(node, plan.Aggregate) else known

    root, known = visit(root)
    return root, [substitute(output, known) for output in outputs]


def _computed(node: Node, columns: Definitions) -> Node:
    return plan.Compute(node, dict(columns)) if columns else node


def _partly_computed(node: Node, columns: Definitions, largest: int) -> tuple[Node, Definitions]:
    """The node with the columns that are larger than `largest`, and the others."""

    def size(one: Expression) -> int:
        return one.size if isinstance(one, Call) else int(not isinstance(one, Ref))

    large = {ref: one for ref, one in columns.items() if size(one) > largest}
    return _computed(node, large), {ref: one for ref, one in columns.items() if ref not in large}


def prune_columns(root: Node, wanted: frozenset[Ref]) -> Node:
    """A shared plan keeps what any of its uses needs."""
    needs: dict[Node, frozenset[Ref]] = {root: wanted}
    trimmed: dict[Node, Node] = {}
    order = plan.children_first(root)
    for node in reversed(order):
        needed = needs.get(node, frozenset())
        trimmed[node] = own = _trimmed(node, needed)
        passed = frozenset() if isinstance(node, plan.Shared | plan.Aggregate | plan.Stack) else needed
        below = passed if _is_idle(own) else passed | plan.reads(own)
        for child in plan.children(node):
            needs[child] = needs.get(child, frozenset()) | (below & plan.outputs(child))
    done: dict[Node, Node] = {}
    for node in order:
        below_ = [done[child] for child in plan.children(node)]
        done[node] = below_[0] if _is_idle(trimmed[node]) else plan.with_children(trimmed[node], below_)
    return done[root]


def _trimmed(node: Node, needed: frozenset[Ref]) -> Node:
    fields = {plan.Aggregate: "measures", plan.Window: "functions"}
    name = fields.get(type(node), "columns")
    if isinstance(node, plan.Number) and node.ref not in needed:
        return plan.Compute(node.child, {})
    if not hasattr(node, name):
        return node
    kept: dict[str, Any] = {name: {ref: one for ref, one in getattr(node, name).items() if ref in needed}}
    return replace(node, **kept)


def _is_idle(node: Node) -> bool:
    return isinstance(node, plan.Compute | plan.Window) and not plan.made_by(node)
