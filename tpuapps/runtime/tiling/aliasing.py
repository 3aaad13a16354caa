"""Whether writing to one array may change another, through memory or through a file."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tpuapps.core import Array
from tpuapps.core.tiles import Source

_LIBRARIES = ("tpuapps", "zarr", "h5py", "netCDF4", "xarray", "dask", "jax", "jaxlib")


def shares_values(first: Any, second: Any) -> bool | None:
    """None where that cannot be told, as for a wrapper such as Dask's or xarray's."""
    if first is second:
        return True
    if not all(isinstance(x, Source) and not isinstance(x, Array | np.generic) for x in (first, second)):
        return False
    if (
        isinstance(first, np.ndarray)
        and isinstance(second, np.ndarray)
        and np.may_share_memory(first, second)
    ):
        return True
    for one, other in ((first, second), (second, first)):
        if not isinstance(one, np.ndarray) and _package(one) not in _LIBRARIES:
            # A caller's own class is taken to be the arrays that it holds.
            held = (
                x
                for x in getattr(one, "__dict__", {}).values()
                if isinstance(x, np.ndarray) or _package(x) in _LIBRARIES
            )
            return False if all(shares_values(x, other) is False for x in held) else None
    place, other_place = _place(first), _place(second)
    if is_private_memory(first) or is_private_memory(second):
        is_known = (isinstance(first, np.ndarray) or place) and (
            isinstance(second, np.ndarray) or other_place
        )
        return False if is_known else None
    if place is None or other_place is None:
        return None
    (path, part), (other_path, other_part) = place, other_place
    if not (path.samefile(other_path) or path in other_path.parents or other_path in path.parents):
        return False
    if isinstance(part, range) and isinstance(other_part, range):
        return part.start < other_part.stop and other_part.start < part.stop
    return part == other_part if type(part) is type(other_part) else None


def is_private_memory(value: Any) -> bool:
    """Whether this is memory that NumPy allocated, which no file or second mapping can reach."""
    return isinstance(value, np.ndarray) and _root(value).flags.owndata


def _root(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _place(value: Any) -> tuple[Path, Any] | None:
    """The file or folder that holds the values, and which part of it they are."""
    path: Any = None
    part: Any = None
    if isinstance(value, np.ndarray) and isinstance(root := _root(value), np.memmap):
        path, shift = root.filename, root.offset - root.ctypes.data
        part = range(*(address + shift for address in np.lib.array_utils.byte_bounds(value)))
    elif getattr(value, "is_stored", False):
        path = getattr(value, "path", None)
    elif _is_from(value, "zarr", "Array") and isinstance(getattr(value.store, "root", None), Path):
        path = value.store.root / value.path
    elif _is_from(value, "h5py", "Dataset") and not (value.is_virtual or value.external):
        path, part = value.file.filename, value.id
    return (Path(path).resolve(), part) if isinstance(path, str | Path) and os.path.exists(path) else None


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_from(value: Any, package: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(package), name, ()))
