"""Stretches of a table that are read one by one, by any thread or by a cluster's workers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from tpuapps.runtime import host_memory, settings
from tpuapps.storage.files import reading

_SHORTEST_TABLE = 1 << 16
_ADVICE = "Save all the parts with one schema."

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

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def rows(self) -> int: ...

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

    def read(self) -> Iterator[pa.Table]:
        with reading(self.name):
            held: list[pa.Table] = []
            for table in map(self._conformed, self.load()):
                held.append(table)
                # Short tables are joined, except that those without columns would lose their rows.
                if len(table) * len(held) >= _SHORTEST_TABLE or not table.num_columns:
                    yield pa.concat_tables(held) if len(held) > 1 else table
                    held = []
            if held:
                yield pa.concat_tables(held)

    def _conformed(self, table: pa.Table) -> pa.Table:
        found, columns = dict(zip(table.column_names, table.columns, strict=True)), {}
        for name, type in zip(self.request.schema.names, self.request.schema.types, strict=True):
            column = found.get(name)
            if column is None and name in self.constants:
                column = pa.repeat(self.constants[name], len(table))
            elif column is None or column.type == pa.null():
                column = pa.nulls(len(table), type)
            is_coded = name in self.request.dictionaries and pa.types.is_dictionary(column.type)
            try:
                columns[name] = column if is_coded or column.type == type else column.cast(type)
            except pa.ArrowInvalid as error:
                raise ValueError(f"column {name!r} is {type} in another file ({error}). {_ADVICE}") from None
        return pa.table(columns) if columns else table.select([])


def runs(
    counts: Sequence[int], sizes: Mapping[int, float], nbytes: float
) -> Iterator[tuple[int, int, list[int]]]:
    """Runs of the pieces that have `sizes`, as long as fit in `nbytes`: first row, rows and numbers.

    `counts` are the rows in each of a file's pieces.
    """
    found: list[list[int]] = []
    filled, first = 0.0, [0, *itertools.accumulate(counts)]
    for number, size in sizes.items():
        if not found or filled + size > nbytes or number != found[-1][-1] + 1:
            found.append([])
            filled = 0
        found[-1].append(number)
        filled += size
    return ((first[run[0]], first[run[-1] + 1] - first[run[0]], run) for run in found)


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


def require_one_spelling(files: Sequence[Sequence[str]]) -> None:
    """SQL would take `ID` in one file and `id` in the next for two columns, and show only the first."""
    spellings: dict[str, str] = {}
    for names in files:
        for name in names:
            if (first := spellings.setdefault(name.lower(), name)) != name and first not in names:
                raise ValueError(f"one file has the column {first!r} and another {name!r}. {_ADVICE}")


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
    is_exact = any(map(pa.types.is_decimal, types))  # Arrow would leave an integer too few digits
    schemas = [
        pa.schema({name: pa.decimal128(20) if is_exact and pa.types.is_integer(one) else one})
        for one in types
    ]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        raise ValueError(f"column {name!r} holds {' and '.join(map(str, types))}. {_ADVICE}") from None


def without_views(type: pa.DataType) -> pa.DataType:
    """Few of Arrow's functions take the views in which Polars keeps text."""
    if pa.types.is_dictionary(type):
        return pa.dictionary(type.index_type, without_views(type.value_type), type.ordered)
    if pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type):
        item = type.value_field.with_type(without_views(type.value_type))
        return pa.large_list(item) if pa.types.is_large_list(type) else pa.list_(item, type.list_size)
    if pa.types.is_struct(type):
        return pa.struct([one.with_type(without_views(one.type)) for one in type])
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(type, type)
