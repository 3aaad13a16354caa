"""Stretches of a table that are read one by one, by any thread or by a cluster's workers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pandas as pd
import pyarrow as pa

from tpuapps.runtime import host_memory, settings
from tpuapps.storage.files import reading

Bound = tuple[str, str, Any]
Load = Callable[[], Iterator[pa.Table]]
Stretch = tuple[int, int, Load]
"""The number of its first row in the file, how many rows it has, and how to get them."""


@dataclass(frozen=True)
class Request:
    """`schema` has the wanted columns, with their final types."""

    schema: pa.Schema
    nbytes: int
    bounds: Sequence[Bound] = ()
    dictionaries: Sequence[str] = ()


class Contents(Protocol):
    """One file's rows. Its stretches may lack columns, or have narrower types than the request."""

    schema: pa.Schema
    rows: int

    def stretches(self, request: Request) -> Iterator[Stretch]: ...


@dataclass(frozen=True, eq=False)
class Local:
    """Something that saves reading a file again, and is not sent to other processes."""

    value: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Local, ()


@dataclass(frozen=True, eq=False)
class Part:
    """`rows` rows from row `start` of a table. `constants` are the columns that folder names give."""

    name: str
    start: int
    rows: int
    load: Load
    request: Request
    constants: Mapping[str, pa.Scalar] = field(default_factory=dict)
    to_frame: Callable[[pa.Table, int], pd.DataFrame] | None = None

    def read(self) -> Iterator[pa.Table]:
        with reading(self.name):
            held: list[pa.Table] = []
            for table in map(self._conformed, self.load()):
                size = max(sum(column.nbytes for column in table.columns), 1)
                step = max(len(table) * self.request.nbytes // size, 1)
                for start in range(0, len(table), step):
                    held.append(table.slice(start, min(step, len(table) - start)))
                    # Small tables are joined, except that those without columns would lose their rows.
                    if size * (len(held) + 1) > self.request.nbytes or not table.num_columns:
                        yield pa.concat_tables(held) if len(held) > 1 else held[0]
                        held = []
            if held:
                yield pa.concat_tables(held)

    def frames(self) -> Iterator[pd.DataFrame]:
        """The same rows, with the dtypes and the index that they have in the source's `frame()`."""
        assert self.to_frame is not None
        start = self.start
        for table in self.read():
            yield self.to_frame(table, start)
            start += len(table)

    def _conformed(self, table: pa.Table) -> pa.Table:
        found, columns = dict(zip(table.column_names, table.columns, strict=True)), {}
        for name, type in zip(self.request.schema.names, self.request.schema.types, strict=True):
            column = found.get(name)
            if column is None and name in self.constants:
                column = pa.repeat(self.constants[name], len(table))
            elif column is None or column.type == pa.null():
                column = pa.nulls(len(table), type)
            is_coded = name in self.request.dictionaries and pa.types.is_dictionary(column.type)
            columns[name] = column if is_coded or column.type == type else column.cast(type)
        return pa.table(columns) if columns else table.select([])


def runs(sizes: Mapping[int, float], nbytes: float) -> Iterator[list[int]]:
    """The numbers, in runs of neighbours whose sizes add up to `nbytes` at most, or alone."""
    run: list[int] = []
    filled = 0.0
    for number, size in sizes.items():
        if run and (filled + size > nbytes or number != run[-1] + 1):
            yield run
            run, filled = [], 0
        run.append(number)
        filled += size
    if run:
        yield run


def starts(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts)]


def spare_bytes() -> int:
    """How much of a parsed text file may be kept, so that it need not be parsed again."""
    return (settings().memory_limit or min(host_memory() // 4, 1 << 32)) // 2


def unique_names(names: Sequence[str]) -> list[str]:
    """As DuckDB names them: `column2` where there is no name, and `a_1` for a second `a`."""
    named = [name or f"column{position}" for position, name in enumerate(names)]
    taken, counts, unique = set(named), dict[str, int](), []
    for name in named:
        new = name
        while name in counts and new in taken:
            counts[name] += 1
            new = f"{name}_{counts[name]}"
        counts.setdefault(name, 0)
        taken.add(new)
        unique.append(new)
    return unique


def united(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """All the columns, each with a type that holds its values from every file."""
    types: dict[str, dict[pa.DataType, None]] = {}
    for column in itertools.chain.from_iterable(schemas):
        types.setdefault(column.name, {})[without_views(column.type)] = None
    return pa.schema([(name, _widest(name, list(found))) for name, found in types.items()])


def _widest(name: str, types: list[pa.DataType]) -> pa.DataType:
    types = [type for type in types if type != pa.null()] or types
    if len(types) == 1:
        return types[0]
    if not all(map(pa.types.is_dictionary, types)):
        types = [type.value_type if pa.types.is_dictionary(type) else type for type in types]
    try:
        return pa.unify_schemas([pa.schema({name: one}) for one in types], promote_options="permissive")[
            0
        ].type
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        listed = " and ".join(map(str, types))
        raise ValueError(f"column {name!r} holds {listed}. Save all the parts with one schema.") from None


def without_views(type: pa.DataType) -> pa.DataType:
    """Few of Arrow's functions take the views in which Polars keeps text."""
    if pa.types.is_dictionary(type):
        return pa.dictionary(type.index_type, without_views(type.value_type), type.ordered)
    if pa.types.is_large_list(type):
        return pa.large_list(type.value_field.with_type(without_views(type.value_type)))
    if pa.types.is_struct(type):
        return pa.struct([one.with_type(without_views(one.type)) for one in type])
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(type, type)
