"""Stretches of columns on the host: from Arrow, to a column, and back to Arrow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns import dictionaries, terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.dictionaries import Dictionary
from tpuapps.db.columns.integers import LIMB_BITS, LIMB_MASK, Integers, bits_for, limbs_for
from tpuapps.db.columns.statistics import SAMPLE_ROWS, Statistics, distinct_values, sample_rows
from tpuapps.db.columns.threads import by_blocks
from tpuapps.db.columns.types import Type

_ROWS_PER_CODE = 4  # text that repeats less than this is not worth hashing
_MOST_SORTED_VALUES = 1 << 16


@dataclass(frozen=True, eq=False)
class Chunk:
    """The words, validity and dictionary of a `Column`, as arrays of the host. It pickles."""

    type: Type
    words: tuple[np.ndarray, ...]
    valid: np.ndarray | None = None
    dictionary: pa.Array | None = None

    def __len__(self) -> int:
        return len(self.words[0])

    @cached_property
    def bounds(self) -> tuple[int, int] | None:
        """Of the rows that are not null, if there are any."""
        if self.type.kind in ("float", "boolean"):
            return self.type.limits
        top = self.words[-1] if self.valid is None else self.words[-1][self.valid]
        shift = LIMB_BITS * (len(self.words) - 1)
        ends = extremes(top)
        return ends and (ends[0] << shift, (ends[1] + 1 << shift) - 1)

    def narrowed(self) -> Chunk:
        """In the least memory."""
        if len(self.words) > 1 or self.type.kind == "float":
            return self
        # One quick pass bounds values that are not negative. The exact bounds then read far fewer bytes.
        (word,), bits = self.words, int(np.bitwise_or.reduce(self.words[0]))
        bounds = (0, bits) if bits >= 0 else self.bounds or (0, 0)
        chunk = replace(self, words=(empty(len(word), _stored_dtype(self.type, *bounds)),))
        np.copyto(chunk.words[0], word, "unsafe")
        _ = chunk.bounds  # while the values are in the cache
        return chunk

    def take(self, rows: np.ndarray | slice) -> Chunk:
        """Some rows, with a dictionary that is no longer than they are."""
        words = tuple(word[rows] for word in self.words)
        valid, dictionary = None if self.valid is None else self.valid[rows], self.dictionary
        if dictionary is not None and len(dictionary) > len(words[0]):
            dictionary = dictionary.take(pa.array(words[0], mask=None if valid is None else ~valid))
            words = (np.arange(len(dictionary), dtype=np.int32),)
        return Chunk(self.type, words, valid, dictionary)

    def to_arrow(self) -> pa.Array:
        """An integer column is int64 if its values fit neither its type nor more, and else a decimal256."""
        type_, word = self.type, self.words[0]
        nulls = None if self.valid is None or self.valid.all() else ~self.valid
        if type_.kind == "null":
            return pa.nulls(len(self))
        if self.dictionary is not None:
            return self.dictionary.take(pa.array(word, mask=nulls))
        if type_.kind == "boolean":
            return pa.array(word.astype(bool, copy=False), mask=nulls)
        arrow = type_.to_arrow()
        if type_.kind == "integer" and type_.is_signed and type_.bits >= 64:
            arrow = pa.int64() if self._fits_one_word else pa.decimal256(76, 0)
        validity = None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))
        if len(self.words) == 1 and arrow.bit_width <= 64:
            data = word.astype(f"i{arrow.bit_width // 8}", copy=False)
        else:
            data = _regrouped(self.words, LIMB_BITS, 64, arrow.bit_width // 64).T
        return pa.Array.from_buffers(arrow, len(self), [validity, pa.py_buffer(np.ascontiguousarray(data))])

    @property
    def _fits_one_word(self) -> bool:
        if len(self.words) == 1:
            return True
        return _is_narrow(_regrouped(self.words, LIMB_BITS, 64, 4), self.valid)


def extremes(values: np.ndarray) -> tuple[int, int] | None:
    """The least and the greatest of some integers, if there are any."""
    ends = by_blocks(lambda rows: (int(values[rows].min()), int(values[rows].max())), len(values))
    return (min(low for low, _ in ends), max(high for _, high in ends)) if ends else None


def _regrouped(words: Sequence[np.ndarray], old_bits: int, new_bits: int, count: int) -> np.ndarray:
    """The same integers as `count` words of `new_bits`. In both forms the last word holds all the rest."""
    result = np.zeros((count, len(words[0])), np.int64)
    for place, new in enumerate(result):
        for at, word in enumerate(words):
            shift, word = at * old_bits - place * new_bits, word.astype(np.int64, copy=False)
            if 0 <= shift < 64:
                new |= word << shift
            elif shift < 0 and at == len(words) - 1:
                new |= word >> min(-shift, 63)
            elif -old_bits < shift < 0:
                new |= (word.view(np.uint64) >> -shift).view(np.int64)
        if new_bits < 64 and place < count - 1:
            new &= LIMB_MASK
    return result


def _is_narrow(words: np.ndarray, valid: np.ndarray | None) -> bool:
    """Whether the higher 64-bit words only repeat the sign of the lowest."""
    repeats = words[1:] == words[0] >> 63
    return bool((repeats if valid is None else repeats | ~valid).all())


def _stored_dtype(type_: Type, low: int, high: int) -> np.dtype:
    if type_.kind == "boolean":
        return terms.BOOL
    return np.dtype(f"i{next(size for size in (1, 2, 4, 8) if bits_for(low, high) <= 8 * size)}")


def _raw(values: pa.Array, dtype: Any, words: int = 1) -> np.ndarray:
    data = np.frombuffer(
        values.buffers()[1] or b"", dtype, (values.offset + len(values)) * words * bool(len(values))
    )
    return data[values.offset * words :]


def from_arrow(values: pa.Array | pa.ChunkedArray, type_: Type) -> Chunk:
    """The chunk may share memory with `values`."""
    if type_.kind == "text" and not pa.types.is_dictionary(values.type):
        is_plain = values.type in (pa.string(), pa.large_string())
        values = _hashed_if_repeating(values if is_plain else values.cast(type_.to_arrow()))
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if type_.is_coded:
        return _coded(values, type_)
    if type_.kind == "null":
        return Chunk(type_, (np.zeros(len(values), np.int8),), np.zeros(len(values), bool))
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type != type_.to_arrow() and not (type_.kind == "integer" and type_.bits > 64):
        values = values.cast(type_.to_arrow())
    valid = values.is_valid().to_numpy(zero_copy_only=False) if values.null_count else None
    if type_.kind == "boolean":
        return Chunk(type_, (values.fill_null(False).to_numpy(zero_copy_only=False),), valid)
    width = values.type.bit_width
    if width > 64:
        words = _raw(values, np.int64, width // 64).reshape(-1, width // 64).T
        if type_.kind == "decimal" and type_.precision <= 18:
            return Chunk(type_, (words[0],), valid)
    elif pa.types.is_uint64(values.type):
        words = np.stack([_raw(values, np.int64), np.zeros(len(values), np.int64)])
    else:
        is_unsigned = pa.types.is_unsigned_integer(values.type)
        return Chunk(type_, (_raw(values, f"{'iu'[is_unsigned]}{width // 8}"),), valid)
    if _is_narrow(words, valid):
        return Chunk(type_, (words[0],), valid)
    return Chunk(type_, tuple(_regrouped(list(words), 64, LIMB_BITS, limbs_for(*type_.limits))), valid)


def _coded(values: pa.Array, type_: Type) -> Chunk:
    if not pa.types.is_dictionary(values.type):
        values = values.cast(type_.to_arrow())
    has_nulls = values.null_count or getattr(values, "dictionary", values).null_count
    if not pa.types.is_dictionary(values.type):
        valid = values.is_valid().to_numpy(zero_copy_only=False) if has_nulls else None
        return Chunk(type_, (np.arange(len(values), dtype=np.int32),), valid, values)
    valid = values.dictionary.is_valid().take(values.indices).fill_null(False) if has_nulls else None
    codes = values.indices.fill_null(0).to_numpy()
    dictionary = values.dictionary.cast(type_.to_arrow())
    return Chunk(type_, (codes,), None if valid is None else valid.to_numpy(zero_copy_only=False), dictionary)


def _hashed_if_repeating(text: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A frame keeps its chunked arrays from query to query, so their codes are remembered."""
    if len(text) <= SAMPLE_ROWS:
        return pc.dictionary_encode(text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text)
    distinct = distinct_values(dictionaries.sample_counts(text), len(text))
    if distinct * _ROWS_PER_CODE > len(text):
        return text
    encode = dictionaries.remembered if isinstance(text, pa.ChunkedArray) else dictionaries.encode
    return pa.DictionaryArray.from_arrays(*encode(text, distinct), safe=False)


def _recoded(codes: np.ndarray, table: np.ndarray) -> np.ndarray:
    if np.array_equal(table, np.arange(len(table))):
        return codes
    result = empty(len(codes), table.dtype)
    by_blocks(lambda rows: table.take(codes[rows], out=result[rows], mode="clip"), len(codes))
    return result


def _one_dictionary(chunks: Sequence[Chunk]) -> tuple[Dictionary, list[Chunk]]:
    own: list[pa.Array] = [chunk.dictionary for chunk in chunks]
    size, rows = sum(map(len, own)), sum(map(len, chunks))
    if chunks[0].type.kind == "text" and size <= max(rows // 2, SAMPLE_ROWS):
        dictionary, tables = dictionaries.merge(own, is_sorted=size <= _MOST_SORTED_VALUES)
        narrow = _stored_dtype(chunks[0].type, 0, len(dictionary))
        codes = [
            _recoded(chunk.words[0], table.astype(narrow))
            for chunk, table in zip(chunks, tables, strict=True)
        ]
    else:
        dictionary = Dictionary(pa.concat_arrays(own) if len(own) > 1 else own[0])
        starts = np.cumsum([0, *map(len, own)], dtype=np.int64)
        codes = [chunk.words[0] + start for chunk, start in zip(chunks, starts, strict=False)]
    return dictionary, [replace(chunk, words=(new,)) for chunk, new in zip(chunks, codes, strict=True)]


def empty(size: int, dtype: Any) -> np.ndarray:
    """Arrow's buffers are aligned as XLA wants them, and its pool spares the next query the page faults."""
    return np.frombuffer(pa.allocate_buffer(size * np.dtype(dtype).itemsize), dtype)


def _padded(parts: Sequence[np.ndarray], dtype: Any) -> np.ndarray:
    rows = sum(map(len, parts))
    result = empty(terms.padded_size(rows), dtype)
    if len(parts) == 1:
        by_blocks(lambda block: np.copyto(result[block], parts[0][block], "unsafe"), rows)
    else:
        np.concatenate(parts, out=result[:rows], casting="unsafe")
    result[rows:] = 0
    return result


def _narrow_copy(chunk: Chunk) -> np.ndarray | None:
    """A long column's padded word, as narrow as a sample suggests. The same pass finds the chunk's bounds."""
    word, is_plain = chunk.words[0], len(chunk.words) == 1 and chunk.valid is None and not chunk.type.is_coded
    if (
        not is_plain
        or chunk.type.kind in ("float", "boolean")
        or len(word) < 16 * SAMPLE_ROWS
        or "bounds" in vars(chunk)
    ):
        return None
    sample = word[sample_rows(len(word))]
    result = empty(
        terms.padded_size(len(word)), _stored_dtype(chunk.type, int(sample.min()), int(sample.max()))
    )
    result[len(word) :], most = 0, np.iinfo(result.dtype).max

    def copy(rows: slice) -> tuple[int, int]:
        np.copyto(result[rows], word[rows], "unsafe")
        exact = (result if 0 <= np.bitwise_or.reduce(word[rows]) <= most else word)[rows]
        return int(exact.min()), int(exact.max())

    lows, highs = zip(*by_blocks(copy, len(word)), strict=True)
    vars(chunk)["bounds"] = min(lows), max(highs)
    return result


def to_column(chunks: Sequence[Chunk]) -> Column:
    """One or more chunks of one type, end to end, in memory of their own and padded to a shared size."""
    type_, rows, dictionary = chunks[0].type, sum(map(len, chunks)), None
    guess = _narrow_copy(chunks[0]) if len(chunks) == 1 else None
    if type_.is_coded:
        dictionary, chunks = _one_dictionary(chunks)
        low, high = 0, max(len(dictionary) - 1, 0)
    else:
        lows, highs = zip(*[chunk.bounds for chunk in chunks if chunk.bounds] or [(0, 0)], strict=True)
        low, high = min(lows), max(highs)
    valid = None
    if any(chunk.valid is not None and not chunk.valid.all() for chunk in chunks):
        flags = [np.ones(len(chunk), bool) if chunk.valid is None else chunk.valid for chunk in chunks]
        valid = terms.array(_padded(flags, bool))
    count = 1 if bits_for(low, high) <= 64 else limbs_for(low, high)
    parts = [
        chunk.words if len(chunk.words) == count else _regrouped(chunk.words, LIMB_BITS, LIMB_BITS, count)
        for chunk in chunks
    ]
    dtype = np.int64 if count > 1 else _stored_dtype(type_, low, high)
    if guess is not None and guess.dtype == dtype:
        words = [guess]
    else:
        words = [_padded([part[place] for part in parts], dtype) for place in range(count)]
    statistics = None
    if count == 1 and type_.kind != "float":
        known = words[0][:rows].view(np.int8) if dtype == bool else words[0][:rows]
        if valid is not None:
            known[~valid.value[:rows]] = low
        statistics = Statistics(known, low, high, has_nulls=valid is not None)
    return Column(
        type_, Integers(tuple(map(terms.array, words)), low, high), valid, dictionary, (), statistics
    )


def encode(values: pa.Array | pa.ChunkedArray, type_: Type | None = None) -> Column:
    """An Arrow array as a column."""
    type_ = type_ or Type.from_arrow(values.type)
    parts = values.chunks or [values.combine_chunks()] if isinstance(values, pa.ChunkedArray) else [values]
    return to_column([from_arrow(part, type_) for part in parts])
