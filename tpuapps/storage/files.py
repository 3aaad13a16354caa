"""The files that a path, a folder or a glob names, and the format of each."""

from __future__ import annotations

import glob
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from tpuapps.outputs import files_in
from tpuapps.storage import text

# A file that is small, or is read whole, may unpack to this much, or to this many times its size.
MAX_UNPACKED_BYTES = 1 << 28
MAX_EXPANSION = 100
SMALL_FILE_BYTES = 1 << 21
_WORKBOOK = re.compile(rb"(?s)PK\x03\x04.{26}(\[Content_Types]|(_rels|docProps|xl|customXml)/)")
_NO_DATA = re.compile(
    r"(?i)\.|~\$|_(?!.*\.(csv|tsv|parquet|jsonl|xlsx)\b)[^=]*$|(readme|licen[sc]e)(\.(md|txt|rst))?$"
)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Name the file in errors."""
    try:
        yield
    except (ValueError, OSError, pa.ArrowException) as error:
        # Arrow reports damage as an OSError that has no error number.
        if getattr(error, "errno", None) is not None or str(error).startswith("cannot read"):
            raise
        raise ValueError(f"cannot read {name}: {str(error).strip()}") from error


@dataclass(frozen=True, eq=False)
class File:
    """`keys` are those of the `name=value` folders above it. A pipe has its `content` here."""

    path: Path
    keys: dict[str, str | None] = field(default_factory=dict)
    content: bytes | None = None

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.content is None else len(self.content)

    @property
    def binary(self) -> str | pa.BufferReader:
        """What Arrow's readers take."""
        return str(self.path) if self.content is None else pa.BufferReader(self.content)

    def open(self) -> AbstractContextManager[io.BufferedReader]:
        return text.open_bytes(self.path if self.content is None else io.BytesIO(self.content))

    def blocks(self, encoding: str | None, errors: str = "strict") -> Iterator[bytes]:
        """The text as UTF-8."""
        with self.open() as stream:
            blocks = text.utf8_blocks(stream, str(self.path), encoding, errors)
            yield from self.limited(blocks) if self.size < SMALL_FILE_BYTES else blocks

    def limited(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        left = max(MAX_UNPACKED_BYTES, MAX_EXPANSION * self.size)
        for block in blocks:
            if (left := left - len(block)) < 0:
                raise ValueError(
                    f"it unpacks to over {MAX_EXPANSION} times its size and {MAX_UNPACKED_BYTES >> 20} MB. "
                    "Unpack it first."
                )
            yield block

    @cached_property
    def format(self) -> str:
        """The first bytes decide, except that a name can show a file to be damaged."""
        with reading(self.path), pa.input_stream(self.binary, compression=None) as raw:
            start = raw.read(64)
            if start.startswith(b"\xd0\xcf\x11\xe0"):
                raise ValueError("it is an old or encrypted workbook. Save the sheet as xlsx or CSV.")
            if not _WORKBOOK.match(start):  # which is a zip, but not of one file
                with self.open() as stream:
                    start = stream.read(1 << 12)
        if _WORKBOOK.match(start):
            return "xlsx"
        if re.match(rb"PAR1[^\w\t -~\r\n]", start) or self.path.suffix.lower() in (".parquet", ".pq"):
            return "Parquet"
        if not start:
            return "empty"
        if start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
            return "Arrow"
        letters = start.translate(None, b"\0\xef\xbb\xbf\xfe\xff \t\r\n")
        if re.search(r"(?i)\.(nd)?jsonl?\b", self.path.name) and re.match(rb"[\[{/#]", letters):
            return "JSON"
        return "JSON" if re.match(rb'(```\w*)?\[?\{("(\\.|[^"\\])*":|\})', letters) else "CSV"

    def unpacked(self) -> File:
        """For the formats that are not read from start to end."""
        with pa.input_stream(self.binary, compression=None) as raw:
            if _WORKBOOK.match(raw.read(64)):
                return self
        with self.open() as stream:
            if stream.seekable():
                return self
            return replace(self, content=b"".join(self.limited(iter(lambda: stream.read(1 << 20), b""))))


def find_paths(path: Path) -> tuple[Path, list[Path]]:
    """The folder below which names may hold columns, and the files."""
    if path.exists() and not path.is_dir():
        return path.parent, [path]
    if not (path.exists() or glob.has_magic(str(path))):
        raise FileNotFoundError(f"cannot read {path}: there is no such file.")
    fixed = itertools.takewhile(lambda part: not glob.has_magic(part), path.parts)
    root, found = path if path.is_dir() else Path(*fixed), dict[Path, Path]()
    for file in map(Path, sorted(set(files_in(str(path))))):
        if not file.is_dir() and not any(map(_NO_DATA.match, file.relative_to(root).parts)):
            found.setdefault(file.resolve(), file)  # a link such as `latest` would count rows twice
    if any((folder / "_delta_log").exists() for folder in {root, *(one.parent for one in found)}):
        raise ValueError("a Delta table keeps its deleted rows in its files. Export it as Parquet.")
    if not found and root == path:
        raise ValueError("the folder holds no tables.")
    if not found:
        raise FileNotFoundError(f"cannot read {path}: no file matches.")
    return root, list(found.values())


def keys_of(files: Sequence[File]) -> dict[str, pa.Array]:
    """For each name in `name=value` folders, its text for each file."""
    names = dict.fromkeys(name for file in files for name in file.keys)
    return {name: pa.array([file.keys.get(name) for file in files], pa.string()) for name in names}


def open_file(path: Path, root: Path) -> File:
    pairs = (part.split("=", 1) for part in path.relative_to(root).parts[:-1] if "=" in part)
    keys = {
        unquote(key): None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text) for key, text in pairs
    }
    return File(path, keys, None if path.is_file() else path.read_bytes())  # a pipe can be read only once
