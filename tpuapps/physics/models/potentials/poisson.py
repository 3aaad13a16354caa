"""Poisson's equation."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.ops.operands import loaded
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.boundaries import Dirichlet, Robin, parse_boundary
from tpuapps.physics.grid.edges import unforced_edges
from tpuapps.physics.models.diffusion import conduction
from tpuapps.physics.models.materials import as_mask, require_material
from tpuapps.physics.models.potentials.elliptic import elliptic_operation, solve
from tpuapps.physics.models.potentials.iterative import (
    BALANCE,
    ConjugateGradients,
    Poisson,
    is_floating,
    refuse_excess,
)
from tpuapps.runtime import explainable
from tpuapps.runtime.labels import require_aligned

_NAME = "physics.poisson"

POISSON = elliptic_operation(
    _NAME, lambda: _encode(np.random.default_rng(0).random((12, 10), np.float32), 0.5, "dirichlet")
)
POISSON.register(ConjugateGradients)


@explainable
def poisson(
    f: Any,
    *,
    dx: Any,
    boundary: Any,
    coefficient: Any = 1.0,
    mask: Any = None,
    mask_value: Any = 0.0,
    tolerance: float | None = None,
    max_iterations: int = 10_000,
    strategy: str = "auto",
) -> Any:
    """Solve ``div(coefficient * grad(u)) = f``. ``dx`` and ``boundary`` are as in :func:`heat`.

    Where ``mask`` is true, ``u`` is held at ``mask_value``. Other cells whose ``coefficient`` is zero are
    holes, through which nothing flows, and in which ``u`` is zero.

    With only periodic and Neumann edges there is a solution only if ``f`` balances the flux through them. It
    has mean zero. An excess is a ``ValueError``, which gives the number to subtract.

    An array of coefficients, a mask or a stretched grid takes conjugate gradients, which reduce the residual
    to ``tolerance`` (near rounding by default) within ``max_iterations``, or raise ``LinAlgError``.

    >>> poisson([-2.0, -2.0, -2.0], dx=1, boundary="dirichlet").round(6)
    array([3., 4., 3.])
    >>> poisson(np.zeros(4), dx=1, boundary="dirichlet", mask=np.arange(4) == 3, mask_value=8).round(6)
    array([2., 4., 6., 8.])
    """
    require_aligned(_NAME, f=f, coefficient=coefficient, mask=mask, mask_value=mask_value)
    problem = _encode(f, dx, boundary, coefficient, mask, mask_value, tolerance, max_iterations)
    if is_floating(problem.edges) and all(problem.shape) and not problem.varies:
        _require_balance(problem)
    u = solve(POISSON, problem, strategy, problem.coefficient, problem.mask, problem.mask_value)
    return checks.with_labels(u, f)


def _require_balance(problem: Poisson) -> None:
    field, inflow = problem.field, np.zeros(1) if problem.inflow is None else problem.inflow
    wanted, least_scale = inflow.mean(dtype=np.float64), abs(inflow).mean()
    if checks.is_traced(field) or checks.is_traced(inflow):
        field = core.astype(loaded(field), np.float64)
        excess = field.mean() - wanted
        is_off = abs(excess) > BALANCE * core.maximum(abs(field).max(), least_scale)
        core.checks.require(~is_off, excess, refuse_excess)
        return
    excess = float(checks.mean_value(field) - wanted)
    if abs(excess) > BALANCE * max(*np.abs(checks.value_range(field)), least_scale):
        refuse_excess(excess)


def _encode(
    f: Any,
    dx: Any,
    boundary: Any,
    coefficient: Any = 1.0,
    mask: Any = None,
    mask_value: Any = 0.0,
    tolerance: Any = None,
    max_iterations: Any = 10_000,
) -> Poisson:
    field = checks.as_grid(f, "f", _NAME)
    shape, dtype = tuple(field.shape), checks.solver_dtype(field.dtype)
    widths = conduction.cell_widths(dx, shape, _NAME)
    sides = parse_boundary(boundary, len(shape), _NAME)
    coefficient = checks.as_coefficient(coefficient, "coefficient", shape, _NAME)
    is_number = isinstance(coefficient, float)
    most = require_material(coefficient, "coefficient", _NAME, or_zero=not is_number)[1]
    mask_value = checks.as_coefficient(mask_value, "mask_value", shape, _NAME)
    if mask is None and not (isinstance(mask_value, float) and mask_value == 0):
        raise ValueError(f"{_NAME}: mask_value needs a mask, to say which cells are held at it.")
    mask = None if mask is None else as_mask(mask, "mask", shape, _NAME)
    has_traced_film = conduction.has_traced_film(sides)
    # The direct solver gets the nearest problem with equal cells of one material.
    spacing = [float(np.mean(width)) for width in widths]
    typical = most if not checks.is_traced(most) and 0 < most < math.inf else 1.0
    like_sides: Any = [
        [Dirichlet() if isinstance(side, Robin) and checks.is_traced(side.h) else side for side in pair]
        for pair in sides
    ]
    return Poisson(
        field,
        conduction.boundary_source(sides, shape, widths, coefficient, dtype, _NAME),
        unforced_edges(like_sides, spacing, typical),
        tuple(typical / length**2 for length in spacing),
        varies=not is_number or mask is not None or conduction.is_stretched(widths) or has_traced_film,
        coefficient=coefficient,
        mask=mask,
        mask_value=mask_value,
        sides=sides,
        widths=widths,
        tolerance=float(np.finfo(dtype).eps) ** 0.85
        if tolerance is None
        else checks.positive_number(tolerance, "tolerance", _NAME),
        max_iterations=min(checks.whole_number(max_iterations, "max_iterations", _NAME, least=1), 2**31 - 1),
    )
