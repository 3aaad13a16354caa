"""Columns that programs read where the caller holds them, which spares a query on a CPU their copies."""

from __future__ import annotations

from collections.abc import Mapping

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


def columns(given: Mapping[str, Chunk], rows: int) -> dict[str, Column]:
    """Those of the chunks that can be borrowed. They serve only for as long as nobody writes to them."""
    if rows <= _FEWEST_BLOCKS * BLOCK_ROWS:
        return {}
    plain = {name: chunk for name, chunk in given.items() if _is_plain(chunk)}
    exact = {name: chunk.words[0] for name, chunk in plain.items() if chunk.type.kind != "float"}

    def ends(share: slice) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {name: [] for name in exact}
        for name, word in exact.items():
            for span in spans(share.stop - share.start, _CACHED_ROWS):
                block = word[share][span]
                found[name] += int(block.min()), int(block.max())
        return found

    shares = by_shares(ends, rows) if exact else []
    known = {name: [end for share in shares for end in share[name]] for name in exact}
    return {name: _column(chunk, known.get(name)) for name, chunk in plain.items()}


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


def _column(chunk: Chunk, ends: list[int] | None) -> Column:
    """A program's arrays have padded sizes. So it borrows as many rows as every column of that size has, and
    gets a copy of the others.
    """
    (word,), size = chunk.words, terms.padded_size(len(chunk))
    low, high = (min(ends), max(ends)) if ends else chunk.type.limits
    head = (size - (1 << (size - 1).bit_length()) // 8) // BLOCK_ROWS * BLOCK_ROWS
    tail = chunks.empty(size - head, dtype_for(low, high))
    np.copyto(tail[: len(word) - head], word[head:], "unsafe")
    tail[len(word) - head :] = 0
    term = terms.borrowed(word, *_aligned(word, head), tail)
    statistics = Statistics(word, low, high) if ends else None
    return Column(chunk.type, Integers((term,), low, high), statistics=statistics)


def _aligned(word: np.ndarray, rows: int) -> tuple[np.ndarray, int]:
    """A view with the first `rows` values, of which there must be more, and the place of the first in it.

    XLA copies an array that does not start a cache line. So the view starts and ends with lines that hold
    some of the values, which are in the same pages as those. Nothing reads the rest of these lines.
    """
    offset = word.ctypes.data % ALIGNMENT // word.itemsize
    as_strided = np.lib.stride_tricks.as_strided
    start = as_strided(word, (offset + 1,), (-word.itemsize,))[offset:]
    return as_strided(start, (rows + ALIGNMENT // word.itemsize,), word.strides, writeable=False), offset
