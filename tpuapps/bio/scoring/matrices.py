"""Substitution matrices: by name, from an NCBI-format file, or from a labelled table."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.bio.sequences.alphabets import LETTERS
from tpuapps.bio.sequences.textfile import numbered_lines, spaced, text_blocks
from tpuapps.core.optional import require
from tpuapps.storage.text import Source, source_name

MAX_FILE = 1 << 18

# Henikoff and Henikoff 1992, as NCBI distributes it (public domain). The default must need no other package.
_BLOSUM62 = """
   A  R  N  D  C  Q  E  G  H  I  L  K  M  F  P  S  T  W  Y  V  B  Z  X  *
A  4 -1 -2 -2  0 -1 -1  0 -2 -1 -1 -1 -1 -2 -1  1  0 -3 -2  0 -2 -1  0 -4
R -1  5  0 -2 -3  1  0 -2  0 -3 -2  2 -1 -3 -2 -1 -1 -3 -2 -3 -1  0 -1 -4
N -2  0  6  1 -3  0  0  0  1 -3 -3  0 -2 -3 -2  1  0 -4 -2 -3  3  0 -1 -4
D -2 -2  1  6 -3  0  2 -1 -1 -3 -4 -1 -3 -3 -1  0 -1 -4 -3 -3  4  1 -1 -4
C  0 -3 -3 -3  9 -3 -4 -3 -3 -1 -1 -3 -1 -2 -3 -1 -1 -2 -2 -1 -3 -3 -2 -4
Q -1  1  0  0 -3  5  2 -2  0 -3 -2  1  0 -3 -1  0 -1 -2 -1 -2  0  3 -1 -4
E -1  0  0  2 -4  2  5 -2  0 -3 -3  1 -2 -3 -1  0 -1 -3 -2 -2  1  4 -1 -4
G  0 -2  0 -1 -3 -2 -2  6 -2 -4 -4 -2 -3 -3 -2  0 -2 -2 -3 -3 -1 -2 -1 -4
H -2  0  1 -1 -3  0  0 -2  8 -3 -3 -1 -2 -1 -2 -1 -2 -2  2 -3  0  0 -1 -4
I -1 -3 -3 -3 -1 -3 -3 -4 -3  4  2 -3  1  0 -3 -2 -1 -3 -1  3 -3 -3 -1 -4
L -1 -2 -3 -4 -1 -2 -3 -4 -3  2  4 -2  2  0 -3 -2 -1 -2 -1  1 -4 -3 -1 -4
K -1  2  0 -1 -3  1  1 -2 -1 -3 -2  5 -1 -3 -1  0 -1 -3 -2 -2  0  1 -1 -4
M -1 -1 -2 -3 -1  0 -2 -3 -2  1  2 -1  5  0 -2 -1 -1 -1 -1  1 -3 -1 -1 -4
F -2 -3 -3 -3 -2 -3 -3 -3 -1  0  0 -3  0  6 -4 -2 -2  1  3 -1 -3 -3 -1 -4
P -1 -2 -2 -1 -3 -1 -1 -2 -2 -3 -3 -1 -2 -4  7 -1 -1 -4 -3 -2 -2 -1 -2 -4
S  1 -1  1  0 -1  0  0  0 -1 -2 -2  0 -1 -2 -1  4  1 -3 -2 -2  0  0  0 -4
T  0 -1  0 -1 -1 -1 -1 -2 -2 -1 -1 -1 -1 -2 -1  1  5 -2 -2  0 -1 -1  0 -4
W -3 -3 -4 -4 -2 -2 -3 -2 -2 -3 -2 -3 -1  1 -4 -3 -2 11  2 -3 -4 -3 -2 -4
Y -2 -2 -2 -3 -2 -1 -2 -3  2 -1 -1 -2 -1  3 -3 -2 -2  2  7 -1 -3 -2 -1 -4
V  0 -3 -3 -3 -1 -2 -2 -3 -3  3  1 -2  1 -1 -2 -2  0 -3 -1  4 -3 -2 -1 -4
B -2 -1  3  4 -3  0  1 -1  0 -3 -4  0 -3 -3 -2  0 -1 -4 -3 -3  4  1 -1 -4
Z -1  0  0  1 -3  3  4 -2  0 -3 -3  1 -1 -3 -1  0 -1 -3 -2 -2  1  4 -1 -4
X  0 -1 -1 -1 -2 -1 -1 -1 -1 -1 -1 -1 -1 -1 -2  0  0 -2 -1 -1 -1 -1 -1 -4
* -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4 -4  1
"""


def load_matrix(matrix: Any) -> pd.DataFrame:
    """A square table of float scores. Rows are the query's letters and columns the target's, in one order."""
    if isinstance(matrix, pd.DataFrame):
        return _checked(matrix, "The matrix")
    if hasattr(matrix, "alphabet"):  # a matrix of Biopython or of scoring-matrices
        letters = list(matrix.alphabet)
        values = [[matrix[row, column] for column in letters] for row in letters]
        return _checked(pd.DataFrame(values, letters, letters), "The matrix")
    if hasattr(matrix, "read"):
        return _parse(matrix)
    if not isinstance(matrix, str | os.PathLike):
        raise TypeError(
            f"matrix is a {type(matrix).__name__}. Pass a name such as 'BLOSUM62', the path of an "
            "NCBI-format file, or a DataFrame labelled with letters."
        )
    if os.path.isfile(os.path.expanduser(matrix)):
        return _parse(matrix)
    if (named := _named(os.fspath(matrix).upper())) is None:
        raise ValueError(
            f"matrix {os.fspath(matrix)!r} is neither a file nor a known name. Names include BLOSUM45, "
            "BLOSUM50, BLOSUM62, BLOSUM80, BLOSUM90, PAM30, PAM70, PAM250 and NUC.4.4."
        )
    return named


@lru_cache(maxsize=16)
def _named(name: str) -> pd.DataFrame | None:
    if name == "BLOSUM62":
        return _parse(io.StringIO(_BLOSUM62))
    library = require("scoring_matrices", f"The matrix {name!r}").ScoringMatrix
    return load_matrix(library.from_name(name)) if name in library.BUILTIN_MATRICES else None


def _parse(source: Source) -> pd.DataFrame:
    file = source_name(source)
    columns: list[str] = []
    rows: dict[str, list[float]] = {}
    for number, line in numbered_lines(text_blocks(source, MAX_FILE)):
        fields = spaced(line.split("#")[0]).split()
        if not fields:
            continue
        if not columns:
            if any(len(field) > 1 for field in fields):
                raise ValueError(
                    f"Matrix {file}, line {number}: expected a row of single letters, found {line[:30]!r}. "
                    "Start comments with '#', and separate the columns with spaces, tabs or commas."
                )
            columns = fields
            continue
        if len(fields) == len(columns) > len(rows) and _are_numbers(fields):
            fields.insert(0, columns[len(rows)])  # rows without labels follow the columns' order
        if len(fields) != len(columns) + 1 or not _are_numbers(fields[1:]) or fields[0] in rows:
            raise ValueError(
                f"Matrix {file}, line {number}: expected a new letter and {len(columns)} scores, "
                f"found {line[:30]!r}."
            )
        rows[fields[0]] = [float(field) for field in fields[1:]]
    if not rows:
        raise ValueError(f"Matrix {file} holds no scores. It needs a row of letters, then a row for each.")
    return _checked(pd.DataFrame(list(rows.values()), list(rows), columns), f"Matrix {file}")


def _are_numbers(fields: Iterable[str]) -> bool:
    try:
        for field in fields:
            float(field)
    except ValueError:
        return False
    return True


def _checked(table: pd.DataFrame, name: str) -> pd.DataFrame:
    table = table.rename(index=lambda label: str(label).upper(), columns=lambda label: str(label).upper())
    rows, columns = list(table.index), list(table.columns)
    known = [letter for letter in rows if letter in set(LETTERS[1:])]
    if not known or sorted(rows) != sorted(columns) or len(set(rows)) != len(rows):
        raise ValueError(
            f"{name} needs the same letters, each once, on its rows and columns. "
            f"It has rows {' '.join(rows)!r} and columns {' '.join(columns)!r}."
        )
    table = table.loc[known, known].apply(pd.to_numeric, errors="coerce").astype(float)
    if len(bad := np.argwhere(~np.isfinite(table.to_numpy()))):
        raise ValueError(f"{name} has no finite score for {known[bad[0, 0]]} against {known[bad[0, 1]]}.")
    return table
