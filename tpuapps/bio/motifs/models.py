"""Motifs from whatever a caller passes: files, tables of counts and IUPAC patterns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.bio.motifs.counts import (
    AMINO_ACIDS,
    BASES,
    Motif,
    check_width,
    from_rows,
    has_even_sums,
    order_of,
)
from tpuapps.bio.motifs.files import read_motifs
from tpuapps.bio.sequences.inputs import is_file

MAX_NESTING = 16
_IUPAC = dict(
    zip(
        "ACGTURYSWKMBDHVN",
        ["A", "C", "G", "T", "T", "AG", "CT", "CG", "AT", "GT", "AC", "CGT", "AGT", "ACT", "ACG", "ACGT"],
        strict=True,
    )
)


def as_motifs(value: Any, name: str | None = None, depth: int = 0) -> list[Motif]:
    if depth > MAX_NESTING:
        raise ValueError(
            f"bio.scan_motifs: motifs are nested over {MAX_NESTING} deep. Pass a flat list or dict."
        )
    if is_file(value):
        motifs = read_motifs(value)
        return [replace(motifs[0], name=name)] if name and len(motifs) == 1 else motifs
    if isinstance(value, str):
        return [_pattern(value, name or value)]
    if hasattr(value, "counts") and hasattr(value, "consensus"):  # a motif of Biopython
        return as_motifs(dict(value.counts), name or getattr(value, "matrix_id", None) or value.name)
    if isinstance(value, Mapping) and order_of(value) and all(np.ndim(row) == 1 for row in value.values()):
        return as_motifs(pd.DataFrame({base: list(row) for base, row in value.items()}), name)
    if isinstance(value, Mapping | pd.Series):
        return [motif for key, item in value.items() for motif in as_motifs(item, str(key), depth + 1)]
    if isinstance(value, pd.DataFrame):
        table = value if order_of(value.index) else value.T
        if order := order_of(table.index):
            return [from_rows(name or "motif", table.to_numpy()[order])]
        raise ValueError(
            "bio.scan_motifs: a table of counts needs rows or columns labelled A, C, G and T, or with the 20 "
            "amino acids."
        )
    if isinstance(value, np.ndarray) and value.ndim == 2:
        return [_from_table(name or "motif", value)]
    if isinstance(value, list | tuple):
        if value and all(isinstance(row, list | tuple) and row and isinstance(row[0], Real) for row in value):
            return [_from_table(name or "motif", value)]
        return [
            replace(motif, name=f"motif{position}") if motif.name == "motif" else motif
            for position, item in enumerate(value)
            for motif in as_motifs(item, depth=depth + 1)
        ]
    raise TypeError(
        f"bio.scan_motifs: a motif cannot be a {type(value).__name__}. Pass an IUPAC pattern, the path of a "
        "motif file, a table of counts, or a list or dict of these."
    )


def _pattern(pattern: str, name: str) -> Motif:
    check_width(name, len(pattern))
    for position, letter in enumerate(pattern):
        if letter.upper() not in _IUPAC:
            raise ValueError(
                f"bio.scan_motifs: pattern {pattern!r} has {letter!r} at position {position}, which is not "
                "an IUPAC nucleotide. For a file, pass a path that holds '.' or '/'."
            )
    allowed = [[base in _IUPAC[letter] for base in BASES] for letter in pattern.upper()]
    return Motif(name, np.array(allowed, float), is_pattern=True)


def _from_table(name: str, table: Any) -> Motif:
    """Unlabelled counts have a row for each letter, or failing that a column, in alphabetical order."""
    if len({len(row) for row in table}) > 1:
        return from_rows(name, table)
    counts = np.array(table, float)
    if counts.shape == (4, 4) and has_even_sums(counts) and not has_even_sums(counts.T):
        raise ValueError(
            f"bio.scan_motifs: motif {name!r} needs a row for each base, but its rows add up as positions "
            "do. Transpose it, or pass a DataFrame that is labelled with the bases."
        )
    by_letter = len(counts) == 4 or (len(counts) == len(AMINO_ACIDS) and counts.shape[1] != 4)
    return from_rows(name, counts if by_letter else counts.T)
