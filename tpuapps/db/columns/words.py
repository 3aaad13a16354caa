"""Encoding values that fit in a word, in half of Arrow's time: 64-bit integers, and text of one short length.

The values of the first rows go into a sparse table, in which NumPy looks up whole blocks without a branch.
Arrow hashes only the rows that miss.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.runtime import spans

_BYTES = 8
_BLOCK_ROWS = 1 << 16
_FIRST_ROWS_PER_VALUE = 4
_SLOTS_PER_VALUE = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ divided by the golden ratio
_OFFSETS: dict[pa.DataType, np.dtype] = {
    pa.string(): np.dtype(np.int32),
    pa.large_string(): np.dtype(np.int64),
}


def encode(values: pa.Array, distinct: float) -> tuple[np.ndarray, pa.Array] | None:
    """The codes and the values in order of appearance, if this way serves. There are about `distinct`."""
    if values.null_count or len(values) < 2 * max(_BLOCK_ROWS, _FIRST_ROWS_PER_VALUE * distinct):
        return None
    if values.type == pa.int64():
        found = _encode(values.to_numpy().view(np.uint64).__getitem__, len(values), distinct)
        return found and (found[0], pa.array(found[1].view(np.int64)))
    return _encode_text(values, distinct) if values.type in _OFFSETS else None


def _encode(
    words: Callable[[slice], np.ndarray | None], rows: int, distinct: float
) -> tuple[np.ndarray, np.ndarray] | None:
    if (first := words(slice(0, max(_BLOCK_ROWS, int(_FIRST_ROWS_PER_VALUE * distinct))))) is None:
        return None
    known = pc.unique(pa.array(first)).to_numpy()
    bits = max(_SLOTS_PER_VALUE * len(known), _BLOCK_ROWS - 1).bit_length()

    def slots(block: np.ndarray) -> np.ndarray:
        mixed = block * _ODD
        mixed >>= np.uint64(64 - bits)
        return mixed.view(np.int64)

    table = np.zeros(1 << bits, np.int32)
    table[slots(known)] = np.arange(len(known))
    codes, missed_rows, missed = np.empty(rows, np.int32), [], [known]
    for span in spans(rows, _BLOCK_ROWS):
        if (block := words(span)) is None:
            return None
        guesses = table.take(slots(block), out=codes[span], mode="clip")
        wrong = np.flatnonzero(known.take(guesses, mode="clip") != block)
        missed_rows.append(wrong + span.start)
        missed.append(block[wrong])
    rest = pc.dictionary_encode(pa.array(np.concatenate(missed)))
    codes[np.concatenate(missed_rows)] = rest.indices.to_numpy()[len(known) :]
    return codes, rest.dictionary.to_numpy()


def _encode_text(values: pa.Array, distinct: float) -> tuple[np.ndarray, pa.Array] | None:
    """Text of one length that varies only in its last 8 bytes, as codes and numbered names do."""
    dtype, (_, offsets, data) = _OFFSETS[values.type], values.buffers()
    offsets = np.frombuffer(offsets, dtype, len(values) + 1, values.offset * dtype.itemsize)
    start, width = int(offsets[0]), int(offsets[1] - offsets[0])
    if not 0 < width <= 2 * _BYTES or offsets[-1] != start + width * len(values):
        return None
    text = np.frombuffer(data, np.uint8, width * len(values), start)
    shared, own = max(width - _BYTES, 0), min(width, _BYTES)

    def part(rows: slice, first: int, size: int) -> np.ndarray:
        count = rows.stop - rows.start
        block = text[rows.start * width + first :][: count * width + _BYTES]
        if len(block) < count * width + _BYTES:  # the last words would reach beyond the text
            block = np.concatenate([block, np.zeros(2 * _BYTES, np.uint8)])
        return np.ndarray(count, "<u8", block, strides=width) & np.uint64((1 << 8 * size) - 1)

    prefix = part(slice(0, 1), 0, shared)

    def words(rows: slice) -> np.ndarray | None:
        is_even = (np.diff(offsets[rows.start : rows.stop + 1]) == width).all()
        return (
            part(rows, shared, own)
            if is_even and not (shared and (part(rows, 0, shared) != prefix).any())
            else None
        )

    if (found := _encode(words, len(values), distinct)) is None:
        return None
    texts = np.empty((len(found[1]), width), np.uint8)
    texts[:, :shared] = text[:shared]
    texts[:, shared:] = found[1].astype("<u8").view(np.uint8).reshape(-1, _BYTES)[:, :own]
    buffers = [None, pa.py_buffer(np.arange(len(texts) + 1, dtype=dtype) * width), pa.py_buffer(texts)]
    return found[0], pa.Array.from_buffers(values.type, len(texts), buffers)
