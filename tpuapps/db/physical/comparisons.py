"""Which columns a query only compares: with constants, or with the unique keys of smaller tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tpuapps.db.columns.column import Column
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Ref

Partners = Mapping[Expression, Sequence[Expression]]
_ORDERS = ("eq", "ne", "lt", "le", "gt", "ge")
_ROWS_PER_KEY = 8


def comparisons(nodes: Sequence[plan.Node], outputs: Sequence[Expression]) -> Partners:
    """For each column of a plan that is only compared, the columns that it must equal."""
    partners: dict[Expression, list[Expression]] = {}
    computed = list(outputs)
    for node in nodes:
        is_test = isinstance(node, plan.Filter) or (isinstance(node, plan.Join) and node.kind == "inner")
        tests = plan.expressions_of(node)
        if is_test and isinstance(node, plan.Join):
            tests = [*(key.condition for key in node.keys), *node.conditions]
        for test in tests:
            sides = [x for x in test.arguments if x.refs] if isinstance(test, Call) else []
            kinds = ("eq",) if len(sides) == 2 else _ORDERS
            if is_test and getattr(test, "function", None) in kinds and all(type(x) is Ref for x in sides):
                for side in sides:
                    partners.setdefault(side, []).extend(x for x in sides if x is not side)
            else:
                computed.append(test)
    used = {ref for expression in computed for ref in expression.refs}
    return {ref: others for ref, others in partners.items() if ref not in used}


def only_compared(
    scans: Sequence[plan.Scan], partners: Partners, stored: Mapping[Expression, Column]
) -> list[str]:
    """Their names, in the one table of these scans. The smaller tables' columns are `stored` already."""

    def is_looked_up(key: Expression) -> bool:
        known = stored[key].statistics if key in stored else None
        return known is not None and known.rows * _ROWS_PER_KEY <= scans[0].source.rows and known.is_unique

    named = scans[0].columns.items() if len(scans) == 1 else ()
    return [name for ref, name in named if ref in partners and all(map(is_looked_up, partners[ref]))]
