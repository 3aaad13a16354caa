"""Sequences end to end, with padding between them, as the masking and the filters read them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from tpuapps.bio.constants import BLOCK
from tpuapps.bio.sequences.alphabets import Spans


class Text:
    """The spans in whole blocks. Each has an empty block on both sides, so no window meets two."""

    def __init__(self, spans: Spans) -> None:
        self.spans = spans
        self.first_blocks = np.concatenate([[0], np.cumsum(1 + -(-spans.lengths // BLOCK))])
        self.blocks = int(self.first_blocks[-1])
        self.starts = (self.first_blocks[:-1] + 1) * BLOCK

    @cached_property
    def _owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.spans)), np.diff(self.first_blocks))

    def owners(self, blocks: Any) -> np.ndarray:
        return self._owners[blocks]

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The span at each position, and the offset in it."""
        owners = self.owners(positions // BLOCK)
        return owners, positions - self.starts[owners]

    def letters(self, first: int, count: int) -> np.ndarray:
        """`count` blocks from `first` on. They may lie beyond either end."""
        chosen = np.arange(max(first, 0), min(first + count, self.blocks))
        owners = self.owners(chosen)
        spans, offsets = self.spans[owners], chosen * BLOCK - self.starts[owners]
        parts = spans.narrowed(np.maximum(offsets, 0), np.minimum(offsets + BLOCK, spans.lengths))
        return np.roll(parts.padded(BLOCK, count), max(-first, 0), axis=0).ravel()

    def spans_in(self, letters: np.ndarray) -> Spans:
        """The same sequences, in a copy of the whole text."""
        return Spans(letters, self.starts, self.spans.lengths)

    def laid_out(self) -> Spans:
        return self.spans_in(self.letters(0, self.blocks + 1))
