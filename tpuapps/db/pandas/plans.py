"""NumPy's arrays into the query engine, and its results back out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpuapps.db.columns import chunks
from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.sources import Batch, Batches
from tpuapps.db.columns.threads import by_blocks
from tpuapps.db.columns.types import BIGINT, Type
from tpuapps.db.functions.like_pandas import wrapped
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Ref
from tpuapps.db.physical import execution, streaming
from tpuapps.db.physical.keys import MOST_ONE_HOT_SLOTS
from tpuapps.db.physical.query import budget_for
from tpuapps.runtime import config

# A one-hot product has room for so many codes, padding aside.
PRODUCT_CODES = MOST_ONE_HOT_SLOTS // 2


class Numbers(NamedTuple):
    """A column, and which of its rows are not null if some are. NaN is null on the way in."""

    values: np.ndarray
    valid: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> Numbers:
        return Numbers(self.values[rows], None if self.valid is None else self.valid[rows])

    def filled(
        self, fill: float, dtype: type | np.dtype, empty: Callable[..., np.ndarray] = np.empty
    ) -> np.ndarray:
        """A new array, with `fill` for null."""
        result = empty(len(self.values), dtype)

        def copy(rows: slice) -> None:
            result[rows] = self.values[rows]
            if self.valid is not None:
                np.putmask(result[rows], ~self.valid[rows], fill)

        by_blocks(copy, len(result))
        return result

    def as_rows(self) -> np.ndarray:
        """Row numbers for pandas to take, with -1 for null."""
        return self.filled(-1, np.intp, chunks.empty)

    def without_nan(self) -> Numbers:
        values = self.values
        if values.dtype.kind != "f" or not any(
            by_blocks(lambda rows: np.isnan(values[rows].min()), len(values))
        ):
            return _WithoutNan(*self)
        return _WithoutNan(
            values, ~np.isnan(values) if self.valid is None else self.valid & ~np.isnan(values)
        )


class _WithoutNan(Numbers):
    """It need not be read again for NaN."""

    def without_nan(self) -> Numbers:
        return self


def joined(parts: Sequence[Numbers]) -> Numbers:
    flags = [np.ones(len(values), bool) if valid is None else valid for values, valid in parts]
    return Numbers(np.concatenate([values for values, _ in parts]), np.concatenate(flags))


def row_numbers(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)


def chunk_of(column: Numbers | np.ndarray | Chunk) -> Chunk:
    if isinstance(column, Chunk):
        return column
    values, valid = (column if isinstance(column, Numbers) else Numbers(column)).without_nan()
    type_ = Type.from_arrow(pa.from_numpy_dtype(values.dtype))
    if values.dtype == np.uint64:
        return replace(chunks.from_arrow(pa.array(values), type_), valid=valid)
    return Chunk(type_, (values.view(f"i{values.itemsize}") if type_.kind == "float" else values,), valid)


def scan(*columns: Numbers | np.ndarray | Chunk) -> tuple[plan.Scan, list[Ref]]:
    """A table of some columns of one length. The engine copies what it reads."""
    named = {f"column{place}": chunk_of(column) for place, column in enumerate(columns)}
    types = {name: chunk.type for name, chunk in named.items()}
    refs = {Ref(name, type_): name for name, type_ in types.items()}
    return plan.Scan(Batches("the table", types, [Batch(len(named["column0"]), named)]), refs), list(refs)


def numbers_of(chunk: Chunk) -> Numbers:
    """Integers are as narrow as the engine held them, and may be read-only."""
    (word,) = chunk.words
    if chunk.type.kind == "float":
        word = word.astype(f"i{chunk.type.bits // 8}", copy=False).view(chunk.type.float_dtype)
    return Numbers(word.astype(bool, copy=False) if chunk.type.kind == "boolean" else word, chunk.valid)


def in_one_word(output: Expression) -> Expression:
    """Of wider integers, the low 64 bits."""
    return wrapped(output, BIGINT) if output.type.kind == "integer" else output


def run(node: plan.Node, outputs: Sequence[Expression], strategy: str) -> list[Numbers]:
    return [numbers_of(chunk) for chunk in execution.run(node, list(map(in_one_word, outputs)), strategy)]


def most_rows(rows: int, columns: int) -> int:
    """How many rows of so many columns the device can sort or index at once."""
    with config(cluster=None):
        return streaming.rows_within(budget_for(rows * columns).nbytes, columns + 4)
