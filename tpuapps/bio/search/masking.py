"""Masking low complexity: windows in which many pairs of words are equal.

In ten residues, twelve equal pairs are the entropy of 1.8 bits at which BLAST runs SEG (Wootton and Federhen
1993) on its targets. In DNA the words are triplets, and the limit is DUST's (Morgulis et al. 2006).
"""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.bio.constants import BLOCK
from tpuapps.bio.search.text import Text
from tpuapps.bio.sequences.alphabets import PAD, Spans, codes_of
from tpuapps.bio.sequences.database import encode
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Strategy, Target, Work, spans


class Rule(NamedTuple):
    """A window of `width` words with `pairs` equal pairs is of low complexity.

    Of its letters, those are masked that lie within `reach` of a common word on both sides. A word is common
    if `copies` others in the windows round it are the same.
    """

    word: int
    width: int
    pairs: int
    copies: int
    reach: int
    unknown: str


RULES = {"protein": Rule(1, 10, 12, 2, 3, "X"), "dna": Rule(3, 32, 63, 3, 3, "N")}
_HALO = 2  # blocks on each side, which hold all that a letter's mask depends on
_BYTES_PER_LETTER = 12


class Masking(NamedTuple):
    text: Text
    rule: Rule


def _example() -> Masking:
    return Masking(
        Text(encode(["MKVLAWHEQQQQPQQQQGFDSTRIC", "HEAGAWGHEE"], "example").spans), RULES["protein"]
    )


MASK: Operation[Masking, np.ndarray] = Operation("bio.search.mask", example=_example)


def masked(sequences: Spans, alphabet: str, strategy: str) -> Spans:
    """The sequences laid out as a `Text`, with X or N where their complexity is low."""
    text = Text(sequences)
    problem = Masking(text, RULES[alphabet])
    return text.spans_in(MASK.run(problem, strategy, stand_in=lambda: text.laid_out().codes))


def _masked(letters: Any, rule: Rule, xp: Any) -> Any:
    """`xp` is NumPy or `core`. What rolls round the ends stays in the halos."""

    def anywhere(flags: Any, shifts: range) -> Any:
        return reduce(xp.logical_or, (xp.roll(flags, shift, 0) for shift in shifts))

    unknown = codes_of(rule.unknown)[0]
    is_unknown = anywhere((letters == PAD) | (letters == unknown), range(0, -rule.word, -1))
    words = letters if rule.word == 1 else xp.astype(letters, np.int16)
    words = reduce(lambda word, place: word * 32 + xp.roll(words, -place, 0), range(1, rule.word), words)
    later = earlier = xp.zeros_like(letters)
    pairs = xp.astype(later, np.uint8 if rule.width <= 23 else np.int16)
    for lag in range(1, rule.width):
        equal = xp.astype((words == xp.roll(words, -lag, 0)) & ~is_unknown, np.uint8)
        later, earlier = later + equal, earlier + xp.roll(equal, lag, 0)
        # The word that is `lag` from a window's end has `later` equals in the window.
        pairs = pairs + xp.roll(later, lag + 1 - rule.width, 0)
    is_covered = anywhere(pairs >= rule.pairs, range(rule.width))
    is_common = anywhere(is_covered & (later + earlier >= rule.copies), range(rule.word))
    is_low = anywhere(is_common, range(rule.reach + 1)) & anywhere(is_common, range(-rule.reach, 1))
    return xp.where(is_low & (letters != PAD), unknown, letters)[_HALO * BLOCK : -_HALO * BLOCK]


@MASK.register
class Shift(Strategy[Masking, np.ndarray]):
    """Compares the text with shifted copies of itself."""

    name = "shift"
    most_blocks = 1 << 17

    def operations(self, problem: Masking) -> float:
        return 12.0 * problem.rule.width * problem.text.blocks * BLOCK

    def work(self, problem: Masking, target: Target) -> Work:
        return Work(shifted=self.operations(problem), transferred=2 * problem.text.blocks * BLOCK)

    def split(self, problem: Masking, budget: Budget) -> list[Piece]:
        text, block_bytes = problem.text, BLOCK * _BYTES_PER_LETTER
        halos = 2 * _HALO * block_bytes
        size = budget.batch(text.blocks + 1, block_bytes, fixed_bytes=halos, at_most=self.most_blocks)
        return [
            Piece(
                [partial(text.letters, blocks.start - _HALO, size + 2 * _HALO)],
                {"rule": problem.rule},
                size * block_bytes + halos,
                slice(blocks.start * BLOCK, blocks.stop * BLOCK),
            )
            for blocks in spans(text.blocks + 1, size)
        ]

    @staticmethod
    def kernel(letters: Any, *, rule: Rule) -> Any:
        return _masked(letters, rule, core)

    def combine(self, problem: Masking, outputs: Outputs) -> np.ndarray:
        letters = np.empty((problem.text.blocks + 1) * BLOCK, np.uint8)
        for piece, output in outputs:
            letters[piece.where] = np.asarray(output)[: piece.where.stop - piece.where.start]
        return letters


@MASK.register
class OnHost(Shift):
    """The same steps by NumPy, which spares a search by native kernels the import of a framework."""

    name = "host"
    most_blocks = 1 << 12

    def work(self, problem: Masking, target: Target) -> Work:
        return Work.arithmetic(2 * self.operations(problem), np.uint8)

    @staticmethod
    def kernel(letters: Any, *, rule: Rule) -> Any:
        return _masked(letters, rule, np)
