"""Motifs as weight matrices: read from JASPAR and PFM files, count tables and IUPAC patterns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.bio.sequences.inputs import is_file
from tpuapps.bio.sequences.textfile import numbered_lines, spaced, text_blocks
from tpuapps.outputs import COMPRESSIONS
from tpuapps.storage.text import Source, source_name

BASES = "ACGT"
MAX_WIDTH = 100
MAX_FILE = 1 << 25
MAX_COUNT = 1e15
MAX_NESTING = 16
_IUPAC = dict(
    zip(
        "ACGTURYSWKMBDHVN",
        ["A", "C", "G", "T", "T", "AG", "CT", "CG", "AT", "GT", "AC", "CGT", "AGT", "ACT", "ACG", "ACGT"],
        strict=True,
    )
)
_ROW_LABEL = re.compile(r"([ACGTUacgtu])\s*(?:[:|\[]|\s)")


@dataclass(frozen=True, eq=False)
class Motif:
    """`counts` is (width, 4) over ACGT. For a pattern it is 1 where a base is allowed, and 0 elsewhere."""

    name: str
    counts: np.ndarray
    is_pattern: bool = False


def as_motifs(value: Any, name: str | None = None, depth: int = 0) -> list[Motif]:
    if depth > MAX_NESTING:
        raise ValueError(
            f"bio.scan_motifs: motifs are nested over {MAX_NESTING} deep. Pass a flat list or dict."
        )
    if is_file(value):
        motifs = list(_read(value))
        return [Motif(name, motifs[0].counts)] if name and len(motifs) == 1 else motifs
    if isinstance(value, str):
        return [_pattern(value, name or value)]
    if hasattr(value, "counts") and hasattr(value, "consensus"):  # a motif of Biopython
        return as_motifs(dict(value.counts), name or getattr(value, "matrix_id", None) or value.name)
    if isinstance(value, Mapping) and _bases_of(value) and all(np.ndim(row) == 1 for row in value.values()):
        return as_motifs(pd.DataFrame({base: list(row) for base, row in value.items()}), name)
    if isinstance(value, Mapping | pd.Series):
        return [motif for key, item in value.items() for motif in as_motifs(item, str(key), depth + 1)]
    if isinstance(value, pd.DataFrame):
        table = value if _bases_of(value.index) else value.T
        if bases := _bases_of(table.index):
            return [_from_counts(name or "motif", table.to_numpy()[[bases.index(base) for base in BASES]])]
        raise ValueError("bio.scan_motifs: a table of counts needs rows or columns labelled A, C, G and T.")
    if isinstance(value, np.ndarray) and value.ndim == 2:
        return [_from_counts(name or "motif", value if len(value) == 4 else value.T)]
    if isinstance(value, list | tuple):
        if len(value) == 4 and all(isinstance(row, list | tuple) for row in value):
            return [_from_counts(name or "motif", value)]
        return [
            Motif(f"motif{position}", motif.counts) if motif.name == "motif" else motif
            for position, item in enumerate(value)
            for motif in as_motifs(item, depth=depth + 1)
        ]
    raise TypeError(
        f"bio.scan_motifs: a motif cannot be a {type(value).__name__}. Pass an IUPAC pattern, the path of a "
        "JASPAR or PFM file, a table of counts, or a list or dict of these."
    )


def _bases_of(labels: Any) -> list[str] | None:
    bases = [str(label).upper().replace("U", "T") for label in labels]
    return bases if sorted(bases) == list(BASES) else None


def _check_width(name: str, width: int) -> None:
    if not 1 <= width <= MAX_WIDTH:
        raise ValueError(f"bio.scan_motifs: motif {name[:30]!r} has {width} positions; use 1 to {MAX_WIDTH}.")


def _pattern(pattern: str, name: str) -> Motif:
    _check_width(name, len(pattern))
    for position, letter in enumerate(pattern):
        if letter.upper() not in _IUPAC:
            raise ValueError(
                f"bio.scan_motifs: pattern {pattern!r} has {letter!r} at position {position}, which is not "
                "an IUPAC nucleotide. For a file, pass a path that holds '.' or '/'."
            )
    allowed = [[base in _IUPAC[letter] for base in BASES] for letter in pattern.upper()]
    return Motif(name, np.array(allowed, float), is_pattern=True)


def _from_counts(name: str, rows: Any) -> Motif:
    widths = [len(row) for row in rows]
    if len(widths) != 4 or len(set(widths)) != 1:
        raise ValueError(
            f"bio.scan_motifs: motif {name!r} needs four rows of one length, for A, C, G and T. "
            f"Its rows have {widths} counts."
        )
    counts = np.array(rows, float).T
    _check_width(name, len(counts))
    if not (((counts >= 0) & (counts <= MAX_COUNT)).all() and counts.sum(axis=1).all()):
        raise ValueError(
            f"bio.scan_motifs: motif {name!r} has a negative or missing count, one above {MAX_COUNT:g}, or "
            "an empty position. Pass counts or frequencies, not log-odds."
        )
    return Motif(name, counts)


def _read(source: Source) -> Iterator[Motif]:
    """JASPAR's formats: an optional '>id name' line, then four rows, with or without labels and brackets."""
    path = source_name(source)
    name, titled = Path(Path(path).stem if Path(path).suffix in COMPRESSIONS else path).stem, False
    rows: dict[str, list[float]] = {}
    number = 0

    def finished() -> Motif:
        try:
            return _from_counts(name, [rows[base] for base in BASES if base in rows])
        except ValueError as error:
            raise ValueError(f"{error} It is in {path}, by line {number}.") from None

    for number, line in numbered_lines(text_blocks(source, MAX_FILE)):
        if not line or line[0] in "#;":
            continue
        if line[0] == ">":
            if rows or titled:
                yield finished()
            name, titled, rows = (line[1:].split() or [name])[0], True, {}
            continue
        if not (line := spaced(line)):
            continue
        label = _ROW_LABEL.match(line)
        base = label[1].upper().replace("U", "T") if label else BASES[len(rows) % 4]
        try:
            counts = [
                float(field) for field in re.sub(r"[\[\]]", " ", line[label.end() if label else 0 :]).split()
            ]
        except ValueError:
            counts = []
        if not counts or base in rows:
            raise ValueError(
                f"bio.scan_motifs: {path}, line {number}: expected a '>' title or one of four "
                f"rows of counts, found {line[:30]!r}."
            )
        rows[base] = counts
    if not (rows or titled):
        raise ValueError(f"bio.scan_motifs: {path} holds no motif. Is it the right file?")
    yield finished()
