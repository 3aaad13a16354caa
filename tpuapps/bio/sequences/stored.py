"""A database on disk: for each of its parts, the records, their codes, and what was derived from them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tpuapps.bio.sequences.alphabets import Encoded, Spans
from tpuapps.bio.sequences.archive import is_archive, open_archive, pack_texts, unpack_texts, write_archive
from tpuapps.bio.sequences.inputs import is_path
from tpuapps.bio.sequences.records import Chunk, Sequences

# Raise it with any change to the letter codes, the masking, the seeds or an index's layout.
FORMAT = 1
_KIND = "sequence database"


@dataclass(frozen=True, eq=False)
class StoredPart:
    """Memory-mapped arrays. Called like any `Part`, it gives its records."""

    records: dict[str, np.ndarray]
    derived: dict[str, np.ndarray]

    def encoded(self, where: str) -> Encoded:
        ids, titles, lengths, letters, codes, counts = (
            self.records[name] for name in ("ids", "titles", "lengths", "letters", "codes", "counts")
        )
        starts, qualities = np.cumsum(lengths) - lengths, self.records.get("qualities")
        sequences = Sequences(unpack_texts(ids), unpack_texts(titles), lengths, starts, letters, qualities)
        return Encoded(sequences, Spans(codes, starts, lengths), counts, where, arrays=dict(self.derived))

    def __call__(self) -> list[Chunk]:
        found = self.encoded("").sequences
        qualities = None if found._qualities is None else found._qualities.tobytes()
        chunk = Chunk(
            found.ids, found.descriptions, found.lengths.tolist(), found._letters.tobytes(), qualities
        )
        return [chunk] if found.ids else []

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may not see the file. It gets the records, which are smaller than the indexes."""
        return partial, (list, self())


def is_stored(value: Any) -> bool:
    """The name counts as well as the content, so that a file with a damaged start is reported as that."""
    return is_path(value) and (os.fspath(value).endswith(".tdb") or is_archive(value))


def write_parts(path: str | os.PathLike[str], parts: Iterable[Encoded]) -> None:
    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for number, part in enumerate(parts):
            found = part.sequences
            records = {
                **{"ids": pack_texts(found.ids), "titles": pack_texts(found.descriptions)},
                **{"lengths": found.lengths, "letters": found._letters, "qualities": found._qualities},
                **{"codes": part.spans.codes, "counts": part.counts},
            }
            for group, named in (("records", records), ("derived", part.arrays | {"longest": part.longest})):
                yield from ((f"{number}/{group}/{name}", x) for name, x in named.items() if x is not None)

    write_archive(path, _KIND, FORMAT, arrays())


def open_parts(path: str | os.PathLike[str]) -> list[StoredPart]:
    parts: dict[str, StoredPart] = defaultdict(lambda: StoredPart({}, {}))
    for label, array in open_archive(path, _KIND, FORMAT).arrays.items():
        number, group, name = label.split("/", 2)
        getattr(parts[number], group)[name] = array
    return list(parts.values())
