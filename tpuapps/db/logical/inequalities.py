"""The conditions of a join that compare a value of one side with one of the other."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression


class Inequality(NamedTuple):
    """The `right` value must be above the `left` one, or else below."""

    condition: Expression
    left: Expression
    right: Expression
    is_above: bool
    is_strict: bool


def inequalities(join: plan.Join) -> list[Inequality]:
    left, right = map(plan.outputs, plan.children(join))
    return [
        Inequality(one, own, theirs, (one.function[0] == "l") != bool(is_flipped), one.function[1] == "t")
        for one in join.conditions
        if isinstance(one, Call) and one.function in ("lt", "le", "gt", "ge")
        for is_flipped, (own, theirs) in enumerate([one.arguments, one.arguments[::-1]])
        if own.refs & left and theirs.refs & right and not (own.refs & right or theirs.refs & left)
    ]


def narrowest(join: plan.Join) -> list[Inequality]:
    """The inequalities to search by: two that bound the right rows from both ends, if there are."""
    found = inequalities(join)
    pairs = [(low, high) for low, high in itertools.permutations(found, 2) if high.is_above > low.is_above]
    return list(min(pairs, key=lambda pair: pair[0].right != pair[1].right)) if pairs else found[:1]
