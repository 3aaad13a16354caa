"""The one way to write a file: beside the target, compressed as named, and put in its place in one step.

It imports nothing from the package, because every layer has a writer.
"""

import bz2
import contextlib
import errno
import glob
import gzip
import io
import lzma
import os
import re
import shutil
import stat
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

Target = str | os.PathLike[str]

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
_OTHER_ARCHIVES = (".tar", ".tgz", ".7z", ".rar", ".bgz", ".lz4", ".lzma", ".br")


@contextlib.contextmanager
def open_output(
    target: Target | None, mode: Literal["w", "wb"] = "w", *, inputs: Iterable[Any] = ()
) -> Iterator[IO[Any]]:
    """A stream of UTF-8 text or of bytes, which replaces `target` if the block ends without an error.

    None is standard output. Devices, pipes and names such as /dev/stdout are written directly.
    `inputs` are as for `check_output`.
    """
    check_output(target, inputs)
    if target is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        yield sys.stdout if mode == "w" else sys.stdout.buffer
        return
    path = Path(target).expanduser()
    with _naming(path), contextlib.ExitStack() as stack:
        if (descriptor := _descriptor(path)) is not None:  # opening it again would undo the shell's >>
            sys.stdout.flush()
            stream: Any = stack.enter_context(open(descriptor, "wb", closefd=False))
        elif path.exists() and not path.is_file():
            stream = stack.enter_context(open(path, "wb"))
        else:
            stream = stack.enter_context(open(stack.enter_context(replacing(path)), "wb"))
        if path.suffix.lower() in COMPRESSIONS:
            stream = stack.enter_context(_compressor(stream, path, stack))
        if mode == "w":
            stream = stack.enter_context(io.TextIOWrapper(stream, encoding="utf-8", newline="\n"))
        yield stream


@contextlib.contextmanager
def replacing(target: Target) -> Iterator[Path]:
    """The step beneath `open_output`, for a folder, or a library that needs a path. It compresses nothing."""
    named = Path(target).expanduser()
    path = Path(os.path.realpath(named))  # a symbolic link stays one
    with _naming(named):
        try:
            # In a folder of its own the draft is private, and has the name that tells libraries its format.
            folder = tempfile.TemporaryDirectory(dir=path.parent, prefix=".tpuapps-")
        except OSError as error:
            raise OSError(error.errno, error.strerror) from None
        with folder:
            draft = Path(folder.name, named.name)
            yield draft
            sync(draft)
            if path.exists():
                _copy_permissions(path, draft)
            old = draft.with_name("old" if draft.name != "old" else "older")
            try:
                if draft.is_dir() and path.is_dir():  # a folder cannot be renamed over a full one
                    path.rename(old)
                os.replace(draft, path)
            finally:
                if old.exists() and not path.exists():
                    old.rename(path)


def check_output(target: Target | None, inputs: Iterable[Any] = ()) -> None:
    """Refuse a target that cannot be written or is an input. Commands call this before their work.

    An input is a path, a folder, a glob, an open file, or "-" for standard input. Anything else is ignored.
    """
    if target is not None and os.fspath(target).endswith(os.sep):
        raise ValueError(f"cannot write {target}: that names a folder. Add the name of a file.")
    path = None if target is None else Path(target).expanduser()
    status = _status(sys.stdout if path is None else path)
    if path is not None:
        _check_writable(path)
    if status is not None and not stat.S_ISREG(status.st_mode):
        return  # a terminal or a pipe can be both read and written
    name = path or "standard output"
    for source in inputs:
        if isinstance(source, str | os.PathLike):
            source = sys.stdin if os.fspath(source) == "-" else os.path.expanduser(source)
        is_folder = isinstance(source, str) and os.path.isdir(source)
        if path and is_folder and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(source)):
            raise ValueError(f"cannot write {name}: it is in the input folder {source}. Write it elsewhere.")
        others = map(_status, files_in(source) if isinstance(source, str) else [source])
        if status and any(other and os.path.samestat(status, other) for other in others):
            raise ValueError(f"cannot write {name}: it is one of the inputs. Write to another file.")


def format_suffix(target: Target) -> str:
    """The ending that names the format, in lower case: ".tsv" for "hits.TSV.gz"."""
    path = Path(target)
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def sync(path: Target) -> None:
    """Return once a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _check_writable(path: Path) -> None:
    real = Path(os.path.realpath(path))
    if format_suffix(path) in _OTHER_ARCHIVES:
        raise ValueError(f"cannot write {path}: the ways to compress are {', '.join(COMPRESSIONS)}.")
    if _descriptor(path) is not None:
        return
    if real.is_dir() or not real.parent.is_dir():
        kind = IsADirectoryError if real.is_dir() else FileNotFoundError
        raise kind(f"cannot write {path}: give a file in a folder that exists.")
    if real.exists() and not os.access(real, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only. Write to another file.")
    if (real.is_file() or not real.exists()) and not os.access(real.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: its folder is read-only. Write it elsewhere.")


def _status(file: Any) -> os.stat_result | None:
    """None for what is no file, such as a sequence's letters or a stream in memory."""
    try:
        return os.stat(file if isinstance(file, str | os.PathLike) else file.fileno())
    except (OSError, ValueError, AttributeError, TypeError):
        return None


def files_in(source: str) -> Iterator[str]:
    """What a path or a glob names, and all that lies below it."""
    for match in [source] if os.path.exists(source) else glob.iglob(source, recursive=True):
        yield match
        if os.path.isdir(match):
            yield from glob.iglob(os.path.join(glob.escape(match), "**"), recursive=True)


def _descriptor(path: Path) -> int | None:
    """The open file that a name such as /dev/stdout or /dev/fd/3 stands for."""
    for _ in range(40):  # as many links as the kernel follows
        folder = os.path.realpath(path.parent)
        if re.fullmatch(rf"/(dev|proc/{os.getpid()})/fd", folder) and path.name.isdecimal():
            return int(path.name)
        if not path.is_symlink():
            return None
        path = Path(folder, path.readlink())
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))


def _compressor(stream: IO[bytes], path: Path, stack: contextlib.ExitStack) -> Any:
    match path.suffix.lower():
        case ".gz":
            return gzip.GzipFile(path.stem, "wb", 6, stream, mtime=0)
        case ".bz2":
            return bz2.BZ2File(stream, "wb")
        case ".xz":
            return lzma.LZMAFile(stream, "wb")
        case ".zst":
            import pyarrow

            return pyarrow.CompressedOutputStream(stream, "zstd")
    member = zipfile.ZipInfo(path.stem, time.localtime()[:6])
    member.compress_type, member.external_attr = zipfile.ZIP_DEFLATED, 0o644 << 16
    return stack.enter_context(zipfile.ZipFile(stream, "w")).open(member, "w", force_zip64=True)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in (-1, status.st_uid):  # a group's member may keep the group, and only root the owner
        with contextlib.suppress(OSError):
            os.chown(new, owner, status.st_gid)
    with contextlib.suppress(PermissionError):  # some mounted file systems have no permissions to set
        shutil.copystat(old, new)  # access lists too
        os.utime(new)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Errors of writing name no file, or the draft."""
    try:
        yield
    except OSError as error:
        if error.filename is not None and ".tpuapps-" not in str(error.filename):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
