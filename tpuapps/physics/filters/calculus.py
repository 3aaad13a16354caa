"""Gradient, divergence and curl by central differences.

A field's components come first: a vector field on a grid of shape ``(a, b)`` has shape ``(2, a, b)``, and a
tensor field ``(2, 2, a, b)``. The operators make or use up the first component axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.tapes import adopted
from tpuapps.ops.operands import stays_on_device
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.boundaries import parse_boundary
from tpuapps.physics.grid.correlation import shift_work
from tpuapps.physics.grid.edges import Edges, edges_of
from tpuapps.physics.grid.ghosts import even_widths, ghost_tables, neighbour_offsets, pad, shifted
from tpuapps.runtime import (
    Budget,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Work,
    explainable,
    like_inputs,
)
from tpuapps.runtime.labels import require_aligned
from tpuapps.runtime.tiling.windows import assemble_windows, cut, held_bytes

# For each component of the result, its terms as (sign, component of the field, axis of the derivative).
Terms = tuple[tuple[tuple[int, int, int], ...], ...]
# The weights of a one-sided derivative at the low edge, by order of accuracy.
_ONE_SIDED = {1: (-1.0, 1.0), 2: (-1.5, 2.0, -0.5)}


@dataclass(frozen=True, eq=False)
class Derivatives:
    """``field`` has shape (components, *grid). Without ``edges``, derivatives there are one-sided."""

    field: Any
    terms: Terms
    spacing: tuple[float, ...]
    edges: Edges | None
    edge_order: int


def _difference(values: Array, axis: int, ghosts: Any, edge_order: int) -> Array:
    if ghosts is not None:
        widths = even_widths([int(other == axis) for other in range(values.ndim)])
        padded = pad(values, ghosts, widths, corners=False)
        before, after = (shifted(padded, widths, offset) for offset in neighbour_offsets(axis, values.ndim))
        return (after - before) / 2
    size = values.shape[axis]
    weights = list(enumerate(_ONE_SIDED[edge_order]))
    low = sum(weight * core.slice_axis(values, i, i + 1, axis) for i, weight in weights)
    high = sum(-weight * core.slice_axis(values, size - 1 - i, size - i, axis) for i, weight in weights)
    middle = (core.slice_axis(values, 2, None, axis) - core.slice_axis(values, 0, -2, axis)) / 2
    return core.concat([low, middle, high], axis)


def _example() -> Derivatives:
    field = np.random.default_rng(0).random((2, 8, 6), np.float32)
    return Derivatives(field, (((1, 1, 0), (-1, 0, 1)),), (0.5, 2.0), None, 2)


DERIVATIVES: Operation[Derivatives, Any] = Operation("physics.derivatives", example=_example)


@DERIVATIVES.register
class Shift(Strategy[Derivatives, Any]):
    name = "shift"

    @staticmethod
    def kernel(field: Array, spacing: Array, ghosts: Any, *, terms: Terms, edge_order: int) -> Array:
        def term(sign: int, component: int, axis: int) -> Array:
            return _difference(field[component], axis, ghosts, edge_order) / (sign * spacing[axis])

        return core.stack([sum((term(*other) for other in others), term(*first)) for first, *others in terms])

    def work(self, problem: Derivatives, target: Target) -> Work:
        count = sum(map(len, problem.terms))
        dtype = checks.solver_dtype(problem.field.dtype)
        return shift_work(math.prod(problem.field.shape[1:]), 4 * count, 4 * count, dtype)

    def split(self, problem: Derivatives, budget: Budget) -> Sequence[Piece]:
        components, *grid = problem.field.shape
        dtype = checks.solver_dtype(problem.field.dtype)
        point_bytes = (components + 2 * len(problem.terms) + 2) * dtype.itemsize
        periodic = (
            [pair[0].mode == "wrap" for pair in problem.edges] if problem.edges else [False] * len(grid)
        )
        ones = [1] * len(grid)
        windows = cut(tuple(grid), ones, periodic, point_bytes, budget)
        shape = windows[0].shape
        ghosts = problem.edges and ghost_tables(problem.edges, shape, even_widths(ones), dtype)
        shared = np.array(problem.spacing, dtype), ghosts
        options = {"terms": problem.terms, "edge_order": problem.edge_order}
        nbytes = held_bytes(shape, ones, point_bytes)
        tiles = [window.stacked(components).tile(problem.field, dtype) for window in windows]
        return [
            Piece([tile, *shared], options, nbytes, window.stacked(len(problem.terms)))
            for tile, window in zip(tiles, windows, strict=True)
        ]

    def combine(self, problem: Derivatives, outputs: Outputs) -> Any:
        shape = len(problem.terms), *problem.field.shape[1:]
        return assemble_windows(shape, outputs, on_device=stays_on_device(problem.field))


def _as_field(values: Any, operation: str) -> Any:
    parts = values if isinstance(values, (tuple, list)) else [values]
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        raise TypeError(f"{operation}: the field has masked values. Replace them first, with `filled`.")
    require_aligned(operation, field=values)
    values = adopted(values)
    is_stack = isinstance(values, (tuple, list)) and any(isinstance(part, Array) for part in values)
    field = core.stack(values) if is_stack else values if isinstance(values, Array) else np.asarray(values)
    if field.dtype.kind not in "biufc":
        raise TypeError(f"{operation}: the field must hold numbers, but its dtype is {field.dtype}.")
    return field


def _differentiate(
    operation: str,
    field: Any,
    ndim: int,
    terms: Terms,
    dx: Any,
    boundary: Any,
    edge_order: int,
    strategy: str,
) -> Any:
    grid = field.shape[field.ndim - ndim :]
    spacing = checks.spacing_of(dx, ndim, operation)
    edges = (
        None if boundary is None else edges_of(parse_boundary(boundary, ndim, operation), spacing, operation)
    )
    if edge_order not in _ONE_SIDED:
        raise ValueError(f"{operation}: edge_order must be 1 or 2, not {edge_order!r}.")
    needed = 1 if edges else edge_order + 1
    if min(grid) < needed or not terms:
        raise ValueError(
            f"{operation}: the field has shape {field.shape}, but each grid axis needs {needed} cells."
        )
    problem = Derivatives(field.reshape(-1, *grid), terms, spacing, edges, edge_order)
    return like_inputs(DERIVATIVES.run(problem, strategy), field)


def _grid_axes(field: Any, allowed: tuple[int, ...], operation: str) -> tuple[int, int]:
    """The grid's dimensions, which the first axis tells, and the components behind each of its entries."""
    ndim = len(field) if field.ndim else 0
    if ndim not in allowed or field.ndim <= ndim:
        raise ValueError(
            f"{operation}: the field has shape {field.shape}. Put one component for each grid axis first, "
            "as in (2, rows, columns) or (3, x, y, z)."
        )
    return ndim, math.prod(field.shape[1:-ndim])


@explainable
def gradient(
    u: Any,
    dx: float | Sequence[float] = 1.0,
    *,
    rank: int = 0,
    boundary: Any = None,
    edge_order: int = 1,
    strategy: str = "auto",
) -> Any:
    """The derivatives along the grid's axes, stacked: ``result[i, ...]`` is ``du[...]/dx_i``.

    ``rank`` is how many leading axes of ``u`` are components: 1 for a vector field. At the edges, differences
    are one-sided with ``edge_order`` as in ``numpy.gradient``, unless a ``boundary`` is given as in
    :func:`heat`.

    >>> gradient([0, 1, 4, 9], dx=0.5, edge_order=2)
    array([[ 0.,  4.,  8., 12.]])
    """
    name = "physics.gradient"
    field = _as_field(u, name)
    ndim = field.ndim - checks.whole_number(rank, "rank", name)
    if not 1 <= ndim <= 3:
        raise ValueError(f"{name}: shape {field.shape} with rank={rank} leaves {ndim} grid axes, not 1 to 3.")
    terms = tuple(((1, part, axis),) for axis in range(ndim) for part in range(math.prod(field.shape[:rank])))
    return _differentiate(name, field, ndim, terms, dx, boundary, edge_order, strategy).reshape(
        ndim, *field.shape
    )


@explainable
def divergence(
    field: Any,
    dx: float | Sequence[float] = 1.0,
    *,
    boundary: Any = None,
    edge_order: int = 1,
    strategy: str = "auto",
) -> Any:
    """The sum over ``i`` of ``d field[i, ...] / dx_i``. The options are those of :func:`gradient`.

    >>> divergence(np.mgrid[:2, :3])
    array([[2., 2., 2.],
           [2., 2., 2.]])
    """
    name = "physics.divergence"
    field = _as_field(field, name)
    ndim, parts = _grid_axes(field, (1, 2, 3), name)
    terms = tuple(tuple((1, axis * parts + part, axis) for axis in range(ndim)) for part in range(parts))
    return _differentiate(name, field, ndim, terms, dx, boundary, edge_order, strategy).reshape(
        field.shape[1:]
    )


@explainable
def curl(
    field: Any,
    dx: float | Sequence[float] = 1.0,
    *,
    boundary: Any = None,
    edge_order: int = 1,
    strategy: str = "auto",
) -> Any:
    """The curl over the first component axis; in 2D, ``d field[1] / dx_0 - d field[0] / dx_1``.

    The options are those of :func:`gradient`.

    >>> x, y = np.mgrid[:2, :3]
    >>> curl([-y, x])
    array([[2., 2., 2.],
           [2., 2., 2.]])
    """
    name = "physics.curl"
    field = _as_field(field, name)
    ndim, parts = _grid_axes(field, (2, 3), name)
    planes = [(0, 1)] if ndim == 2 else [(1, 2), (2, 0), (0, 1)]
    terms = tuple(
        ((1, j * parts + part, i), (-1, i * parts + part, j)) for i, j in planes for part in range(parts)
    )
    result = _differentiate(name, field, ndim, terms, dx, boundary, edge_order, strategy)
    return result.reshape(field.shape[1:] if ndim == 2 else field.shape)
