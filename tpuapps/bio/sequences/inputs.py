"""Turn whatever a caller passes as sequences into `Sequences`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from tpuapps.bio.sequences.reading import read
from tpuapps.bio.sequences.records import Entry, Record, Sequences, collect

SequenceInput = Any
"""A string, a file, a record, `Sequences`, a `Database`, or a list, Series or dict of strings or records."""


def is_path(value: object) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and ("." in value or "/" in value))


def is_file(value: object) -> bool:
    """Whether this is a path or an open file."""
    return is_path(value) or callable(getattr(value, "read", None))


def is_single(value: object) -> bool:
    """Whether this is one sequence, as opposed to a collection or a file."""
    is_biopython = hasattr(value, "reverse_complement")
    return not is_path(value) and (isinstance(value, str | bytes | Record) or is_biopython)


def as_sequences(value: SequenceInput, where: str) -> Sequences:
    """`where` names the function and its argument, for errors."""
    if isinstance(value, Sequences):
        return value
    if isinstance(getattr(value, "sequences", None), Sequences):
        return value.sequences
    if is_file(value):
        return read(value)
    if is_single(value):
        value = [value]
    if isinstance(value, pd.DataFrame) or not isinstance(value, Iterable):
        raise TypeError(
            f"{where}: got a {type(value).__name__}. Pass a string, a list or Series of strings, "
            "Biopython records, a path or an open file."
        )
    return collect(_entries(value, where))


def _entries(values: Iterable[Any], where: str) -> Iterator[Entry]:
    labelled = isinstance(values, Mapping | pd.Series)
    for label, value in values.items() if labelled else enumerate(values):  # type: ignore[attr-defined]
        name = description = str(label)
        quality = None
        if isinstance(value, Record):
            name, description, letters, quality = value
        elif hasattr(value, "letter_annotations"):
            name, letters = str(value.id), str(value.seq)
            description = name if value.description == "<unknown description>" else value.description
            quality = value.letter_annotations.get("phred_quality")
        elif is_single(value) or isinstance(value, str):
            letters = value.decode("latin-1") if isinstance(value, bytes) else str(value)
        else:
            raise TypeError(f"{where}: record {name!r} is {value!r}, not a sequence. Drop or replace it.")
        if not letters.isascii():
            position = next(index for index, letter in enumerate(letters) if not letter.isascii())
            raise ValueError(f"{where}: record {name!r} has {letters[position]!r} at position {position}.")
        if quality is not None and len(quality) != len(letters):
            raise ValueError(
                f"{where}: record {name!r} has {len(letters)} letters but {len(quality)} qualities."
            )
        phred = None if quality is None else bytes(list(quality))
        yield str(label) if labelled else name, description, letters.encode("ascii"), phred
