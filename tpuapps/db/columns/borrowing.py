"""Columns that programs read where the caller holds them, which spares a query on a CPU their copies."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tpuapps.core import ALIGNMENT
from tpuapps.db.columns import chunks, terms
from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers, dtype_for
from tpuapps.db.columns.statistics import Statistics
from tpuapps.db.columns.threads import by_shares
from tpuapps.runtime import spans

BLOCK_ROWS = 1 << 16  # no loop over a table takes more at a time on a CPU
_FEWEST_BLOCKS = 2
_CACHED_ROWS = 1 << 17
_ENDS = np.minimum, np.maximum


def columns(given: Mapping[str, Chunk], rows: int, compared: Collection[str] = ()) -> dict[str, Column]:
    """Those of the chunks that can be borrowed. They serve only for as long as nobody writes to them.

    A column that is only `compared` gains too little from its range to be worth a pass.
    """
    if rows <= _FEWEST_BLOCKS * BLOCK_ROWS:
        return {}
    plain = {name: chunk for name, chunk in given.items() if _is_plain(chunk)}
    words = {name: chunk.words[0] for name, chunk in plain.items()}
    ranged = [name for name, chunk in plain.items() if chunk.type.kind != "float" and name not in compared]
    bounds = {name: (np.iinfo(word.dtype).min, np.iinfo(word.dtype).max) for name, word in words.items()}
    bounds |= zip(ranged, _bounds([words[name] for name in ranged], rows), strict=True)

    # A program's arrays have padded sizes. So it borrows as many rows as every column of that size has,
    # and gets a copy of the others.
    size = terms.padded_size(rows)
    head = (size - (1 << (size - 1).bit_length()) // 8) // BLOCK_ROWS * BLOCK_ROWS
    tails = {name: chunks.empty(size - head, dtype_for(*bounds[name])) for name in plain}

    def copy(share: slice) -> None:
        for name, tail in tails.items():
            np.copyto(tail[share], words[name][head:][share], "unsafe")

    def column(name: str) -> Column:
        type_, word, tail = plain[name].type, words[name], tails[name]
        tail[rows - head :] = 0
        data = Integers((terms.borrowed(word, *_aligned(word, head), tail),), *bounds[name])
        return Column(
            type_, data, statistics=None if type_.kind == "float" else Statistics(word, *bounds[name])
        )

    by_shares(copy, rows - head)
    return {name: column(name) for name in plain}


def _bounds(words: Sequence[np.ndarray], rows: int) -> list[tuple[int, int]]:
    """Each core takes a share of every column, in blocks that stay in the cache for the second pass."""

    def ends(share: slice) -> list[list[int]]:
        blocks = spans(share.stop - share.start, _CACHED_ROWS)
        return [[int(end.reduce(word[share][block])) for block in blocks for end in _ENDS] for word in words]

    shares = by_shares(ends, rows) if words else []
    return [(min(map(min, own)), max(map(max, own))) for own in zip(*shares, strict=True)]


def handed_over(column: Column) -> Column:
    """A new column, whose arrays go to each program that reads them. That is quicker than one upload."""
    for term in (*column.data.words, *([] if column.valid is None else [column.valid])):
        term.residents = None
    return column


def _is_plain(chunk: Chunk) -> bool:
    if len(chunk.words) > 1 or chunk.valid is not None or chunk.type.is_coded or chunk.type.kind == "boolean":
        return False
    (word,) = chunk.words
    return word.itemsize >= 4 and word.flags.c_contiguous and word.ctypes.data % word.itemsize == 0


def _aligned(word: np.ndarray, rows: int) -> tuple[np.ndarray, int]:
    """A view with the first `rows` values, of which there must be more, and the place of the first in it.

    XLA copies an array that does not start a cache line. So the view starts and ends with lines that hold
    some of the values, which are in the same pages as those. Nothing reads the rest of these lines.
    """
    offset = word.ctypes.data % ALIGNMENT // word.itemsize
    as_strided = np.lib.stride_tricks.as_strided
    start = as_strided(word, (offset + 1,), (-word.itemsize,))[offset:]
    return as_strided(start, (rows + ALIGNMENT // word.itemsize,), word.strides, writeable=False), offset
