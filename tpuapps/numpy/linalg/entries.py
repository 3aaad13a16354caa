"""Functions that pick or multiply entries and factor nothing, with NumPy's signatures."""

from __future__ import annotations

from typing import Any

from tpuapps import core
from tpuapps.core import Array
from tpuapps.numpy import manipulation, products


def diagonal(x: Any, /, *, offset: int = 0) -> Array:
    """The diagonal of the matrices in the last two axes; a positive `offset` is above the main one.

    >>> import numpy as np, tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.diagonal([[1, 2], [3, 4]]))
    array([1, 4])
    """
    if manipulation.ndim(x) < 2:
        raise ValueError(f"linalg.diagonal needs at least two axes, but got shape {manipulation.shape(x)}.")
    return manipulation.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of `diagonal(x, offset=offset)`.

    >>> import numpy as np, tpuapps.numpy as tnp
    >>> int(tnp.linalg.trace([[1, 2], [3, 4]]))
    5
    """
    return core.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def outer(x1: Any, x2: Any, /) -> Array:
    """The matrix of the products of two vectors' elements.

    >>> import numpy as np, tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.outer([1, 2], [3, 4]))
    array([[3, 4],
           [6, 8]])
    """
    x1, x2 = core.asarray(x1), core.asarray(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"linalg.outer needs two vectors, but got shapes {x1.shape} and {x2.shape}.")
    return x1[:, None] * x2[None, :]


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    """The cross product of the 3-vectors along `axis`.

    >>> import numpy as np, tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.cross([1, 0, 0], [0, 1, 0]))
    array([0, 0, 1])
    """
    left, right = core.moveaxis(x1, axis, -1), core.moveaxis(x2, axis, -1)
    if left.shape[-1] != 3 or right.shape[-1] != 3:
        raise ValueError(
            f"linalg.cross needs 3 elements on axis {axis}, not {left.shape[-1]} and {right.shape[-1]}."
        )
    return products.cross(left, right, axisc=axis)
