"""Numba kernels for a CPU: Smith-Waterman scores and paths, and the search prefilter.

Each gives exactly what its tensor program gives. Importing this module loads Numba.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuapps.bio.constants import BLOCK, DELETE, INSERT, LOWEST_WINDOW_ENTRY, PAIR, STRIDE
from tpuapps.bio.sequences.alphabets import CODES, LETTERS
from tpuapps.bio.vectors import (
    REGISTER_BYTES,
    SWEEP,
    add,
    add_unsigned_up_to_limit,
    add_up_to_limit,
    filled,
    largest,
    load,
    load_sweep,
    lookup,
    maximum,
    store,
)
from tpuapps.bio.vectors import subtract_down_to_zero as reduced
from tpuapps.runtime.native import kernel, numba

_LETTER_COUNT = len(LETTERS)
_COLUMNS = 4  # computed in one pass down the query, so that the row state is read a quarter as often
_TILE = 1024  # target positions whose profile stays in the first-level cache
_TILE_ROW = _TILE + 64


@numba.njit(inline="always")
def _cell(diagonal: Any, score: Any, across: Any, down: Any, gap_open: Any, gap_extend: Any) -> Any:
    # Gap states stop at zero, which gives local alignment its floor without another instruction.
    best = maximum(maximum(add_up_to_limit(diagonal, score), down), across)
    opened = reduced(best, gap_open)
    return best, maximum(reduced(across, gap_extend), opened), maximum(reduced(down, gap_extend), opened)


@kernel()
def _score_lanes(
    query: Any, columns: Any, table: Any, gap_open: int, gap_extend: int, work: Any, out: Any
) -> None:
    """One query against a register of targets, whose letters `columns` holds position by position."""
    lanes = REGISTER_BYTES // work.itemsize
    pass_size = _COLUMNS * lanes
    profile, state = work[: CODES * pass_size], work[CODES * pass_size :]
    state[: 2 * lanes * len(query)] = 0
    zero = filled(load(state, 0), 0)
    opening, extending, best = filled(zero, gap_open), filled(zero, gap_extend), zero
    for first in range(0, len(columns), pass_size):
        for half in range(0, pass_size, CODES):
            letters = load(columns, first + half)
            for code in range(_LETTER_COUNT):
                store(profile, code * pass_size + half, lookup(load(table, code * CODES), letters))
        diagonal0 = diagonal1 = diagonal2 = diagonal3 = down0 = down1 = down2 = down3 = zero
        for row in range(len(query)):
            at, scores = 2 * lanes * row, query[row] * pass_size
            across = load(state, at + lanes)
            score = load(profile, scores)
            cell0, across, down0 = _cell(diagonal0, score, across, down0, opening, extending)
            score = load(profile, scores + lanes)
            cell1, across, down1 = _cell(diagonal1, score, across, down1, opening, extending)
            score = load(profile, scores + 2 * lanes)
            cell2, across, down2 = _cell(diagonal2, score, across, down2, opening, extending)
            score = load(profile, scores + 3 * lanes)
            cell3, across, down3 = _cell(diagonal3, score, across, down3, opening, extending)
            diagonal0, diagonal1, diagonal2, diagonal3 = load(state, at), cell0, cell1, cell2
            best = maximum(maximum(best, maximum(cell0, cell1)), maximum(cell2, cell3))
            store(state, at, cell3)
            store(state, at + lanes, across)
    store(out, 0, best)


@kernel()
def local_scores(
    query_codes: Any,
    query_spans: Any,
    target_codes: Any,
    target_spans: Any,
    table: Any,
    gap_open: int,
    gap_extend: int,
    work: Any,
) -> Any:
    """Scores of pairs given as (start, length) rows. Neighbours that share a query share its lanes.

    `work` comes from `workspace`, and its type is the type that scores are computed in. A score that
    equals that type's largest value has overflowed, and the caller repeats the pair in a wider type.
    """
    lanes = REGISTER_BYTES // work.itemsize
    scores = np.zeros(len(query_spans) + lanes, np.int64)
    columns = np.zeros((target_spans[:, 1].max() + _COLUMNS) * lanes, np.uint8)
    first = 0
    while first < len(query_spans):
        start, length = query_spans[first]
        last = first + 1
        while last < min(first + lanes, len(query_spans)):
            if query_spans[last, 0] != start or query_spans[last, 1] != length:
                break
            last += 1
        used = -(-target_spans[first:last, 1].max() // _COLUMNS) * _COLUMNS * lanes
        columns[:used] = 0
        for lane in range(last - first):
            offset, count = target_spans[first + lane]
            for position in range(count):
                columns[np.uint64(position * lanes + lane)] = target_codes[np.uint64(offset + position)]
        query = query_codes[start : start + length]
        _score_lanes(query, columns[:used], table, gap_open, gap_extend, work, scores[first:])
        first = last
    return scores[: len(query_spans)]


def workspace(longest_query: int, dtype: np.dtype) -> np.ndarray:
    """Room for a profile and the row state, starting on a cache line."""
    room = np.zeros((CODES * _COLUMNS + 2 * longest_query + 4) * REGISTER_BYTES // dtype.itemsize, dtype)
    return room[-room.ctypes.data % 64 // room.itemsize :]


@numba.njit(inline="always")
def _striped(column: int, lanes: int, run: int) -> int:
    """Where a column lies in a row, when each lane takes a run of columns (Farrar 2007)."""
    return column % run * lanes + column // run


@kernel()
def _score_at(cells: Any, row: int, column: int) -> int:
    lanes = REGISTER_BYTES // cells.itemsize
    return cells[row, _striped(column - 1, lanes, cells.shape[1] // lanes)] if column else 0


@kernel()
def _fill(query: Any, target: Any, table: Any, gap_open: int, gap_extend: int, cells: Any) -> Any:
    """Put every cell's score in the striped rows of `cells`, after a row of zeros.

    Gives the best score and its first row. A gap along a row is found within each lane's run first, and then
    carried into the later runs (Daily 2016).
    """
    lanes, width = REGISTER_BYTES // cells.itemsize, cells.shape[1]
    run = width // lanes
    letters = np.zeros(width + CODES, np.uint8)
    for column in range(len(target)):
        letters[_striped(column, lanes, run)] = target[column]
    profile = np.empty((_LETTER_COUNT, width + CODES), cells.dtype)
    for code in range(_LETTER_COUNT):
        for at in range(0, width, CODES):
            store(profile[code], at, lookup(load(table, code * CODES), load(letters, at)))
    downs, shifted = np.zeros(width, cells.dtype), np.zeros(lanes + 1, cells.dtype)
    zero = load(shifted, 0)
    opening, extending = filled(zero, gap_open), filled(zero, gap_extend)
    cells[0] = 0
    best, best_row = 0, 0
    for row in range(len(query)):
        above, here, scores = row * width, (row + 1) * width, query[row] * (width + CODES)
        store(shifted, 1, load(cells, here - lanes))
        diagonal, across, highest = load(shifted, 0), zero, zero
        for at in range(0, width, lanes):
            cell = maximum(add(diagonal, load(profile, scores + at)), load(downs, at))
            store(cells, here + at, maximum(cell, across))
            across = maximum(reduced(across, extending), reduced(cell, opening))
            diagonal, highest = load(cells, above + at), maximum(highest, cell)
        store(shifted, 1, across)
        carried = 0
        for lane in range(1, lanes):
            carried = max(carried - run * gap_extend, shifted[lane])
            shifted[lane] = carried
        across = load(shifted, 0)
        for at in range(0, width, lanes):
            cell = maximum(load(cells, here + at), across)
            store(cells, here + at, cell)
            store(downs, at, maximum(reduced(load(downs, at), extending), reduced(cell, opening)))
            across = reduced(across, extending)
        if largest(highest) > best:
            best, best_row = largest(highest), row + 1
    return best, best_row


@kernel()
def _trace(
    query: Any, target: Any, table: Any, gap_open: int, gap_extend: int, cells: Any, moves: Any
) -> Any:
    """A best local alignment's score, its two ends, and its number of moves, which go in `moves`, last first.

    Where extending a gap is cheaper than opening one, the cells' scores alone settle each move, with the
    wavefront's ties: a pair, else the shortest deletion, else the shortest insertion.
    """
    score, row = _fill(query, target, table, gap_open, gap_extend, cells)
    column = np.int64(0)  # a literal would have Numba compile `_score_at` twice
    while _score_at(cells, row, column) != score:
        column += 1
    query_end, target_end, count = row, column, 0
    while _score_at(cells, row, column) > 0:
        here, move, size = _score_at(cells, row, column), PAIR, 1
        if _score_at(cells, row - 1, column - 1) + table[query[row - 1] * CODES + target[column - 1]] != here:
            opened = here + gap_open - gap_extend
            while size < column and _score_at(cells, row, column - size) != opened + size * gap_extend:
                size += 1
            move, size = (DELETE, size) if size < column else (INSERT, 1)
            while move == INSERT and _score_at(cells, row - size, column) != opened + size * gap_extend:
                size += 1
        for _ in range(size):
            moves[count] = move
            count += 1
        row -= size * (move != DELETE)
        column -= size * (move != INSERT)
    return score, query_end, target_end, count


@kernel()
def local_paths(
    query_codes: Any,
    query_spans: Any,
    target_codes: Any,
    target_spans: Any,
    table: Any,
    gap_open: int,
    gap_extend: int,
    room: Any,
    moves: Any,
) -> Any:
    """For pairs given as in `local_scores`: four rows of what `_trace` gives, and all moves, last first.

    `room` holds the cells of the largest pair, in their type, and `moves` has a byte for every letter.
    """
    lanes = REGISTER_BYTES // room.itemsize
    found = np.empty((4, len(query_spans)), np.int64)
    used = 0
    for index in range(len(query_spans) - 1, -1, -1):
        query = query_codes[query_spans[index, 0] :][: query_spans[index, 1]]
        target = target_codes[target_spans[index, 0] :][: target_spans[index, 1]]
        height, width = len(query) + 1, (len(target) // lanes + 1) * lanes
        cells = room[: height * width].reshape(height, width)
        for field, value in enumerate(
            _trace(query, target, table, gap_open, gap_extend, cells, moves[used:])
        ):
            found[field, index] = value
        used += found[3, index]
    return found, moves[:used]


@kernel()
def window_scores(queries: Any, lengths: Any, text: Any, table: Any, blocks: int) -> Any:
    """Per query and block of the text, the best score of an ungapped window, clipped to 0..127.

    Entries are shifted to 0..15, so the sum over half a window fits a byte, and each half serves two windows.
    """
    result = np.zeros((len(queries), blocks), np.int8)
    shifted = (table - LOWEST_WINDOW_ENTRY).astype(np.int8).ravel()
    letters = np.zeros(_TILE_ROW, np.uint8)
    profile = np.zeros(CODES * _TILE_ROW, np.int8)
    halves = np.zeros(2 * _TILE_ROW, np.int8)
    best = np.zeros(_TILE, np.int8)
    zero = filled(load_sweep(best, 0), 0)
    bias = filled(load(best, 0), -2 * STRIDE * LOWEST_WINDOW_ENTRY)
    blocks_per_tile = _TILE // BLOCK - 1
    for first_block in range(0, blocks, blocks_per_tile):
        piece = text[first_block * BLOCK : first_block * BLOCK + _TILE_ROW]
        letters[: len(piece)] = piece
        for code in range(_LETTER_COUNT):
            for at in range(0, _TILE_ROW, CODES):
                found = lookup(load(shifted, code * CODES), load(letters, at))
                store(profile, code * _TILE_ROW + at, found)
        for index in range(len(queries)):
            query = queries[index]
            best[:] = 0
            for half in range(max(-(-lengths[index] // STRIDE), 2)):
                current, previous = half % 2 * _TILE_ROW, (half + 1) % 2 * _TILE_ROW
                for at in range(0, _TILE, SWEEP):
                    total = zero
                    for offset in range(STRIDE):
                        row = query[np.uint64(half * STRIDE + offset)] * _TILE_ROW
                        total = add(total, load_sweep(profile, row + at + offset))
                    store(halves, current + at, total)
                for at in range(0, _TILE if half else 0, BLOCK):
                    both = add_unsigned_up_to_limit(
                        load(halves, previous + at), load(halves, current + at + STRIDE)
                    )
                    store(best, at, maximum(load(best, at), reduced(both, bias)))
            for block in range(min(blocks_per_tile, blocks - first_block)):
                result[index, first_block + block] = largest(load(best, block * BLOCK))
    return result
