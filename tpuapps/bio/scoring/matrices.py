"""Substitution matrices: by name, from an NCBI-format file, or from a labelled table."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.bio.sequences.alphabets import LETTERS
from tpuapps.bio.sequences.textfile import numbered_lines, spaced, text_blocks
from tpuapps.core.optional import require
from tpuapps.storage.text import Source, source_name

MAX_FILE = 1 << 18
_BLAST_NAME = "BLOSUM80 IN HALF BITS"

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
# BLAST's own, in half bits. The file that NCBI distributes under this name is in thirds.
_BLAST_BLOSUM80 = """
   A  R  N  D  C  Q  E  G  H  I  L  K  M  F  P  S  T  W  Y  V  B  J  Z  X  *
A  5 -2 -2 -2 -1 -1 -1  0 -2 -2 -2 -1 -1 -3 -1  1  0 -3 -2  0 -2 -2 -1 -1 -6
R -2  6 -1 -2 -4  1 -1 -3  0 -3 -3  2 -2 -4 -2 -1 -1 -4 -3 -3 -1 -3  0 -1 -6
N -2 -1  6  1 -3  0 -1 -1  0 -4 -4  0 -3 -4 -3  0  0 -4 -3 -4  5 -4  0 -1 -6
D -2 -2  1  6 -4 -1  1 -2 -2 -4 -5 -1 -4 -4 -2 -1 -1 -6 -4 -4  5 -5  1 -1 -6
C -1 -4 -3 -4  9 -4 -5 -4 -4 -2 -2 -4 -2 -3 -4 -2 -1 -3 -3 -1 -4 -2 -4 -1 -6
Q -1  1  0 -1 -4  6  2 -2  1 -3 -3  1  0 -4 -2  0 -1 -3 -2 -3  0 -3  4 -1 -6
E -1 -1 -1  1 -5  2  6 -3  0 -4 -4  1 -2 -4 -2  0 -1 -4 -3 -3  1 -4  5 -1 -6
G  0 -3 -1 -2 -4 -2 -3  6 -3 -5 -4 -2 -4 -4 -3 -1 -2 -4 -4 -4 -1 -5 -3 -1 -6
H -2  0  0 -2 -4  1  0 -3  8 -4 -3 -1 -2 -2 -3 -1 -2 -3  2 -4 -1 -4  0 -1 -6
I -2 -3 -4 -4 -2 -3 -4 -5 -4  5  1 -3  1 -1 -4 -3 -1 -3 -2  3 -4  3 -4 -1 -6
L -2 -3 -4 -5 -2 -3 -4 -4 -3  1  4 -3  2  0 -3 -3 -2 -2 -2  1 -4  3 -3 -1 -6
K -1  2  0 -1 -4  1  1 -2 -1 -3 -3  5 -2 -4 -1 -1 -1 -4 -3 -3 -1 -3  1 -1 -6
M -1 -2 -3 -4 -2  0 -2 -4 -2  1  2 -2  6  0 -3 -2 -1 -2 -2  1 -3  2 -1 -1 -6
F -3 -4 -4 -4 -3 -4 -4 -4 -2 -1  0 -4  0  6 -4 -3 -2  0  3 -1 -4  0 -4 -1 -6
P -1 -2 -3 -2 -4 -2 -2 -3 -3 -4 -3 -1 -3 -4  8 -1 -2 -5 -4 -3 -2 -4 -2 -1 -6
S  1 -1  0 -1 -2  0  0 -1 -1 -3 -3 -1 -2 -3 -1  5  1 -4 -2 -2  0 -3  0 -1 -6
T  0 -1  0 -1 -1 -1 -1 -2 -2 -1 -2 -1 -1 -2 -2  1  5 -4 -2  0 -1 -1 -1 -1 -6
W -3 -4 -4 -6 -3 -3 -4 -4 -3 -3 -2 -4 -2  0 -5 -4 -4 11  2 -3 -5 -3 -3 -1 -6
Y -2 -3 -3 -4 -3 -2 -3 -4  2 -2 -2 -3 -2  3 -4 -2 -2  2  7 -2 -3 -2 -3 -1 -6
V  0 -3 -4 -4 -1 -3 -3 -4 -4  3  1 -3  1 -1 -3 -2  0 -3 -2  4 -4  2 -3 -1 -6
B -2 -1  5  5 -4  0  1 -1 -1 -4 -4 -1 -3 -4 -2  0 -1 -5 -3 -4  5 -4  0 -1 -6
J -2 -3 -4 -5 -2 -3 -4 -5 -4  3  3 -3  2  0 -4 -3 -1 -3 -2  2 -4  3 -3 -1 -6
Z -1  0  0  1 -4  4  5 -3  0 -4 -3  1 -1 -4 -2  0 -1 -3 -3 -3  0 -3  5 -1 -6
X -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -6
* -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6 -6  1
"""

# How many of a million aligned pairs are of each kind, in the blocks that BLOSUM62 was made from: the lower
# triangle, in the matrix's order. From NCBI's toolkit (public domain).
_BLOSUM62_PAIRS = """
21498
2347 17757
1949 1979 14140
2167 1587 3720 21275
1590 394 438 399 11931
1924 2486 1530 1648 309 7329
2988 2693 2210 4916 383 3539 16134
5816 1722 2859 2522 770 1368 1938 37804
1108 1241 1430 954 230 1049 1367 958 9280
3188 1244 994 1235 1096 891 1219 1385 581 18442
4419 2419 1369 1520 1568 1617 2003 2086 987 11382 37141
3347 6234 2440 2445 501 3097 4132 2539 1187 1566 2463 16113
1341 803 529 464 377 740 679 733 383 2508 4929 909 4048
1636 932 750 760 514 543 852 1198 810 3046 5415 949 1190 18278
2157 958 860 1237 361 847 1422 1364 478 1007 1415 1577 408 525 19066
6252 2266 3147 2804 1043 1893 2954 3834 1105 1723 2428 3102 856 1194 1666 12586
3718 1780 2236 1896 930 1380 2049 2186 744 2695 3324 2347 1010 1162 1351 4700 12515
403 266 162 162 145 227 265 407 152 362 732 272 199 849 142 287 286 6470
1300 926 700 598 346 676 870 835 1521 1382 2210 999 571 4239 452 1030 942 887 10246
5068 1581 1201 1316 1361 1166 1699 1822 649 11973 9479 1936 2312 2576 1245 2359 3640 356 1549 19632
"""


@cache
def blosum62_frequencies() -> np.ndarray:
    """The chance of each pair of the twenty amino acids, of which the scores are rounded log-odds."""
    lower = np.zeros((20, 20))
    lower[np.tril_indices(20)] = [*map(float, _BLOSUM62_PAIRS.split())]
    counts = np.maximum(lower, lower.T)
    return counts / counts.sum()


def as_in_blast(matrix: Any) -> Any:
    """The matrix that BLAST means by a name."""
    is_name = isinstance(matrix, str) and matrix.upper() == "BLOSUM80" and not os.path.isfile(matrix)
    return _BLAST_NAME if is_name else matrix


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
    if text := {"BLOSUM62": _BLOSUM62, _BLAST_NAME: _BLAST_BLOSUM80}.get(name):
        return _parse(io.StringIO(text))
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
