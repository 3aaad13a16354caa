"""Sequences as a search reads them: translated if need be, masked, and with room for an index."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tpuapps.bio.search.masking import masked
from tpuapps.bio.search.text import Text
from tpuapps.bio.sequences.alphabets import Encoded, Spans
from tpuapps.bio.sequences.translation import six_frames
from tpuapps.runtime import Residents
from tpuapps.runtime.planning.plans import current_explanation


class Reading(NamedTuple):
    """How one side is read. `alphabet` is the alignment's, and DNA with a `genetic_code` is translated."""

    alphabet: str
    mask: bool
    genetic_code: int | None = None

    @staticmethod
    def of_targets(alphabet: str, mask: bool, genetic_code: int | None = None) -> Reading:
        """Between two DNAs, only the query is masked."""
        return Reading(alphabet, mask and alphabet == "protein", genetic_code)

    def letters(self, sequences: Spans) -> Spans:
        if self.genetic_code is None:
            return sequences.without_stops()
        return six_frames(sequences, self.genetic_code)

    def text(self, letters: Spans, strategy: str) -> Spans:
        return masked(letters, self.alphabet, strategy) if self.mask else Text(letters).laid_out()


@dataclass(frozen=True, eq=False)
class Targets:
    """What is derived from `letters` is kept in `arrays` on the host, and in `residents` on devices."""

    letters: Spans
    reading: Reading
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    residents: Residents = field(default_factory=Residents)
    strategy: str = "auto"

    @staticmethod
    def of(encoded: Encoded, reading: Reading, strategy: str = "auto") -> Targets:
        # Under `explain` the masks are made up, and must not be found by a later search.
        arrays = encoded.arrays if current_explanation() is None else dict(encoded.arrays)
        return Targets(reading.letters(encoded.spans), reading, arrays, encoded.residents, strategy)

    def __len__(self) -> int:
        return len(self.letters)

    def _labels(self, names: Sequence[str]) -> list[str]:
        return [".".join(map(str, ("search", *self.reading, name))) for name in names]

    def has(self, names: Sequence[str]) -> bool:
        return all(label in self.arrays for label in self._labels(names))

    def kept(self, names: Sequence[str], make: Callable[[], Sequence[np.ndarray]]) -> list[np.ndarray]:
        labels = self._labels(names)
        if not self.has(names):
            self.arrays.update(dict(zip(labels, make(), strict=True)))
        return [self.arrays[label] for label in labels]

    @cached_property
    def masked(self) -> Spans:
        """Laid out as a `Text`."""
        (letters,) = self.kept(["text"], lambda: [self.reading.text(self.letters, self.strategy).codes])
        return Text(self.letters).spans_in(letters)
