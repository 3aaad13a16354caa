"""How a pass of many levels is cut: into a band for each core, and into tiles that stay in its cache.

A band shrinks from level to level, so that it needs nothing from its neighbours. The wedges that this leaves
between the bands are filled in afterwards.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpuapps.core import ceil_divide, round_up

LINE_BYTES = 64  # of a cache line, which is also the widest vector
_POINTS_PER_THREAD = 1 << 16
# What a tile in 2D holds of a core's own cache. In 3D, only a few of a tile's planes can stay there.
_TILE_BYTES = 192 << 10
_ROW_BYTES = 16 << 10
# The cells that wait between a tile's first and last level are meant to stay in the last cache.
_TRAIL_BYTES = 6 << 20
# Ctrl-C is noticed between passes, so these limit their cells and their instructions.
_UPDATES_PER_PASS = 1 << 29
_COST_PER_PASS = 1 << 34
# With fewer levels, a pass would mostly wait for memory.
_FEW_LEVELS = 8

# A start and which way it moves from level to level, and the same of a stop.
_Ends = tuple[int, int, int, int]


class Passes(NamedTuple):
    """A pass has ``depth`` levels. The regions of a phase, as `sweep.sweep` takes them, run at once."""

    depth: int
    phases: list[list[np.ndarray]]


def leading_axis(shape: tuple[int, ...]) -> int:
    return next((axis for axis, size in enumerate(shape) if size > 1), len(shape) - 1)


def thread_count(shape: tuple[int, ...], margins: tuple[int, ...], cores: int) -> int:
    axis = leading_axis(shape)
    if any(margins[:axis]):  # the bands would share the ghost cells of an axis of length 1
        return 1
    return max(1, min(cores, math.prod(shape) // _POINTS_PER_THREAD, shape[axis] // (8 * margins[axis] + 1)))


def _even_part(total: int, most: int) -> int:
    """The length of the fewest equal parts of at most `most` that cover `total`."""
    return ceil_divide(total, ceil_divide(total, max(most, 1)))


def _tile_shape(shape: tuple[int, ...], margins: tuple[int, ...], point_bytes: int, lanes: int) -> list[int]:
    longest = _ROW_BYTES * lanes // LINE_BYTES if shape[0] * shape[1] > 1 else _ROW_BYTES // point_bytes
    columns = round_up(_even_part(shape[2], longest), lanes)
    rows = max(_TILE_BYTES // (columns * point_bytes), 1)
    if shape[0] == 1:
        return [1, max(rows, 2 * margins[1]), columns]
    return [max(12 * margins[0], 4), max(rows // 4, 4 * margins[1], 1), columns]


def passes_of(
    shape: tuple[int, ...],
    margins: tuple[int, ...],
    periodic: tuple[bool, ...],
    levels: int,
    level_cost: float,
    point_bytes: int,
    lanes: int,
    cores: int,
) -> Passes:
    lead, threads = leading_axis(shape), thread_count(shape, margins, cores)
    tile, points = _tile_shape(shape, margins, point_bytes, lanes), math.prod(shape)
    fits = points * point_bytes <= 2 * _TILE_BYTES * threads
    # Along a row, tiles move by whole vectors, which so stay aligned.
    skews = [*margins[:2], round_up(margins[2], lanes)]
    is_cut = [
        not fits and size > max(side, 4 * skew) for size, side, skew in zip(shape, tile, skews, strict=True)
    ]
    is_cut[lead] |= threads > 1
    cuts = [shape[lead] * band // threads for band in range(threads)]
    cuts = [*(cut - cut % lanes * (lead == 2) for cut in cuts), shape[lead]]
    depth = min(_UPDATES_PER_PASS // points, max(int(_COST_PER_PASS / level_cost), _FEW_LEVELS))
    for axis in np.flatnonzero(np.logical_and(is_cut, skews)).tolist():
        width = int(np.diff(cuts).min()) if axis == lead else shape[axis]
        depth = min(depth, width // (2 * skews[axis]) - 1)
    if is_cut[lead] and skews[lead]:
        depth = min(
            depth, max(_TRAIL_BYTES * shape[lead] // (points * point_bytes * skews[lead]), _FEW_LEVELS)
        )
    depth = int(_even_part(levels, depth))

    def span(axis: int, low: int, low_moves: int, high: int, high_moves: int) -> list[int]:
        skew = skews[axis] * is_cut[axis]
        extent = high - low + (high_moves + 1) * skew * (depth - 1)
        side = tile[axis] if is_cut[axis] and not fits else max(extent, 1)
        return [low, low_moves * skew, high, high_moves * skew, side, skew, ceil_divide(extent, side)]

    def regions(*parts: Sequence[_Ends]) -> list[np.ndarray]:
        """Each combination of these parts of the axes from the leading one on, with the others whole."""
        # On a ring, the first tile gives up cells that the last one takes over.
        axes: list[Sequence[_Ends]] = [
            [(0, wraps, size, wraps)] for size, wraps in zip(shape, periodic, strict=True)
        ]
        axes[lead : lead + len(parts)] = parts
        return [
            np.array([span(axis, *ends) for axis, ends in enumerate(box)], np.int64)
            for box in itertools.product(*axes)
        ]

    if threads == 1:
        return Passes(depth, [regions()])
    bands, wedges = _bands_and_wedges(cuts, periodic[lead])
    if len(wedges) == 1 and lead == 0 and is_cut[1] and shape[1] >= 4 * skews[1] * (depth + 1):
        # A lone wedge would leave a core idle, so it is cut in the same way along the next axis.
        halves = _bands_and_wedges([0, shape[1] // 2, shape[1]], periodic[1])
        return Passes(depth, [regions(bands), *(regions(wedges, part) for part in halves)])
    return Passes(depth, [regions(bands), regions(wedges)])


def _bands_and_wedges(cuts: Sequence[int], is_ring: bool) -> tuple[list[_Ends], list[_Ends]]:
    seams = set(cuts if is_ring else cuts[1:-1])
    bands = [(low, int(low in seams), high, -(high in seams)) for low, high in itertools.pairwise(cuts)]
    return bands, [(cut, -1, cut, 1) for cut in sorted(seams) if cut]
