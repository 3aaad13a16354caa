"""A table as pandas reads it, whole or in parts that have the dtypes and the index of the whole."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tpuapps.core.optional import require
from tpuapps.storage import files, text, xlsx
from tpuapps.storage.csv import chunks
from tpuapps.storage.csv.layout import find_layout
from tpuapps.storage.files import File, reading
from tpuapps.storage.options import Options
from tpuapps.storage.parquet import ParquetFile
from tpuapps.storage.parts import Bound, Request, spare_bytes, united
from tpuapps.storage.tables import Source

_WHOLE_FILE_OPTIONS = {"skipfooter", "engine", "converters", "parse_dates", "nrows", "dtype_backend"}
_BYTES_PER_FIELD = 64  # while pandas parses it


@dataclass(frozen=True, eq=False)
class Columnar:
    """A table in Arrow's types, and what pandas makes of it.

    `names` are the fields behind `header`'s columns, then behind its index unless that is the `range`.
    `visible` are those that SQL sees.
    """

    source: Source
    header: pd.DataFrame
    names: Sequence[str]
    visible: Sequence[str]
    range: pd.RangeIndex | None


class PandasSource(Source):
    """`given` are options of pandas' reader. `parts` takes the labels of `header`'s columns."""

    def __init__(self, origin: Any, given: Mapping[str, Any]) -> None:
        super().__init__(origin, Options())
        self.given = given
        if given.get("chunksize") or given.get("iterator"):
            raise ValueError(
                "chunksize and iterator are not supported; large files are read in parts anyway."
            )

    @cached_property
    def is_small(self) -> bool:  # type: ignore[override]
        if self.format in ("Parquet", "Arrow"):
            return bool(self.given) or super().is_small
        return sum(file.size for file in self._files) < files.SMALL_FILE_BYTES

    @property
    def is_whole(self) -> bool:
        """Whether all the rows are read at once, and kept."""
        return self.is_small or not (self._csv_parts or self.format in ("Parquet", "Arrow"))

    @cached_property
    def header(self) -> pd.DataFrame:
        if self.is_whole:
            return self.frame().iloc[:0]
        return (
            self._csv_parts.header
            if self._csv_parts
            else self._widened(self._noted.empty_table().to_pandas())
        )

    @cached_property
    def columnar(self) -> Columnar | None:
        """For Parquet or Arrow that is read without options."""
        if self.given or self.format not in ("Parquet", "Arrow"):
            return None
        source = Source(self.origin, Options())
        vars(source).update(_files=self._files, _contents=self._contents)
        visible, levels = source.schema.names, [one for one in self._indexes if isinstance(one, str)]
        source.schema = united([source.schema, source._stored])
        header = self._widened(self._noted.empty_table().to_pandas())
        numbers = next((one for one in self._indexes if isinstance(one, dict)), None)
        index = numbers and pd.RangeIndex(*map(numbers.get, ("start", "stop", "step")), name=numbers["name"])
        names = [*(name for name in self._noted.names if name not in levels), *levels]
        return Columnar(
            source, header if index is None else header.set_axis(index[:0]), names, visible, index
        )

    @cached_property
    def schema(self) -> pa.Schema:
        """Only a guide, since pandas' objects have no one type."""
        return pa.Schema.from_pandas(self.header, preserve_index=False)

    @property
    def rows(self) -> int:
        if self.format in ("Parquet", "Arrow") and not self.given:
            return super().rows
        return self._csv_parts.rows if self._csv_parts else len(self.frame())

    def parts(
        self,
        columns: Sequence[Any],
        bounds: Sequence[Bound],
        nbytes: int,
        *,
        dictionaries: Sequence[str] = (),
    ) -> Sequence[Any]:
        if self.is_whole:
            frame, step = self.frame()[list(columns)], max(nbytes // (16 * len(columns) + 8), 256)
            return [_Slice(frame.iloc[start : start + step]) for start in range(0, len(frame), step)]
        if self._csv_parts:
            return [replace(self._csv_parts, columns=columns, nbytes=nbytes)]
        levels = [one for one in self._indexes if isinstance(one, str)]
        stored = dict(
            zip(self.header, (name for name in self._noted.names if name not in levels), strict=True)
        )
        schema = pa.schema(self._noted.field(name) for name in [*map(stored.get, columns), *levels])
        request = Request(schema, nbytes, [(stored[one[0]], *one[1:]) for one in bounds if one[0] in stored])
        numbering = next((one for one in self._indexes if isinstance(one, dict)), None if levels else {})
        to_frame = partial(_as_frame, self._noted.metadata, self.header[list(columns)], numbering)
        return [replace(part, to_frame=to_frame) for part in self._parts(request)]

    def frame(self) -> pd.DataFrame:
        return self._frame

    @cached_property
    def _frame(self) -> pd.DataFrame:
        with reading(self.origin if self._files else self.name):
            if self.format == "Parquet" and self.given:
                return self._parquet_with_options()
            if self.format in ("Parquet", "Arrow"):
                if self.given:
                    raise TypeError(f"an Arrow file takes no options, but got {sorted(self.given)}.")
                return self.table(self._noted).replace_schema_metadata(self._noted.metadata).to_pandas()
            frames = [self._read(file).assign(**file.keys) for file in self._files]
            return (
                frames[0]
                if len(frames) == 1
                else pd.concat(frames, ignore_index="index_col" not in self.given)
            )

    def _read(self, file: File) -> pd.DataFrame:
        with reading(file.path):
            if self.format == "xlsx":
                with xlsx.opened(file) as workbook:
                    return pd.read_excel(workbook, **{"engine": "openpyxl", **self.given})
            if self.format == "JSON":
                content = b"".join(file.limited(file.blocks(self.given.get("encoding"))))
                options = {"lines": content.lstrip().startswith(b"{"), **self.given, "encoding": "utf-8"}
                return pd.read_json(text.joined([content]), **options)
            with _parsing(file, self.given, is_whole=True) as parse:
                return parse()

    def _parquet_with_options(self) -> pd.DataFrame:
        first = self._contents[0]
        assert isinstance(first, ParquetFile)
        options: dict[str, Any] = {
            "page_checksum_verification": True,
            "coerce_int96_timestamp_unit": first.unit,
        }
        if self.given.get("engine") == "fastparquet":
            options = {}
        elif any(one.schema != first.schema for one in self._contents):  # pandas would go by the first file
            keys = pa.schema(self._noted.field(name) for name in self._keys)
            found = {name: array.dictionary for name, array in self._keys.items()}
            hive = require("pyarrow.dataset").HivePartitioning(keys, found)
            options |= {"schema": self._noted, "partitioning": hive}
        path = self.origin if self.origin.is_dir() else [file.binary for file in self._files]
        return pd.read_parquet(
            path[0] if len(self._files) == 1 and path != self.origin else path, **options | {**self.given}
        )

    @cached_property
    def _keys(self) -> dict[str, pa.Array]:
        """As in pandas, folder names are categories, and their integers have 32 bits if that is enough."""

        def narrowed(array: pa.Array) -> pa.Array:
            is_narrow = array.type == pa.int64() and all(abs(key or 0) < 2**31 for key in array.to_pylist())
            return array.cast(pa.int32()) if is_narrow else array

        return {name: narrowed(array).dictionary_encode() for name, array in self._folder_values().items()}

    @cached_property
    def _noted(self) -> pa.Schema:
        """The schema with pandas' notes, taken for each column from the first file that gives it its type."""
        metadata, schemas = self._contents[0].schema.metadata, [one.schema for one in self._contents]
        if len(schemas) == 1 or not (notes := schemas[0].pandas_metadata):
            return self._stored.with_metadata(metadata or {})
        columns = {
            column["field_name"]: column
            for schema in reversed(schemas)
            for column in (schema.pandas_metadata or {}).get("columns", [])
            if column.get("field_name") in schema.names
            and schema.field(column["field_name"]).type == self._stored.field(column["field_name"]).type
        }
        levels = [one for one in notes["index_columns"] if isinstance(one, str)]
        notes |= {
            "columns": list(columns.values()),
            "index_columns": [one for one in levels if one in columns],
        }
        return self._stored.with_metadata({b"pandas": json.dumps(notes)})

    @property
    def _indexes(self) -> list[Any]:
        """The names of stored levels, or the note of a range. A note may have outlived some rows."""
        return [
            one
            for one in (self._noted.pandas_metadata or {}).get("index_columns", [])
            if (
                one in self._noted.names
                if isinstance(one, str)
                else len(range(one["start"], one["stop"], one["step"])) == self.rows
            )
        ]

    def _widened(self, header: pd.DataFrame) -> pd.DataFrame:
        """A null anywhere makes integers floats, and any part may add categories."""

        def arrays(name: str) -> Iterator[pa.Array]:
            request = Request(pa.schema([self._noted.field(name)]), min(spare_bytes(), 1 << 24))
            return (array for part in self._parts(request) for one in part.read() for array in one[0].chunks)

        dtypes: dict[Hashable, Any] = {}
        names = (name for name in self._noted.names if name not in self._indexes)
        for (label, dtype), name in zip(header.dtypes.items(), names, strict=True):
            if isinstance(dtype, pd.CategoricalDtype):
                categories = pa.array([], self._noted.field(name).type.value_type)
                for array in arrays(name):
                    categories = pa.concat_arrays([categories, array.dictionary]).unique()
                dtypes[label] = pd.CategoricalDtype(categories.to_pandas(), dtype.ordered)
            elif isinstance(dtype, np.dtype) and dtype.kind in "iub":
                counts = [
                    one.null_count(name) if isinstance(one, ParquetFile) else None for one in self._contents
                ]
                if any(counts) or (None in counts and any(array.null_count for array in arrays(name))):
                    dtypes[label] = object if dtype.kind == "b" else np.float64
        return header.astype(dtypes)

    @cached_property
    def _csv_parts(self) -> _CsvPart | None:
        """None unless this is one text file that is too large to be read whole, and need not be."""
        file = self._files[0] if self.format == "CSV" and len(self._files) == 1 else None
        if file is None or file.keys or file.content or self.given.keys() & _WHOLE_FILE_OPTIONS:
            return None
        with reading(file.path), file.open() as stream:
            size = file.size * (2 if stream.seekable() else 10)
        return (
            None if file.size < files.SMALL_FILE_BYTES or size < spare_bytes() else _typed(file, self.given)
        )


def _as_frame(
    metadata: Any, header: pd.DataFrame, numbering: dict[str, Any] | None, table: pa.Table, start: int
) -> pd.DataFrame:
    # Columns in blocks of their own are not copied.
    frame = table.replace_schema_metadata(metadata).to_pandas(split_blocks=True, use_threads=False)
    if numbering is not None:
        step = numbering.get("step", 1)
        first = numbering.get("start", 0) + start * step
        index = pd.RangeIndex(first, first + len(table) * step, step, name=numbering.get("name"))
        frame = frame if table.num_columns else pd.DataFrame(index=index)
        frame.index = index
    frame.columns = header.columns
    for label, dtype in header.dtypes.items():
        if isinstance(dtype, pd.CategoricalDtype):
            frame[label] = frame[label].cat.set_categories(dtype.categories)
        elif frame[label].dtype != dtype:
            frame[label] = frame[label].astype(dtype)
    return frame


@contextmanager
def _parsing(file: File, given: Mapping[str, Any], *, is_whole: bool) -> Iterator[Any]:
    """`pd.read_csv` for the file's text, with what `given` leaves open filled in."""
    blocks = chunks.unfenced(file, given.get("encoding"), given.get("encoding_errors", "strict"))
    # pandas would cut a value at its first NUL, with which fixed-width exports pad.
    blocks = (block.replace(b"\0", b"") for block in (file.limited(blocks) if is_whole else blocks))
    found: dict[str, Any] = {}
    if line_end := given.get("lineterminator"):
        sample, top = next(blocks), 0
    else:
        sample = chunks.opening(blocks)
        if b"\n" not in sample:
            sample, blocks = sample.replace(b"\r", b"\n"), (block.replace(b"\r", b"\n") for block in blocks)
        found, top = _detected(sample, given)
    is_native = given.get("engine", "c") == "c" and not given.get("skipfooter")
    if is_native and (line_end or len(given.get("sep", given.get("delimiter", ",")) or "??") == 1):
        found["low_memory"] = False  # or else a column's dtype would depend on pandas' own parts
    options = {**found, **given, "encoding": "utf-8", "compression": None}
    try:
        yield partial(pd.read_csv, text.joined(itertools.chain([sample[top:]], blocks)), **options)
    except pd.errors.ParserError as error:
        above = sample.count(b"\n", 0, top)
        cause = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + above), str(error))
        raise ValueError(f"{cause.strip()}. Check the quotes, or give the separator (sep).") from error


def _detected(sample: bytes, given: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """Options for pandas, and where its text is to begin."""
    sep = given.get("sep", given.get("delimiter"))
    if given.keys() & {"dialect", "delim_whitespace"} or len(sep or "") > 1:
        return {}, 0
    is_placed = given.keys() & {"header", "skiprows", "comment", "names", "skip_blank_lines"}
    options = Options(
        sep, given.get("quotechar"), names=given.get("names"), header=False if is_placed else None
    )
    layout = find_layout(
        sample, replace(options, names=options.names and list(options.names)), like_pandas=True
    )
    found: dict[str, Any] = {} if given.keys() & {"sep", "delimiter"} else {"sep": layout.sep}
    if layout.ends_in_separator and not given.keys() & {"index_col", "usecols"}:
        found |= {"index_col": False}
    if layout.has_decimal_comma and given.get("thousands") != ",":
        found["decimal"] = ","
    return found, 0 if is_placed and (
        given.keys() & {"skiprows"} or not sample[: layout.top].strip()
    ) else layout.top


def _typed(file: File, given: Mapping[str, Any]) -> _CsvPart | None:
    """A first pass finds the dtypes of the whole. None if they are of kinds that only the whole can show."""
    seen: dict[Hashable, set[Any]] = {}
    rows, levels = 0, set()
    part = _CsvPart(file, given, pd.DataFrame(), 0, nbytes=min(spare_bytes(), 1 << 26))
    for frame in part.chunks():
        rows, header = rows + len(frame), frame.iloc[:0].copy()
        levels.add(tuple(frame.index[:0].to_frame().dtypes))
        for label, column in frame.items():
            is_flags = column.dtype == object and pd.api.types.infer_dtype(column) == "boolean"
            is_empty = column.dtype == np.float64 and column.isna().all()
            kinds = {"flags"} if is_flags else {"empty"} if is_empty else {column.dtype}
            seen.setdefault(label, set()).update(kinds)
    words = pd.Series(["a"]).dtype
    parsed, dtypes = dict[Hashable, Any](), dict[Hashable, Any]()
    for label, kinds in seen.items():
        names = set(map(str, kinds))
        if len(kinds) == 1 or names <= {"empty", "float64"}:
            continue
        if names <= {"empty", "int64", "float64"}:
            parsed[label] = dtypes[label] = np.float64
        elif names <= {"empty", "flags", "bool"}:
            dtypes[label] = object
        elif names <= {"empty", "flags", "bool", "int64", "float64", str(words)}:
            parsed[label], dtypes[label] = str, words
        else:
            return None
    if not rows or len(levels) > 1 or not isinstance(known := given.get("dtype", {}), Mapping):
        return None
    return replace(
        part, given={**given, "dtype": parsed | {**known}}, header=header.astype(dtypes), rows=rows
    )


@dataclass(frozen=True, eq=False)
class _Slice:
    frame: pd.DataFrame

    @property
    def rows(self) -> int:
        return len(self.frame)

    def frames(self) -> Iterator[pd.DataFrame]:
        yield self.frame


@dataclass(frozen=True, eq=False)
class _CsvPart:
    """All of a file, since pandas' options may count lines from its start."""

    file: File
    given: Mapping[str, Any]
    header: pd.DataFrame
    rows: int
    columns: Sequence[Hashable] = ()
    nbytes: int = 0

    def chunks(self) -> Iterator[pd.DataFrame]:
        with reading(self.file.path), _parsing(self.file, self.given, is_whole=False) as parse:
            reader = parse(chunksize=256)
            for frame in reader:
                reader.chunksize = max(self.nbytes // (_BYTES_PER_FIELD * (frame.shape[1] + 1)), 256)
                yield frame

    def frames(self) -> Iterator[pd.DataFrame]:
        dtypes = self.header[list(self.columns)].dtypes.to_dict()
        return (frame[list(self.columns)].astype(dtypes) for frame in self.chunks())
