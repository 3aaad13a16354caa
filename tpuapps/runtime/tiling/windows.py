"""Tiling with halos: overlapping windows that cover a grid, the tiles that read them, and their reassembly.

A stencil treats a window as a grid of its own, with the whole grid's boundary conditions on all its sides.
Where a side is a cut they are wrong, but the error spreads by only the stencil's radius each step, so it
stays in the halo, which is thrown away.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.tiles import Region, Sink, Source
from tpuapps.runtime.tiling.pieces import Budget, Piece, Tile, assemble

Shape = tuple[int, ...]

# Cutting the last axis breaks up rows, which costs about as much as this many cells of halo.
_ROW_BREAK_CELLS = 128


@dataclass(frozen=True, eq=False)
class HaloTile(Tile):
    """A tile whose region may start below 0 or end past the source. There it wraps round, or is zero."""

    periodic: bool = False

    def _read(self) -> Any:
        if self.periodic:
            return self._wrapped(())
        part = self.source[tuple(slice(max(span.start, 0), max(span.stop, 0)) for span in self.region)]
        widths = [(0, 0)] * part.ndim
        for axis, span in enumerate(self.region):
            before = min(span.stop, 0) - min(span.start, 0)
            widths[axis] = before, span.stop - span.start - before - part.shape[axis]
        if not any(map(any, widths)):
            return part
        return core.pad_constant(part, widths) if isinstance(part, Array) else np.pad(part, widths)

    def _wrapped(self, chosen: Region) -> Any:
        axis = len(chosen)
        if axis == len(self.region):
            part = self.source[chosen]
            return part if isinstance(part, Array) else np.asarray(part)
        size, span = self.source.shape[axis], self.region[axis]
        start = span.start % size
        stop = start + span.stop - span.start
        if stop <= size:
            return self._wrapped((*chosen, slice(start, stop)))
        parts = [self._wrapped((*chosen, span)) for span in (slice(start, size), slice(0, stop - size))]
        return core.concat(parts, axis) if isinstance(parts[0], Array) else np.concatenate(parts, axis)


@dataclass(frozen=True)
class Window:
    """The box of `shape` at `starts`, which may wrap round a periodic axis, and the region it answers for."""

    starts: Shape
    shape: Shape
    region: Region

    @property
    def inner(self) -> Region:
        """Where `region` lies inside the window."""
        pairs = zip(self.region, self.starts, strict=True)
        return tuple(slice(span.start - start, span.stop - start) for span, start in pairs)

    def stacked(self, count: int) -> Window:
        """The same window on each of `count` grids along a new first axis."""
        return Window((0, *self.starts), (count, *self.shape), (slice(0, count), *self.region))

    def tile(self, source: Source, dtype: Any, padded_shape: Shape | None = None) -> HaloTile:
        """A piece's input that reads this window. Axes of length 1 are left to broadcast."""
        shape = tuple(
            1 if n == 1 else m for n, m in zip(source.shape, padded_shape or self.shape, strict=True)
        )
        region = box(self.starts, tuple(map(min, self.shape, shape)))
        return HaloTile(source, region, shape, dtype=np.dtype(dtype), periodic=True)

    def without_halo(self, output: Any, on_device: bool) -> Any:
        return (output if on_device else core.to_host(output))[self.inner]


def box(starts: Iterable[int], shape: Shape) -> Region:
    return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))


def assemble_windows(
    shape: Shape, outputs: Iterable[tuple[Piece, Any]], *, out: Sink | None = None, on_device: bool
) -> Any:
    """`assemble` for pieces whose `where` is a window."""
    parts = ((piece.where.region, piece.where.without_halo(output, on_device)) for piece, output in outputs)
    return assemble(shape, parts, out=out, on_device=on_device)


@dataclass(frozen=True)
class Tiling:
    """Windows of one `shape` that cover a `grid`. A window at a wall needs no halo there."""

    grid: Shape
    halo: Sequence[int]
    periodic: Sequence[bool]
    shape: Shape

    @classmethod
    def fitting(
        cls,
        grid: Shape,
        halo: Sequence[int],
        periodic: Sequence[bool],
        most_points: float,
        preferred_points: float = math.inf,
        stored_tile: Sequence[int] = (),
    ) -> Tiling:
        """The tiling that wastes least on halos, with at most so many points, ghosts included, if any has.

        `stored_tile` is the tile of a grid on disk, where a cut costs a second read of those that it crosses.
        """
        extents = list(grid)
        while (is_over := held_bytes(extents, halo, 1) > most_points) or math.prod(
            extents
        ) > preferred_points:
            # Thin windows are mostly halo, so they are a last resort against the memory limit.
            thinnest = [(2 if is_over else 16) * width + 1 for width in halo]
            axes = [axis for axis, extent in enumerate(extents) if extent > thinnest[axis]]
            if not axes:
                break
            breaks = stored_tile or [*[0] * (len(grid) - 1), min(_ROW_BREAK_CELLS, extents[-1] // 16)]
            waste = [width + cells + 1 for width, cells in zip(halo, breaks, strict=True)]
            axis = max(axes, key=lambda axis: (extents[axis] > 4 * halo[axis], extents[axis] / waste[axis]))
            extents[axis] = max(1 << ((extents[axis] - 1).bit_length() - 1), thinnest[axis])
        tiling = cls(grid, halo, periodic, tuple(extents))
        # The last window of an axis would mostly repeat the one before, so all shrink to share the slack.
        return tiling._shrunk_to(tiling._counts())

    def _counts(self) -> list[int]:
        return list(map(_window_count, self.grid, self.shape, self.halo, self.periodic))

    def _shrunk_to(self, counts: Sequence[int]) -> Tiling:
        even = map(_even_extent, self.grid, counts, self.halo, self.periodic)
        return replace(self, shape=tuple(map(min, self.shape, even)))

    def __len__(self) -> int:
        return math.prod(self._counts())

    def shared_among(self, workers: int) -> Tiling:
        """With more cuts along the longest axis, if they give each worker as many windows."""
        counts, axis = self._counts(), self.shape.index(max(self.shape))
        while math.prod(counts) % workers and self.grid[axis] > 4 * (counts[axis] + 1) * (
            self.halo[axis] + 1
        ):
            counts[axis] += 1
        return self._shrunk_to(counts)

    def windows(self) -> list[Window]:
        return [
            Window(tuple(start for start, _ in places), self.shape, tuple(span for _, span in places))
            for places in itertools.product(*map(_cut_axis, self.grid, self.shape, self.halo, self.periodic))
        ]


def cut(
    grid: Shape,
    halo: Sequence[int],
    periodic: Sequence[bool],
    point_bytes: float,
    budget: Budget,
    preferred_points: float = math.inf,
    stored_tile: Sequence[int] = (),
) -> list[Window]:
    """Windows that cover the grid and fit the budget. Each point, ghosts included, takes `point_bytes`."""
    if budget.inline:
        return Tiling(grid, halo, periodic, grid).windows()
    tiling = Tiling.fitting(grid, halo, periodic, budget.nbytes / point_bytes, preferred_points, stored_tile)
    budget.require(held_bytes(tiling.shape, halo, point_bytes))
    return tiling.windows()


def held_bytes(shape: Sequence[int], ghosts: Sequence[int], point_bytes: float) -> int:
    return int(point_bytes * math.prod(size + 2 * width for size, width in zip(shape, ghosts, strict=True)))


def window_side(grid: Shape, points: float) -> float:
    """The side of a window of so many points that is a cube, except where the grid is thinner."""
    for longer_axes, size in zip(range(len(grid), 1, -1), sorted(grid), strict=False):
        points /= min(size, points ** (1 / longer_axes))
    return points


def bucket_shape(shape: Shape, halo: Sequence[int], point_bytes: float, budget: Budget) -> Shape:
    """`shape` rounded up by at most an eighth, so that similar grids share a program, if memory allows."""
    if budget.inline or budget.device.backend == "numpy":
        return shape
    is_tiny = math.prod(shape) <= 4096
    rounded = tuple(_rounded(size, 8 if is_tiny and size > 1 else 1) for size in shape)
    return rounded if held_bytes(rounded, halo, point_bytes) <= budget.nbytes else shape


def _rounded(size: int, least_step: int = 1) -> int:
    step = max(least_step, (1 << (size - 1).bit_length()) // 16)
    return -(-size // step) * step


def _window_count(size: int, extent: int, halo: int, periodic: bool) -> int:
    return 1 if extent >= size else -(-(size - (0 if periodic else 2 * halo)) // (extent - 2 * halo))


def _even_extent(size: int, count: int, halo: int, periodic: bool) -> int:
    """The extent at which so many windows cover an axis, rounded up so that similar grids share a program."""
    extent = -(-(size - (0 if periodic else 2 * halo)) // count) + 2 * halo
    return size if count == 1 else min(_rounded(extent), size)


def _cut_axis(size: int, extent: int, halo: int, periodic: bool) -> list[tuple[int, slice]]:
    if extent == size:
        return [(0, slice(0, size))]
    stride = extent - 2 * halo
    count = _window_count(size, extent, halo, periodic)
    bounds = [0, *(index * stride + (0 if periodic else halo) for index in range(1, count)), size]
    return [
        (first - halo if periodic else min(max(first - halo, 0), size - extent), slice(first, stop))
        for first, stop in itertools.pairwise(bounds)
    ]
