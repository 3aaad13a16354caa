"""Two ways to add values by segment with narrow arithmetic: one-hot products, and scatters.

Values and ids have the shape (columns, rows), and sums the shape (columns, segments). Ids are int32, and −1
drops a row.
"""

import math
from typing import Protocol

import numpy as np

from tpuapps import core
from tpuapps.core import Array, ceil_divide

# So many bytes sum to less than 2²⁴, below which a float32 accumulator counts exactly.
_CHUNK_ROWS = 1 << 16
# With more sums than this to a chunk, those of all chunks together would outweigh the rows.
_MOST_SUMS_SIDE_BY_SIDE = _CHUNK_ROWS // 2


class Adder(Protocol):
    def add_integers(self, values: Array, ids: Array, segments: int) -> Array:
        """Exact int64 sums, wrapping as NumPy's do."""

    def add_powers_of_two(self, values: Array, ids: Array, segments: int) -> Array:
        """Rounded float32 sums."""

    def look_up(self, table: Array, ids: Array) -> Array:
        """Each row's entry in a (columns, segments) table of integers in [0, 256]."""


def one_hot_shape(segments: int, limbs: int) -> tuple[int, int]:
    """How many values the high and the low part of an id take.

    A row costs `high` comparisons and `low · limbs` selections, which are about three times as dear.
    """
    low = 1 << max(round(math.log2(segments / (3 * limbs)) / 2), 0)
    return ceil_divide(segments, low), low


def _in_chunks(x: Array, fill: int) -> Array:
    """(columns, rows) as (columns · chunks, 1, chunk). With rows last, a TPU's tiles hold no padding."""
    chunk = min(_CHUNK_ROWS, x.shape[-1])
    return core.split_axis(x, chunk, value=fill).reshape(-1, 1, chunk)


def _high_one_hot(ids: Array, high: int, low: int) -> Array:
    return ((ids >> (low.bit_length() - 1)) == core.iota(high)[:, None]).astype(core.bfloat16)


class OneHotAdder:
    """Splits an id into a high and a low part, so that a row needs about √segments entries in each operand.

    sums[high, low] = Σ onehot(high)[row] · (value · onehot(low))[row] is one bfloat16 product. Every limb
    of a value has columns of its own, all on one axis: in that form a TPU never stores either operand.
    """

    def _partial_sums(self, values: Array, ids: Array, segments: int, limbs: int, signed: bool) -> Array:
        """The sums of each chunk and limb: (columns, chunks, limbs, segments), in float32."""
        columns = len(values)
        high, low = one_hot_shape(segments, limbs)
        values, ids = _in_chunks(values, 0), _in_chunks(ids, -1)
        slot = core.iota(limbs * low)[:, None]
        if limbs > 1:
            limb = slot >> (low.bit_length() - 1)
            mask = core.where((limb == limbs - 1) & signed, np.int32(-1), np.int32(255))
            values = (values >> (limb * 8)) & mask
        spread = core.where((ids & (low - 1)) == (slot & (low - 1)), values, 0).astype(core.bfloat16)
        sums = core.dot(_high_one_hot(ids, high, low), spread, (2, 2), (0, 0), dtype=np.float32)
        sums = core.swapaxes(sums.reshape(columns, -1, high, limbs, low), 2, 3)
        return sums.reshape(columns, -1, limbs, high * low)[..., :segments]

    def _limb_sums(
        self, values: Array, ids: Array, segments: int, limbs: int, signed: bool, dtype: type
    ) -> Array:
        """(columns, limbs, segments). Each chunk's sums are converted to `dtype` before they are added."""

        def total(values: Array, ids: Array) -> Array:
            return core.sum(self._partial_sums(values, ids, segments, limbs, signed).astype(dtype), axis=1)

        chunks = ceil_divide(ids.shape[1], _CHUNK_ROWS)
        if chunks == 1 or segments * limbs <= _MOST_SUMS_SIDE_BY_SIDE:
            return total(values, ids)
        rows = core.pad_to_multiple(values, _CHUNK_ROWS), core.pad_to_multiple(ids, _CHUNK_ROWS, value=-1)

        def add_chunk(index: Array, sums: Array) -> Array:
            return sums + total(
                *(core.dynamic_slice_axis(x, index * _CHUNK_ROWS, _CHUNK_ROWS, -1) for x in rows)
            )

        zeros = core.zeros((len(values), limbs, segments), core.sum_dtype(np.dtype(dtype)))
        return core.fori_loop(0, chunks, add_chunk, zeros)

    def add_integers(self, values: Array, ids: Array, segments: int) -> Array:
        width = values.dtype.itemsize
        if width == 8:
            values = core.bitcast(values, np.int64)
            upper = self.add_integers((values >> 32).astype(np.int32), ids, segments)
            lower = self.add_integers(core.bitcast(values.astype(np.int32), np.uint32), ids, segments)
            return (upper << 32) + lower
        words = core.bitcast(values, np.int32) if width == 4 else values.astype(np.int32)
        by_limb = self._limb_sums(words, ids, segments, width, values.dtype.kind == "i", np.int32)
        return core.sum(by_limb << (core.iota(width) * 8)[:, None], axis=1)

    def add_powers_of_two(self, values: Array, ids: Array, segments: int) -> Array:
        return self._limb_sums(values, ids, segments, 1, False, np.float32)[:, 0]

    def look_up(self, table: Array, ids: Array) -> Array:
        columns, rows = ids.shape
        high, low = one_hot_shape(table.shape[1], 1)
        ids = _in_chunks(ids, -1)
        table = core.split_axis(table.astype(core.bfloat16), low)[:, None]
        table = core.broadcast_to(table, (columns, len(ids) // columns, high, low)).reshape(-1, high, low)
        near = core.dot(table, _high_one_hot(ids, high, low), (1, 1), (0, 0), dtype=np.float32)
        chosen = core.sum(core.where((ids & (low - 1)) == core.iota(low)[:, None], near, 0), axis=1)
        return chosen.astype(np.int32).reshape(columns, -1)[:, :rows]


class ScatterAdder:
    """For more segments than a one-hot product can afford."""

    def _add(self, values: Array, ids: Array, segments: int) -> Array:
        columns = len(values)
        slots = core.where(ids < 0, -1, ids + core.iota(columns)[:, None] * segments)
        sums = core.scatter(core.zeros(columns * segments, values.dtype), slots, values, "add")
        return sums.reshape(columns, segments)

    def add_integers(self, values: Array, ids: Array, segments: int) -> Array:
        return self._add(values.astype(np.int64), ids, segments)

    def add_powers_of_two(self, values: Array, ids: Array, segments: int) -> Array:
        return self._add(values, ids, segments)

    def look_up(self, table: Array, ids: Array) -> Array:
        return core.gather_along_axis(table, ids)
