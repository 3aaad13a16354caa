"""Plans over files that are larger than memory.

A plan is *split* into one plan for each part of a file. That works through filters, computed columns and
joins to tables in memory, since each row of the file then adds its own rows to the result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import pandas as pd

from tpuapps.db.query import plan
from tpuapps.db.query.expressions import Call, Expression, Literal, Ref, conjuncts
from tpuapps.db.query.limits import CELL_BYTES, refuse_rows, working_bytes
from tpuapps.db.query.network import Execute
from tpuapps.db.query.table import Column, Table, concatenated, unwrapped
from tpuapps.db.query.values import for_sql
from tpuapps.runtime.plans import current_explanation
from tpuapps.storage.parquet_parts import Bound

_TURNED = {"eq": "eq", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
# A part is held several times over: as read, as columns, and as what is computed from them.
_COPIES_OF_A_PART = 4


def is_streamed(node: plan.Node, *, ordered: bool) -> bool:
    """Whether `split` applies. Unless `ordered`, the file may be on either side of a join."""
    if isinstance(node, plan.Filter | plan.Compute):
        return is_streamed(node.child, ordered=ordered)
    if isinstance(node, plan.Join):
        return _streamed_side(node, ordered) is not None
    return isinstance(node, plan.FileScan)


def _streamed_side(node: plan.Join, ordered: bool) -> str | None:
    sides = ["left"] if node.kind in ("inner", "left", "semi", "anti") else []
    if node.kind in ("inner", "right") and not (ordered and node.pandas):
        sides.append("right")
    streamed = [side for side in sides if is_streamed(getattr(node, side), ordered=ordered)]
    return max(streamed, key=lambda side: _file_bytes(getattr(node, side)), default=None)


def _file_bytes(node: plan.Node) -> int:
    return node.file.nbytes if isinstance(node, plan.FileScan) else sum(map(_file_bytes, plan.children(node)))


def split(node: plan.Node, execute: Execute, *, ordered: bool) -> Iterator[plan.Node]:
    """Plans without that file, whose rows together are those of `node`. There is at least one."""
    if isinstance(node, plan.FileScan):
        yield from _parts(node, ())
    elif isinstance(node, plan.Filter) and isinstance(node.child, plan.FileScan):
        yield from (replace(node, child=part) for part in _parts(node.child, node.predicates))
    elif isinstance(node, plan.Filter | plan.Compute):
        yield from (replace(node, child=part) for part in split(node.child, execute, ordered=ordered))
    elif isinstance(node, plan.Join):
        side = str(_streamed_side(node, ordered))
        other = "right" if side == "left" else "left"
        sides: dict[str, Any] = {other: _loaded(getattr(node, other), execute)}
        for part in split(getattr(node, side), execute, ordered=ordered):
            sides[side] = part
            yield replace(node, **sides)


def _loaded(node: plan.Node, execute: Execute) -> plan.Node:
    """Compute the inputs of some joins once. The joins themselves stay, so that they can still be fused."""
    if isinstance(node, plan.Join) and node.kind == "inner":
        return replace(node, left=_loaded(node.left, execute), right=_loaded(node.right, execute))
    table = execute(node)
    loaders = {ref: functools.partial(getattr, column, "values") for ref, column in table.columns.items()}
    return plan.Scan("rows in memory", table.size, loaders)


def _parts(node: plan.FileScan, predicates: Sequence[Expression]) -> Iterator[plan.Scan]:
    bounds = [_as_bound(part, node) for predicate in predicates for part in conjuncts(predicate)]
    nbytes = working_bytes() // _COPIES_OF_A_PART

    def load(frame: pd.DataFrame, name: Hashable) -> Any:
        return for_sql(unwrapped(frame[name])) if node.file.tidy else unwrapped(frame[name])

    for frame in node.file.parts(list(node.columns.values()), [bound for bound in bounds if bound], nbytes):
        loaders: dict[Ref, Callable[[], Any]] = {
            **{ref: functools.partial(load, frame, name) for ref, name in node.columns.items()},
            **{
                ref: functools.partial(frame.index.get_level_values, level)
                for ref, level in node.index.items()
            },
        }
        yield plan.Scan(node.name, len(frame), loaders)
        if current_explanation() is not None:
            return


def _as_bound(predicate: Expression, node: plan.FileScan) -> Bound | None:
    comparison = predicate.function.strip("._") if isinstance(predicate, Call) else ""
    if not isinstance(predicate, Call) or comparison not in _TURNED:
        return None
    column, value = predicate.arguments
    if column not in node.columns:
        column, value, comparison = value, column, _TURNED[comparison]
    if column not in node.columns or not isinstance(value, Literal):
        return None
    constant = float(value.value) if isinstance(value.value, Decimal) else value.value
    return Bound(node.columns[column], comparison, constant)  # type: ignore[index]


def gathered(tables: Iterable[Table], limit: int | None) -> Table:
    """The rows of all the parts, or of enough of them to reach a `limit`."""
    latest: Table | None = None
    parts: list[dict[Ref, Any]] = []
    size = 0
    for table in tables:
        # Copying what was chosen lets the rest of a part go; a lone part need not be copied.
        if latest is not None:
            parts.append({ref: column.values for ref, column in latest.columns.items()})
        latest = table
        size += table.size
        refuse_rows(size, 2 * CELL_BYTES * len(table.columns), "the result has at least")
        if limit is not None and size >= limit:
            break
    assert latest is not None
    if not parts:
        return latest
    parts.append({ref: column.values for ref, column in latest.columns.items()})
    return Table(
        {ref: Column.of(concatenated([part[ref] for part in parts])) for ref in latest.columns}, size
    )
