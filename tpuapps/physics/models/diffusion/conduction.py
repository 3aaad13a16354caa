"""``div(k grad u)`` by finite volumes, for ``heat`` and ``poisson``: widths, faces and sides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.ops.operands import namespace
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.boundaries import Condition, Dirichlet, Neumann, Robin, Sides
from tpuapps.physics.grid.edges import boundary_data
from tpuapps.physics.grid.ghosts import along

# For each axis, the width of all its cells, or an array with that of each.
CellWidths = tuple[Any, ...]


def cell_widths(dx: Any, shape: tuple[int, ...], operation: str) -> CellWidths:
    """``dx`` as one entry for each axis. On a line, the array of widths may stand alone."""
    entries = list(dx) if isinstance(dx, tuple | list) or np.ndim(dx) else [dx] * len(shape)
    if len(shape) == 1 and len(entries) == shape[0] > 1:
        entries = [entries]
    if len(entries) != len(shape) or not any(map(np.ndim, entries)):
        return checks.spacing_of(entries, len(shape), operation)
    widths = []
    for axis, (entry, size) in enumerate(zip(entries, shape, strict=True)):
        if np.shape(entry) not in ((), (size,)):
            raise ValueError(
                f"{operation}: dx has shape {np.shape(entry)} for axis {axis}, which has {size} cells. "
                "Give the width of each cell, such as np.diff(edges)."
            )
        values = np.asarray(entry)
        least, most = checks.spacing_of((values.min(), values.max()) if size else 1, 2, operation)
        widths.append(least if least == most else values.astype(np.float64))
    return tuple(widths)


def is_stretched(widths: CellWidths) -> bool:
    return any(map(np.ndim, widths))


def has_traced_film(sides: Sides) -> bool:
    return any(isinstance(side, Robin) and checks.is_traced(side.h) for pair in sides for side in pair)


def in_series(first: Any, second: Any, widths: tuple[Any, Any] | None = None) -> Any:
    """The conductance between two cells, whose halves conduct in series. Their widths are 1 unless given."""
    total = first + second if widths is None else first * widths[1] + second * widths[0]
    return (first + first) * (second / namespace(total).where(total > 0, total, 1))


def face_conductance(conductivity: Any, widths: Any, axis: int, is_periodic: bool) -> Any:
    """From each cell to the next along an axis. The face after the last is shut, except on a ring."""
    xp = namespace(conductivity, widths)
    is_open = along(np.arange(len(widths)) < len(widths) - (not is_periodic), axis, conductivity.ndim)
    widths = along(widths, axis, conductivity.ndim)
    beyond, next_widths = (xp.roll(values, -1, axis) for values in (conductivity, widths))
    return xp.where(is_open, in_series(conductivity, beyond, (widths, next_widths)), 0)


@dataclass(frozen=True, eq=False)
class _OnFaces:
    """Zeros with values added on some sides, made a region at a time. A face is (axis, end, values)."""

    shape: tuple[int, ...]
    dtype: np.dtype
    faces: list[tuple[int, int, Any]]

    def __getitem__(self, region: Any) -> np.ndarray:
        spans = (*np.index_exp[region], *[slice(None)] * len(self.shape))[: len(self.shape)]
        cells = [range(size)[span] for size, span in zip(self.shape, spans, strict=True)]
        block = np.zeros(list(map(len, cells)), self.dtype)
        for axis, end, values in self.faces:
            if (edge := end % self.shape[axis]) in cells[axis]:
                layer: Any = (*[slice(None)] * axis, cells[axis].index(edge))
                block[layer] += values[spans[:axis] + spans[axis + 1 :]]
        return block

    def traced(self) -> Any:
        layers = []
        for axis, end, values in self.faces:
            rest = (self.shape[axis] - 1, 0) if end else (0, self.shape[axis] - 1)
            widths = [rest if other == axis else (0, 0) for other in range(len(self.shape))]
            layers.append(core.pad_constant(core.expand_dims(core.astype(values, self.dtype), axis), widths))
        return sum(layers[1:], layers[0])


def _side_rate(condition: Condition, diffusivity: Any, axis: int, end: int, dx: float) -> Any:
    """What a unit of a side's data adds to the cells along it."""
    if isinstance(condition, Neumann):
        return 1 / dx
    local = diffusivity
    if not isinstance(diffusivity, float):
        before = (slice(None),) * axis
        layer: Any = diffusivity[(*before, slice(-1, None) if end else slice(0, 1))]
        layer = layer if checks.is_traced(layer) else np.asarray(layer)
        local = layer.astype(np.float64)[(*before, 0)]
    if not isinstance(condition, Robin):
        return local / dx**2
    # The wall's film and half a cell of the material conduct in series.
    series = 2 * local + condition.h * dx
    return 2 * local * condition.h / namespace(series).where(series > 0, series, 1) / dx


def _from_sides(
    data_of: Callable[[Condition], Any],
    sides: Sides,
    shape: tuple[int, ...],
    widths: CellWidths,
    diffusivity: Any,
    dtype: Any,
    in_memory: bool = True,
) -> Any:
    total = _OnFaces(shape, np.dtype(dtype), [])
    for axis, pair in enumerate(sides):
        for end, condition in zip((0, -1), pair, strict=True):
            data = data_of(condition)
            if 0 not in shape and (checks.is_traced(data) or np.any(data)):
                dx = float(np.ravel(widths[axis])[end])
                values = _side_rate(condition, diffusivity, axis, end, dx) * data
                face = shape[:axis] + shape[axis + 1 :]
                total.faces.append((axis, end, namespace(values).broadcast_to(values, face)))
    if any(checks.is_traced(values) for _, _, values in total.faces):
        return total.traced()
    return None if not total.faces else total[:] if in_memory else total


def boundary_source(
    sides: Sides,
    shape: tuple[int, ...],
    widths: CellWidths,
    diffusivity: Any,
    dtype: Any,
    operation: str,
    *,
    in_memory: bool = True,
) -> Any:
    """What the sides' data adds to ``div(D grad u)`` in the edge cells; ``None`` if all the data is zero."""
    for axis, pair in enumerate(sides):
        face = shape[:axis] + shape[axis + 1 :]
        for condition in pair:
            if (given := np.shape(boundary_data(condition))) not in ((), face):
                raise ValueError(
                    f"{operation}: the {type(condition).__name__} data on axis {axis} has shape "
                    f"{given}, but that side of the grid has shape {face}."
                )
    return _from_sides(boundary_data, sides, shape, widths, diffusivity, dtype, in_memory)


def boundary_drain(
    sides: Sides, shape: tuple[int, ...], widths: Sequence[Any], diffusivity: Any, dtype: Any
) -> Any:
    """What a unit of ``u`` in an edge cell takes from ``div(D grad u)``; ``None`` if no side drains."""
    return _from_sides(
        lambda side: float(isinstance(side, Dirichlet | Robin)),
        sides,
        shape,
        tuple(widths),
        diffusivity,
        dtype,
    )
