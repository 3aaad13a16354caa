"""Plans as text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tpuapps.db.logical import plan
from tpuapps.db.logical.plan import Node


def describe(node: Node, depth: int = 0) -> str:
    """The tree as indented text, last step first."""
    return "\n".join(
        ["  " * depth + title(node), *(describe(child, depth + 1) for child in plan.children(node))]
    )


def _listed(items: Iterable[Any]) -> str:
    return ", ".join(map(str, items))


def title(node: Node) -> str:
    match node:
        case plan.Scan():
            columns = _listed(node.columns) or "no columns"
            return f"scan {node.source.name}: {node.source.rows:,} rows of {columns}"
        case plan.Filter():
            return f"filter {_listed(node.predicates)}"
        case plan.Compute():
            return f"compute {_listed(node.columns.values())}"
        case plan.Number():
            return "number the rows"
        case plan.Join(kind="inner", keys=(), conditions=()):
            return "cross join"
        case plan.Join():
            return f"{node.kind} join on {_listed([*node.keys, *node.conditions]) or 'true'}"
        case plan.Aggregate():
            by = f" by {_listed(node.keys.values())}" if node.keys else ""
            return f"aggregate {_listed(node.measures.values()) or 'distinct rows'}{by}"
        case plan.Window():
            return f"window {_listed(node.functions.values())}"
        case plan.Sort():
            return f"sort by {_listed(node.keys)}"
        case plan.Limit():
            return f"keep rows {node.start}:{'' if node.stop is None else node.stop}"
        case plan.Unique():
            return f"drop duplicates of {_listed(node.keys)}"
    return "stack" if isinstance(node, plan.Stack) else "shared"
