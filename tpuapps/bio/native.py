"""Numba kernels for a CPU: Smith-Waterman scores and paths, and the search's seeds.

Each gives exactly what its tensor program gives. Importing this module loads Numba.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuapps.bio.constants import DELETE, INSERT, LEAD, PAIR, SEED_WINDOW, STRIDE
from tpuapps.bio.sequences.alphabets import CODES, LETTERS
from tpuapps.bio.vectors import (
    REGISTER_BYTES,
    add_up_to_limit,
    filled,
    largest,
    load,
    lookup,
    lowest_bit,
    maximum,
    minimum,
    reaching,
    shifted,
    store,
)
from tpuapps.bio.vectors import subtract_down_to_zero as reduced
from tpuapps.runtime.native import kernel, numba

_LETTER_COUNT = len(LETTERS)
_COLUMNS = 4  # computed in one pass down the query, so that the row state is read a quarter as often
_TILE = 8 * REGISTER_BYTES  # windows of targets that stay in the first-level cache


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
                store(profile, code * pass_size + half, lookup(table, code * CODES, letters))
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


@kernel()
def _fill(
    query: Any, target: Any, band: Any, table: Any, gap_open: int, gap_extend: int, cells: Any, carries: Any
) -> Any:
    """Put the scores in the striped rows of `cells`, after a row of zeros. Gives the best and its first row.

    Each lane takes a run of columns (Farrar 2007). `cells` has only the gaps along a row that open within a
    run. `carries` has the best that enters each run (Daily 2016), and whoever reads a cell takes the larger.
    `ceilings` is zero in the columns that are outside `band` in this row, so that no letters pair there.
    """
    # Unlike `itemsize`, `bits` is a constant to the compiler, so the unrolled loop needs few registers.
    lanes, width = 8 * REGISTER_BYTES // np.iinfo(cells.dtype).bits, cells.shape[1]
    run = width // lanes
    letters, limit = np.zeros(width + CODES, np.uint8), np.iinfo(cells.dtype).max
    ceilings, is_banded = np.zeros(width, cells.dtype), band[0] > 1 - len(query) or band[1] < len(target) - 1
    for lane in range(lanes):
        for step in range(min(run, len(target) - lane * run)):
            letters[step * lanes + lane] = target[lane * run + step]
            ceilings[step * lanes + lane] = limit * (band[0] <= lane * run + step <= band[1])
    profile = np.empty((_LETTER_COUNT, width + CODES), cells.dtype)
    for code in range(_LETTER_COUNT):
        for at in range(0, width, CODES):
            store(profile[code], at, lookup(table, code * CODES, load(letters, at)))
    downs = np.zeros(width, cells.dtype)
    carry = zero = load(downs, 0)
    opening, extending = filled(zero, gap_open), filled(zero, gap_extend)
    to_last = filled(zero, min((run - 1) * gap_extend, limit))

    def over(runs: int) -> Any:
        return filled(zero, min(runs * run * gap_extend, limit))

    over1, over2, over3, over4, over8, over12 = over(1), over(2), over(3), over(4), over(8), over(12)
    cells[0], carries[0] = 0, 0
    best, best_row = 0, 0
    for row in range(len(query)):
        above, here, scores = row * width, (row + 1) * width, query[row] * (width + CODES)
        diagonal = shifted(maximum(load(cells, here - lanes), reduced(carry, to_last)), 1)
        across = highest = zero
        for at in range(0, width, lanes):
            down = load(downs, at)
            paired = add_up_to_limit(diagonal, load(profile, scores + at))
            cell = maximum(minimum(paired, load(ceilings, at)) if is_banded else paired, down)
            opened = reduced(cell, opening)
            store(cells, here + at, maximum(cell, across))
            store(downs, at, maximum(reduced(down, extending), opened))
            across, highest = maximum(reduced(across, extending), opened), maximum(highest, cell)
            diagonal, carry = maximum(load(cells, above + at), carry), reduced(carry, extending)
        # The next row waits for this scan, so it takes two wide steps and not four narrow ones.
        carry = maximum(
            maximum(shifted(across, 1), reduced(shifted(across, 2), over1)),
            maximum(reduced(shifted(across, 3), over2), reduced(shifted(across, 4), over3)),
        )
        carry = maximum(
            maximum(carry, reduced(shifted(carry, 4), over4)),
            maximum(reduced(shifted(carry, 8), over8), reduced(shifted(carry, 12), over12)),
        )
        store(carries, (row + 1) * lanes, carry)
        for column, ceiling in ((row + band[0], 0), (row + band[1] + 1, np.int64(limit))):
            if is_banded and 0 <= column < len(target):
                runs, rest = divmod(np.uint32(column), np.uint32(run))
                ceilings[rest * lanes + runs] = ceiling
        if reaching(highest, filled(zero, best + 1)):
            best, best_row = largest(highest), row + 1
            if best == limit:
                break
    return best, best_row


@kernel()
def _trace(
    query: Any, target: Any, band: Any, table: Any, gap_open: int, gap_extend: int, cells: Any, moves: Any
) -> Any:
    """A best local alignment's score, its two ends, and its number of moves, which go in `moves`, last first.

    Where extending a gap is cheaper than opening one, the cells' scores alone settle each move, with the
    wavefront's ties: a pair, else the shortest deletion, else the shortest insertion.
    """
    lanes = REGISTER_BYTES // cells.itemsize
    carries = np.empty((len(cells), lanes), cells.dtype)
    score, row = _fill(query, target, band, table, gap_open, gap_extend, cells, carries)
    if score == np.iinfo(cells.dtype).max:
        return score, 0, 0, 0
    run, column = np.uint32(cells.shape[1] // lanes), 0

    def score_at(row: int, column: int) -> int:
        if not column:
            return 0
        lane, step = divmod(np.uint32(column - 1), run)
        return max(cells[row, step * lanes + lane], carries[row, lane] - step * gap_extend)

    while score_at(row, column) != score:
        column += 1
    query_end, target_end, count = row, column, 0
    here = score
    while here > 0:
        move, size, before = PAIR, 1, score_at(row - 1, column - 1)
        paired = before + table[query[row - 1] * CODES + target[column - 1]]
        if paired != here or not band[0] <= column - row <= band[1]:
            opened = here + gap_open - gap_extend
            # A deletion passes only cells that score at least what is left of it there.
            while here <= score_at(row, column - size) - size * gap_extend < opened and size < column:
                size += 1
            move = DELETE
            if score_at(row, column - size) != opened + size * gap_extend:
                move, size = INSERT, 1
                while score_at(row - size, column) != opened + size * gap_extend:
                    size += 1
            before = opened + size * gap_extend
        for _ in range(size):
            moves[count] = move
            count += 1
        row -= size * (move != DELETE)
        column -= size * (move != INSERT)
        here = before
    return score, query_end, target_end, count


@kernel()
def local_paths(
    query_codes: Any,
    query_spans: Any,
    target_codes: Any,
    target_spans: Any,
    bands: Any,
    table: Any,
    gap_open: int,
    gap_extend: int,
    room: Any,
    moves: Any,
) -> Any:
    """For pairs given as in `local_scores`: four rows of what `_trace` gives, and all moves, last first.

    `table` holds one table, or one for each pair. `room` holds the cells of the largest pair, in their type,
    and `moves` has a byte for every letter. A pair whose score reaches that type's limit gets no moves.
    `bands` has each pair's lowest and highest diagonal.
    """
    lanes = REGISTER_BYTES // room.itemsize
    found = np.empty((4, len(query_spans)), np.int64)
    used = 0
    for index in range(len(query_spans) - 1, -1, -1):
        query = query_codes[query_spans[index, 0] :][: query_spans[index, 1]]
        target = target_codes[target_spans[index, 0] :][: target_spans[index, 1]]
        height, width = len(query) + 1, (len(target) // lanes + 1) * lanes
        cells = room[: height * width].reshape(height, width)
        own = table[index * CODES**2 % len(table) :]
        path = _trace(query, target, bands[index], own, gap_open, gap_extend, cells, moves[used:])
        for field, value in enumerate(path):
            found[field, index] = value
        used += found[3, index]
    return found, moves[:used]


@kernel()
def _follows_a_seed(query: Any, row: int, text: Any, column: int, classes: Any, shape: Any) -> bool:
    """Whether a seed on the same diagonal starts earlier in this stride of the query."""
    ours, theirs = (
        lookup(classes, 0, load(query, row - STRIDE)),
        lookup(classes, 0, load(text, column - STRIDE)),
    )
    alike = reaching(ours, theirs) & reaching(theirs, ours) & reaching(ours, filled(ours, 0))
    starts = (1 << STRIDE) - 1
    for place in range(len(shape)):
        starts &= alike >> shape[place]
    return starts >> STRIDE - row % STRIDE != 0


@kernel()
def _transpose(text: Any, places: Any, first: int, count: int, windows: Any) -> None:
    """Put the windows round some places in `windows`, so that a register holds one letter of many."""
    lanes = REGISTER_BYTES
    for lane in range(count):
        at, source = lane // lanes * lanes * SEED_WINDOW + lane % lanes, places[first + lane] - LEAD
        for step in range(SEED_WINDOW):
            windows[np.uint64(at + step * lanes)] = text[np.uint64(source + step)]


@kernel()
def seed_hits(
    query: Any, seeds: Any, text: Any, places: Any, table: Any, classes: Any, shape: Any, found: Any
) -> int:
    """Puts the (row, column, score) of each hit that passes in `found`, as far as there is room. Counts all.

    `seeds` has rows of `Seeds`, with equal seeds together. They share one transposition of their places'
    windows. Scores start from -128, where a byte saturates.
    """
    lanes = REGISTER_BYTES
    windows, scores = np.zeros(SEED_WINDOW * _TILE, np.uint8), np.zeros(2 * lanes, np.int8)
    zero = filled(load(scores, 0), -128)
    count = start = 0
    while start < len(seeds):
        first, size, stop = seeds[start, 1], seeds[start, 2], start + 1
        while stop < len(seeds) and seeds[stop, 1] == first:
            stop += 1
        for tile in range(first, first + size, _TILE):
            used = min(first + size - tile, _TILE)
            _transpose(text, places, tile, used, windows)
            for seed in range(start, stop):
                row, lowest = seeds[seed, 0], filled(zero, seeds[seed, 3] - 128)
                for group in range(0, used, 2 * lanes):
                    run0 = run1 = best0 = best1 = zero
                    for step in range(SEED_WINDOW):
                        entries = query[np.uint64(row - LEAD + step)] * CODES
                        at = group * SEED_WINDOW + step * lanes
                        run0 = add_up_to_limit(run0, lookup(table, entries, load(windows, at)))
                        run1 = add_up_to_limit(
                            run1, lookup(table, entries, load(windows, at + SEED_WINDOW * lanes))
                        )
                        best0, best1 = maximum(best0, run0), maximum(best1, run1)
                    passing = reaching(best0, lowest) | reaching(best1, lowest) << lanes
                    store(scores, 0, best0)
                    store(scores, lanes, best1)
                    while passing:
                        lane, passing = lowest_bit(passing), passing & passing - 1
                        if group + lane >= used:
                            break
                        column = places[tile + group + lane]
                        if not _follows_a_seed(query, row, text, column, classes, shape):
                            if count < len(found):
                                found[count, 0], found[count, 1] = row, column
                                found[count, 2] = scores[lane] + 128
                            count += 1
        start = stop
    return count
