"""The stages of read mapping, by plain loops over letters."""

import itertools
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tpuapps.bench.references.known import Known
from tpuapps.bio.mapping.bands import FREE, Costs
from tpuapps.bio.mapping.chaining import LETTER, LONGEST_GAP, LONGEST_JUMP, LOOK_BACK
from tpuapps.bio.sequences.alphabets import BASE_OF_CODE, NO_BASE


def _word(codes: np.ndarray) -> int:
    bases = BASE_OF_CODE[codes].tolist()
    return -1 if NO_BASE in bases else int("".join(map(str, bases)), 4)


def _index(kmers: Any) -> list[np.ndarray]:
    k, spans = kmers.encoding.k, kmers.sequences
    ranges = (range(start, start + n - k + 1) for start, n in zip(spans.starts, spans.lengths, strict=True))
    entries = sorted((_word(spans.codes[at : at + k]), at) for at in itertools.chain(*ranges))
    return [*np.transpose([entry for entry in entries if entry[0] >= 0])]


def _hits(seeds: Any) -> list[np.ndarray]:
    words = (_word(seeds.codes[start : start + seeds.index.k]) for start in seeds.starts)
    entries = (np.flatnonzero(seeds.index.words == word) for word in words)
    return [*np.transpose([(min(found, default=0), len(found)) for found in entries])]


def _links(matches: Any) -> list[np.ndarray]:
    found: list[tuple[int, int]] = []
    places = itertools.chain(*map(range, matches.sizes))
    for (query, target, length, worth), place in zip(matches.table.tolist(), places, strict=True):
        gains = [0]
        for back in range(1, min(place, LOOK_BACK) + 1):
            other_query, other_target, other_length, _ = matches.table[len(found) - back].tolist()
            spaces = query - other_query - other_length, target - other_target - other_length
            space, gap, shorter = min(spaces), max(spaces) - min(spaces), min(length, other_length)
            cost = (matches.gap_open + gap * matches.gap_extend if gap else 0) + max(
                space // 2, -space * LETTER
            )
            is_near = -min(0.75 * shorter, shorter - 2) <= space <= LONGEST_JUMP and gap <= LONGEST_GAP
            gains.append(found[-back][0] - cost if is_near else 0)
        found.append((worth + max(gains), gains.index(max(gains))))
    return [*np.transpose(found)]


def _path(query: list[int], target: list[int], band: Any, costs: Costs) -> tuple[Any, ...]:
    """Each cell tries every gap before it, and keeps its score, its start and its whole path."""
    low, width, first, last = band

    @cache
    def ending(row: int, column: int) -> tuple[Any, ...]:
        at = low + row + column
        step = 0 if 0 <= at < len(target) and query[row] == target[at] != NO_BASE else 1
        before = [(0 if first == FREE or (row, column) == (0, first) else -np.inf, row, at, ())]
        gaps = [(row - 1, column - size, (2,) * size) for size in range(column + 1) if row]
        gaps += [(row - 1 - size, column + size, (3,) * size) for size in range(1, min(row, width - column))]
        for *cell, gap in gaps:
            score, *start, steps = ending(*cell)
            before.append(
                (
                    score - bool(gap) * (costs.gap_open + (len(gap) - 1) * costs.gap_extend),
                    *start,
                    steps + gap,
                )
            )
        score, *start, steps = max(before, key=lambda path: path[0])
        return score + (costs.mismatch if step else costs.match), *start, (*steps, step)

    ends = [*np.ndindex(len(query), width)] if last == FREE else [(len(query) - 1, last)]
    row, column = max(ends, key=lambda cell: ending(*cell)[0])
    score, query_start, start, steps = ending(row, column)
    if score <= 0 and last == FREE:
        return 0, 0, 0, low, low, []
    runs = [4 * len([*run]) + step for step, run in itertools.groupby(steps)]
    return score, query_start, row + 1, start, low + row + column + 1, runs


def _paths(problem: Any) -> list[np.ndarray]:
    bands, found = problem.bands, []
    for index, band in enumerate(zip(bands.lows, bands.widths, bands.firsts, bands.lasts, strict=True)):
        letters = (BASE_OF_CODE[side.letters(index)].tolist() for side in (bands.queries, bands.targets))
        found.append(_path(next(letters), next(letters), band, problem.costs))
    *numbers, runs = zip(*found, strict=True)
    counts = np.array([*map(len, runs)])
    return [
        *map(np.array, numbers),
        np.array([*itertools.chain(*runs)], int),
        np.cumsum(counts) - counts,
        counts,
    ]


REFERENCES = {
    # Scores beyond 2,048 are rounded by any 16-bit float.
    "bio.map_reads.align": Known(_paths, lambda problem: replace(problem, costs=Costs(101, -149, 351, 99))),
    "bio.map_reads.chain": Known(_links),
    "bio.map_reads.index": Known(_index),
    "bio.map_reads.seeds": Known(_hits),
}
