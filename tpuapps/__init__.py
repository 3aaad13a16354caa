"""Joins, sequence alignment, stencil physics and linear algebra as tensor programs for TPU, GPU and CPU."""

import importlib
from typing import Any

from tpuapps import versions  # noqa: F401 (a NumPy that is too old is refused before it is used)

# isort: split
from tpuapps import numpy
from tpuapps.core import Array, block_until_ready, cond, scan, stop_gradient, while_loop
from tpuapps.runtime import (
    Budget,
    Device,
    DeviceError,
    HostStrategy,
    Operation,
    Piece,
    Plan,
    Profile,
    Strategy,
    Target,
    Tile,
    UnsupportedError,
    Work,
    checkpoint,
    config,
    configure,
    explain,
    grad,
    jit,
    map_batches,
    profile,
    spans,
    value_and_grad,
    vjp,
    vmap,
)
from tpuapps.runtime.devices import devices
from tpuapps.runtime.exporting import export

__version__ = "0.1.0"

__all__ = [
    "Array",
    "Budget",
    "Device",
    "DeviceError",
    "HostStrategy",
    "Operation",
    "Piece",
    "Plan",
    "Profile",
    "Strategy",
    "Target",
    "Tile",
    "UnsupportedError",
    "Work",
    "block_until_ready",
    "checkpoint",
    "cond",
    "config",
    "configure",
    "devices",
    "explain",
    "export",
    "grad",
    "jit",
    "map_batches",
    "numpy",
    "profile",
    "scan",
    "spans",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

# These import pandas or SciPy, so each loads on first use.
_SUBMODULES = ("bio", "db", "graph", "linalg", "ops", "physics", "random", "storage")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"tpuapps.{name}")
    raise AttributeError(f"module 'tpuapps' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext tpuapps` calls: pandas' merges and group-bys are accelerated from then on."""
    importlib.import_module("tpuapps.db.pandas.acceleration").load_ipython_extension(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module("tpuapps.db.pandas.acceleration").unload_ipython_extension(shell)
