"""Listing the few true cells of a large mask on the device, with neither a sort nor a scatter."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array

_FAN_OUT = 32
_LEAST_ROOM = 64
_SCORES = 256
MOST_CELLS = 2**31 // _SCORES


class Survivors(NamedTuple):
    """How many cells of a grid passed, and each one's flat position × 256 + score, as far as there is room.

    `grid` has the passing scores in their places. It leaves the device only if the room was too small.
    """

    total: Any
    cells: Any
    grid: Any


FETCHED = attrgetter("total", "cells")


def survivors(grid: Array, cells_for_each: int) -> Survivors:
    """Lists the scores that are not zero, in a grid of bytes with up to `MOST_CELLS` cells."""
    places = first_true(grid != 0, max(grid.size // cells_for_each, _LEAST_ROOM))
    cells = places * _SCORES + core.gather(core.reshape(grid, -1), places)
    return Survivors(core.sum(grid != 0, dtype=np.int32), cells, grid)


def listed(found: Survivors) -> tuple[np.ndarray, np.ndarray]:
    """On the host: the survivors' flat positions and their scores."""
    if (count := int(found.total)) <= len(found.cells):
        return np.divmod(np.asarray(found.cells)[:count].astype(np.int64), _SCORES)
    grid = np.asarray(found.grid).ravel()
    places = np.flatnonzero(grid != 0)
    return places, grid[places].astype(np.int64)


def first_true(mask: Array, room: int) -> Array:
    """The flat positions of the first `room` true cells, in order. Entries past the last one mean nothing."""
    return _locate(core.astype(core.reshape(mask, -1), np.int8), core.iota(room))[0]


def _locate(counts: Array, ranks: Array) -> tuple[Array, Array]:
    """With `counts[i]` items in cell `i`, the cell that holds the item of each rank, and its rank there.

    It descends a tree of sums, so a rank takes one gather of a row at each level.
    """
    rows = core.reshape(core.pad_constant(counts, [(0, -len(counts) % _FAN_OUT)]), (-1, _FAN_OUT))
    groups = core.zeros_like(ranks)
    if len(rows) > 1:
        groups, ranks = _locate(core.sum(rows, axis=1, dtype=np.int32), ranks)
        rows = core.gather(rows, groups)
    ends = core.accumulate(core.astype(rows, np.int32), "add", axis=1)
    is_before = ends <= ranks[:, None]
    cells = groups * _FAN_OUT + core.sum(is_before, axis=1, dtype=np.int32)
    return cells, ranks - core.max(core.where(is_before, ends, 0), axis=1)
