"""A table as pandas reads it: whole, or as Arrow columns or pieces with the dtypes of the whole."""

from __future__ import annotations

import itertools
import json
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tpuapps.core.optional import require
from tpuapps.storage import files, text, xlsx
from tpuapps.storage.csv import chunks, values
from tpuapps.storage.csv.layout import find_layout
from tpuapps.storage.files import File, reading
from tpuapps.storage.json_lines import by_columns
from tpuapps.storage.options import Options
from tpuapps.storage.parquet import ParquetFile
from tpuapps.storage.parts import Request, spare_bytes, united
from tpuapps.storage.tables import Source, noted_range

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
    """`given` are options of pandas' reader."""

    def __init__(self, origin: Any, given: Mapping[str, Any]) -> None:
        super().__init__(origin, Options())
        self.given = given
        if isinstance(given.get("sheet_name", 0), list | None):
            raise ValueError("sheet_name must name one sheet.")
        if given.get("chunksize") or given.get("iterator"):
            raise ValueError("chunksize and iterator are not supported; large files are read in parts.")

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
        index = pd.RangeIndex(noted_range(numbers), name=numbers["name"]) if numbers else None
        names = [*(name for name in self._noted.names if name not in levels), *levels]
        header = header if index is None else header.set_axis(index[:0])
        return Columnar(source, header, names, visible, index)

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
            keys = {name: values.folder_values(texts) for name, texts in files.keys_of(self._files).items()}
            frames = [
                self._read(file).assign(**{name: keys[name][number].as_py() for name in file.keys})
                for number, file in enumerate(self._files)
            ]
            is_numbered = "index_col" not in self.given
            return pd.concat(frames, ignore_index=is_numbered) if len(frames) > 1 else frames[0]

    def _read(self, file: File) -> pd.DataFrame:
        with reading(file.path):
            if self.format == "xlsx":
                with xlsx.opened(file) as workbook:
                    return pd.read_excel(workbook, **{"engine": "openpyxl", **self.given})
            if self.format == "JSON":
                content = b"".join(file.limited(file.blocks(self.given.get("encoding"))))
                is_lines = content.lstrip().startswith(b"{") and by_columns(file, content) is None
                options = {"lines": is_lines, **self.given, "encoding": "utf-8"}
                return pd.read_json(text.joined([content]), **options)
            with _parsing(file, self.given, is_whole=True) as parse:
                return parse()

    def _parquet_with_options(self) -> pd.DataFrame:
        first = self._contents[0]
        assert isinstance(first, ParquetFile)
        options = {"page_checksum_verification": True, "coerce_int96_timestamp_unit": first.unit}
        if self.given.get("engine") == "fastparquet":
            options = {}
        elif any(one.schema != first.schema for one in self._contents):  # pandas would go by the first file
            keys = pa.schema(self._noted.field(name) for name in self._keys)
            found = {name: array.dictionary for name, array in self._keys.items()}
            hive = require("pyarrow.dataset").HivePartitioning(keys, found)
            options |= {"schema": self._noted, "partitioning": hive}
        paths = [self.origin] if self.origin.is_dir() else [file.binary for file in self._files]
        return pd.read_parquet(paths if len(paths) > 1 else paths[0], **options | {**self.given})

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
        levels = [one for one in notes["index_columns"] if isinstance(one, str) and one in columns]
        notes |= {"columns": list(columns.values()), "index_columns": levels}
        return self._stored.with_metadata({b"pandas": json.dumps(notes)})

    @property
    def _indexes(self) -> list[Any]:
        """The names of stored levels, or the note of a range. A note may have outlived some rows."""
        noted = (self._noted.pandas_metadata or {}).get("index_columns", [])
        ranges = [one for one in noted if isinstance(one, dict) and len(noted_range(one)) == self.rows]
        return ranges or [one for one in noted if one in self._noted.names]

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
    def pieces(self) -> Pieces | None:
        """None unless this is one text file that is too large to be read whole, and need not be."""
        file = self._files[0] if self.format == "CSV" and len(self._files) == 1 else None
        if file is None or file.keys or file.content or self.given.keys() & _WHOLE_FILE_OPTIONS:
            return None
        with reading(file.path), file.open() as stream:
            size = file.size * (2 if stream.seekable() else 10)
        is_small = file.size < files.SMALL_FILE_BYTES or size < spare_bytes()
        return None if is_small else _typed(file, self.given)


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
    names = None if given.get("names") is None else list(given["names"])
    options = Options(sep, given.get("quotechar"), names=names, header=False if is_placed else None)
    layout = find_layout(sample, options, like_pandas=True)
    for note in layout.notes:
        warnings.warn(note, stacklevel=2)
    found: dict[str, Any] = {} if given.keys() & {"sep", "delimiter"} else {"sep": layout.sep}
    if layout.ends_in_separator and not given.keys() & {"index_col", "usecols"}:
        found |= {"index_col": False}
    if layout.has_decimal_comma and given.get("thousands") != ",":
        found["decimal"] = ","
    is_counted = is_placed and ("skiprows" in given or not sample[: layout.top].strip())
    return found, 0 if is_counted else layout.top


def _typed(file: File, given: Mapping[str, Any]) -> Pieces | None:
    """A first pass finds the dtypes of the whole. None if they are of kinds that only the whole can show."""
    seen: dict[Hashable, set[Any]] = {}
    rows, levels = 0, set()
    for frame in _frames(file, given, min(spare_bytes(), 1 << 26)):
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
    return Pieces(file, {**given, "dtype": parsed | {**known}}, header.astype(dtypes), rows)


def _frames(file: File, given: Mapping[str, Any], nbytes: int) -> Iterator[pd.DataFrame]:
    with reading(file.path), _parsing(file, given, is_whole=False) as parse:
        reader = parse(chunksize=256)
        for frame in reader:
            reader.chunksize = max(nbytes // (_BYTES_PER_FIELD * (frame.shape[1] + 1)), 256)
            yield frame


@dataclass(frozen=True, eq=False)
class Pieces:
    """A text file that is read only from its start, since pandas' options may count lines from there."""

    file: File
    given: Mapping[str, Any]
    header: pd.DataFrame
    rows: int

    def frames(self, nbytes: int) -> Iterator[pd.DataFrame]:
        return (
            frame.astype(self.header.dtypes.to_dict()) for frame in _frames(self.file, self.given, nbytes)
        )
