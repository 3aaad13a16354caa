"""The values behind the codes of a text column. They stay on the host, in Arrow."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns import terms, words
from tpuapps.db.columns.statistics import sample_rows
from tpuapps.db.columns.terms import Term
from tpuapps.db.columns.threads import by_shares

# Each core makes a dictionary of its own, and one core merges them all.
_ROWS_PER_MERGED_VALUE = 16

_remembered: dict[int, tuple[np.ndarray, pa.Array]] = {}


@dataclass(frozen=True, eq=False)
class Dictionary:
    """It may repeat values, and hold some that no row has. A row whose value here is null is not valid."""

    values: pa.Array
    is_distinct: bool = False
    is_sorted: bool = False  # and distinct

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def distinct(self) -> tuple[Dictionary, Term]:
        """A dictionary without repeats, and the new code for each old one."""
        merged, (codes,) = merge([self.values], is_sorted=False)
        return merged, terms.array(codes)

    @cached_property
    def sorted(self) -> tuple[Dictionary, Term]:
        """As `distinct`, in the order of the values' bytes."""
        merged, (codes,) = merge([self.values], is_sorted=True)
        return merged, terms.array(codes)


def merge(parts: Sequence[pa.Array], *, is_sorted: bool) -> tuple[Dictionary, list[np.ndarray]]:
    """One dictionary of the distinct values of several arrays, and the codes of each array in it."""
    try:
        encoded = pc.dictionary_encode(pa.concat_arrays(parts) if len(parts) > 1 else parts[0])
        values, codes = encoded.dictionary, encoded.indices.fill_null(0).to_numpy()
        order = pc.sort_indices(values).to_numpy() if is_sorted and len(values) else None
    except pa.ArrowNotImplementedError:
        raise TypeError(
            f"values of the type {parts[0].type} cannot be compared, grouped or sorted."
        ) from None
    if order is not None:
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order))
        values, codes = values.take(order), ranks[codes]
    return Dictionary(values, True, is_sorted), np.split(codes, np.cumsum([len(part) for part in parts[:-1]]))


def encode(values: pa.Array | pa.ChunkedArray, distinct: float = 0) -> tuple[np.ndarray, pa.Array]:
    """Narrow codes, and the values behind them in order of appearance. Null is one of the values.

    `distinct` is about how many there are.

    >>> codes, found = encode(pa.array(["b", None, "a", "b"]))
    >>> codes.tolist(), found.to_pylist()
    ([0, 1, 2, 0], ['b', None, 'a'])
    """
    if len(values) == 0:
        return np.zeros(0, np.int8), pa.array([], values.type)
    shortest = distinct * _ROWS_PER_MERGED_VALUE
    shares = by_shares(lambda rows: (rows.start, *_hashed(values[rows], distinct)), len(values), shortest)
    merged = pc.dictionary_encode(pa.concat_arrays([own for *_, own in shares]), null_encoding="encode")
    codes = np.empty(len(values), np.min_scalar_type(-len(merged.dictionary)))
    new = merged.indices.to_numpy().astype(codes.dtype)
    tables = np.split(new, np.cumsum([len(own) for *_, own in shares]))
    work = {start: (table, old) for (start, old, _), table in zip(shares, tables, strict=False)}

    def renumber(rows: slice) -> None:
        table, old = work[rows.start]
        new = pc.take(table, old, boundscheck=False) if rows.start else old
        np.concatenate([part.to_numpy() for part in new.chunks], out=codes[rows], casting="unsafe")

    by_shares(renumber, len(values), shortest)
    return codes, merged.dictionary


def _hashed(values: pa.Array | pa.ChunkedArray, distinct: float) -> tuple[pa.ChunkedArray, pa.Array]:
    parts = [part for part in getattr(values, "chunks", [values]) if len(part)]
    if len(parts) == 1 and (found := words.encode(parts[0], distinct)):
        return pa.chunked_array([found[0]]), found[1]
    encoded = pc.dictionary_encode(pa.chunked_array(parts), null_encoding="encode").chunks
    return pa.chunked_array([part.indices for part in encoded]), encoded[-1].dictionary


def sample_counts(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """How often each value occurs in a sample. Arrow would join all the chunks to take from them."""
    rows, chunks = sample_rows(len(values)), getattr(values, "chunks", [values])
    starts = np.cumsum([0, *map(len, chunks)])
    parts = zip(chunks, np.split(rows, np.searchsorted(rows, starts[1:])), starts, strict=False)
    sample = pa.concat_arrays([chunk.take(own - start) for chunk, own, start in parts])
    return sample.value_counts().field("counts").to_numpy()


def remembered(values: pa.ChunkedArray, distinct: float = 0) -> tuple[np.ndarray, pa.Array]:
    """`encode`, once in the life of an array of text. pandas changes such a column by replacing its array."""
    if (found := _remembered.get(id(values))) is None:
        found = _remembered[id(values)] = encode(values, distinct)
        found[0].flags.writeable = False
        weakref.finalize(values, _remembered.pop, id(values), None)
    return found


def forget() -> None:
    """Drop all that is `remembered`."""
    _remembered.clear()
