"""Take calls that need the host out of a join, whose loop over the pairs cannot stop for them."""

from __future__ import annotations

from dataclasses import replace

from tpuapps.db import functions
from tpuapps.db.columns.types import BIGINT
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Ref, calls_in, column_for, substitute
from tpuapps.db.logical.inequalities import inequalities
from tpuapps.db.logical.plan import Join, JoinKey, Node


def _needs_host(*expressions: Expression) -> bool:
    return any(map(functions.needs_rows, calls_in(*expressions)))


def lift_host_calls(node: Node) -> Node:
    if not isinstance(node, Join) or not _needs_host(*plan.expressions_of(node)):
        return node
    compared = [*node.keys, *(inequalities(node)[:1] if node.kind == "asof" else ())]
    own = [
        {key: column_for(key) for key in (getattr(one, side) for one in compared) if _needs_host(key)}
        for side in ("left", "right")
    ]
    left, right = (
        plan.Compute(side, {ref: key for key, ref in refs.items()}) if refs else side
        for side, refs in zip((node.left, node.right), own, strict=True)
    )
    node = plan.with_expressions(
        replace(node, left=left, right=right), lambda one: substitute(one, own[0] | own[1])
    )
    assert isinstance(node, Join)
    if not _needs_host(*node.conditions):
        return node
    assert node.kind != "asof", "only its keys and its inequality may need the host"
    if node.kind == "inner":
        return plan.Filter(replace(node, conditions=()), node.conditions)
    # The pairs are found first, and the left rows then look theirs up by number.
    number = Ref("row", BIGINT)
    numbered = plan.Number(left, number)
    copies = {ref: replace(ref) for ref in plan.outputs(numbered)}
    copy = plan.Shared(numbered, {new: old for old, new in copies.items()})
    inner = Join(
        copy,
        right,
        "inner",
        tuple(replace(key, left=substitute(key.left, copies)) for key in node.keys),
        is_ordered=True,
    )
    pairs = plan.Filter(inner, tuple(substitute(one, copies) for one in node.conditions))
    same = plan.Shared(numbered, {ref: ref for ref in copies})
    return replace(node, left=same, right=pairs, keys=(JoinKey(number, copies[number]),), conditions=())
