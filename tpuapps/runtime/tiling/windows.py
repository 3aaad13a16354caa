"""Cutting a grid into overlapping windows that each fit the memory.

A window is treated as a grid of its own, with the whole grid's boundary conditions on all its sides. Where a
side is a cut they are wrong, but the error spreads by only the stencil's reach each step, so it stays in the
halo, which is thrown away.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.tiles import Region
from tpuapps.runtime import Budget, Tile

# Cutting the last axis breaks up rows, which costs about as much as this many cells of halo.
_ROW_BREAK_CELLS = 128


@dataclass(frozen=True)
class Window:
    """The box of ``shape`` at ``starts``, which may wrap round a ring, and the region it answers for."""

    starts: tuple[int, ...]
    shape: tuple[int, ...]
    region: Region

    @property
    def inner(self) -> Region:
        """Where ``region`` lies inside the window."""
        pairs = zip(self.region, self.starts, strict=True)
        return tuple(slice(span.start - start, span.stop - start) for span, start in pairs)

    def stacked(self, count: int) -> Window:
        """The same window on each of ``count`` grids along a new first axis."""
        return Window((0, *self.starts), (count, *self.shape), (slice(0, count), *self.region))

    def reader(self, source: Any, dtype: Any, padded_shape: tuple[int, ...] | None = None) -> Reader:
        return Reader(source, self, np.dtype(dtype), padded_shape or self.shape)

    def result(self, output: Any, on_device: bool) -> tuple[Region, Any]:
        """A kernel's output for this window, as a part for ``assemble``."""
        return self.region, (output if on_device else core.to_host(output))[self.inner]


@dataclass(frozen=True, eq=False)
class Reader:
    """A piece's input that reads a window when called. Axes of length 1 are left to broadcast."""

    source: Any
    window: Window
    dtype: np.dtype
    padded_shape: tuple[int, ...]

    @property
    def is_stored(self) -> bool:
        """Whether a cluster's worker can read this itself."""
        return getattr(self.source, "is_stored", False)

    def __call__(self) -> Any:
        sizes = self.source.shape
        shape = tuple(
            1 if size == 1 else padded for size, padded in zip(sizes, self.padded_shape, strict=True)
        )
        part = self._read(())
        if isinstance(part, np.ndarray) and part.dtype != self.dtype and shape == part.shape:
            return part.astype(self.dtype)
        return Tile(part, (), shape, dtype=self.dtype)()

    def _read(self, chosen: tuple[slice, ...]) -> Any:
        axis = len(chosen)
        if axis == len(self.source.shape):
            part = self.source[chosen]
            return part if isinstance(part, Array) else np.asarray(part)
        size = self.source.shape[axis]
        start = self.window.starts[axis] % size
        stop = start + min(self.window.shape[axis], size)
        if stop <= size:
            return self._read((*chosen, slice(start, stop)))
        parts = [self._read((*chosen, span)) for span in (slice(start, size), slice(0, stop - size))]
        return core.concat(parts, axis) if isinstance(parts[0], Array) else np.concatenate(parts, axis)


def cut(
    shape: tuple[int, ...],
    halo: Sequence[int],
    periodic: Sequence[bool],
    point_bytes: float,
    budget: Budget,
    preferred_points: float = math.inf,
    tile_shape: Sequence[int] = (),
) -> list[Window]:
    """Windows of one shape that cover the grid. Each point, ghosts included, takes ``point_bytes``.

    ``tile_shape`` is that of a grid on disk, where a cut costs a second read of the tiles that it crosses.
    """
    if budget.inline:
        return windows_of(shape, shape, halo, periodic)
    extents = window_shape(shape, halo, periodic, budget.nbytes / point_bytes, preferred_points, tile_shape)
    budget.require(held_bytes(extents, halo, point_bytes))
    return windows_of(shape, extents, halo, periodic)


def window_shape(
    shape: tuple[int, ...],
    halo: Sequence[int],
    periodic: Sequence[bool],
    most_points: float,
    preferred_points: float,
    tile_shape: Sequence[int] = (),
) -> tuple[int, ...]:
    """The shape that wastes least on halos, with at most so many points, ghosts included, if any has."""
    extents = list(shape)
    while (is_over := held_bytes(extents, halo, 1) > most_points) or math.prod(extents) > preferred_points:
        # Thin windows are mostly halo, so they are a last resort against the memory limit.
        thinnest = [(2 if is_over else 16) * width + 1 for width in halo]
        axes = [axis for axis, extent in enumerate(extents) if extent > thinnest[axis]]
        if not axes:
            break
        breaks = tile_shape or [*[0] * (len(shape) - 1), min(_ROW_BREAK_CELLS, extents[-1] // 16)]
        waste = [width + cells + 1 for width, cells in zip(halo, breaks, strict=True)]
        axis = max(axes, key=lambda axis: (extents[axis] > 4 * halo[axis], extents[axis] / waste[axis]))
        extents[axis] = max(1 << ((extents[axis] - 1).bit_length() - 1), thinnest[axis])
    # The last window of an axis would mostly repeat the one before, so all shrink to share the slack.
    counts = map(window_count, shape, extents, halo, periodic)
    return tuple(map(min, extents, map(even_extent, shape, counts, halo, periodic)))


def window_count(size: int, extent: int, halo: int, periodic: bool) -> int:
    """How many windows of this ``extent`` cover an axis. One at a wall needs no halo there."""
    return 1 if extent >= size else -(-(size - (0 if periodic else 2 * halo)) // (extent - 2 * halo))


def even_extent(size: int, count: int, halo: int, periodic: bool) -> int:
    """The extent at which so many windows cover an axis, rounded up so that similar grids share a program."""
    extent = -(-(size - (0 if periodic else 2 * halo)) // count) + 2 * halo
    return size if count == 1 else min(_rounded(extent), size)


def _rounded(size: int, least_step: int = 1) -> int:
    step = max(least_step, (1 << (size - 1).bit_length()) // 16)
    return -(-size // step) * step


def windows_of(
    shape: tuple[int, ...], extents: tuple[int, ...], halo: Sequence[int], periodic: Sequence[bool]
) -> list[Window]:
    return [
        Window(tuple(start for start, _ in places), extents, tuple(span for _, span in places))
        for places in itertools.product(*map(_cut_axis, shape, extents, halo, periodic))
    ]


def held_bytes(shape: Sequence[int], ghosts: Sequence[int], point_bytes: float) -> int:
    return int(point_bytes * math.prod(size + 2 * width for size, width in zip(shape, ghosts, strict=True)))


def _cut_axis(size: int, extent: int, halo: int, periodic: bool) -> list[tuple[int, slice]]:
    if extent == size:
        return [(0, slice(0, size))]
    stride = extent - 2 * halo
    count = window_count(size, extent, halo, periodic)
    bounds = [0, *(index * stride + (0 if periodic else halo) for index in range(1, count)), size]
    return [
        (first - halo if periodic else min(max(first - halo, 0), size - extent), slice(first, stop))
        for first, stop in itertools.pairwise(bounds)
    ]


def bucket_shape(
    shape: tuple[int, ...], halo: Sequence[int], point_bytes: float, budget: Budget
) -> tuple[int, ...]:
    """``shape`` rounded up by at most an eighth, so that similar grids share a program, if memory allows."""
    if budget.inline or budget.device.backend == "numpy":
        return shape
    is_tiny = math.prod(shape) <= 4096
    rounded = tuple(_rounded(size, 8 if is_tiny and size > 1 else 1) for size in shape)
    return rounded if held_bytes(rounded, halo, point_bytes) <= budget.nbytes else shape
