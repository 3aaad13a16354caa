"""Taking matrices by NumPy's rules, and running a kernel of `ops.factor` on them as one program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.factor.batches import Parts, check_matrices, over_batches
from tpuapps.runtime import jit


def as_floats(x: Any) -> Array:
    """As in NumPy, integers and booleans become float64."""
    x = core.asarray(x)
    return core.astype(x, np.float64 if x.dtype.kind in "biu" else x.dtype)


def as_matrices(function: str, x: Any, *, square: bool = False) -> Array:
    x = as_floats(x)
    check_matrices(f"linalg.{function}", "the input", x, square=square, error=LinAlgError)
    if x.dtype.itemsize < 4:
        raise TypeError(f"linalg.{function} does not work in {x.dtype}. Convert the array to float32.")
    return x


@functools.cache
def compiled(kernel: Callable[..., Parts]) -> Callable[..., Parts]:
    """`kernel` for matrices with any leading axes. Its keyword arguments are static."""

    @functools.wraps(kernel)
    def run(*arrays: Array, **options: Hashable) -> Parts:
        return over_batches(f"linalg.{kernel.__name__}", functools.partial(kernel, **options), *arrays)

    return jit(run, static_argnames=inspect.getfullargspec(kernel).kwonlyargs)
