"""Scanning for motifs: DNA on both strands, and proteins."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from tpuapps import core
from tpuapps.bio.align.substitution import put_rows, take_rows
from tpuapps.bio.convolution import slide
from tpuapps.bio.motifs.counts import BASES, MAX_COUNT, Motif
from tpuapps.bio.motifs.models import as_motifs
from tpuapps.bio.motifs.weights import Weights, weigh
from tpuapps.bio.sequences.alphabets import BASE_OF_CODE, CODES, Encoded, codes_of, translate
from tpuapps.bio.sequences.database import encode
from tpuapps.bio.sequences.inputs import SequenceInput
from tpuapps.core import Array
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Strategy, Target, Work, explainable, spans

_FILTERS = 32  # a piece reports a position's hits as the bits of one word
_DIGIT = 1 << 11
_CACHED_POSITIONS = 1 << 14
_SURELY_DNA = 50  # no protein has so many letters that are all bases


@dataclass(frozen=True, eq=False)
class Scan:
    """Letter codes end to end, and a filter for each motif and strand."""

    codes: np.ndarray
    filters: list[Weights]
    letters: str = BASES

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each code's place in `letters`. All others share the place after the last."""
        if self.letters == BASES:
            return BASE_OF_CODE
        numbers = np.full(CODES, len(self.letters), np.uint8)
        numbers[codes_of(self.letters)] = np.arange(len(self.letters))
        return numbers

    def bases(self, start: int, size: int) -> np.ndarray:
        part = translate(self.codes[start : start + size], self.numbers)
        return np.pad(part, (0, size - len(part)), constant_values=len(self.letters))

    def operands(self, chosen: slice, width: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Losses as (width, letters + 1, filters), and for each filter the first loss that is too large."""
        losses, limits = np.zeros((width, len(self.letters) + 1, count), np.int32), np.zeros(count, np.int32)
        for index, weights in enumerate(self.filters[chosen]):
            limits[index] = limit = len(weights.pvalues)
            losses[: len(weights.losses), :-1, index] = np.minimum(weights.losses, limit)
            losses[: len(weights.losses), -1, index] = limit
        return losses, limits


def _example() -> Scan:
    filters = [weigh(motif, 0.05, 0.25, np.full(4, 0.25)) for motif in as_motifs(["TRT", np.eye(4) * 9])]
    return Scan(encode("TATATACGTN", "example").spans.codes, filters)


Hits = tuple[np.ndarray, np.ndarray]
"""Positions in the codes and the filters that match there, in the order of both."""

SCAN: Operation[Scan, Hits] = Operation("bio.scan_motifs", example=_example)


@SCAN.register
class Convolution(Strategy[Scan, Hits]):
    name = "conv"
    position_bytes = 512 + 16 * _FILTERS

    def work(self, scan: Scan, target: Target) -> Work:
        width = max((len(weights.losses) for weights in scan.filters), default=0)
        taps = len(scan.codes) * width * (len(scan.letters) + 1) * -(-len(scan.filters) // _FILTERS)
        return Work(products=2 * _FILTERS * taps, convolved=2 * _FILTERS * taps, rearranged=32 * taps)

    def split(self, scan: Scan, budget: Budget) -> list[Piece]:
        pieces = []
        for chosen in spans(len(scan.filters), _FILTERS) if scan.filters else []:
            widths = [len(weights.losses) for weights in scan.filters[chosen]]
            operands = scan.operands(chosen, width := -(-max(widths) // 8) * 8, budget.bucket(len(widths), 2))
            fixed = operands[0].nbytes + width * self.position_bytes
            size = budget.batch(len(scan.codes), self.position_bytes, fixed_bytes=fixed, at_most=1 << 19)
            size = -(-size // _CACHED_POSITIONS) * _CACHED_POSITIONS if size > _CACHED_POSITIONS else size
            trips = np.array([len(widths), *widths, *[0] * (_FILTERS - len(widths))], np.int32)
            pieces += [
                Piece(
                    [partial(scan.bases, part.start, size + width - 1), operands, trips],
                    nbytes=fixed + size * self.position_bytes,
                    where=(part.start, chosen.start),
                )
                for part in spans(len(scan.codes), size)
            ]
        return pieces

    @staticmethod
    def kernel(bases: Array, operands: tuple[Array, Array], trips: Array) -> Array:
        losses, limits = operands
        # Two short digits keep a convolution's error far below the half that rounding removes.
        wide = core.astype(losses, np.int32)
        sums = slide(bases, core.astype(core.concat([wide // _DIGIT, wide % _DIGIT], axis=2), np.float32))
        high, low = (core.astype(x, np.int32) for x in (sums[..., : len(limits)], sums[..., len(limits) :]))
        is_hit = high * _DIGIT + low < limits
        words = core.sum(core.astype(is_hit, np.int32) << core.iota(len(limits)), axis=2, dtype=np.int32)
        return core.reshape(words, -1)[: len(bases) - len(losses) + 1]

    def combine(self, scan: Scan, outputs: Outputs) -> Hits:
        keys = [np.zeros(0, np.int64)]
        for piece, output in outputs:
            words = np.asarray(output)
            positions = np.flatnonzero(words != 0)
            bits = np.unpackbits(words[positions].astype("<i4").view(np.uint8), bitorder="little")
            found, filters = np.divmod(np.flatnonzero(bits), _FILTERS)
            keys.append((positions[found] + piece.where[0]) * len(scan.filters) + filters + piece.where[1])
        return np.divmod(np.sort(np.concatenate(keys)), max(len(scan.filters), 1))


@SCAN.register
class Shift(Convolution):
    """Adds one shifted copy of the sequence's losses for each position of each motif."""

    name = "shift"
    uses_one_core = True
    position_bytes = 16

    def work(self, scan: Scan, target: Target) -> Work:
        # Each position of a motif chooses among the bases' losses, and adds.
        taps = sum(len(weights.losses) for weights in scan.filters)
        return Work(shifted=2 * len(scan.letters) * len(scan.codes) * taps, loop_trips=self.loop_steps(scan))

    def loop_steps(self, scan: Scan) -> float:
        return sum(len(weights.losses) for weights in scan.filters) * (
            1 + len(scan.codes) / _CACHED_POSITIONS
        )

    @staticmethod
    def kernel(bases: Array, operands: tuple[Array, Array], trips: Array) -> Array:
        losses, limits = operands
        positions = len(bases) - len(losses) + 1
        size = min(positions, _CACHED_POSITIONS)
        by_filter = core.moveaxis(losses, 2, 0)

        def next_stretch(stretch: Array, words: Array) -> Array:
            text = core.astype(take_rows(bases, stretch * size, size + len(losses) - 1), np.int32)

            def next_filter(index: Array, word: Array) -> Array:
                rows = take_rows(by_filter, index)[0]

                def add_position(offset: Array, total: Array) -> Array:
                    letters, entries = take_rows(text, offset, size), take_rows(rows, offset)[0]
                    loss = entries[-1]
                    for base in range(len(entries) - 1):
                        loss = core.where(letters == base, entries[base], loss)
                    return total + loss

                total = core.fori_loop(
                    0, take_rows(trips, index + 1)[0], add_position, core.zeros(size, np.int32)
                )
                return word | core.astype(total < take_rows(limits, index), np.int32) << index

            return put_rows(
                words, stretch * size, core.fori_loop(0, trips[0], next_filter, core.zeros(size, np.int32))
            )

        return core.fori_loop(0, positions // size, next_stretch, core.zeros(positions, np.int32))


@explainable
def scan_motifs(
    seqs: SequenceInput,
    motifs: Any,
    pvalue: float = 1e-4,
    *,
    strand: str = "both",
    pseudocount: float = 0.25,
    background: Any = None,
    strategy: str = "auto",
) -> pd.DataFrame:
    """Every site of every motif, as a table: sequence, motif, start, end, strand, score and pvalue.

    Positions are 0-based and half-open, on the forward strand. Sites may overlap, and never hold an ambiguity
    code. `score` is the log-odds in bits, and `pvalue` the chance that a random site scores as well.

    Args:
        seqs: DNA, or proteins for protein motifs, in any form that `scores` takes.
        motifs: A JASPAR, MEME, TRANSFAC or PFM file, an IUPAC pattern, a table of counts (4 or 20 x width, or
            a DataFrame labelled with the letters), a Biopython motif, or a list or dict of these.
        pvalue: The largest p-value to report. A pattern's matches are reported whatever theirs is.
        strand: "both", "forward" or "reverse". A protein has only the forward one.
        pseudocount: Added to every count.
        background: The letters' frequencies, as a dict or in alphabetical order. They are equal by default.
        strategy: "auto", "conv" or "shift".

    >>> scan_motifs("TATATAT", "TRT")[["start", "strand"]].values.tolist()
    [[0, '+'], [1, '-'], [2, '+'], [3, '-'], [4, '+']]
    """
    signs = {"both": "+-", "forward": "+", "reverse": "-"}.get(strand)
    if signs is None:
        raise ValueError(f"bio.scan_motifs: strand is {strand!r}. Use 'both', 'forward' or 'reverse'.")
    if not isinstance(pvalue, Real) or not 0 < pvalue <= 1:
        raise ValueError(f"bio.scan_motifs: pvalue is {pvalue!r}. Pass a number above 0 and at most 1.")
    if not isinstance(pseudocount, Real) or not 0 <= pseudocount <= MAX_COUNT:
        raise ValueError(f"bio.scan_motifs: pseudocount is {pseudocount!r}. Pass 0 to {MAX_COUNT:g}.")
    found, encoded = as_motifs(motifs), encode(seqs, "bio.scan_motifs")
    if (letters := _letters(found, encoded)) != BASES:
        if strand == "reverse":
            raise ValueError("bio.scan_motifs: proteins have no other strand. Leave out strand='reverse'.")
        signs = "+"
    weighed = [weigh(motif, pvalue, pseudocount, _frequencies(background, letters)) for motif in found]
    filters = [weights if sign == "+" else weights.on_other_strand() for weights in weighed for sign in signs]
    scan = Scan(encoded.spans.codes, filters, letters)
    return _table(encoded, scan, signs, *SCAN.run(scan, strategy))


def _letters(motifs: list[Motif], encoded: Encoded) -> str:
    """The motifs' alphabet, which the sequences must share."""
    letters, *others = {motif.letters for motif in motifs} or {BASES}
    if others:
        raise ValueError("bio.scan_motifs: some motifs are of DNA and some of protein. Scan for them apart.")
    encoded.check_alphabet("dna" if letters == BASES else "protein")
    if letters != BASES and encoded.counts[codes_of("ACGTUN")].sum() == encoded.counts.sum() >= _SURELY_DNA:
        raise ValueError(
            "bio.scan_motifs: the motifs are of protein, but the sequences are DNA. Translate them."
        )
    return letters


def _frequencies(background: Any, letters: str) -> np.ndarray:
    if isinstance(background, Mapping | pd.Series):
        background = [background.get(letter, np.nan) for letter in letters]
    values = np.asarray([1] * len(letters) if background is None else background)
    is_numbers = values.shape == (len(letters),) and values.dtype.kind in "iuf"
    if not is_numbers or not ((values > 0) & (values < np.inf)).all():
        raise ValueError(
            f"bio.scan_motifs: background is {background!r}. Pass {'four' if letters == BASES else 20} "
            f"positive numbers, for {letters}."
        )
    return values / values.sum()


def _table(
    encoded: Encoded, scan: Scan, signs: str, positions: np.ndarray, found: np.ndarray
) -> pd.DataFrame:
    sequences, filters = encoded.spans, scan.filters
    owners = np.searchsorted(sequences.starts, positions, "right") - 1
    starts = positions - sequences.starts[owners]
    ends = starts + np.array([len(weights.losses) for weights in filters], np.int64)[found]
    scores, pvalues = np.zeros((2, len(found)))
    for index, rows in pd.Series(found).groupby(found).indices.items():
        weights = filters[index]
        offsets = np.arange(len(weights.losses))
        sites = translate(sequences.codes[positions[rows, None] + offsets], scan.numbers)
        scores[rows] = weights.scores[offsets, sites].sum(axis=1)
        pvalues[rows] = weights.pvalues[weights.losses[offsets, sites].sum(axis=1)]
    columns = {
        "sequence": encoded.ids[owners],
        "motif": np.array([weights.name for weights in filters], object)[found],
        "start": starts,
        "end": ends,
        "strand": np.array(list(signs), object)[found % len(signs)],
        "score": scores,
        "pvalue": pvalues,
    }
    within_one = ends <= sequences.lengths[owners]
    return pd.DataFrame({name: values[within_one] for name, values in columns.items()})
