"""Surrounding a field with its ghost cells, inside a kernel.

Everything about a boundary but its width is data, so one program serves every mode and every grid size that
pads to the same shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics.grid.edges import Edges

Widths = tuple[tuple[int, int], ...]


class Ghosts(NamedTuple):
    """The ghost lines of an axis of ``size`` cells, low side first: ``scale * u[index] + offset``."""

    index: Any
    scale: Any
    offset: Any
    size: Any


def even_widths(radius: Sequence[int]) -> Widths:
    return tuple((width, width) for width in radius)


def ghost_tables(edges: Edges, shape: Sequence[int], widths: Widths, dtype: Any) -> tuple[Ghosts | None, ...]:
    """The input of :func:`pad` for a field of ``shape``."""
    tables: list[Ghosts | None] = []
    for pair, size, width in zip(edges, shape, widths, strict=True):
        sides = (pair[side].ghosts(size, width[side], side) for side in (0, 1))
        index, scale, offset = map(np.concatenate, zip(*sides, strict=True))
        table = Ghosts(index.astype(np.int32), scale.astype(dtype), offset.astype(dtype), np.int32(size))
        tables.append(table if any(width) else None)
    return tuple(tables)


def without_offsets(tables: Sequence[Ghosts | None]) -> tuple[Ghosts | None, ...]:
    """The part of the boundary that is linear in the field."""
    return tuple(table and table._replace(offset=core.zeros_like(table.offset)) for table in tables)


def pad(field: Array, tables: Sequence[Ghosts | None], widths: Widths, *, corners: bool = True) -> Array:
    """``field`` with its ghost cells. A stencil that has no diagonal taps can leave the ``corners`` zero.

    Thin strips are written into one padded copy; concatenating them would copy the field once for each axis.
    """
    padded = core.pad_constant(field, widths)
    for axis, table in enumerate(tables):
        low, high = widths[axis]
        if table is None or not low + high:
            continue
        strips = _strips(field, table, axis)
        starts = [width[0] for width in widths]
        if corners:
            strips = pad(strips, tables[:axis], widths[:axis] + ((0, 0),) * (field.ndim - axis))
            starts[:axis] = [0] * axis
        padded = _with_strips(padded, strips, starts, table, axis, low)
    return padded


def _strips(values: Array, table: Ghosts, axis: int) -> Array:
    """The ghost lines of both sides of an axis."""
    scale, offset = along(table.scale, axis, values.ndim), along(table.offset, axis, values.ndim)
    # A constant ghost must not inherit the NaN of the cell beside it.
    return core.where(scale == 0, offset, _scaled(core.gather(values, table.index, axis), scale) + offset)


def _with_strips(
    padded: Array, strips: Array, starts: list[Any], table: Ghosts, axis: int, low: int
) -> Array:
    for start, first, stop in ((0, 0, low), (table.size + low, low, strips.shape[axis])):
        if stop > first:
            corner = [*starts[:axis], start, *starts[axis + 1 :]]
            padded = core.dynamic_update_slice(padded, core.slice_axis(strips, first, stop, axis), corner)
    return padded


def _scaled(values: Array, scale: Array) -> Array:
    """A complex product with 1 would turn an infinite part into NaN."""
    return core.where(scale == 1, values, values * scale) if values.dtype.kind == "c" else values * scale


def neighbour_offsets(axis: int, ndim: int, distance: int = 1) -> list[tuple[int, ...]]:
    """The offsets of the cells before and after a cell along one axis."""
    return [tuple(step if other == axis else 0 for other in range(ndim)) for step in (-distance, distance)]


def shifted(padded: Array, widths: Widths, offset: Sequence[int]) -> Array:
    """For each cell of the field inside ``padded``, its neighbour at ``offset``."""
    bounds = zip(padded.shape, widths, offset, strict=True)
    return padded[tuple(slice(low + step, size - high + step) for size, (low, high), step in bounds)]


def along(vector: Any, axis: int, ndim: int) -> Any:
    """A vector shaped to broadcast along one axis."""
    return vector.reshape([-1 if other == axis else 1 for other in range(ndim)])
