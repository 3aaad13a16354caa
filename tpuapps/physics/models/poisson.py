"""Poisson's equation."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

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

POISSON = elliptic_operation(
    "physics.poisson",
    lambda: _encode(np.random.default_rng(0).random((12, 10), np.float32), 0.5, "dirichlet"),
)


@explainable
def poisson(f: Any, *, dx: float | Sequence[float], boundary: Any, strategy: str = "auto") -> Any:
    """Solve ``∇²u = f`` for the second-order difference Laplacian. ``boundary`` is as in :func:`heat`.

    With only periodic and Neumann edges there is a solution only if ``f`` balances the flux through them. Any
    excess is spread evenly and removed, with a warning, and the result has mean zero.

    >>> poisson([-2.0, -2.0, -2.0], dx=1, boundary="dirichlet").round(6)
    array([3., 4., 3.])
    """
    problem = _encode(f, dx, boundary)
    is_floating = all(edge.mode != "constant" and not edge.loss for pair in problem.edges for edge in pair)
    if is_floating and isinstance(problem.field, np.ndarray) and problem.field.size:
        excess = problem.field.mean(dtype=np.float64)
        scale = np.abs(checks.value_range(problem.field)).max()
        if problem.inflow is not None:
            excess -= problem.inflow.mean(dtype=np.float64)
            scale = max(scale, np.abs(problem.inflow).mean())
        if abs(excess) > 1e-4 * scale:
            warnings.warn(
                f"physics.poisson: with these boundaries f must balance the flux through them, but its mean "
                f"is {excess:.3g} too high. That was subtracted from f.",
                stacklevel=2,
            )
    return solve(POISSON, problem, strategy)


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
