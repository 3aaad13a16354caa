"""Rewrite rules. Each goes from a plan to one with the same rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tpuapps.db.logical import plan
from tpuapps.db.logical.estimates import Estimates
from tpuapps.db.logical.expressions import Expression, refs_of
from tpuapps.db.logical.plan import Node
from tpuapps.db.logical.rules.eager_aggregation import push_aggregate
from tpuapps.db.logical.rules.filters import push_filters
from tpuapps.db.logical.rules.host_joins import lift_host_calls
from tpuapps.db.logical.rules.join_order import order_joins
from tpuapps.db.logical.rules.projections import inline_computes, prune_columns
from tpuapps.db.logical.rules.semi_joins import push_semi_joins, reduce_aggregates
from tpuapps.db.logical.rules.sharing import inline_single_uses, share_aggregates
from tpuapps.db.logical.rules.window_limits import limit_windows


def simplified(node: Node, outputs: Sequence[Expression]) -> tuple[Node, list[Expression]]:
    """The rules that need no statistics, and that tell what to read."""
    node, outputs = inline_computes(inline_single_uses(node), outputs)
    node = prune_columns(push_filters(node), refs_of(outputs))
    return share_aggregates(node), outputs


def optimized(node: Node, *, products: bool | None) -> Node:
    """The rules that use the statistics of the tables. `products` forces or forbids eager aggregation."""
    node = plan.bottom_up(node, functools.partial(reduce_aggregates, estimates=Estimates(node)))
    node = plan.bottom_up(plan.bottom_up(node, push_semi_joins), limit_windows)
    estimates = Estimates(node)
    node = order_joins(node, estimates)
    if products is not False:
        rule = functools.partial(push_aggregate, estimates=estimates, is_forced=bool(products))
        node = plan.bottom_up(node, rule)
    return plan.bottom_up(node, lift_host_calls)
