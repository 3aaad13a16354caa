"""Poisson's equation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.boundaries import parse_boundary
from tpuapps.physics.grid.edges import boundary_source, unforced_edges
from tpuapps.physics.models.elliptic import (
    Elliptic,
    elliptic_operation,
    solve,
)
from tpuapps.runtime import (
    explainable,
)

# An excess below this share of the largest value is put down to rounding and to the grid.
_BALANCE = 1e-4

POISSON = elliptic_operation(
    "physics.poisson",
    lambda: _encode(np.random.default_rng(0).random((12, 10), np.float32), 0.5, "dirichlet"),
)


@explainable
def poisson(f: Any, *, dx: float | Sequence[float], boundary: Any, strategy: str = "auto") -> Any:
    """Solve ``∇²u = f`` for the second-order difference Laplacian. ``boundary`` is as in :func:`heat`.

    With only periodic and Neumann edges there is a solution only if ``f`` balances the flux through them. It
    has mean zero. An excess is a ``ValueError``, which gives the number to subtract.

    >>> poisson([-2.0, -2.0, -2.0], dx=1, boundary="dirichlet").round(6)
    array([3., 4., 3.])
    """
    problem = _encode(f, dx, boundary)
    is_floating = all(edge.mode != "constant" and not edge.loss for pair in problem.edges for edge in pair)
    if is_floating and all(problem.shape):
        _require_balance(problem)
    return solve(POISSON, problem, strategy)


def _refuse_excess(excess: float) -> None:
    raise ValueError(
        f"physics.poisson: with only periodic and Neumann edges there is no solution unless f balances the "
        f"flux through them, but its mean is {excess!r} too high. Subtract that from f, or fix u at an edge."
    )


def _require_balance(problem: Elliptic) -> None:
    field, inflow = problem.field, np.zeros(1) if problem.inflow is None else problem.inflow
    wanted, least_scale = inflow.mean(dtype=np.float64), np.abs(inflow).mean()
    if checks.is_traced(field):
        excess = field.mean(dtype=np.float64) - wanted
        is_off = abs(excess) > _BALANCE * core.maximum(abs(field.astype(np.float64)).max(), least_scale)
        core.checks.require(~is_off, excess, _refuse_excess)
        return
    excess = float(checks.mean_value(field) - wanted)
    if abs(excess) > _BALANCE * max(*np.abs(checks.value_range(field)), least_scale):
        _refuse_excess(excess)


def _encode(f: Any, dx: Any, boundary: Any) -> Elliptic:
    name = "physics.poisson"
    field = checks.as_grid(f, "f", name)
    shape = tuple(field.shape)
    spacing = checks.spacing_of(dx, len(shape), name)
    sides = parse_boundary(boundary, len(shape), name)
    inflow = boundary_source(sides, shape, spacing, 1.0, checks.solver_dtype(field.dtype), name)
    return Elliptic(
        field, inflow, unforced_edges(sides, spacing, 1.0), tuple(length**-2 for length in spacing)
    )
