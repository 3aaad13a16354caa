"""Norms of vectors and matrices, with NumPy's signatures."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.primitives.shapes import axis_tuple
from tpuapps.numpy.linalg.arguments import as_floats
from tpuapps.numpy.linalg.decompositions import svdvals
from tpuapps.ops.factor.stacks import squared_magnitude

Axes = int | tuple[int, ...] | None


def _largest(magnitudes: Array, axis: Axes, keepdims: bool = False) -> Array:
    """The largest of no magnitudes is zero, as their sum is."""
    return (core.max if magnitudes.size else core.sum)(magnitudes, axis=axis, keepdims=keepdims)


def vector_norm(x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    """The `ord`-norm of the elements along `axis` (by default, of all of them).

    >>> import tpuapps.numpy as tnp
    >>> float(tnp.linalg.vector_norm([3.0, 4.0]))
    5.0
    """
    if isinstance(ord, str):
        raise ValueError(f"linalg.vector_norm: ord must be a number, not {ord!r}.")
    x = as_floats(x)
    if ord == 2:
        return core.sqrt(core.sum(squared_magnitude(x), axis=axis, keepdims=keepdims))
    magnitudes = core.abs(x)
    if ord == np.inf:
        return _largest(magnitudes, axis, keepdims)
    if ord == -np.inf:
        return core.min(magnitudes, axis=axis, keepdims=keepdims)
    if ord == 0:
        return core.sum(x != 0, axis=axis, dtype=magnitudes.dtype, keepdims=keepdims)
    if ord == 1:
        return core.sum(magnitudes, axis=axis, keepdims=keepdims)
    return core.sum(magnitudes ** float(ord), axis=axis, keepdims=keepdims) ** (1 / float(ord))


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    """The norm of the matrices in the last two axes. `ord` is "fro", "nuc", ±1, ±2 or ±inf.

    >>> import tpuapps.numpy as tnp
    >>> float(tnp.linalg.matrix_norm([[1.0, -2.0], [3.0, 4.0]], ord=1))
    6.0
    """
    x = as_floats(x)
    if x.ndim < 2:
        raise ValueError(f"linalg.matrix_norm needs at least two axes, but got shape {x.shape}.")
    if ord in ("fro", "f"):
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = core.sum(svdvals(x), axis=-1)
    elif ord in (1, -1, 2, -2, np.inf, -np.inf):
        order = float(ord)
        sizes = svdvals(x) if abs(order) == 2 else core.sum(core.abs(x), axis=-2 if abs(order) == 1 else -1)
        result = _largest(sizes, -1) if order > 0 else core.min(sizes, axis=-1)
    else:
        raise ValueError(f'linalg.matrix_norm: ord must be "fro", "nuc", ±1, ±2 or ±inf, not {ord!r}.')
    return result[..., None, None] if keepdims else result


def norm(x: Any, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """`vector_norm` over one axis or `matrix_norm` over two. By default, the 2-norm of all elements.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.norm([[3.0, 4.0], [5.0, 12.0]], axis=1))
    array([ 5., 13.])
    """
    x = as_floats(x)
    axes = axis_tuple(axis, x.ndim)
    if ord is None and (axis is None or len(axes) in (1, 2)):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(
            f"linalg.norm works over one or two axes, not {len(axes)}. Use vector_norm for more."
        )
    result = matrix_norm(core.moveaxis(x, axes, (-2, -1)), ord=ord)
    return core.expand_dims(result, axes) if keepdims else result
