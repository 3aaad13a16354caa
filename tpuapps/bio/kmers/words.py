"""K-mers as integers. The same arithmetic serves NumPy arrays and traced ones."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tpuapps.bio.sequences.alphabets import BASE_OF_CODE, CODES, NO_BASE, PAD, Spans, codes_of, translate

# A symbol is a letter's number in its low bits, with these flags.
_SKIPPED, _FIRST = 64, 128
_DNA_SYMBOLS = np.where(BASE_OF_CODE == NO_BASE, _SKIPPED, BASE_OF_CODE).astype(np.uint8)
_PROTEIN_SYMBOLS = (np.arange(CODES) - 1).astype(np.uint8)
_PROTEIN_SYMBOLS[[PAD, *codes_of("X*")]] = _SKIPPED


@dataclass(frozen=True)
class KmerEncoding:
    """How k-mers become words. Words compare as their letters do."""

    k: int
    alphabet: str
    canonical: bool = False
    word_bits: int = 62

    @property
    def bits(self) -> int:
        return 2 if self.alphabet == "dna" else 5

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int32 if min(self.k * self.bits, self.word_bits) <= 30 else np.int64)

    @property
    def parts(self) -> list[tuple[int, int]]:
        """The first letter and the number of letters in each word."""
        most = self.word_bits // self.bits
        return [(first, min(most, self.k - first)) for first in range(0, self.k, most)]

    def symbols(self, sequences: Spans, positions: slice, size: int) -> np.ndarray:
        """Symbols for `size` k-mers from the first of `positions`, in sequences that lie end to end."""
        result = np.full(size + self.k - 1, _SKIPPED, np.uint8)
        codes = sequences.codes[positions.start : positions.stop + self.k - 1]
        result[: len(codes)] = translate(codes, _DNA_SYMBOLS if self.alphabet == "dna" else _PROTEIN_SYMBOLS)
        first, last = np.searchsorted(sequences.starts, [positions.start, positions.start + len(codes)])
        result[sequences.starts[first:last] - positions.start] |= _FIRST
        return result

    def words(self, symbols: Any, module: Any) -> tuple[list[Any], Any]:
        """Each k-mer's words, and whether it lies in one sequence and holds no skipped letter.

        `module` is NumPy or `tpuapps.core`.
        """
        count = len(symbols) - self.k + 1
        letters = (symbols & 31).astype(self.dtype)
        forward = _over_windows(letters, lambda head, tail, _, size: head << self.bits * size | tail)
        words = [forward(size)[first : first + count] for first, size in self.parts]
        if self.canonical:
            backward = _over_windows(3 - letters, lambda head, tail, size, _: tail << self.bits * size | head)
            others = [backward(size)[self.k - first - size :][:count] for first, size in self.parts]
            is_smaller = others[-1] < words[-1]
            for word, other in zip(words[-2::-1], others[-2::-1], strict=True):
                is_smaller = (other < word) | ((other == word) & is_smaller)
            words = [module.where(is_smaller, other, word) for word, other in zip(words, others, strict=True)]
        flags = symbols[:count] & _SKIPPED
        if self.k > 1:
            flags = flags | _over_windows(symbols[1:], lambda head, tail, *_: head | tail)(self.k - 1)
        return words, flags < _SKIPPED

    def decode(self, words: list[np.ndarray]) -> np.ndarray:
        """The k-mers as strings."""
        names = np.frombuffer(b"ACGT" if self.alphabet == "dna" else bytes(range(65, 97)), np.uint8)
        numbers = np.empty((self.k, len(words[0])), np.uint8)
        for word, (first, size) in zip(words, self.parts, strict=True):
            for offset in range(size):
                numbers[first + offset] = word >> self.bits * (size - 1 - offset) & len(names) - 1
        lines = np.full((len(words[0]), self.k + 1), ord(" "), np.uint8)
        lines[:, :-1] = translate(numbers, names).T
        return np.array(lines.tobytes().decode().split(), object)


def _over_windows(values: Any, join: Any) -> Any:
    """A function from a width to the joined values of all windows that wide, built by halves."""
    return partial(_joined, {1: values}, join)


def _joined(known: dict[int, Any], join: Any, width: int) -> Any:
    # A cached closure that calls itself would keep its arrays until the garbage collector runs.
    if width not in known:
        head, tail = width // 2, width - width // 2
        known[width] = join(_joined(known, join, head)[:-tail], _joined(known, join, tail)[head:], head, tail)
    return known[width]
