"""Boundary conditions made discrete: the ghost cells that they imply, and what they add to the edge cells."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps.physics.grid.boundaries import (
    Condition,
    Dirichlet,
    Neumann,
    Robin,
    Sides,
)


@dataclass(frozen=True)
class Edge:
    """How the ghost cells beyond one side follow from the cells inside.

    ``mode`` is one of ndimage's, or ``"odd"``: the first ghost is ``value``, and the rest are the inner cells
    reflected through it. ``"even"`` is the mirror image in that wall. With ``"reflect"``, a cell
    and its image differ so that the outward slope per cell is ``value - loss * u`` at the wall, which covers
    Neumann and Robin conditions.
    """

    mode: str
    value: complex = 0.0
    loss: float = 0.0

    def ghosts(self, size: int, width: int, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """``(index, scale, offset)`` with ``ghost = scale * u[index] + offset``, in array order."""
        distance = np.arange(1, width + 1)
        scale = np.ones(width)
        offset = np.zeros(width, np.result_type(self.value, float))
        if self.mode == "wrap":
            index = -distance % size
        elif self.mode == "mirror":
            index = _fold(distance, max(2 * size - 2, 1), 0)
        elif self.mode == "reflect":
            index = _fold(distance - 1, 2 * size, 1)
            gap = 2 * distance - 1
            scale = (2 - self.loss * gap) / (2 + self.loss * gap)
            offset = offset + 2 * gap * self.value / (2 + self.loss * gap)
        elif self.mode == "even":
            index = np.clip(distance - 2, 0, size - 1)
        elif self.mode == "odd":
            index = np.clip(distance - 2, 0, size - 1)
            scale = np.where(distance == 1, 0.0, -1.0)
            offset = offset + (1 - scale) * self.value
        else:
            index = np.zeros(width, int)
            if self.mode == "constant":
                scale = np.zeros(width)
                offset = offset + self.value
        if side == 0:
            return index[::-1], scale[::-1], offset[::-1]
        return size - 1 - index, scale, offset


def _fold(positions: np.ndarray, period: int, shift: int) -> np.ndarray:
    """Positions bounced between both ends of an axis, for ghosts further out than the axis is long."""
    positions = positions % period
    return np.minimum(positions, period - shift - positions)


Edges = tuple[tuple[Edge, Edge], ...]
MODES = {
    **{mode: mode for mode in ("reflect", "constant", "nearest", "mirror", "wrap")},
    **{"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"},
}


def parse_mode(mode: str | Sequence[str], cval: complex, ndim: int, operation: str) -> Edges:
    """ndimage's ``mode``, for all axes or one per axis, as edges."""
    modes = list(mode) if isinstance(mode, (tuple, list)) else [mode] * ndim
    if len(modes) != ndim:
        raise ValueError(
            f"{operation}: {len(modes)} modes were given for {ndim} axes. Give one, or one per axis."
        )
    if not isinstance(cval, (numbers.Number, np.bool_)):
        raise TypeError(f"{operation}: cval must be a number, not {cval!r}.")
    value = complex(cval) if np.iscomplexobj(cval) else float(np.real(cval))
    edges = []
    for name in modes:
        if not isinstance(name, str) or name not in MODES:
            raise ValueError(
                f"{operation}: unknown mode {name!r}. Use reflect, constant, nearest, mirror or wrap."
            )
        edge = Edge(MODES[name], value if MODES[name] == "constant" else 0.0)
        edges.append((edge, edge))
    return tuple(edges)


def boundary_data(condition: Condition) -> Any:
    """The value, flux or ambient level of a condition: the part that does not depend on the field."""
    if isinstance(condition, Dirichlet):
        return condition.value
    if isinstance(condition, Neumann):
        return condition.flux
    return condition.ambient if isinstance(condition, Robin) else 0.0


def map_sides(edge: Callable[[Condition, float], Edge], sides: Sides, spacing: Sequence[float]) -> Edges:
    return tuple((edge(low, dx), edge(high, dx)) for (low, high), dx in zip(sides, spacing, strict=True))


def edges_of(sides: Sides, spacing: Sequence[float], operation: str) -> Edges:
    """The edges that impose ``sides``, to second order or better, on a stencil of any width."""

    def edge_of(condition: Condition, dx: float) -> Edge:
        data = boundary_data(condition)
        if np.ndim(data):
            raise TypeError(f"{operation}: {type(condition).__name__} takes a number here, not an array.")
        if not all(isinstance(value, float) for value in (data, getattr(condition, "h", 0.0))):
            raise TypeError(
                f"{operation}: {type(condition).__name__} cannot hold a traced value here. "
                "Put the value in the cells along that side, or in args."
            )
        if isinstance(condition, Dirichlet):
            return Edge("odd", data)
        if isinstance(condition, Neumann):
            return Edge("reflect", data * dx)
        if isinstance(condition, Robin):
            return Edge("reflect", condition.h * data * dx, condition.h * dx)
        return Edge("wrap" if condition == "periodic" else MODES.get(condition, "constant"))

    return map_sides(edge_of, sides, spacing)


def unforced_edges(sides: Sides, spacing: Sequence[float], diffusivity: float) -> Edges:
    """The edges of a second-order Laplacian once `conduction.boundary_source` has taken the sides' data."""

    def edge_of(condition: Condition, dx: float) -> Edge:
        if isinstance(condition, Robin) and diffusivity > 0:
            return Edge("reflect", loss=condition.h * dx / diffusivity)
        if isinstance(condition, Dirichlet):
            return Edge("constant")
        return Edge("wrap" if condition == "periodic" else "reflect")

    return map_sides(edge_of, sides, spacing)
