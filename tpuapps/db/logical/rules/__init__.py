"""Rewrite rules. Each goes from a plan to one with the same rows."""

from __future__ import annotations

from collections.abc import Sequence

from tpuapps.db.logical.expressions import Expression
from tpuapps.db.logical.plan import Node


def simplified(node: Node, outputs: Sequence[Expression]) -> tuple[Node, list[Expression]]:
    """The rules that need no statistics."""
    return node, list(outputs)
