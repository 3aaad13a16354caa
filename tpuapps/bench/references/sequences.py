"""Alignment, k-mers and motifs, by plain loops over letters."""

import itertools
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from tpuapps.bench.jobs import proteins
from tpuapps.bench.references.known import Known
from tpuapps.bio.sequences.alphabets import LETTERS
from tpuapps.bio.sequences.database import encode


def _text(codes: np.ndarray) -> str:
    return "".join(LETTERS[code] for code in codes)


def each_span(spans: Any) -> list[np.ndarray]:
    return [
        spans.codes[start : start + length] for start, length in zip(spans.starts, spans.lengths, strict=True)
    ]


def _scores(problem: Any) -> np.ndarray:
    queries, targets = ([*map(_text, each_span(spans))] for spans in (problem.queries, problem.targets))
    return np.array([[proteins.local_score(query, target) for target in targets] for query in queries])


def best_alignment(query: np.ndarray, target: np.ndarray, scoring: Any) -> list[Any]:
    """Gotoh's recurrence, in which each cell keeps its score, its start and its whole path."""
    best: dict[tuple[int, int], tuple[Any, ...]] = {}
    gapped: dict[tuple[int, int, str], tuple[Any, ...]] = {}

    def longer(path: tuple[Any, ...], gain: int, step: str) -> tuple[Any, ...]:
        return path[0] + gain, *path[1:3], path[3] + step

    for i, j in np.ndindex(len(query) + 1, len(target) + 1):
        paths = [(0, i, j, "")]
        if i and j:
            step = "=" if query[i - 1] == target[j - 1] else "X"
            paths.append(longer(best[i - 1, j - 1], int(scoring.table[query[i - 1], target[j - 1]]), step))
            for step, before in (("I", (i - 1, j)), ("D", (i, j - 1))):
                opened = longer(best[before], -scoring.gap_open, step)
                extended = longer(gapped.get((*before, step), opened), -scoring.gap_extend, step)
                gapped[i, j, step] = max(opened, extended)
                paths.append(gapped[i, j, step])
        best[i, j] = max(paths)
    end = max(best, key=lambda cell: best[cell][0])
    score, i, j, path = best[end]
    runs = [(step, len([*run])) for step, run in itertools.groupby(path)]
    counts = len(path), path.count("="), path.count("X"), sum(step in "ID" for step, _ in runs)
    return [score, i, end[0], j, end[1], *counts, "".join(f"{length}{step}" for step, length in runs)]


def _alignments(problem: Any) -> list[np.ndarray]:
    pairs = zip(each_span(problem.queries), each_span(problem.targets), strict=True)
    return [*map(np.array, zip(*(best_alignment(*pair, problem.scoring) for pair in pairs), strict=True))]


def _with_sequences(problem: Any, queries: list[str], targets: list[str], **changes: Any) -> Any:
    return replace(
        problem, queries=encode(queries, "check").spans, targets=encode(targets, "check").spans, **changes
    )


def with_relatives(problem: Any, length: int) -> Any:
    """A protein and a copy that has lost three residues and changed one, each as query and as target."""
    half = proteins.random_protein(np.random.default_rng(0), length // 2)
    whole, cut = f"{half}WCH{half[::-1]}AY", f"{half}{half[::-1]}SY"
    return _with_sequences(problem, [whole, cut], [cut, whole])


def _kmer_counts(problem: Any) -> list[np.ndarray]:
    """A k-mer and its reverse complement count as the lesser of the two."""
    k, complement = problem.encoding.k, str.maketrans("ACGT", "TGCA")
    texts = map(_text, each_span(problem.sequences))
    words = (text[start : start + k] for text in texts for start in range(len(text) - k + 1))
    counts = Counter(min(word, word[::-1].translate(complement)) for word in words if "N" not in word)
    return [*map(np.array, zip(*sorted(counts.items()), strict=True))]


def _repeats(problem: Any) -> Any:
    """Counts beyond those that a 16-bit float holds."""
    return replace(problem, sequences=encode(["A" * 2101 + "CGT" * 301], "check").spans)


def _shared_kmers(problem: Any) -> np.ndarray:
    sets = [set(problem.columns[problem.rows == row]) for row in range(len(problem.singles))]
    return np.array([[len(first & second) for second in sets] for first in sets]) + np.diag(problem.singles)


def _motif_hits(problem: Any) -> list[np.ndarray]:
    """The positions, and the motifs, whose losses add up to one that has a p-value."""
    text, hits = _text(problem.codes), []
    for start, (number, motif) in itertools.product(range(len(text)), enumerate(problem.filters)):
        bases = ["ACGT".find(letter) for letter in text[start : start + len(motif.losses)]]
        is_whole = len(bases) == len(motif.losses) and -1 not in bases
        if is_whole and motif.losses[range(len(bases)), bases].sum() < len(motif.pvalues):
            hits.append((start, number))
    return [*np.transpose(hits)]


REFERENCES = {
    "bio.align": Known(_alignments, lambda problem: with_relatives(problem, 70)),
    "bio.kmer_counts": Known(_kmer_counts, _repeats),
    "bio.kmer_distance": Known(_shared_kmers),
    "bio.scan_motifs": Known(_motif_hits),
    # Scores beyond 2,048 overflow a byte, and are rounded by any 16-bit float.
    "bio.scores": Known(_scores, lambda problem: with_relatives(problem, 500)),
}
