"""Sources and probes: what is added to a field, and read from it, at a few points in each step."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics.grid.checks import is_traced
from tpuapps.physics.stepping.signals import as_numbers
from tpuapps.runtime.tiling.windows import Window


@dataclass(frozen=True, eq=False)
class Source:
    """Adds ``series[n]`` to a field of :func:`evolve` in step ``n``, and nothing after the series has ended.

    ``cells`` has a row of coordinates for each point, and fractions are interpolated linearly. ``series`` may
    have a column for each point, and ``weights`` a factor for each. With cells of shape (points, k, axes)
    and weights of shape (points, k), each point is spread over k cells.

    >>> from tpuapps import physics
    >>> physics.evolve(np.zeros(4), lambda u: u[-1], steps=3, mode="constant", sources=[Source([0], [1, 2])])
    array([0., 2., 1., 0.])
    """

    cells: Any
    series: Any
    field: int = 0
    component: int | None = None
    weights: Any = None


@dataclass(frozen=True, eq=False)
class Probe:
    """Reads a field of :func:`evolve` after every step. The arguments are those of :class:`Source`.

    >>> from tpuapps import physics
    >>> physics.evolve([8.0, 0.0], [0.5], steps=2, probes=[Probe([0, 0.5])]).traces[0]
    array([[4., 2.],
           [2., 1.]])
    """

    cells: Any
    field: int = 0
    component: int | None = None
    weights: Any = None


class Points(NamedTuple):
    """Weighted sums of cells. ``cells`` is (points, k, axes), and -1 for one that is left out."""

    cells: Any
    weights: Any

    def within(self, window: Window, shape: Sequence[int], *, with_halo: bool) -> Points:
        """In the coordinates of a window of a grid of ``shape``, without the cells that lie outside it."""
        local = (self.cells - window.starts) % shape
        spans = [slice(0, size) for size in window.shape] if with_halo else window.inner
        inside = (local >= [span.start for span in spans]) & (local < [span.stop for span in spans])
        return Points(np.where(inside.all(axis=-1, keepdims=True), local, -1).astype(np.int32), self.weights)

    def flat(self, shape: Sequence[int], margins: Sequence[int]) -> Points:
        """With flat positions in an array of ``shape`` that holds the grid behind ``margins``."""
        cells = self.cells.astype(np.int32 if math.prod(shape) < 2**31 else np.int64)
        places = sum(
            (cells[..., axis] + low) * math.prod(shape[axis + 1 :]) for axis, low in enumerate(margins)
        )
        return Points(
            (core.where if isinstance(cells, Array) else np.where)(cells[..., 0] < 0, -1, places),
            self.weights,
        )


def inject(field: Array, points: Points, samples: Array) -> Array:
    """``field`` with a sample added at each of the flat ``points``."""
    added = points.weights * samples[:, None]
    if field.ndim > 1 and 2 * points.cells.size <= len(field):
        # Flattening would keep XLA from updating the field in place, so a few points go as whole rows.
        size = field.size // len(field)
        rows = core.where(np.arange(size) == points.cells[..., None] % size, added[..., None], 0)
        return core.scatter(field, points.cells // size, rows.reshape(*added.shape, *field.shape[1:]), "add")
    return core.scatter(field.reshape(-1), points.cells, added, "add").reshape(field.shape)


def sample(field: Array, points: Points) -> Array:
    """The value of ``field`` at each of the flat ``points``."""
    values = core.where(points.cells < 0, 0, core.gather(field.reshape(-1), points.cells))
    return core.sum(values * points.weights, axis=1)


def cells_at(
    positions: Any,
    name: str,
    shape: tuple[int, ...],
    spacing: Sequence[float],
    periodic: Sequence[bool],
    operation: str,
) -> Any:
    """Positions in the units of ``spacing``, as rows of fractional cells inside the grid."""
    ndim = len(shape)
    given = as_numbers([] if positions is None else positions, name, operation)
    is_rows = (given.shape[-1:] == (ndim,) and given.ndim <= 2) or (ndim == 1 and given.ndim < 2)
    if given.dtype.kind in "bc" or (given.size and not is_rows):
        raise ValueError(
            f"{operation}: {name} is {given.dtype} of shape {given.shape}. "
            f"Give one row of {ndim} coordinates for each."
        )
    given = given.astype(np.float64).reshape(-1, ndim)
    last = np.subtract(shape, np.logical_not(periodic))
    cells = given / np.array(spacing, float)
    outside = ~((cells >= -1e-6) & (cells <= last * (1 + 1e-6))).all(axis=1)
    extent = tuple((last * np.array(spacing, float)).tolist())
    if is_traced(cells):
        if cells.size:
            core.checks.require(
                ~outside.any(), outside.argmax(), _refuse_outside, operation, name, extent, ""
            )
        return core.where(cells < 0, 0, core.where(cells > last, last, cells))
    if outside.any():
        row = outside.argmax()
        _refuse_outside(operation, name, extent, f"at {tuple(given[row].tolist())}, ", row)
    return np.clip(cells, 0, last)


def _refuse_outside(operation: str, name: str, extent: tuple[float, ...], place: str, row: float) -> NoReturn:
    raise ValueError(
        f"{operation}: {name}[{int(row)}] is {place}outside the grid, which spans from 0 to {extent}. "
        "Positions follow the array's axes."
    )


def interpolation(cells: Any, shape: tuple[int, ...], periodic: Sequence[bool]) -> Points:
    """The corners round each of the fractional ``cells``, with multilinear weights."""
    corners = np.array(list(itertools.product((0, 1), repeat=len(shape))))
    below = cells.astype(np.int32)[:, None]
    # A point on the last cell takes its slope from the one before, and not from the grid's other end.
    below = below - ((below == np.subtract(shape, 1)) & np.logical_not(periodic)).astype(np.int32)
    shares = (1 - corners) + (2 * corners - 1) * (cells[:, None] - below)
    weights: Any = math.prod(shares[..., axis] for axis in range(len(shape)))
    return Points(((below + corners) % np.array(shape)).astype(np.int32), weights)


def points_of(
    given: Source | Probe, name: str, shape: tuple[int, ...], periodic: Sequence[bool], operation: str
) -> Points:
    """The cells and weights of a source or a probe, checked against the grid."""
    cells = as_numbers(given.cells, f"{name}.cells", operation)
    layout = cells.shape[:2] if cells.ndim == 3 else None
    rows = cells.reshape(-1, cells.shape[2]) if layout else cells
    rows = cells_at(rows, f"{name}.cells", shape, [1.0] * len(shape), periodic, operation)
    layout = layout or (len(rows),)
    weights = as_numbers(1.0 if given.weights is None else given.weights, f"{name}.weights", operation)
    if weights.shape not in ((), layout):
        raise ValueError(
            f"{operation}: {name}.weights has shape {weights.shape}, but its cells need {layout}."
        )
    if cells.dtype.kind in "iu" or not (is_traced(rows) or (rows % 1).any()):
        points = Points((rows % np.array(shape)).astype(np.int32)[:, None], np.ones((len(rows), 1)))
    else:
        points = interpolation(rows, shape, periodic)
    spread = math.prod(layout[1:]) * points.cells.shape[1]
    weights = points.weights * weights.reshape(-1, 1)
    return Points(points.cells.reshape(layout[0], spread, len(shape)), weights.reshape(layout[0], spread))
