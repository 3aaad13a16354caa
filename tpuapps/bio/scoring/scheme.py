"""A scoring scheme as integers: a table over letter codes, and the two gap costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.bio.scoring.matrices import load_matrix
from tpuapps.bio.sequences.alphabets import (
    BASE_OF_CODE,
    CODES,
    LETTERS,
    NO_BASE,
    NUCLEOTIDES,
    PAD,
    Counted,
    choose_alphabet,
    codes_of,
)

MODES = ("local", "global", "infix", "overlap")
MAX_COST = 1_000_000
_SCALES = (1, 2, 4, 5, 10, 20, 100, 1000)
_STAND_INS = {"protein": {"U": "C", "O": "K", "J": "X"}, "dna": {"U": "T", "T": "U", "X": "N"}}


@dataclass(frozen=True, eq=False)
class Scoring:
    """All costs are the caller's times `scale`. A gap of length L costs gap_open + (L - 1) * gap_extend."""

    alphabet: str
    table: np.ndarray
    gap_open: int
    gap_extend: int
    scale: int = 1

    def unscaled(self, scores: np.ndarray) -> np.ndarray:
        return scores.astype(np.int64, copy=False) if self.scale == 1 else scores / self.scale

    @property
    def slack(self) -> int:
        """Room for the few costs that one step of the recurrence takes from a score."""
        return 4 * (max(self.gap_open, self.gap_extend) + int(np.abs(self.table).max()))

    def narrowest_dtype(self, mode: str, rows: int, columns: int, ceiling: int) -> np.dtype:
        """The smallest integer type that no cell of a rows x columns problem can overflow.

        `ceiling` bounds the score from above. Types are chosen from bounds before the run, so nothing
        saturates.
        """
        # The cheapest way to any cell is no worse than one gap along each axis.
        depth = 0 if mode == "local" else 2 * self.gap_open + (rows + columns) * self.gap_extend
        reach = max(ceiling, depth + self.slack) + self.slack
        return np.dtype(next(kind for kind in (np.int16, np.int32, np.int64) if reach < np.iinfo(kind).max))


def identity_table(alphabet: str, match: float, mismatch: float) -> np.ndarray:
    """In DNA, U is T and ambiguity codes never match, not even themselves."""
    if alphabet == "dna":
        same = (BASE_OF_CODE[:, None] == BASE_OF_CODE) & (BASE_OF_CODE != NO_BASE)
    else:
        same = np.eye(CODES, dtype=bool)
    table = np.where(same, match, mismatch)
    table[PAD] = table[:, PAD] = 0
    return table


def resolve_scoring(
    operation: str,
    inputs: Sequence[Counted],
    *,
    alphabet: str = "auto",
    matrix: Any = None,
    match: float | None = None,
    mismatch: float | None = None,
    gap_open: float | None = None,
    gap_extend: float | None = None,
) -> Scoring:
    """Settle the alphabet and the defaults, and check every letter of the inputs against them."""
    _check_costs(operation, match=match, mismatch=mismatch, gap_open=gap_open, gap_extend=gap_extend)
    by_identity = match is not None or mismatch is not None
    if by_identity and matrix is not None:
        raise ValueError(f"{operation}: pass either matrix, or match and mismatch, not both.")
    frame = None if matrix is None else load_matrix(matrix)
    if alphabet == "auto" and frame is not None:
        alphabet = "dna" if set("ACG") <= set(frame.index) <= set(NUCLEOTIDES + "*") else "protein"
    alphabet = choose_alphabet("dna" if alphabet == "auto" and by_identity else alphabet, inputs, operation)
    if frame is None and alphabet == "protein" and not by_identity:
        matrix = "BLOSUM62"
        frame = load_matrix(matrix)

    if frame is None:
        table = identity_table(alphabet, 2 if match is None else match, -3 if mismatch is None else mismatch)
        for encoded in inputs:
            if alphabet == "dna":
                encoded.check_letters(
                    NUCLEOTIDES, "an IUPAC nucleotide (for proteins, pass alphabet='protein')"
                )
            encoded.check_alphabet(alphabet)
    else:
        table, letters = _table_over_codes(frame, alphabet)
        for encoded in inputs:
            encoded.check_letters(letters, f"in {matrix if isinstance(matrix, str) else 'the matrix'}")

    default_open, default_extend = (7, 2) if alphabet == "dna" else (12, 1)
    gaps = [
        default_open if gap_open is None else gap_open,
        default_extend if gap_extend is None else gap_extend,
    ]
    costs = np.append(table, gaps).astype(float)
    scale = _common_scale(costs, operation)
    whole = np.rint(costs * scale).astype(np.int32)
    return Scoring(alphabet, whole[:-2].reshape(CODES, CODES), int(whole[-2]), int(whole[-1]), scale)


def _check_costs(operation: str, **costs: float | None) -> None:
    for name, cost in costs.items():
        if cost is None:
            continue
        if not isinstance(cost, Real) or isinstance(cost, bool):
            raise TypeError(f"{operation}: {name} is {cost!r}. Pass a number.")
        if not math.isfinite(cost):
            raise ValueError(f"{operation}: {name} is {cost}. Pass a finite number.")
        if name.startswith("gap") and cost < 0:
            raise ValueError(f"{operation}: {name} is {cost}. Gap costs are subtracted, so pass {-cost}.")
    match, mismatch = costs["match"], costs["mismatch"]
    if mismatch is not None and mismatch > (2 if match is None else match):
        raise ValueError(
            f"{operation}: mismatch is {mismatch}, above the score of a match. It is added, so pass "
            f"{-mismatch}."
        )


def _table_over_codes(frame: pd.DataFrame, alphabet: str) -> tuple[np.ndarray, str]:
    """The matrix indexed by codes, and the letters that it can score."""
    own = list(frame.index)
    row_of = {letter: own.index(other) for letter, other in _STAND_INS[alphabet].items() if other in own}
    row_of |= {letter: row for row, letter in enumerate(own)}
    values = frame.to_numpy()
    table = np.full((CODES, CODES), values.min())  # ambiguity codes that a DNA matrix lacks never match
    codes, rows = codes_of("".join(row_of)), list(row_of.values())
    table[np.ix_(codes, codes)] = values[np.ix_(rows, rows)]
    table[PAD] = table[:, PAD] = 0
    letters = set(row_of) | set(NUCLEOTIDES if alphabet == "dna" else "")
    return table, "".join(letter for letter in LETTERS if letter in letters)


def _common_scale(costs: np.ndarray, operation: str) -> int:
    for scale in _SCALES:
        # The tolerance admits tenths that were stored as float32.
        inexact = ~np.isclose(costs * scale, np.rint(costs * scale), rtol=2e-7, atol=0)
        if not inexact.any():
            break
    else:
        raise ValueError(f"{operation}: the cost {costs[inexact][0]} has more than three decimals. Round it.")
    if np.abs(costs).max() * scale > MAX_COST:
        raise ValueError(
            f"{operation}: the cost {np.abs(costs).max():g} is past the limit of {MAX_COST / scale:g}. "
            "Scale the costs down."
        )
    return scale
