"""Seeds, and an index of the places at which each occurs in the targets."""

from __future__ import annotations

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tpuapps.bio.constants import BLOCK
from tpuapps.bio.search.targets import Targets
from tpuapps.bio.sequences.alphabets import CODES, codes_of, translate
from tpuapps.runtime import spans

SLAB = 1 << 22  # letters with one index, so that their text stays in a CPU's cache


class Seed(NamedTuple):
    """Two places share a seed if their letters at the offsets `shape` are in the same `groups`."""

    groups: str
    shape: tuple[int, ...]

    def keys(self, text: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions and keys of a text's seeds, in order of key. A block at each end is left out."""
        kinds, size = translate(text, classes(self.groups)), max(len(text) - 2 * BLOCK, 0)
        keys, lowest = np.zeros(size, np.uint16), np.zeros(size, np.int8)
        for offset in self.shape:
            some = kinds[BLOCK + offset :][:size]
            keys, lowest = keys * len(self.groups.split()) + some.view(np.uint8), np.minimum(lowest, some)
        places = np.arange(BLOCK, BLOCK + size, dtype=np.int32)[lowest == 0]
        keys = keys[lowest == 0]
        order = np.argsort(keys, kind="stable")
        return places[order], keys[order]

    def indexed(self, text: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The arrays of a `Slab`."""
        places, keys = self.keys(text)
        firsts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]][: len(keys)])
        return places, keys[firsts], np.append(firsts, len(keys)).astype(np.int32)


# About one pair of places in 4,300 shares a protein seed, and one in 65,536 a DNA seed.
SEEDS = {
    "protein": Seed("A ST KR EQ DN C G H ILVM FYW P", (0, 1, 3, 4)),
    "dna": Seed("A C G TU", (0, 1, 2, 4, 6, 7, 9, 10)),
}


@cache
def classes(groups: str) -> np.ndarray:
    """The group of each code, or -1."""
    table = np.full(CODES, -1, np.int8)
    for number, letters in enumerate(groups.split()):
        table[codes_of(letters)] = number
    return table


class Slab(NamedTuple):
    """The targets' text from `start` on. The seed `keys[i]` is at `places[bounds[i] : bounds[i + 1]]`."""

    start: int
    text: np.ndarray
    places: np.ndarray
    keys: np.ndarray
    bounds: np.ndarray


def slabs(targets: Targets, size: int = SLAB) -> list[Slab]:
    """Each holds the seeds of `size` letters, and a block more on each side."""
    text, seed = targets.masked.codes, SEEDS[targets.reading.alphabet]

    def slab(part: slice) -> Slab:
        letters = text[part.start : part.stop + 2 * BLOCK]
        return Slab(part.start, letters, *targets.kept(_names(part), partial(seed.indexed, letters)))

    return [slab(part) for part in _parts(targets, size)]


def is_indexed(targets: Targets) -> bool:
    """Whether the slabs of full size are at hand, as in a stored database."""
    return all(targets.has(_names(part)) for part in _parts(targets, SLAB))


def _parts(targets: Targets, size: int) -> list[slice]:
    return spans(max(len(targets.masked.codes) - 2 * BLOCK, 0), size)


def _names(part: slice) -> list[str]:
    return [f"{name}.{part.start}-{part.stop}" for name in ("places", "keys", "bounds")]
