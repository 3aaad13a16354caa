"""How a fused kernel cuts a grid into windows, and where walls, sources and probes lie in them.

Along each axis a window owns `stride` cells, and computes a `halo` on both sides too, which goes wrong from
the outside in. Its buffer adds a `margin` for the taps of the outermost cells. Arrays in main memory are
padded so that window k's buffer starts at k * stride.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tpuapps.core import round_up
from tpuapps.physics.grid.edges import Edge, Edges
from tpuapps.physics.stepping.fused.code import Code, Stage
from tpuapps.runtime import Target, UnsupportedError, Work, bucket

Shape = tuple[int, ...]
DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_CHUNKS_IN_WINDOW = (1, 2, 3, 4, 5, 6, 8, 10, 12, 18, 24, 34, 48, 64, 128)
# A GPU's window stays in its processor's first cache, and those of all processors in the second.
_CACHED_BYTES = 192 << 10
_PROCESSORS = 132  # of an H100
_REGISTER = (8, 128)  # of a TPU


class Axis(NamedTuple):
    size: int
    stride: int
    halo: int
    margin: int
    is_periodic: bool

    @property
    def windows(self) -> int:
        return -(-self.size // self.stride)

    @property
    def extent(self) -> int:
        return self.stride + 2 * self.halo

    @property
    def buffer(self) -> int:
        return self.extent + 2 * self.margin

    @property
    def start(self) -> int:
        """Where the grid starts in a padded array, and the window's own cells in its buffer."""
        return self.halo + self.margin

    @property
    def padded(self) -> int:
        return self.windows * self.stride + 2 * self.start

    @property
    def wrapped(self) -> int:
        """How many cells from the other end a padded array repeats on each side."""
        return self.halo if self.is_periodic else 0


class Layout(NamedTuple):
    axes: tuple[Axis, ...]
    depth: int  # the steps of a pass
    chunk: Shape  # the cells that are computed at once
    rows: int  # how many of them, along the first axis, a GPU's thread has
    patch: Shape  # the cells that a source or a probe moves at once

    def each(self, name: str) -> Shape:
        return tuple(getattr(axis, name) for axis in self.axes)

    def total(self, name: str) -> int:
        return math.prod(self.each(name))

    @property
    def blocks(self) -> int:
        """The most windows that a GPU holds at once."""
        return min(self.total("windows"), _PROCESSORS)


def _offsets(stage: Stage, *names: str) -> list[tuple[int, Shape]]:
    reads = (dict(step.parameters) for step in stage.instructions if step.name in names)
    return [(read["index"], read["at"]) for read in reads]


def _radii(code: Code, edges: Sequence[Edges]) -> tuple[list[int], list[int]]:
    """By axis, the longest tap, and how far a wrong value spreads in a step."""
    ndim = len(edges[0])

    def taps(stage: Stage, *names: str) -> np.ndarray:
        return np.array([(0,) * ndim, *(offset for _, offset in _offsets(stage, *names))])

    longest = np.max([np.abs(taps(stage, "field", "grid")).max(axis=0) for stage in code.stages], axis=0)
    back, ahead = (
        np.array([(sign * taps(one, "field")).max(axis=0) for one in code.stages]) for sign in (-1, 1)
    )
    # Stages that look opposite ways share a cell, unless a wall turns a tap round.
    turns = [
        longest[axis] > 1 or any(edge.mode == "mirror" for sides in edges for edge in sides[axis])
        for axis in range(ndim)
    ]
    spread = np.where(turns, np.maximum(back, ahead).sum(axis=0), np.maximum(back.sum(0), ahead.sum(0)))
    return longest.tolist(), spread.tolist()


def _chunks(code: Code, shape: Shape, language: str) -> Iterator[tuple[Shape, int]]:
    """The shapes to compute at once. A GPU has fewer threads if each needs more registers."""
    leading = (1,) * (len(shape) - 2)
    if language == "mosaic":
        yield (*leading, _REGISTER[0] * (1 + (shape[-2] > _REGISTER[0])), _REGISTER[1]), 1
        return
    words = max(stage.count("field", "grid", "scalar") for stage in code.stages) * code.dtype.itemsize // 4
    words += code.buffers + len(code.grids)  # their addresses
    threads = 1024 if words <= 20 else 512 if words <= 60 else 256
    threads = 128 if len(code.grids) > 16 else threads  # or ptxas spills those
    rows = min(4 if words <= 12 else 2 if words <= 32 else 1, shape[0])
    for lanes in (threads, 128, 64, 32):
        block = (*leading, threads // lanes, lanes)
        yield (block[0] * rows, *block[1:]), rows


def work_of(code: Code, layout: Layout, language: str) -> tuple[Work, Work]:
    """What a step computes, and what a pass moves."""
    operations = sum(len(stage.instructions) + 2 * stage.count("field", "grid") for stage in code.stages)
    windows, cells = layout.total("windows"), layout.total("extent")
    if language == "mosaic":
        step = Work(elementwise=windows * (cells + 8192) * operations)
        cells = layout.total("buffer")
    else:
        waiting = max(256 * layout.rows / math.prod(layout.chunk), 1)  # Few threads do not hide their loads.
        step = Work.slices(round_up(windows, _PROCESSORS) * (cells + 1024) * operations * waiting, code.dtype)
    moved = (
        cells * _cell_bytes(code, code.fields) + layout.total("stride") * code.fields * code.dtype.itemsize
    )
    return step, Work(bytes_moved=windows * moved, loop_trips=1)


def _cell_bytes(code: Code, buffers: int) -> int:
    return buffers * code.dtype.itemsize + sum(one.dtype.itemsize for one in code.grids if not any(one.thin))


def _fits(code: Code, layout: Layout, target: Target) -> bool:
    if target.kernel_language != "mosaic":
        return layout.total("extent") * _cell_bytes(code, code.buffers) <= _CACHED_BYTES
    # The compiler unrolls a chunk and a line of ghosts. It needs room too, for what leaves the registers.
    *leading, rows, lanes = layout.each("extent")
    held = layout.total("buffer") * 4 * (code.buffers + len(code.grids))
    return lanes <= 4352 and rows <= (512 if leading else 2048) and held <= 0.75 * target.on_chip_bytes


@functools.lru_cache(32)
def layout_of(
    code: Code, shape: Shape, edges: tuple[Edges, ...], steps: int, target: Target, is_sample: bool = False
) -> Layout:
    """The fastest layout with up to so many `steps` in a pass. A sample gets the smallest windows."""
    language, ndim = target.kernel_language, len(shape)
    longest, spread = _radii(code, edges)
    leading = (1,) * (ndim - 2)
    patch = (*leading, *_REGISTER) if language == "mosaic" else (1,) * ndim
    # A TPU moves whole registers. A GPU's rows should start with a sector, and its buffers' with a line.
    halo_units, margin_units = (patch if language == "mosaic" else (*leading, 1, last) for last in (4, 32))

    def cuts(axis: int, unit: int, depth: int) -> list[Axis]:
        size, margin = shape[axis], round_up(longest[axis], margin_units[axis])
        is_periodic = edges[0][axis][0].mode == "wrap"
        halo = round_up(max(depth * spread[axis], longest[axis]), halo_units[axis])
        found = {Axis(size, round_up(size, unit), 0, margin, is_periodic)}
        for count in _CHUNKS_IN_WINDOW:
            if max(halo, 1) <= (most := count * unit - 2 * halo) < size:
                even = max(-(-size // -(-size // most)), halo)
                found.add(Axis(size, round_up(even + 2 * halo, unit) - 2 * halo, halo, margin, is_periodic))
        return sorted(found, key=lambda one: (one.stride, one.halo))[: 1 if is_sample else None]

    def seconds(layout: Layout) -> float:
        step, traffic = work_of(code, layout, language)
        return target.seconds(step) + target.seconds(traffic) / min(layout.depth, steps)

    layouts = [
        Layout(axes, depth, (*chunk[:-1], axes[-1].extent) if language == "mosaic" else chunk, rows, patch)
        for chunk, rows in _chunks(code, shape, language)
        for depth in (DEPTHS[:2] if is_sample else DEPTHS)
        if depth < 2 * steps
        for axes in itertools.product(*(cuts(axis, unit, depth) for axis, unit in enumerate(chunk)))
    ]
    if not (fitting := [layout for layout in layouts if _fits(code, layout, target)]):
        raise UnsupportedError("no window of this rule's arrays fits on the chip")
    return min(fitting, key=(lambda one: (-one.depth, max(one.chunk))) if is_sample else seconds)


class Wall(NamedTuple):
    """The ghosts of the windows at one place along an axis.

    Each is `(field, line, source, scale, offset)`: that line of the buffer is `scale * source + offset`.
    """

    axis: int
    window: int
    ghosts: tuple[tuple[int, int, int, float, float], ...]


def walls_of(stage: Stage, layout: Layout, edges: Sequence[Edges]) -> tuple[Wall, ...]:
    """What to fill before a stage, in order. In a corner the first axis decides, as in `pad`."""
    found: dict[tuple[int, int], list[tuple[int, int, int, float, float]]] = {}
    taps = _offsets(stage, "field")
    for number, axis in reversed(list(enumerate(layout.axes))):
        for field, side in itertools.product(range(len(edges)), () if axis.wrapped else (0, 1)):
            width = max([0, *((2 * side - 1) * offset[number] for one, offset in taps if one == field)])
            edge: Edge = edges[field][number][side]
            table = [part.tolist() for part in edge.ghosts(axis.size, width, side)]
            # The far wall may also lie in the halo of the last window but one.
            for window in range(max(axis.windows - 2, 0), axis.windows) if side else (0,):
                zero = axis.start - window * axis.stride
                first = zero + (axis.size if side else -width)
                if width and first <= axis.margin + axis.extent:
                    found.setdefault((number, window), []).extend(
                        (field, line, zero + source, scale, offset)
                        for line, (source, scale, offset) in enumerate(zip(*table, strict=True), first)
                    )
    return tuple(Wall(*key, tuple(ghosts)) for key, ghosts in found.items())


class Patches(NamedTuple):
    """Window w has the patches from `bounds[w]` to `bounds[w + 1]`, at the flat `corners` of its buffer."""

    bounds: np.ndarray
    corners: np.ndarray


def patches_of(
    cells: np.ndarray, layout: Layout, *, with_halo: bool
) -> tuple[Patches, np.ndarray, np.ndarray]:
    """The patches that hold these rows of coordinates, where -1 is no cell.

    Also gives, for each time that a window has a cell, its row and its flat place among all the patches.
    """
    rows = np.flatnonzero(cells[:, -1] >= 0)
    local = np.pad(cells[rows].astype(np.int64), [(0, 0), (len(layout.axes) - cells.shape[1], 0)])
    window = np.zeros(len(rows), np.int64)
    for number, axis in enumerate(layout.axes):
        halo = axis.halo if with_halo else 0
        laps = np.array([-1, 0, 1] if halo and axis.is_periodic else [0])[:, None]
        images = local[:, number, None, None] + laps * axis.size
        near = images // axis.stride + np.array([-1, 0, 1])
        inside = images - near * axis.stride
        held = (near >= 0) & (near < axis.windows) & (inside >= -halo) & (inside < axis.stride + halo)
        which = np.nonzero(held)[0]
        rows, local, window = rows[which], local[which], window[which] * axis.windows + near[held]
        local[:, number] = inside[held] + axis.start
    within, size = local % layout.patch, layout.total("buffer")
    keys = window * size + np.ravel_multi_index(tuple((local - within).T), layout.each("buffer"))
    keys, patch = np.unique(keys, return_inverse=True)
    bounds = np.searchsorted(keys // size, np.arange(layout.total("windows") + 1))
    corners = np.pad(keys % size, (0, bucket(len(keys), 4) - len(keys)))
    places = patch * math.prod(layout.patch) + np.ravel_multi_index(tuple(within.T), layout.patch)
    return Patches(bounds.astype(np.int32), corners.astype(np.int32)), rows, places.astype(np.int32)
