"""Tell a window that only the first few rows of each partition are wanted."""

from __future__ import annotations

from dataclasses import replace

from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Literal, unwidened
from tpuapps.db.logical.plan import Node

_MIRRORED = {"eq": "eq", "gt": "lt", "ge": "le"}


def limit_windows(node: Node) -> Node:
    """Dropping later rows changes no rank of an earlier one, but it would change any other function."""
    if not (isinstance(node, plan.Filter) and isinstance(window := node.child, plan.Window)):
        return node
    functions = dict(window.functions)
    if any(
        one.function not in ("row_number", "rank", "dense_rank") or one.order for one in functions.values()
    ):
        return node
    for test in node.predicates:
        if not isinstance(test, Call) or len(test.arguments) != 2:
            continue
        (rank, most), comparison = map(unwidened, test.arguments), test.function
        if isinstance(rank, Literal):
            rank, most, comparison = most, rank, _MIRRORED.get(comparison, "")
        is_bound = (
            comparison in ("eq", "lt", "le") and isinstance(most, Literal) and most.type.kind == "integer"
        )
        for ref, one in window.functions.items():
            if is_bound and ref is rank and one.function != "dense_rank":
                functions[ref] = replace(one, limit=max((most.value or 0) - (comparison == "lt"), 1))  # type: ignore[union-attr]
    return replace(node, child=replace(window, functions=functions))
