"""Numba kernels for mapping. Each gives exactly what its tensor program gives. Importing this loads Numba."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuapps.bio.constants import DELETE, INSERT, PAIR
from tpuapps.bio.mapping.bands import FREE
from tpuapps.bio.mapping.chaining import LETTER, LONGEST_GAP, LONGEST_JUMP, LOOK_BACK
from tpuapps.bio.sequences.alphabets import BASE_OF_CODE, NO_BASE
from tpuapps.bio.vectors import REGISTER_BYTES, filled, load, maximum, store
from tpuapps.bio.vectors import add_up_to_limit as add
from tpuapps.bio.vectors import subtract_down_to_zero as reduced
from tpuapps.runtime.native import kernel

_LANES = REGISTER_BYTES // 2
_LOWEST = -(1 << 15)
_SCANNED = 16  # so many words are compared without a branch
# Bases lie so far apart that their difference, cut off, is what a mismatch loses.
_QUERY_BASES = BASE_OF_CODE.astype(np.int16) * 4096
_TARGET_BASES = (BASE_OF_CODE + (BASE_OF_CODE == NO_BASE)).astype(np.int16) * 4096
_u = np.uint64  # an index that Numba need not check for being negative


def read_only(array: np.ndarray) -> np.ndarray:
    """Numba compiles once for writable arrays and again for the others, so it is given only one kind."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


@kernel()
def look_up(codes: Any, starts: Any, words: Any, directory: Any, k: int) -> Any:
    """Separate passes let the processor wait for many seeds' memory at once."""
    seeds, found = np.empty(len(starts), np.int32), np.empty((2, len(starts)), np.int32)
    for index, start in enumerate(starts):
        word = seen = 0
        for offset in range(k):
            base = BASE_OF_CODE[codes[_u(start + offset)]]
            word, seen = word << 2 | base & 3, seen | base
        seeds[index] = word if seen < NO_BASE else -1
    shift = 2 * k - round(np.log2(len(directory) - 1))
    for index, seed in enumerate(seeds):
        bucket = max(seed, 0) >> shift
        found[0, index], found[1, index] = directory[_u(bucket)], directory[_u(bucket + 1)]
    for index, seed in enumerate(seeds):
        low, high = np.int64(found[0, index]), np.int64(found[1, index])
        below = equal = 0
        if high - low <= _SCANNED <= len(words) - low:
            for offset in range(_SCANNED):
                below += words[_u(low + offset)] < seed
                equal += words[_u(low + offset)] == seed
        else:
            below = _count_below(words[low:high], np.int64(seed))
            equal = _count_below(words[low:high], seed + 1) - below
        found[0, index], found[1, index] = (low + below) * (equal > 0), equal
    return found


@kernel()
def _count_below(ordered: Any, value: int) -> int:
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ordered[middle] < value else (low, middle)
    return low


@kernel()
def chain(table: Any, sizes: Any, gap_open: int, gap_extend: int) -> Any:
    found, first = np.zeros((2, len(table)), np.int32), 0
    for size in sizes:
        for here in range(first, first + size):
            best, own = 0, table[here, 2]
            for back in range(1, min(here - first, LOOK_BACK) + 1):
                earlier = _u(here - back)
                along_query, along_target = (
                    table[here, 0] - table[earlier, 0],
                    table[here, 1] - table[earlier, 1],
                )
                advance, length = min(along_query, along_target), table[earlier, 2]
                space, gap = advance - length, abs(along_query - along_target)
                if advance < 2 or space + own < 2 or space > LONGEST_JUMP or gap > LONGEST_GAP:
                    continue
                cost = (gap_open + gap * gap_extend) * (gap > 0) + max(space >> 1, -LETTER * space)
                if found[0, earlier] - cost > best and -4 * space <= 3 * min(length, own):
                    best, found[1, here] = found[0, earlier] - cost, back
            found[0, here] = best + table[here, 3]
        first += size
    return found


@kernel()
def _fill(queries: Any, targets: Any, state: Any, paired: Any, rows: int, width: int, costs: Any) -> None:
    """The score of every cell whose letters pair. Each row's best takes the place after its last column.

    `state` holds the lanes' floors, then for each column the best score in the row above and an insertion's.
    """
    floor = load(state, 0)
    lowest, gain, mismatch = (
        filled(floor, _LOWEST),
        filled(floor, costs[0] - costs[1]),
        filled(floor, costs[1]),
    )
    opening, extending = filled(floor, -costs[2]), filled(floor, -costs[3])
    for row in range(rows):
        base, deleted, highest = load(queries, row * _LANES), lowest, lowest
        for column in range(width):
            at, other = (2 * column + 2) * _LANES, load(targets, (row + column) * _LANES)
            score = add(reduced(gain, maximum(reduced(base, other), reduced(other, base))), mismatch)
            cell, inserted = add(maximum(load(state, at), floor), score), load(state, at + _LANES)
            opened, highest = add(cell, opening), maximum(highest, cell)
            store(paired, (row * (width + 1) + column) * _LANES, cell)
            store(state, at, maximum(maximum(cell, inserted), deleted))
            store(state, at - _LANES, maximum(add(inserted, extending), opened))
            deleted = maximum(add(deleted, extending), opened)
        store(paired, (row * (width + 1) + width) * _LANES, highest)


@kernel()
def _trace(
    queries: Any, targets: Any, paired: Any, lane: int, band: Any, width: int, costs: Any, runs: Any
) -> Any:
    """The fields of `Paths` for one lane, and its number of runs, which go in `runs`, last first."""
    length, low, first, last = band[1], band[4], band[5], band[6]
    match, mismatch, gap_open, gap_extend = costs
    score, row, column = 0, length - 1, last
    if last == FREE:
        for other in range(length):
            if paired[_u(other), _u(width), _u(lane)] > score:
                score, row = paired[_u(other), _u(width), _u(lane)], other
        if not score:
            return 0, 0, 0, low, low, 0
        column = 0
        while paired[row, column, lane] != score:
            column += 1
    score = owed = paired[row, column, lane] + 0
    query_end, end, count, step, size = row + 1, low + row + column + 1, 0, 0, 0
    while True:
        differs = queries[_u(row * _LANES + lane)] != targets[_u((row + column) * _LANES + lane)]
        if size and step != PAIR * differs:
            runs[count], count, size = 4 * size + step, count + 1, 0
        step, size, row = PAIR * differs, size + 1, row - 1
        owed -= mismatch if differs else match
        if row < 0 or (owed == 0 and first == FREE):
            break
        if paired[_u(row), _u(column), _u(lane)] != owed:
            runs[count], count, size, opened = 4 * size + step, count + 1, 1, owed + gap_open - gap_extend
            while size <= column and paired[row, column - size, lane] != opened + size * gap_extend:
                size += 1
            step, size = (DELETE, size) if size <= column else (INSERT, 1)
            while step == INSERT and paired[row - size, column + size, lane] != opened + size * gap_extend:
                size += 1
            row, column = (row, column - size) if step == DELETE else (row - size, column + size)
            owed = opened + size * gap_extend
    runs[count] = 4 * size + step
    return score, row + 1, query_end, low + row + 1 + column, end, count + 1


@kernel()
def band_paths(
    query_codes: Any,
    target_codes: Any,
    bands: Any,
    width: int,
    match: int,
    mismatch: int,
    gap_open: int,
    gap_extend: int,
) -> Any:
    """Six rows of what `_trace` gives, and all the runs.

    A band is a row: its query's start and length, its target's, and its low, first and last.
    """
    most = total = 0
    for index in range(len(bands)):
        most, total = max(most, bands[index, 1]), total + bands[index, 1]
    costs = match, mismatch, gap_open, gap_extend
    queries, targets = np.empty(most * _LANES, np.int16), np.empty((most + width) * _LANES, np.int16)
    state, paired = np.empty((2 * width + 2, _LANES), np.int16), np.empty((most, width + 1, _LANES), np.int16)
    found, runs = np.empty((6, len(bands)), np.int64), np.empty(2 * total, np.int32)
    backwards, used = np.empty(2 * most, np.int32), 0
    for first in range(0, len(bands), _LANES):
        lanes, rows = min(_LANES, len(bands) - first), 0
        queries[:], targets[:], state[:] = _QUERY_BASES[0], _TARGET_BASES[0], _LOWEST
        for lane in range(lanes):
            band = bands[first + lane]
            start, length, low, rows = band[0], band[1], band[4], max(rows, band[1])
            for row in range(length):
                queries[_u(row * _LANES + lane)] = _QUERY_BASES[query_codes[_u(start + row)]]
            start = band[2] + low
            for row in range(max(-low, 0), min(length + width - 1, band[3] - low)):
                targets[_u(row * _LANES + lane)] = _TARGET_BASES[target_codes[_u(start + row)]]
            state[2 * band[5] + 2, lane] = 0  # the floor, if the start is free
        _fill(queries, targets, state, paired, rows, width, costs)
        for lane in range(lanes):
            traced = _trace(queries, targets, paired, lane, bands[first + lane], width, costs, backwards)
            for field, value in enumerate(traced):
                found[field, first + lane] = value
            for index in range(traced[5]):
                runs[used + index] = backwards[traced[5] - 1 - index]
            used += traced[5]
    return found, runs[:used].copy()
