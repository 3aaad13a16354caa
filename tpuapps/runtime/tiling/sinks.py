"""What `out=` means: a path, a stored array or a NumPy array, turned into a sink of tiles."""

import contextlib
import importlib
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tpuapps.backends.hardware import host_memory
from tpuapps.core import Array
from tpuapps.core.dispatch import current_trace
from tpuapps.core.tiles import Sink
from tpuapps.runtime.configuration import settings
from tpuapps.runtime.planning.plans import current_explanation
from tpuapps.runtime.tiling.aliasing import is_private_memory, shares_values

# Storage lies above the runtime, so it is found by name, when a path first needs it.
_PATH_WRITER = "tpuapps.storage.arrays.drafts"


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


@contextlib.contextmanager
def open_sink(
    operation: str, out: Any, shape: tuple[int, ...], dtype: Any, *, inputs: Sequence[Any] = ()
) -> Iterator[Any]:
    """Give the sink for a result of this shape and dtype, or None if `out` is None.

    Fill all of it inside the block, and return it to the caller after the block. What is on disk changes only
    if the block ends without an error. `out` may be one of `inputs`.

    >>> with open_sink("example", np.zeros(3), (3,), np.float64) as sink:
    ...     sink[1:] = 7
    >>> sink
    array([0., 7., 7.])
    """
    if out is None:
        yield None
        return
    if current_trace() is not None:
        raise TypeError(f"{operation}: out= cannot be used inside a compiled function. Use the result.")
    if not is_path(out):
        _check(operation, out, tuple(shape), np.dtype(dtype))
    if current_explanation() is not None:
        yield _Discard(tuple(shape), np.dtype(dtype))
    elif is_path(out) or getattr(out, "is_stored", False):
        with importlib.import_module(_PATH_WRITER).writing(out, shape, dtype) as draft:
            yield draft
    elif any(shares_values(out, value) is not False for value in inputs):
        # Later pieces must still read the old values.
        buffer = _buffer(out, tuple(shape), np.dtype(getattr(out, "dtype", dtype)))
        yield buffer
        out[(slice(None),) * len(shape)] = buffer
    else:
        yield out


@contextlib.contextmanager
def open_sinks(
    operation: str, out: Any, results: Sequence[tuple[tuple[int, ...], Any]], *, inputs: Sequence[Any] = ()
) -> Iterator[tuple[Any, ...] | None]:
    """`open_sink` for several results, each given as (shape, dtype). `out` has an entry for each."""
    if out is None:
        yield None
        return
    if not isinstance(out, tuple | list) or len(out) != len(results) or any(x is None for x in out):
        raise TypeError(
            f"{operation} has {len(results)} results, so out must be a tuple of as many paths or arrays."
        )
    named: list[Any] = [x.path if getattr(x, "is_stored", False) else x for x in out]
    places = [os.path.realpath(os.path.expanduser(x)) for x in named if is_path(x)]
    if len(set(places)) < len(places) or any(shares_values(x, y) for n, x in enumerate(out) for y in out[:n]):
        raise ValueError(f"{operation}: out names the same array twice. Give each result its own.")
    with contextlib.ExitStack() as stack:
        sinks = tuple(
            stack.enter_context(open_sink(operation, one, shape, dtype, inputs=inputs))
            for one, (shape, dtype) in zip(out, results, strict=True)
        )
        yield sinks
        # A full disk must show before the first of them is switched.
        for sink in sinks:
            if hasattr(sink, "flush"):
                sink.flush()


def _check(operation: str, out: Any, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if isinstance(out, Array) or not isinstance(out, Sink):
        raise TypeError(
            f"{operation}: out must be a path, a stored array or a NumPy array, not {type(out).__name__}."
        )
    if tuple(out.shape) != shape:
        raise ValueError(
            f"{operation}: the result has shape {shape}, but out has shape {tuple(out.shape)}. "
            "Give an array of that shape, or a path."
        )
    if not np.can_cast(dtype, out_dtype := getattr(out, "dtype", dtype), "same_kind"):
        raise TypeError(
            f"{operation}: the result is {dtype}, which out ({out_dtype}) cannot hold. "
            "Give an array of that dtype, or a path."
        )
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError(f"{operation}: out is read-only. Give a writable array, or a path.")


def _buffer(out: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Room for the whole result: a temporary file, if `out` is on disk and may be too large for memory."""
    nbytes = math.prod(shape) * dtype.itemsize
    if is_private_memory(out) or nbytes <= (settings().memory_limit or host_memory() // 4):
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # a disk that fills under a memory map kills the process
            os.posix_fallocate(file.fileno(), 0, nbytes)
        return np.memmap(file, dtype, "r+", shape=shape)


class _Discard:
    """Stands for `out` under `explain`, which must change nothing."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape = shape
        self.dtype = dtype

    def __setitem__(self, region: Any, values: Any) -> None:
        pass
