"""Ending a pipeline: its rows as one table on the device, or as chunks on the host."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.columns import terms
from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.dictionaries import Dictionary
from tpuapps.db.columns.sources import Batch, on_threads
from tpuapps.db.columns.terms import INT32, INT64, Term, parameter, positions
from tpuapps.db.columns.types import Type
from tpuapps.db.kernels import expansion
from tpuapps.db.logical.expressions import Expression
from tpuapps.db.physical.rows import Rows, Selection, total_of
from tpuapps.runtime import MemoryLimitError, format_bytes, host_memory, settings

# Room for so many rows costs little. If more come, the pipeline runs again with room for all.
_FIRST_GUESS_ROWS = 1 << 17
# A table this small is not worth a wait for its size.
SMALL_TABLE_ROWS = 1 << 10
_MOST_MASKED_RESULT_ROWS = 1 << 16
_MOST_TABLE_ROWS = 2**30
_BYTES_PER_VALUE = 24  # in the program, on the host, and in the result


def as_table(rows: Rows, names: Collection[Expression], limit: int | None = None) -> Rows:
    """The rows without loops, with at least the named columns. Rows after `limit` may be left out."""
    return _collected(rows.only(names), limit) if rows.loops else rows


def packed(rows: Rows, names: Collection[Expression], limit: int | None = None, *, gaps: float = 0) -> Rows:
    """As `as_table`, and without gaps, unless they are less than that share of a large table."""
    rows = as_table(rows, names, limit)
    if rows.count is not None:
        return rows
    flags, total = rows.packed_flags()
    size, count = rows.size, total
    if limit is not None and limit <= SMALL_TABLE_ROWS:
        size = min(size, terms.padded_size(limit))
        count = terms.apply(core.minimum, total, size)
    elif size > SMALL_TABLE_ROWS:
        (known,) = rows.query.sizes([total], [min(rows.estimate, rows.bound)])
        if known == rows.size:
            return replace(rows, count=known, bound=known, estimate=known)
        if known > (1 - gaps) * rows.size:
            return rows
        return rows.first(_flagged(flags, terms.padded_size(known)), terms.padded_size(known), known)
    return rows.first(_flagged(flags, size), size, count)


def _flagged(flags: Sequence[Term], size: int) -> Selection:
    return Selection(Term(expansion.flagged_rows, (*flags, terms.constant(0, INT32)), INT32, (size,)))


def _append(buffer: Array, values: Array, start: Array, size: int) -> Array:
    start = core.minimum(start, len(buffer)).astype(np.int32)
    return core.dynamic_update_slice(buffer, core.broadcast_to(values, (size,)), [start])


def _arrays(column: Column) -> list[Term]:
    return [*column.data.words, *([] if column.valid is None else [column.valid])]


def most_rows(columns: int) -> int:
    return min(host_memory() // (_BYTES_PER_VALUE * max(columns, 1)), _MOST_TABLE_ROWS)


def too_large(count: int, columns: int, *, is_all: bool) -> MemoryLimitError:
    return MemoryLimitError(
        f"a step gives {'' if is_all else 'at least '}{count:,} rows, which need "
        f"{format_bytes(count * _BYTES_PER_VALUE * max(columns, 1))}, and this machine has "
        f"{format_bytes(host_memory())}. Filter first, group by fewer keys, or take only the first rows."
    )


def _refuse_large_join(rows: Rows) -> None:
    """The pairs of a join can be counted without listing them."""
    if rows.total is None or rows.estimate <= most_rows(len(rows.entries)) / 16:
        return
    outer, total = replace(rows, loops=rows.loops[:-1], faults=()), rows.total
    ((counted,),) = outer.fold([terms.constant(0, INT64)], lambda state: [state[0] + total])
    (count,) = rows.query.sizes([counted], [0])
    if count > most_rows(len(rows.entries)):
        raise too_large(count, len(rows.entries), is_all=True)


def _collected(rows: Rows, limit: int | None) -> Rows:
    if limit is None:
        _refuse_large_join(rows)
    rows = rows.compacted() if rows.total is None else rows
    names = list(rows.entries)
    rows, columns = rows.evaluate(names)
    arrays = list(dict.fromkeys(array for column in columns for array in _arrays(column)))
    added, most = total_of(rows.mask, INT64), most_rows(len(names))
    shares = rows.shares() if limit is None else 1

    def append(state: list[Term]) -> list[Term]:
        count, *buffers = state
        pairs = zip(buffers, arrays, strict=True)
        return [
            count + added,
            *(Term(_append, (*pair, count), pair[0].dtype, (rows.size,)) for pair in pairs),
        ]

    room = min(rows.bound, _FIRST_GUESS_ROWS if limit is None else limit + rows.size)
    while True:
        # The last trip writes a whole block, wherever its rows end.
        size = terms.padded_size(room + rows.size)
        initial = [terms.constant(0, INT64), *(terms.filled(size, 0, array.dtype) for array in arrays)]
        states = rows.fold(initial, append, shares, most if limit is None else limit)
        counts = rows.query.sizes(
            [state[0] for state in states], [min(rows.estimate / shares, room)] * len(states)
        )
        if sum(counts) > most:
            raise too_large(sum(counts), len(names), is_all=False)
        if max(counts) <= size - rows.size:
            break
        room = max(counts)

    places = positions(terms.padded_size(sum(counts)))
    joined = {array: buffer.take(places) for array, buffer in zip(arrays, states[0][1:], strict=True)}
    for start, state in zip(np.cumsum(counts[:-1]).tolist(), states[1:], strict=True):
        own = places - parameter(start)
        for array, buffer in zip(arrays, state[1:], strict=True):
            joined[array] = terms.where(own < 0, joined[array], buffer.take(own))
    table = {name: column.map(joined.__getitem__) for name, column in zip(names, columns, strict=True)}
    return Rows.table(rows.query, table, sum(counts))


@dataclass(frozen=True)
class Layout:
    """How fetched arrays make a table. Without a `count`, the last array is its mask.

    Each column has its type, and the places of its words, of its validity and of its dictionary.
    """

    size: int
    count: int | None
    columns: Sequence[tuple[Type, Sequence[int], int | None, int | None]]
    dictionaries: Sequence[Dictionary]

    def batch(self, values: Sequence[np.ndarray]) -> Batch:
        """The columns are named by their places."""
        kept = np.flatnonzero(values[-1]) if self.count is None else slice(self.count)
        count = kept.stop if isinstance(kept, slice) else len(kept)

        def taken(x: np.ndarray) -> np.ndarray:
            if not x.ndim or isinstance(kept, slice) or count < _MOST_MASKED_RESULT_ROWS:
                return np.broadcast_to(x, self.size)[kept] if not x.ndim else x[kept]
            # Arrow takes twice as fast as NumPy, and its pool spares the page faults.
            return pc.take(x.view(f"i{x.itemsize}"), kept, boundscheck=False).to_numpy().view(x.dtype)

        own = on_threads(taken, values[:-1], count) if self.count is None else list(map(taken, values))

        def chunk(type_: Type, words: Sequence[int], valid: int | None, texts: int | None) -> Chunk:
            plain = Chunk(type_, tuple(own[word] for word in words), None if valid is None else own[valid])
            if texts is None:
                return plain
            whole = replace(plain, dictionary=self.dictionaries[texts].values)
            return whole.take(slice(None)) if len(self.dictionaries[texts]) > 2 * count else whole

        return Batch(count, {str(place): chunk(*column) for place, column in enumerate(self.columns)})


def laid_out(rows: Rows, columns: Sequence[Column]) -> tuple[list[Term], Layout]:
    """What to fetch for some columns of a table."""
    arrays = _places(array for column in columns for array in _arrays(column))
    texts = _places(column.dictionary for column in columns if column.dictionary is not None)
    count = rows.count if isinstance(rows.count, int) else None
    places = [
        (
            one.type,
            [arrays[word] for word in one.data.words],
            arrays.get(one.valid),
            texts.get(one.dictionary),
        )
        for one in columns
    ]
    layout = Layout(rows.size, 0 if rows.query.explanation else count, places, list(texts))
    return [*arrays, rows.mask] if count is None else list(arrays), layout


def _places(items: Iterable[Any]) -> dict[Any, int]:
    return {item: place for place, item in enumerate(dict.fromkeys(items))}


def fetched(rows: Rows, columns: Sequence[Column]) -> tuple[int, list[Chunk]]:
    """The number of rows of a table, and some columns of it on the host."""
    arrays, layout = laid_out(rows, columns)
    batch = layout.batch(rows.query.fetch(arrays))
    return batch.rows, list(batch.columns.values())


def for_result(rows: Rows, names: Collection[Expression]) -> Rows:
    """A table with few enough gaps to be fetched as it is."""
    if not rows.loops and rows.size <= _MOST_MASKED_RESULT_ROWS:
        return rows
    # Where a fetch copies nothing, the host drops a few gaps while it makes the result's own copy.
    # A TPU sends ten values in the time that it takes to gather one.
    target = rows.query.target
    gaps = 1 / 2 if target.shares_host_memory else 0 if target.has_fast_gather else 3 / 4
    return packed(rows, names, gaps=0 if settings().strict else gaps)
