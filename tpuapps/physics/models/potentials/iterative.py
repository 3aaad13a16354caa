"""Poisson's equation in any medium, by conjugate gradients that the direct solver preconditions."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.linalg.iterative import solve_symmetric
from tpuapps.ops.operands import cast, loaded
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.boundaries import Sides
from tpuapps.physics.grid.edges import Edge
from tpuapps.physics.grid.eigenbasis import Axis, Basis
from tpuapps.physics.grid.ghosts import along
from tpuapps.physics.models.diffusion import conduction
from tpuapps.physics.models.potentials.elliptic import Elliptic, Spectral
from tpuapps.runtime import Budget, Outputs, Piece, Strategy, Target, Work

# An excess below this share of the largest value is put down to rounding and to the grid.
BALANCE = 1e-4
# The modes of a longer stretched axis take seconds to find, so those of equal cells stand in.
_LONGEST_STRETCHED = 2048
# The square of a smaller residual would leave the range of float32.
_LEAST_TOLERANCE = 1e-17
# If rounding times the contrast exceeds this, the solution is refined once.
_DRIFT = 1e-5
_USUAL_ITERATIONS = 30
_WORKING_ARRAYS = 14


@dataclass(frozen=True, eq=False, kw_only=True)
class Poisson(Elliptic):
    """The edges and couplings are those of the nearest problem that the direct solver takes."""

    coefficient: Any
    mask: Any
    mask_value: Any
    sides: Sides
    widths: conduction.CellWidths
    tolerance: float
    max_iterations: int


def is_floating(edges: Sequence[Sequence[Edge]]) -> bool:
    return all(edge.mode in ("wrap", "reflect") and not edge.loss for pair in edges for edge in pair)


def refuse_excess(excess: float) -> None:
    raise ValueError(
        f"physics.poisson: with only periodic and Neumann edges there is no solution unless f balances the "
        f"flux through them, but its mean is {excess!r} too high. Subtract that from f, or fix u at an edge."
    )


def _refuse_residual(residual: float) -> None:
    raise np.linalg.LinAlgError(
        f"physics.poisson: conjugate gradients stopped at a relative residual of {residual:.3g}. Check that "
        "the input is finite and that zero coefficients shut no source in, or raise max_iterations."
    )


@functools.lru_cache(4)
def _stretched_modes(axis: Axis, packed_widths: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of the second difference, and as rows its modes, orthonormal by the cells' widths."""
    widths, is_periodic = np.frombuffer(packed_widths), axis.low.mode == "wrap"
    steps = np.roll(np.eye(axis.size), 1, 1) - np.eye(axis.size)
    matrix = steps.T * conduction.face_conductance(np.ones(1), widths, 0, is_periodic) @ steps
    drains = [
        1 / width if edge.mode == "odd" else edge.loss / (1 + edge.loss * width / 2)
        for edge, width in ((axis.low, widths[0]), (axis.high, widths[-1]))
    ]
    matrix[[0, -1], [0, -1]] += drains
    values, vectors = np.linalg.eigh(matrix / np.sqrt(np.outer(widths, widths)))
    values = np.maximum(values, values[-1] * np.finfo(float).eps)
    values[0] *= any(drains)
    return -values, vectors.T / np.sqrt(widths)


class ConjugateGradients(Strategy[Poisson, Any]):
    """The iterations grow with the root of the coefficient's contrast, and not with the grid.

    The kernel works in units in which the widths, and the largest coupling and coefficient, are about 1. It
    gives u, and then the residual and the excess of f, each zero unless it is too large.
    """

    name = "cg"

    @staticmethod
    def kernel(
        field: Array,
        inflow: Array,
        drain: Array,
        coefficient: Array,
        mask: Array,
        mask_value: Array,
        widths: Sequence[Array],
        couplings: Array,
        unit: Array,
        tolerance: Array,
        max_iterations: Array,
        parts: Any,
        *bases: Array,
        axes: tuple[Axis, ...],
    ) -> tuple[Array, Array, Array]:
        most = core.max(coefficient)
        most = core.where(most > 0, most, 1)
        volume = math.prod(along(width, index, field.ndim) for index, width in enumerate(widths))
        faces = [
            conduction.face_conductance(coefficient / most, width, index, axis.low.mode == "wrap")
            * (couplings[index] * volume / along(width, index, field.ndim))
            for index, (axis, width) in enumerate(zip(axes, widths, strict=True))
        ]
        drain = drain * (unit / most) * volume
        is_free = core.broadcast_to(~mask & (coefficient > 0), field.shape)

        def outflow(u: Array) -> Array:
            fluxes = [face * (u - core.roll(u, -1, index)) for index, face in enumerate(faces)]
            total = sum((flux - core.roll(flux, 1, index) for index, flux in enumerate(fluxes)), drain * u)
            return core.where(is_free, total, 0)

        def mean(values: Array) -> Array:
            weights = core.where(is_free, volume, 0)
            return core.sum(weights * values) / core.where(core.any(is_free), core.sum(weights), 1)

        diagonal = sum((face + core.roll(face, 1, index) for index, face in enumerate(faces)), drain)
        diagonal = core.where(is_free, core.where(diagonal > 0, diagonal, 1), 0)
        total = core.where(core.any(is_free), core.sum(diagonal), 1)
        # If nothing fixes the level, a term of rank one does. Rounding would make a singular system diverge.
        floats = ~core.any(mask & (coefficient > 0)) & ~core.any(drain > 0)
        pin = core.where(floats, diagonal / total, 0)
        source = core.where(is_free, field - inflow, 0)
        excess = core.where(floats, mean(source), 0)
        scale = core.maximum(core.max(core.where(is_free, abs(field), 0)), mean(abs(inflow)))
        held = core.broadcast_to(core.where(mask, mask_value, 0), field.shape)
        right = core.where(is_free, (excess - source) * (unit / most) * volume, 0) - outflow(held)

        def precondition(residual: Array) -> Array:
            direct = Spectral.kernel(residual, None, parts, core.zeros((), field.dtype), *bases, axes=axes)
            # With no fixed edge, the direct solver leaves the constant out.
            level = core.sum(residual) / total if is_floating([(axis.low, axis.high) for axis in axes]) else 0
            return core.where(is_free, level - direct, 0)

        # Beside a good conductor, a poor one leaves a small residual whatever its error.
        share = core.stop_gradient(core.min(core.where(coefficient > 0, coefficient / most, 1)))
        wanted = core.maximum(tolerance * share, core.minimum(tolerance, _LEAST_TOLERANCE))
        u, residual = solve_symmetric(
            lambda u: outflow(u) + pin * core.sum(diagonal * u),
            right,
            precondition,
            wanted,
            max_iterations,
            rounds=1 + (np.finfo(field.dtype).eps > _DRIFT * share),
        )
        u = core.where(is_free, u - core.where(floats, mean(u), 0), held)
        return (
            u,
            core.stop_gradient(core.where(residual <= wanted, 0, residual)),
            core.where(abs(excess) > BALANCE * scale, excess, 0),
        )

    def work(self, problem: Poisson, target: Target) -> Work:
        solve = Spectral().work(dataclasses.replace(problem, varies=False), target)
        rest = Work.slices(30 * math.prod(problem.shape), problem.dtype) + Work(loop_trips=1)
        return _USUAL_ITERATIONS * (solve + rest)

    def loop_steps(self, problem: Poisson) -> float:
        return 3 * _USUAL_ITERATIONS

    def split(self, problem: Poisson, budget: Budget) -> Sequence[Piece]:
        shape, dtype, axes = problem.shape, problem.dtype, problem.axes
        spacing = np.array([np.mean(width) for width in problem.widths])
        couplings = (spacing.min() / spacing) ** 2
        widths = [
            np.broadcast_to(width / np.mean(width), n) for width, n in zip(problem.widths, shape, strict=True)
        ]
        direct = dataclasses.replace(problem, couplings=tuple(couplings))
        bases, parts, nbytes = Spectral().transforms(direct, budget.target)
        if conduction.is_stretched(problem.widths) and max(shape) <= _LONGEST_STRETCHED:
            bases = [Basis(axis, np.arange(axis.size), dtype) for axis in axes]
            parts = direct.eigenvalues([axis.angles() for axis in axes])
            for index in (index for index, width in enumerate(problem.widths) if np.ndim(width)):
                values, modes = _stretched_modes(axes[index], widths[index].tobytes())
                bases[index] = modes.astype(dtype)
                parts[index] = along((couplings[index] * values).astype(dtype), index, len(shape))
        nbytes += _WORKING_ARRAYS * math.prod(shape) * dtype.itemsize
        budget.require(nbytes)

        def whole(values: Any, dtype: np.dtype = dtype) -> Any:
            is_number = values is None or isinstance(values, float)
            return (
                np.full((1,) * len(shape), values or 0, dtype) if is_number else cast(loaded(values), dtype)
            )

        drain = conduction.boundary_drain(problem.sides, shape, problem.widths, problem.coefficient, dtype)
        inputs = [
            *map(whole, (problem.field, problem.inflow, drain, problem.coefficient)),
            whole(problem.mask, np.dtype(bool)),
            whole(problem.mask_value),
            [width.astype(dtype) for width in widths],
            couplings.astype(dtype),
            dtype.type(spacing.min() ** 2),
            dtype.type(problem.tolerance),
            np.int32(problem.max_iterations),
            parts,
            *bases,
        ]
        return [Piece(inputs, {"axes": axes}, nbytes)]

    def combine(self, problem: Poisson, outputs: Outputs) -> Any:
        u, residual, excess = next(outputs)[1]
        for flaw, refuse in ((excess, refuse_excess), (residual, _refuse_residual)):
            if checks.is_traced(flaw):
                core.checks.require(flaw == 0, core.astype(flaw, np.float64), refuse)
            elif float(flaw):
                refuse(float(flaw))
        return u
