"""Encoding a function's sequences: whole, or a part at a time where a file is large."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tpuapps.bio.sequences import partitions
from tpuapps.bio.sequences.alphabets import Counted, Encoded, Spans, count_codes, likely_alphabet, spans_of
from tpuapps.bio.sequences.inputs import SequenceInput, as_sequences, is_file, is_path
from tpuapps.bio.sequences.partitions import Part
from tpuapps.bio.sequences.reading import read_chunks
from tpuapps.bio.sequences.records import Chunk, Sequences, join_chunks
from tpuapps.bio.sequences.stored import StoredPart, is_stored, open_parts, write_parts
from tpuapps.runtime import Residents, settings, spans
from tpuapps.runtime.executors.partitions import map_partitions, partition_workers

# Enough that the last task leaves the other workers idle only briefly.
_TASKS_PER_WORKER = 8
_LEAST_TASK_BYTES = 1 << 20
# Ctrl-C is noticed, and progress shown, between tasks.
_LEAST_TASK_CELLS, _MOST_TASK_CELLS = 1e8, 1e11


class Summary(NamedTuple):
    """What must be known of every part before any is scored. `stops` counts the records that end in `*`."""

    counts: np.ndarray
    records: int
    stops: int
    longest: np.ndarray

    @staticmethod
    def of(part: Encoded) -> Summary:
        return Summary(part.counts, len(part), part.spans.total - part.letters_without_stops, part.longest)


def _summarize(chunks: Iterable[Chunk]) -> Summary:
    return Summary.of(encode(join_chunks(chunks), ""))


def encode_part(part: Part, residents: Residents | None = None) -> Encoded:
    """A stored part comes with what was derived from it."""
    encoded = part.encoded("") if isinstance(part, StoredPart) else encode(join_chunks(part()), "")
    return replace(encoded, residents=residents or Residents())


def _summarize_part(part: Part) -> Summary:
    return _summarize(part())


class Shard(NamedTuple):
    """One task's work: some of the queries, and the part that holds these of the targets."""

    rows: slice
    columns: slice
    part: Part
    residents: Residents | None


@dataclass(frozen=True, eq=False)
class Partitioned(Counted):
    """Sequences that stay on disk, with what a first reading found in each part.

    Only a `Database` has `residents`, one for each part. A file that is searched once leaves nothing behind.
    """

    parts: Sequence[Part]
    summaries: Sequence[Summary]
    where: str
    residents: Sequence[Residents] = ()

    def __len__(self) -> int:
        return sum(summary.records for summary in self.summaries)

    @cached_property
    def counts(self) -> np.ndarray:  # type: ignore[override]
        return np.sum([summary.counts for summary in self.summaries], axis=0)

    @property
    def longest(self) -> np.ndarray:
        return np.max([summary.longest for summary in self.summaries], axis=0)

    @property
    def letters_without_stops(self) -> int:
        return int(self.counts.sum()) - sum(summary.stops for summary in self.summaries)

    def check_letters(self, allowed: str, outside: str) -> None:
        refused = self.refused_codes(allowed)
        for part, summary in zip(self.parts, self.summaries, strict=True):
            if summary.counts[refused].any():
                encode(join_chunks(part()), self.where).check_letters(allowed, outside)

    def shards(self, queries: Spans | None) -> Iterator[Shard]:
        """Every part with all `queries`, or if None with those in the places of its own records.

        Where the parts alone would leave workers idle, or take long, the queries are cut as well.
        """
        blocks = [] if queries is None else self._query_blocks(queries)
        ends = itertools.accumulate(summary.records for summary in self.summaries)
        for part, summary, end, kept in itertools.zip_longest(
            self.parts, self.summaries, ends, self.residents
        ):
            columns = slice(end - summary.records, end)
            if summary.records:
                yield from (Shard(rows, columns, part, kept) for rows in blocks or [columns])

    def _query_blocks(self, queries: Spans) -> list[slice]:
        cells = queries.total * float(self.counts.sum())
        tasks = min(_TASKS_PER_WORKER * partition_workers(), cells / _LEAST_TASK_CELLS)
        count = min(int(max(tasks, cells / _MOST_TASK_CELLS) / len(self.parts)), len(queries))
        if count < 2:
            return spans(len(queries), max(len(queries), 1))
        cuts = np.searchsorted(np.cumsum(queries.lengths), np.arange(1, count) * queries.total / count)
        return [slice(*ends) for ends in itertools.pairwise(sorted({0, *cuts.tolist(), len(queries)}))]


class Database:
    """Sequences read and checked once, to be searched or aligned against many times.

    It is accepted wherever sequences are, and suits any scoring. A file of more than 64 MiB, or one that
    is large for `memory_limit`, goes to a temporary file. `search`, `scores` and `edit_distance` stream that.
    What those send of it to a device stays there for the next call, within `memory_limit`.
    The path of a file that `save` or `tpuapps makedb` wrote is opened by memory map.

    >>> Database(["MKVLA", "MKILA"])
    <Database: 2 sequences, 10 letters>
    """

    def __init__(self, sequences: SequenceInput) -> None:
        self._content: Encoded | Partitioned = _load(sequences, "bio.Database")
        if isinstance(self._content, Partitioned):
            self._content = replace(self._content, residents=[Residents() for _ in self._content.parts])

    @cached_property
    def _whole(self) -> Encoded:
        if isinstance(self._content, Encoded):
            return self._content
        chunks = itertools.chain.from_iterable(part() for part in self._content.parts)
        return encode(join_chunks(chunks), self._content.where)

    @property
    def sequences(self) -> Sequences:
        """All the records. Their names stay in memory from then on."""
        return self._whole.sequences

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sequences with their masks and indexes to one file, which `Database(path)` opens."""
        from tpuapps.bio.search.storing import with_indexes  # it builds on this module

        content = self._content
        alphabet = likely_alphabet(content.counts)
        content.check_alphabet("protein")
        parts = [content] if isinstance(content, Encoded) else map(encode_part, content.parts)
        write_parts(path, (with_indexes(part, alphabet, part is content) for part in parts))

    def __len__(self) -> int:
        return len(self._content)

    def __repr__(self) -> str:
        return f"<Database: {len(self):,} sequences, {self._content.counts.sum():,} letters>"


def encode(value: SequenceInput, where: str) -> Encoded:
    """All of the sequences at once. `where` names the function and its argument, for errors."""
    value = Database(value) if is_stored(value) else value
    if isinstance(value, Database):
        return replace(value._whole, where=where)
    sequences = as_sequences(value, where)
    found = spans_of(sequences)
    return Encoded(sequences, found, count_codes(found.codes), where)


def encode_targets(value: SequenceInput, where: str) -> Encoded | Partitioned:
    """As `encode`, but a file stays in parts if it is large, or if a cluster's workers can read it."""
    size = partitions.plain_fasta_size(value) if is_path(value) and not is_stored(value) else None
    step, on_cluster = partitions.part_bytes(), settings().cluster is not None
    if size and on_cluster:
        step = min(step, max(size // (_TASKS_PER_WORKER * partition_workers()), _LEAST_TASK_BYTES))
    if size and (on_cluster or size > partitions.whole_bytes()):
        parts = partitions.byte_ranges(value, size, step)
        # If the workers do not see the file, it is read here and sent to them. And only a reading from the
        # top knows another encoding than UTF-8, or the numbers of a broken line and record.
        with contextlib.suppress(FileNotFoundError, PermissionError, ValueError):
            summaries = list(map_partitions("bio.read", _summarize_part, parts))
            summaries += map(_summarize_part, parts[len(summaries) :])  # those that `explain` leaves out
            return Partitioned(parts, summaries, where)
    return _load(value, where)


def _load(value: SequenceInput, where: str) -> Encoded | Partitioned:
    """Read a file once, from start to end. If it makes several parts, spill them to a temporary file."""
    if isinstance(value, Database):
        return replace(value._content, where=where)
    if not is_file(value):
        return encode(value, where)
    if is_stored(value):
        stored = open_parts(value)
        if len(stored) == 1:
            return stored[0].encoded(where)
        return Partitioned(stored, [Summary.of(part.encoded(where)) for part in stored], where)
    runs = partitions.groups(read_chunks(value), partitions.whole_bytes())
    first = list(itertools.islice(runs, 2))
    if len(first) == 1:
        return encode(join_chunks(first.pop()), where)
    chunks = itertools.chain.from_iterable(itertools.chain([first.pop(0), first.pop()], runs))
    spill, groups = partitions.SpillFile(), partitions.groups(chunks, partitions.part_bytes())
    parts, summaries = zip(*((spill.put(group), _summarize(group)) for group in groups), strict=True)
    return Partitioned(parts, summaries, where)
