"""Reads of known origin."""

import numpy as np
import pandas as pd
from numpy.random import Generator

_COMPLEMENT = str.maketrans("ACGT", "TGCA")
_BASES = np.frombuffer(b"ACGT", np.uint8)


def dna(rng: Generator, length: int) -> str:
    return _BASES[rng.integers(4, size=length)].tobytes().decode()


def with_errors(rng: Generator, text: str, substituted: float, gapped: float = 0.0) -> str:
    """Half of the gaps are insertions, and half deletions, of one letter each."""
    letters = np.frombuffer(text.encode(), np.uint8)
    copies = 1 + (rng.random(len(letters)) < gapped) * rng.choice([-1, 1], len(letters))
    letters = np.repeat(letters, copies)
    wrong = rng.random(len(letters)) < substituted
    wrong[np.cumsum(copies)[copies == 2] - 1] = True
    letters[wrong] = _BASES[(np.searchsorted(_BASES, letters[wrong]) + rng.integers(1, 4, wrong.sum())) % 4]
    return letters.tobytes().decode()


def family(rng: Generator, copies: int, length: int, divergence: float, spacer: int) -> str:
    """Mutated copies of one unit, with `spacer` unrelated letters between them."""
    unit = dna(rng, length)
    body = "".join(with_errors(rng, unit, divergence) + dna(rng, spacer) for _ in range(copies))
    return dna(rng, 500) + body + dna(rng, 500)


def simulate(
    rng: Generator,
    genome: str,
    count: int,
    length: int = 150,
    substituted: float = 0.0,
    gapped: float = 0.0,
    insert: tuple[int, int] | None = None,
) -> pd.DataFrame:
    """Each read's `letters`, `origin`, `stop` and `sense`. With `insert`, mates follow each other."""
    sizes = np.full(count, length) if insert is None else np.maximum(rng.normal(*insert, count), length)
    sizes, is_reverse = sizes.astype(int), rng.random(count) < 0.5
    starts = rng.integers(len(genome) - sizes + 1)
    if insert is not None:
        ends = np.stack([starts, starts + sizes - length], axis=1)
        starts = np.where(is_reverse[:, None], ends[:, ::-1], ends).ravel()
        is_reverse = np.stack([is_reverse, ~is_reverse], axis=1).ravel()
    texts = (genome[start : start + length] for start in starts.tolist())
    reads = [
        with_errors(rng, text[::-1].translate(_COMPLEMENT) if reverse else text, substituted, gapped)
        for text, reverse in zip(texts, is_reverse, strict=True)
    ]
    sense = np.where(is_reverse, "-", "+")
    return pd.DataFrame({"letters": reads, "origin": starts, "stop": starts + length, "sense": sense})


def is_misplaced(table: pd.DataFrame, truth: pd.DataFrame, within: int = 5) -> pd.Series:
    """Mapped, but with neither end where it belongs, once clipped letters are counted."""
    clips = [
        table["cigar"].str.extract(pattern)[0].astype(float).fillna(0) for pattern in (r"^(\d+)S", r"(\d+)S$")
    ]
    off = np.minimum(
        abs(table["start"] - clips[0] - truth["origin"]), abs(table["end"] + clips[1] - truth["stop"])
    )
    return table["mapped"] & ((off > within) | (table["strand"] != truth["sense"]))
