"""Rows that come in groups of uneven size, as the seeds of a read or the runs of an alignment do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np

from tpuapps.bio.sequences.alphabets import Spans

Table = TypeVar("Table", bound="Columns")


@dataclass(frozen=True, eq=False)
class Columns:
    """A table whose fields are arrays or `Spans` of one length."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self: Table, rows: Any) -> Table:
        rows = np.flatnonzero(rows) if getattr(rows, "dtype", None) == np.bool_ else rows
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def joined(cls: type[Table], parts: Sequence[Table]) -> Table:
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*((Spans.joined if isinstance(x[0], Spans) else np.concatenate)(x) for x in columns))


def ranges(starts: np.ndarray | int, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` numbers from `starts[i]` on, for each i.

    >>> ranges(np.array([5, 0]), np.array([2, 3])).tolist()
    [5, 6, 0, 1, 2]
    """
    return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())


def owners(counts: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(counts)), counts)


def changes(*labels: np.ndarray) -> np.ndarray:
    """Whether each row starts a run of equal labels."""
    is_first = np.ones(len(labels[0]), bool)
    is_first[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in labels])
    return is_first


def leaders(is_first: np.ndarray) -> np.ndarray:
    """The first row of each row's run."""
    return np.maximum.accumulate(np.arange(len(is_first)) * is_first)


def ranks(*labels: np.ndarray) -> np.ndarray:
    """Each row's place in its run of equal labels."""
    return np.arange(len(labels[0])) - leaders(changes(*labels))


def end_to_end(values: np.ndarray, counts: np.ndarray) -> Spans:
    return Spans(values, np.cumsum(counts) - counts, counts)


def flattened(spans: Spans) -> np.ndarray:
    return spans.codes[ranges(spans.starts, spans.lengths)]
