"""Adding by the fused kernel, whose one-hot tiles span a window of segments and not all of them.

Beyond one window the rows are sorted first, once for all columns. The work then grows with rows plus
segments, where that of a plain one-hot product grows with rows times segments.
"""

from collections.abc import Sequence

import numpy as np

from tpuapps import core
from tpuapps.core import Array, ceil_divide, round_up
from tpuapps.ops.segments.adders import OneHotAdder
from tpuapps.ops.tiling import LANES
from tpuapps.runtime import Work, spans
from tpuapps.runtime.fused import launch

LANGUAGE = "mosaic"
BLOCK_ROWS = 2048
WINDOW = 64 * LANES
_FEWEST_LINES = 16  # a register of bfloat16
_MOST_ROWS = 1 << 23  # so many bytes sum to less than 2³¹
_COLUMNS_PER_SORT = 8  # a sort of more compiles slowly


def _lines(segments: int) -> int:
    return round_up(ceil_divide(min(max(segments, 1), WINDOW), LANES), _FEWEST_LINES)


def ordering_work(rows: float, segments: int, columns: int) -> Work:
    return Work(sorted=rows * ceil_divide(max(columns, 1), _COLUMNS_PER_SORT) * (segments > WINDOW))


def adding_work(rows: float, segments: int, planes: int) -> Work:
    """That of one call of the kernel, for one column."""
    visited, height = rows + BLOCK_ROWS * (segments // WINDOW), planes * _lines(segments)
    each = Work(products=max(height, LANES) * LANES, dtype="bfloat16", elementwise=3 * LANES + 2 * height)
    return each * visited + Work(bytes_moved=8 * rows + 16 * planes * segments)


def ordered(ids: Array, columns: Sequence[Array], segments: int) -> list[Array]:
    """The ids and then each column, in an order that `WindowAdder` takes. A column may have no axes."""
    if segments <= WINDOW or not len(ids):
        return [ids, *columns]
    vectors = [vector for one in columns if one.ndim and one.size for vector in one.reshape(len(ids), -1).T]
    sorts = [core.sort_together(ids, *vectors[run]) for run in spans(len(vectors), _COLUMNS_PER_SORT)]
    moved = (vector for _, *own in sorts for vector in own)

    def restacked(column: Array) -> Array:
        own = [next(moved) for _ in range(column.size // len(ids))]
        return core.stack(own).T.reshape(column.shape)

    return [sorts[0][0], *(restacked(one) if one.ndim and one.size else one for one in columns)]


class WindowAdder(OneHotAdder):
    """For rows that are `ordered`. All columns have the same ids, below `segments`."""

    def __init__(self, segments: int) -> None:
        self._segments = segments

    def _launch(self, task: str, ids: Array, values: Array, planes: int = 1) -> Array:
        sizes = {"segments": self._segments, "block": BLOCK_ROWS, "lines": _lines(self._segments)}
        return launch("segments", ids[0], values, language=LANGUAGE, task=task, planes=planes, **sizes)

    def _sums(self, task: str, ids: Array, words: Array, planes: int, dtype: type) -> Array:
        runs = spans(ids.shape[1], _MOST_ROWS)
        first, *others = (
            self._launch(task, ids[:, run], words[:, run], planes).astype(dtype) for run in runs
        )
        return sum(others, first)

    def _limb_sums(
        self, values: Array, ids: Array, segments: int, limbs: int, signed: bool, dtype: type
    ) -> Array:
        return self._sums("signed" if signed else "unsigned", ids, values, limbs, np.int64)

    def add_powers_of_two(self, values: Array, ids: Array, segments: int) -> Array:
        """These ids count through several bands of the segments. Each band becomes a plane."""
        bands = core.maximum(ids, 0) // self._segments
        words, ids = core.bitcast(values, np.int32) | bands, ids - bands * self._segments
        return self._sums("bands", ids, words, segments // self._segments, np.float32).reshape(-1, segments)

    def look_up(self, table: Array, ids: Array) -> Array:
        runs = spans(ids.shape[1], _MOST_ROWS)
        return core.concat([self._launch("look up", ids[:, run], table) for run in runs], 1)
