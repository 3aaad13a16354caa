"""Generated proteins with relatives among them, and a plain Smith-Waterman score to check others by."""

import functools

import numpy as np

from tpuapps.core.optional import require

LETTERS = "ARNDCQEGHILKMFPSTWYV"
GAP_OPEN, GAP_EXTEND = 12, 1
# Roughly how often each residue occurs in natural proteins, in thousandths.
_COUNTS = np.array([78, 51, 45, 54, 19, 43, 63, 74, 22, 51, 90, 57, 22, 39, 52, 71, 58, 13, 32, 66])


@functools.cache
def _blosum62() -> tuple[str, np.ndarray]:
    matrix = require("scoring_matrices").ScoringMatrix.from_name("BLOSUM62")
    return matrix.alphabet, np.array(matrix, np.int64)


def _spelled(codes: np.ndarray) -> str:
    return "".join(np.array(list(LETTERS))[codes])


def random_protein(random: np.random.Generator, length: int) -> str:
    return _spelled(random.choice(len(LETTERS), length, p=_COUNTS / _COUNTS.sum()))


def relative(random: np.random.Generator, protein: str) -> str:
    """A copy with 10% to 70% of its residues drawn anew, as BLOSUM62 finds likely, and a few short gaps."""
    alphabet, scores = _blosum62()
    order = [alphabet.index(letter) for letter in LETTERS]
    odds = np.cumsum(_COUNTS * 2 ** (scores[np.ix_(order, order)] / 2), axis=1)
    codes, distance = np.array([LETTERS.index(letter) for letter in protein]), random.uniform(0.1, 0.7)
    drawn = (odds[codes] < random.random((len(codes), 1)) * odds[codes, -1:]).sum(axis=1)
    copy = _spelled(np.where(random.random(len(codes)) < distance, drawn, codes))
    for place in random.integers(len(copy), size=random.poisson(distance * len(copy) / 40)):
        inserted, deleted = random.permutation([0, random.geometric(0.3)])
        copy = copy[:place] + random_protein(random, inserted) + copy[place + deleted :]
    return copy


def proteome(random: np.random.Generator, count: int) -> tuple[list[str], list[str], np.ndarray]:
    """Proteins of a bacterium's lengths, in families. Gives them, the ancestors, and each one's family."""
    lengths = np.clip(random.lognormal(5.6, 0.6, count // 2), 50, 3000).astype(int)
    ancestors = [random_protein(random, length) for length in lengths]
    families = random.integers(len(ancestors), size=count)
    return [relative(random, ancestors[family]) for family in families], ancestors, families


def local_score(first: str, second: str) -> int:
    """Gotoh's recurrence, a row at a time. The best gap along a row is a running maximum."""
    alphabet, scores = _blosum62()
    short, long = sorted(([alphabet.index(letter) for letter in text] for text in (first, second)), key=len)
    profile, ramp = scores[:, long], GAP_EXTEND * np.arange(len(long) + 1)
    row, down, best = np.zeros_like(ramp), np.zeros_like(ramp), 0
    for letter in short:
        down = np.maximum(down - GAP_EXTEND, row - GAP_OPEN)
        row[1:] = np.maximum(np.maximum(row[:-1] + profile[letter], down[1:]), 0)
        row[1:] = np.maximum(row[1:], np.maximum.accumulate(row + ramp)[:-1] - ramp[:-1] - GAP_OPEN)
        best = max(best, int(row.max()))
    return best
