"""Compiled JAX programs on disk, so that a second process need not compile them.

JAX's own disk cache is a process-wide setting, which is the user's to make. A file here is a SHA-256
digest followed by the program; it can be deleted at any time.
"""

import contextlib
import hashlib
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from tpuapps.backends import hardware
from tpuapps.backends.caches import cache_folder
from tpuapps.backends.jax import internals
from tpuapps.outputs import open_output

_FORMAT = "programs-v1"
_REVISION = 2  # of what a file holds. Files of another revision are never read, and age out.
_MAX_BYTES = 512 << 20
_SLACK_BYTES = 32 << 20
_DIGEST_BYTES = 32
_bytes_until_trim = 0


def path_for(text: str, options: Mapping[str, Any], handles: Sequence[Any]) -> Path | None:
    """Where this program belongs, or None if the cache is switched off.

    It must have been lowered with `keep_unused`, or its text would not tell which arguments it reads.
    """
    if (root := cache_folder()) is None:
        return None
    identity = (
        *(_REVISION, jax.__version__, internals.JAXLIB_VERSION, handles[0].client.platform_version),
        *((handle.device_kind, handle.id) for handle in handles),
        *(platform.machine(), hardware.cpu_field("flags"), hardware.cpu_field("Features"), os.cpu_count()),
        *(os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")),
        *options.items(),
        text,
    )
    return Path(root, _FORMAT, hashlib.sha256(repr(identity).encode()).hexdigest())


def read(path: Path | None, lowered: Any, handles: Sequence[Any]) -> Any | None:
    """The stored program, or None if it is absent or damaged."""
    if path is None:
        return None
    try:
        content = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):  # a read-only folder still serves
        path.touch()
    digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    if hashlib.sha256(payload).digest() != digest:
        return None
    return internals.deserialize(payload, lowered, handles)


def write(path: Path | None, executable: Any) -> None:
    if path is None:
        return
    try:
        payload = internals.serialize(executable)
    except (ValueError, NotImplementedError, jax.errors.JaxRuntimeError):  # not every program can be stored
        return
    if len(payload) > _SLACK_BYTES:  # mostly a user's data, built in as constants
        return
    with contextlib.suppress(OSError):  # a read-only or full disk only costs a compilation
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open_output(path, "wb") as stream:
            stream.write(hashlib.sha256(payload).digest() + payload)
        _trim(path.parent, len(payload))


def _trim(folder: Path, added: int) -> None:
    """Delete the least recently used programs beyond the limit. The folder is listed only now and then."""
    global _bytes_until_trim
    _bytes_until_trim -= added
    if _bytes_until_trim > 0:
        return
    _bytes_until_trim = _SLACK_BYTES
    programs = filter(os.DirEntry.is_file, os.scandir(folder))  # the folders are writers' drafts
    files = sorted(((entry.stat(), entry.path) for entry in programs), key=lambda f: -f[0].st_mtime)
    total = 0
    for status, path in files:
        total += status.st_size
        if total > _MAX_BYTES - _SLACK_BYTES:
            os.unlink(path)
