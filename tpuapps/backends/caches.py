"""Where this user's compiled programs and measured rates are kept."""

import os
from pathlib import Path


def cache_folder() -> Path | None:
    """The folder, which need not exist yet, or None if TPUAPPS_CACHE_DIR is empty."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tpuapps")
    root = os.environ.get("TPUAPPS_CACHE_DIR", default)
    return Path(root) if root else None
