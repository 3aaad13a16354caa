"""Where this user's compiled programs and measured rates are kept."""

import os
import tempfile
from pathlib import Path


def cache_folder() -> Path | None:
    """The folder, which need not exist yet, or None if TPUAPPS_CACHE_DIR is empty or there is no home."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("TPUAPPS_CACHE_DIR", "" if base.startswith("~") else os.path.join(base, "tpuapps"))
    return Path(root) if root else None


def write_atomically(path: Path, content: bytes) -> None:
    """Another process reads either the old file or the whole new one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)
