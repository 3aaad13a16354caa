"""The stages of a search, by plain loops over letters."""

import itertools
import re
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import signal

from tpuapps.bench.jobs import proteins
from tpuapps.bench.references.known import Known
from tpuapps.bench.references.sequences import best_alignment, each_span, with_relatives
from tpuapps.bio.constants import BLOCK, DELETE, INSERT, PAIR, WINDOW
from tpuapps.bio.search import composition
from tpuapps.bio.search.regions import problem_of
from tpuapps.bio.sequences.alphabets import codes_of


def _masked(problem: Any) -> np.ndarray:
    """For proteins, whose words are single letters."""
    text, rule = problem.text, problem.rule
    letters = np.zeros((text.blocks + 1) * BLOCK, np.uint8)
    for start, codes in zip(text.starts, each_span(text.spans), strict=True):
        covered = set()
        for first in range(1 - rule.width, len(codes)):
            window = range(max(first, 0), min(first + rule.width, len(codes)))
            if sum(codes[i] == codes[j] for i, j in itertools.combinations(window, 2)) >= rule.pairs:
                covered |= {*window}
        near = {i: codes[max(i + 1 - rule.width, 0) : i + rule.width] for i in covered}
        common = [i for i in covered if (near[i] == codes[i]).sum() > rule.copies]
        for place, code in enumerate(codes):
            is_low = all(any(0 <= side * (i - place) <= rule.reach for i in common) for side in (1, -1))
            letters[start + place] = codes_of(rule.unknown)[0] if is_low else code
    return letters


def _regions(problem: Any) -> list[np.ndarray]:
    """Pairs with an ungapped window that scores enough. Their lengths are so alike that a region is both."""
    queries, targets, found = each_span(problem.queries), each_span(problem.targets.letters), []
    for (row, query), (column, target) in itertools.product(enumerate(queries), enumerate(targets)):
        windows = signal.convolve2d(problem.scoring.table[np.ix_(query, target)], np.eye(WINDOW, dtype=int))
        if windows.max() >= problem.enough[row]:
            found.append((row, column, 0, len(query), 0, len(target)))
    return [*np.transpose(found)]


def _planted(_: Any) -> Any:
    """Each query is a stretch of one target."""
    random = np.random.default_rng(0)
    targets = [proteins.random_protein(random, 150) for _ in range(5)]
    return replace(problem_of([targets[3][7:91], targets[0][60:144]], targets, 4 * WINDOW), letters=10**7)


def _tables(problem: Any) -> np.ndarray:
    """For pairs of like lengths: Sinkhorn's iteration to the end at each power, and `np.interp` between."""
    basis, codes, tables = problem.basis, codes_of(proteins.LETTERS), []
    for pair in zip(each_span(problem.pairs.queries), each_span(problem.pairs.targets), strict=True):
        counts = [
            (side[:, None] == codes).sum(axis=0) + composition.PSEUDOCOUNTS * basis.shares for side in pair
        ]
        chance = np.outer(*(side / side.sum() for side in counts))
        odds, entropies = [], []
        for power in basis.powers:
            joint = chance * np.exp(power * basis.odds)
            for axis in (0, 1) * 100:
                joint *= chance.sum(axis, keepdims=True) / joint.sum(axis, keepdims=True)
            odds.append(np.log(joint / chance))
            entropies.append((joint * odds[-1]).sum())
        table = basis.fixed.astype(np.int8)
        weights = [np.interp(composition.ENTROPY, entropies, row) for row in np.eye(len(odds))]
        between = np.tensordot(weights, odds, 1)
        table[np.ix_(codes, codes)] = np.rint(between * basis.units)
        tables.append(table)
    return np.array(tables)


def _paths(pairs: Any) -> list[np.ndarray]:
    found, moves = [], []
    for query, target, table in zip(
        each_span(pairs.queries), each_span(pairs.targets), pairs.tables, strict=True
    ):
        score, _, query_end, _, target_end, length, *_, cigar = best_alignment(
            query, target, replace(pairs.scoring, table=table)
        )
        found.append((score, query_end, target_end, length))
        for count, step in re.findall(r"(\d+)(\D)", cigar):
            moves += [{"D": DELETE, "I": INSERT}.get(step, PAIR)] * int(count)
    return [*np.transpose(found), np.array(moves)]


def _with_own_tables(problem: Any) -> Any:
    tables = np.stack([problem.narrow_table, 2 * problem.narrow_table])
    return replace(
        with_relatives(problem, 70), scoring=replace(problem.scoring, table=tables[1]), tables=tables
    )


REFERENCES = {
    "bio.search.composition": Known(
        _tables, lambda problem: replace(problem, pairs=with_relatives(problem.pairs, 600))
    ),
    "bio.search.mask": Known(_masked),
    "bio.search.prefilter": Known(_regions, _planted),
    "bio.search.traceback": Known(_paths, _with_own_tables),
}
