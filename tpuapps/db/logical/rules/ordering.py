"""Keep the order of a sorted subquery through a join that is run in partitions."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tpuapps.db.columns.types import BIGINT
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Ref
from tpuapps.db.logical.measures import SortKey
from tpuapps.db.logical.plan import Node


def _is_sorted(node: Node) -> bool:
    if isinstance(node, plan.Sort | plan.Scan | plan.Aggregate):
        return isinstance(node, plan.Sort)
    return any(map(_is_sorted, plan.children(node)[: 1 if isinstance(node, plan.Join) else None]))


def restore_orders(root: Node, may_shuffle: Callable[[Node], object]) -> Node:
    """Number the sorted left rows of each join that `may_shuffle` them, and sort by the numbers after it."""

    @functools.cache
    def visit(node: Node, order_counts: bool) -> Node:
        if isinstance(node, plan.Aggregate):
            order_counts = not all(one.is_mergeable for one in node.measures.values())
        # Some nodes pick rows by their order, and the uses of a shared plan must get the same one.
        order_counts |= isinstance(node, plan.Limit | plan.Unique | plan.Window | plan.Number | plan.Shared)
        node = plan.with_children(node, [visit(child, order_counts) for child in plan.children(node)])
        if not (order_counts and isinstance(node, plan.Join) and not node.is_ordered):
            return node
        if not (_is_sorted(node.left) and may_shuffle(node)):
            return node
        number = Ref("row", BIGINT)
        numbered = plan.with_children(node, [plan.Number(node.left, number), node.right])
        return plan.Sort(numbered, (SortKey(number),))

    return visit(root, True)
