"""The rates that calibration measured on this machine: a JSON file for each device, in the cache folder."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpuapps.backends.caches import cache_folder
from tpuapps.outputs import open_output

_VERSION = 1


def path_for(device: str) -> Path | None:
    root = cache_folder()
    return root and root / "rates" / (re.sub(r"\W+", "-", device).strip("-").lower() + ".json")


def read(device: str) -> dict[str, float]:
    """The stored rates by name. A file that is absent, damaged or of another version gives none."""
    if (path := path_for(device)) is None:
        return {}
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    match stored:
        case {"version": version, "rates": dict(rates)} if version == _VERSION:
            return {name: x for name, x in rates.items() if isinstance(x, int | float) and 0 < x < math.inf}
    return {}


def write(device: str, rates: Mapping[str, Any]) -> Path | None:
    if (path := path_for(device)) is not None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open_output(path) as stream:
            json.dump({"version": _VERSION, "device": device, "rates": rates}, stream, indent=1)
    return path
