"""Where this user's compiled programs and measured rates are kept."""

import os
from pathlib import Path


def cache_folder() -> Path | None:
    """The folder, which need not exist yet, or None if TPUAPPS_CACHE_DIR is empty or there is no home."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("TPUAPPS_CACHE_DIR", "" if base.startswith("~") else os.path.join(base, "tpuapps"))
    return Path(root) if root else None
