"""Listing the few true cells of a large mask on the device, with neither a sort nor a scatter."""

from __future__ import annotations

import numpy as np

from tpuapps import core
from tpuapps.core import Array

_FAN_OUT = 32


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
