"""One file of named arrays that opens by memory map: the form of stored databases and indexes.

The file has a mark, the arrays on 64-byte boundaries, a JSON directory, the directory's offset, and a CRC-32
of all that. The directory comes last, so that arrays can be written as they are made.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tpuapps.outputs import COMPRESSIONS, Target, open_output

MARK = b"\x89TPUAPPS\r\n\x1a\n"
_ALIGNMENT = 64
_OFFSET, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


class Archive(NamedTuple):
    """`arrays` are read-only, and the system pages them in. `facts` is what the writer added."""

    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]


def write_archive(
    path: Target,
    kind: str,
    version: int,
    arrays: Iterable[tuple[str, np.ndarray]],
    facts: Mapping[str, Any] | None = None,
) -> None:
    """Replace `path` in one step. `kind` names the content in errors. `facts` is read after the arrays."""
    if Path(path).suffix.lower() in COMPRESSIONS:
        raise ValueError(f"cannot write {path}: a {kind} is read in place, so it cannot be compressed.")
    with open_output(path, "wb") as stream:
        size = checksum = 0

        def write(data: Any) -> None:
            nonlocal size, checksum
            stream.write(data)
            size, checksum = size + len(data), zlib.crc32(data, checksum)

        write(MARK)
        entries = {}
        for name, array in arrays:
            write(bytes(-size % _ALIGNMENT))
            entries[name] = array.dtype.str, array.shape, size
            write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        directory = {"kind": kind, "version": version, "arrays": entries, "facts": dict(facts or {})}
        write(json.dumps(directory).encode() + _OFFSET.pack(size))
        stream.write(_CHECKSUM.pack(checksum))


def is_archive(path: Any) -> bool:
    """Whether this is the path of a file that starts with the mark. A pipe is left unread."""
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(os.path.expanduser(path)):
        return False
    with open(os.path.expanduser(path), "rb") as file:
        return file.read(len(MARK)) == MARK


def open_archive(path: Target, kind: str, version: int) -> Archive:
    """Raises `ValueError` if any byte is damaged, or the file is of another kind or version."""
    again = f"Make the {kind} again from its sequences."
    if not is_archive(path):
        os.stat(os.path.expanduser(path))
        raise ValueError(f"{path} is not a {kind} of tpuapps, or its start is damaged. {again}")
    content = np.asarray(np.memmap(os.path.expanduser(path), np.uint8, "r"))
    end = len(content) - _CHECKSUM.size
    if _CHECKSUM.pack(zlib.crc32(content[:end].data)) != content[end:].tobytes():
        raise ValueError(f"{path} is damaged or cut off: its checksum is wrong. {again}")
    try:
        (start,) = _OFFSET.unpack(content[end - _OFFSET.size : end].tobytes())
        directory = json.loads(content[start : end - _OFFSET.size].tobytes())
        found = directory["kind"], directory["version"]
        if found == (kind, version):
            entries = directory["arrays"].items()
            return Archive({name: _mapped(content, *entry) for name, entry in entries}, directory["facts"])
    except (ValueError, TypeError, KeyError, AttributeError, struct.error) as error:
        raise ValueError(f"{path} is damaged: its directory cannot be read. {again}") from error
    if found[0] != kind:
        raise ValueError(f"{path} is a {found[0]}, not a {kind}. {again}")
    raise ValueError(f"{path} has format {found[1]}, and this version of tpuapps reads {version}. {again}")


def _mapped(content: np.ndarray, dtype: str, shape: list[int], offset: int) -> np.ndarray:
    return np.frombuffer(content, dtype, int(np.prod(shape)), offset).reshape(shape)


def pack_texts(texts: Iterable[str]) -> np.ndarray:
    """Names or titles as an array of bytes."""
    return np.frombuffer(json.dumps(list(texts)).encode(), np.uint8)


def unpack_texts(packed: np.ndarray) -> list[str]:
    return json.loads(packed.tobytes())
