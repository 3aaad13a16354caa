"""The folder of a stored array: room for a new generation, the switch to it, and clearing away the rest."""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tpuapps.core.optional import require
from tpuapps.outputs import sync
from tpuapps.storage.arrays import layout
from tpuapps.storage.arrays.layout import ARRAY, METADATA, metadata_file

# Inside the array's folder, where zarr does not look. It holds a lock and each writer's workspace.
WORK = ".tpuapps"
_LOCK = "lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def workspace(path: str, generation: str) -> Iterator[str]:
    """A folder for the tiles of a new generation. The next writer removes it if this process is killed."""
    _require_replaceable(path)
    existed = os.path.isdir(path)
    folder = os.path.join(path, ARRAY, WORK, generation)
    with contextlib.ExitStack() as stack:
        with _exclusive(path):
            stack.callback(_remove_workspace, path, folder, existed)
            _remove_abandoned(path)
            os.makedirs(folder)
            _lock(stack.enter_context(open(os.path.join(folder, _LOCK), "ab")), wait=False)
        yield folder


def switch(path: str, draft: Path, generation: str) -> dict[str, Any]:
    """Make the zarr array `draft`, which is safely on disk, the one at `path`. Gives its metadata."""
    array, tiles = Path(path, ARRAY), draft / "c"
    with _exclusive(path):
        previous = _encoding(path)
        encoding = "v2" if previous == "default" else "default"
        metadata = layout.marked(json.loads((draft / METADATA).read_bytes()), generation, encoding)
        _remove_tiles(path, encoding)
        try:
            if encoding == "v2" and tiles.is_dir():
                for entry in list(tiles.iterdir()):
                    entry.rename(array / entry.name)
            elif tiles.exists():  # without axes it is one file, and without values there is none
                tiles.rename(array / ("c" if encoding == "default" else "0"))
            sync(array)
            # This also drops any consolidated metadata, which would go on naming the old tiles.
            for file, content in ((Path(path, METADATA), layout.GROUP), (metadata_file(path), metadata)):
                (draft / METADATA).write_text(json.dumps(content), encoding="utf-8")
                sync(draft / METADATA)
                os.replace(draft / METADATA, file)
                sync(file.parent)
            if previous is None:
                with contextlib.suppress(PermissionError):  # a parent need not be readable
                    sync(os.path.dirname(path))
        finally:
            _remove_unused_tiles(path)
    return metadata


def _encoding(path: str) -> str | None:
    """How the current generation names its tiles. Raises for a later format."""
    with contextlib.suppress(layout.CorruptArrayError):
        if metadata := layout.read_metadata(path):
            return metadata["chunk_key_encoding"]["name"]
    return None


def _require_replaceable(path: str) -> None:
    """Refuse to write over anything but an empty folder, or an array of a known format."""
    if not os.path.lexists(path):
        return
    array = os.path.join(path, ARRAY)
    is_empty = os.path.isdir(path) and not os.listdir(path)
    is_begun = os.path.isdir(array) and os.listdir(path) == [ARRAY] and not os.listdir(array)
    if not (is_empty or is_begun or os.path.isdir(os.path.join(array, WORK)) or _is_marked(path)):
        raise FileExistsError(
            f"{path} exists and is not an array that storage.save wrote. Remove it, or choose another path."
        )
    _encoding(path)


def _is_marked(path: str) -> bool:
    for file in (metadata_file(path), Path(path, METADATA)):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if b'"tpuapps_format"' in file.read_bytes():
                return True
    return False


def _lock(stream: IO[bytes], *, wait: bool) -> bool:
    """Try to lock a file until it is closed, or its process dies. Fails on a file system without locks."""
    fcntl = require("fcntl", "Writing a stored array")
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if not isinstance(error, BlockingIOError) and error.errno not in _NO_LOCKS:
            raise
        return False
    return True


@contextlib.contextmanager
def _exclusive(path: str) -> Iterator[None]:
    """Keep other writers of this array waiting."""
    file = os.path.join(path, ARRAY, WORK, _LOCK)
    while True:
        os.makedirs(os.path.dirname(file), exist_ok=True)
        with open(file, "ab") as stream:
            _lock(stream, wait=True)
            # The last holder may have failed in a first write, and taken the folder away.
            if os.path.exists(file) and os.path.samestat(os.stat(file), os.fstat(stream.fileno())):
                yield
                return


def _remove_workspace(path: str, folder: str, keep_path: bool) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.exists(metadata_file(path)):
        return
    # A first write that failed leaves nothing. An error here must not hide the one that made it fail.
    with contextlib.suppress(OSError), _exclusive(path):
        array = os.path.join(path, ARRAY)
        if os.listdir(array) == [WORK] and os.listdir(os.path.join(array, WORK)) == [_LOCK]:
            shutil.rmtree(array)
            _remove(os.path.join(path, METADATA))
            if not keep_path:
                os.rmdir(path)


def _remove_abandoned(path: str) -> None:
    work = os.path.join(path, ARRAY, WORK)
    for name in set(os.listdir(work)) - {_LOCK}:
        try:
            with open(os.path.join(work, name, _LOCK), "r+b") as stream:
                is_abandoned = _lock(stream, wait=False)
        except (FileNotFoundError, NotADirectoryError):
            is_abandoned = True
        if is_abandoned:
            shutil.rmtree(os.path.join(work, name), ignore_errors=True)
    _remove_unused_tiles(path)


def _remove_unused_tiles(path: str) -> None:
    if (encoding := _encoding(path)) is not None:
        _remove_tiles(path, "v2" if encoding == "default" else "default")
    elif not os.path.exists(metadata_file(path)):
        _remove_tiles(path, "default")


def _remove_tiles(path: str, encoding: str) -> None:
    array = os.path.join(path, ARRAY)
    for name in ["c"] if encoding == "default" else filter(str.isdecimal, os.listdir(array)):
        _remove(os.path.join(array, name))


def _remove(entry: str) -> None:
    if os.path.isdir(entry) and not os.path.islink(entry):
        shutil.rmtree(entry)
    elif os.path.lexists(entry):
        os.remove(entry)
