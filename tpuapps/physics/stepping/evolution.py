"""The problem of repeating an update rule."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps.ops.operands import stays_on_device
from tpuapps.physics.grid.checks import MaxNorm, Range
from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.stepping.linear import Affine, Linear, affine_form
from tpuapps.physics.stepping.rules import Rule, record
from tpuapps.physics.stepping.stepper import InitialValueProblem


@dataclass(frozen=True)
class Walls:
    """The edges of a solver that passes their data as its last coefficient, and not in ghost cells."""

    levels: tuple[float, ...]  # what they draw the field towards
    flux: Range | None  # the part of that coefficient that no level explains; None without the coefficient


@dataclass(frozen=True, eq=False, kw_only=True)
class Evolution(InitialValueProblem):
    """``edges`` has an entry for each field and then for each of the rule's coefficients."""

    rule: Rule
    coefficients: tuple[Any, ...]
    edges: tuple[Edges, ...]
    linear: Linear | None
    max_norm: MaxNorm
    precision: str | None = None
    is_forced_strategy: bool = False
    details: Any = None  # what a solver's own strategy needs to know
    walls: Walls | None = None
    start: Evolution | None = None  # the run that this is a part of


def encode(
    fields: Sequence[Any],
    function: Callable[..., Any],
    args: Sequence[Any],
    edges: Edges,
    coefficient_edges: Edges,
    *,
    dtype: np.dtype,
    steps: int,
    strategy: str,
    exact_form: Affine | None = None,
    **others: Any,
) -> Evolution:
    """Record a rule for these fields. ``exact_form`` gives weights that the field's dtype would round."""
    shape = tuple(fields[0].shape)
    rule = record(function, len(fields), args, shape, dtype)
    radii = [rule.program.radius(array, len(shape)) for array in range(len(fields) + len(rule.coefficients))]
    form = None if dtype.kind == "c" else exact_form or affine_form(rule)
    if form is not None and any(array.dtype.kind == "c" for array in rule.coefficients):
        form = None
    arrays = (*fields, *rule.coefficients)
    numbers = [*rule.numbers.values(), *(edge.value for pair in edges for edge in pair)]
    return Evolution(
        fields=tuple(fields),
        dtype=dtype,
        steps=steps,
        radius=tuple(map(max, zip(*radii, strict=True))),
        periodic=tuple(pair[0].mode == "wrap" for pair in edges),
        on_device=stays_on_device(*arrays),
        rule=rule,
        coefficients=rule.coefficients,
        edges=(edges,) * len(fields) + (coefficient_edges,) * len(rule.coefficients),
        linear=None if form is None else Linear.of(form, radii[0], edges),
        max_norm=MaxNorm([*arrays, *numbers], trusts_traced=strategy != "auto"),
        is_forced_strategy=strategy != "auto",
        **others,
    )


def continued(problem: Evolution, fields: Sequence[Any], steps: int) -> Evolution:
    """The same rule, from other fields."""
    max_norm = problem.max_norm.starting_with(fields)
    start = problem.start or problem
    return dataclasses.replace(problem, fields=tuple(fields), steps=steps, max_norm=max_norm, start=start)
