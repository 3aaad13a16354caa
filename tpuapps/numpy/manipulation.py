"""Changing shapes, and joining and splitting arrays. As in NumPy, many results are views."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tpuapps import core
from tpuapps.core import Array, views
from tpuapps.core.primitives.conversion import Shape, as_shape
from tpuapps.core.primitives.shapes import Axes, axis_tuple, stand_in
from tpuapps.numpy.support import placed, require_values
from tpuapps.ops.factor.stacks import main_diagonal


def _numbered(x: Array) -> np.ndarray:
    """Each axis has its number as its length, so that NumPy can work out an order of axes."""
    return np.empty(range(x.ndim), bool)


def shape(x: Any, /) -> tuple[int, ...]:
    """The length of each axis.

    >>> shape([[1, 2, 3]])
    (1, 3)
    """
    return x.shape if isinstance(x, Array) else np.shape(x)


def ndim(x: Any, /) -> int:
    """The number of axes.

    >>> ndim([[1, 2, 3]])
    2
    """
    return len(shape(x))


def size(x: Any, /, axis: Axes | None = None) -> int:
    """The number of elements, in all or along `axis`.

    >>> size([[1, 2, 3]])
    3
    """
    sizes = shape(x)
    axes = range(len(sizes)) if axis is None else normalize_axis_tuple(axis, len(sizes))
    return math.prod(sizes[index] for index in axes)


def reshape(x: Any, /, shape: Shape, *, copy: bool | None = None) -> Array:
    """The same elements, in row-major order, in a new shape. One length may be -1.

    >>> reshape([1, 2, 3, 4], (2, -1)).shape
    (2, 2)
    """
    return views.reshape(views.base_for(x), shape, copy)


def ravel(x: Any, /) -> Array:
    """All elements along one axis.

    >>> print(ravel([[1, 2], [3, 4]]))
    [1 2 3 4]
    """
    return views.ravel(views.base_for(x))


def along_axis(x: Any, axis: int | None) -> tuple[Array, int]:
    """`x` and a non-negative axis of it. As in NumPy, None means the flattened array."""
    x = core.reshape(x, -1) if axis is None else core.asarray(x)
    return x, normalize_axis_index(axis or 0, x.ndim)


def permute_dims(x: Any, /, axes: Sequence[int] | None = None) -> Array:
    """Reorder the axes; by default, reverse them. Also named `transpose`.

    >>> permute_dims(np.ones((2, 3, 4)), (1, 2, 0)).shape
    (3, 4, 2)
    """
    return views.transpose(views.base_for(x), axes)


def matrix_transpose(x: Any, /) -> Array:
    """Swap the last two axes.

    >>> matrix_transpose(np.ones((2, 3, 4))).shape
    (2, 4, 3)
    """
    x = views.base_for(x)
    if x.ndim < 2:
        raise ValueError(f"matrix_transpose needs at least two axes, but got shape {x.shape}")
    return swapaxes(x, -1, -2)


def moveaxis(x: Any, /, source: Axes, destination: Axes) -> Array:
    """Move axes to new places; the others keep their order.

    >>> moveaxis(np.ones((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    x = views.base_for(x)
    return views.transpose(x, np.moveaxis(_numbered(x), source, destination).shape)


def swapaxes(x: Any, /, axis1: int, axis2: int) -> Array:
    """Exchange two axes.

    >>> swapaxes(np.ones((2, 3, 4)), 0, 2).shape
    (4, 3, 2)
    """
    x = views.base_for(x)
    return views.transpose(x, np.swapaxes(_numbered(x), axis1, axis2).shape)


def expand_dims(x: Any, /, axis: Axes = 0) -> Array:
    """Insert axes of length 1.

    >>> expand_dims([1, 2], (0, 2)).shape
    (1, 2, 1)
    """
    x = views.base_for(x)
    return views.reshape(x, np.expand_dims(stand_in(x), axis).shape)


def squeeze(x: Any, /, axis: Axes | None = None) -> Array:
    """Remove axes of length 1.

    >>> squeeze([[1, 2]], 0).shape
    (2,)
    """
    x = views.base_for(x)
    return views.reshape(x, np.squeeze(stand_in(x), axis).shape)


def broadcast_to(x: Any, /, shape: Shape) -> Array:
    """Stretch `x` to `shape`.

    >>> print(broadcast_to(7, (2,)))
    [7 7]
    """
    sizes = as_shape(shape)
    return views.read_only(
        views.base_for(x),
        lambda whole: core.broadcast_to(whole, sizes),
        lambda layout: np.broadcast_to(layout, sizes),
    )


def broadcast_shapes(*shapes: Shape) -> tuple[int, ...]:
    """The shape that arrays of these shapes broadcast to.

    >>> broadcast_shapes((3, 1), (4,))
    (3, 4)
    """
    return np.broadcast_shapes(*shapes)


@placed
def broadcast_arrays(*arrays: Any) -> tuple[Array, ...]:
    """Stretch arrays to one shape.

    >>> print(*broadcast_arrays([1, 2], 7))
    [1 2] [7 7]
    """
    common = np.broadcast_shapes(*map(shape, arrays))
    return tuple(views.base_for(x) if shape(x) == common else broadcast_to(x, common) for x in arrays)


def flip(x: Any, /, axis: Axes | None = None) -> Array:
    """Reverse the order along some axes; by default, along all.

    >>> print(flip([1, 2, 3]))
    [3 2 1]
    """
    x = views.base_for(x)
    axes = axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if index in axes else 1) for index in range(x.ndim))]


@placed
def roll(x: Any, /, shift: Any, axis: Axes | None = None) -> Array:
    """Move elements forward by `shift`, which may be traced. Those that leave the end come in at the start.

    >>> print(roll([1, 2, 3], 1))
    [3 1 2]
    """
    x = core.asarray(x)
    if axis is None:
        return core.reshape(roll(ravel(x), shift, 0), x.shape)
    axes = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    shifts = list(shift) if isinstance(shift, Sequence) or np.ndim(shift) else [shift]
    (count,) = np.broadcast_shapes(len(shifts), len(axes))
    for places, along in itertools.islice(zip(itertools.cycle(shifts), itertools.cycle(axes)), count):
        if isinstance(places, Array) and places.traced and x.size:
            wide = core.astype(places, np.int32) if places.itemsize < 4 else places
            cut = x.shape[along] - wide % x.shape[along]
            x = core.dynamic_slice_axis(core.concat([x, x], along), cut, x.shape[along], along)
        elif x.size:
            x = core.roll(x, operator.index(places), along)
    return x


@placed
def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Array:
    """Join arrays along an existing axis. Also named `concatenate`.

    >>> print(concat([[1, 2], [3]]))
    [1 2 3]
    """
    return core.concat([ravel(x) for x in arrays]) if axis is None else core.concat(arrays, axis)


@placed
def stack(arrays: Sequence[Any], /, axis: int = 0) -> Array:
    """Join arrays of one shape along a new axis.

    >>> stack([[1, 2], [3, 4], [5, 6]], axis=1).shape
    (2, 3)
    """
    # As in NumPy, a Python number counts as an array here, with its own precision.
    return core.stack([np.asarray(x) if np.isscalar(x) else x for x in arrays], axis)


def _at_least(x: Any, rank: int) -> Array:
    x = core.asarray(x)
    return core.reshape(x, (1,) * (rank - x.ndim) + x.shape)


@placed
def vstack(arrays: Sequence[Any], /) -> Array:
    """Join arrays as rows.

    >>> vstack([[1, 2, 3], [4, 5, 6]]).shape
    (2, 3)
    """
    return core.concat([_at_least(x, 2) for x in arrays])


@placed
def hstack(arrays: Sequence[Any], /) -> Array:
    """Join vectors end to end, or matrices side by side.

    >>> print(hstack([[1, 2], 3]))
    [1 2 3]
    """
    parts = [_at_least(x, 1) for x in arrays]
    return core.concat(parts, 1 if parts and parts[0].ndim > 1 else 0)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices along `axis`.

    >>> print(*unstack([[1, 2], [3, 4]], axis=1))
    [1 3] [2 4]
    """
    return tuple(moveaxis(x, axis, 0))


def split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Cut `x` into so many equal parts, or before each of the given indices.

    >>> print(*split([1, 2, 3, 4], [1]))
    [1] [2 3 4]
    """
    x = views.base_for(x)
    axis = normalize_axis_index(axis, x.ndim)
    length, cuts = x.shape[axis], indices_or_sections
    if np.ndim(cuts) == 0:
        sections = operator.index(cuts)
        if sections <= 0 or length % sections:
            raise ValueError(f"split: an axis of length {length} has no equal division into {sections} parts")
        cuts = [length // sections * part for part in range(1, sections)]
    return [x[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise([0, *cuts, length])]


def tile(x: Any, /, repetitions: Shape) -> Array:
    """Repeat the whole array so many times along each axis.

    >>> print(tile([1, 2], 2))
    [1 2 1 2]
    """
    counts = as_shape(repetitions)
    x = _at_least(x, len(counts))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = core.stretch(x, count, axis, whole=True)
    return x


@placed
def repeat(x: Any, /, repeats: Any, axis: int | None = None) -> Array:
    """Repeat each element: all as often, or each by its own count. The counts cannot be traced.

    >>> print(repeat([1, 2], [1, 3]))
    [1 2 2 2]
    """
    x, axis = along_axis(x, axis)
    if isinstance(repeats, Array):
        require_values(repeats, "repeat", "Give the counts as a number or a NumPy array.")
    counts = np.asarray(repeats)
    if counts.size and counts.dtype.kind not in "biu":
        raise TypeError(f"repeat needs whole numbers as counts, not {counts.dtype}")
    if counts.size == 1 and counts.ndim < 2:
        return core.stretch(x, int(counts.item()), axis)
    return core.gather(x, np.repeat(np.arange(x.shape[axis]), counts.astype(np.intp)), axis)


@placed
def diagonal(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The elements [i, i + offset] of two axes, along a new last axis.

    >>> print(diagonal([[1, 2], [3, 4]]))
    [1 4]
    """
    offset = operator.index(offset)
    read = functools.partial(_read_diagonal, offset, (axis1, axis2))
    return views.read_only(views.base_for(x), read, lambda layout: layout.diagonal(offset, axis1, axis2))


def _read_diagonal(offset: int, axes: tuple[int, int], whole: Array) -> Array:
    matrices = core.moveaxis(whole, axes, (-2, -1))
    return main_diagonal(matrices[..., max(-offset, 0) :, max(offset, 0) :]).copy()


def writable_diagonal(x: Array, axes: tuple[int, int]) -> Array:
    """The main diagonal of two axes of one length, along a new last axis, as `einsum` gives it."""

    def write(whole: Array, part: Array) -> Array:
        index, matrices = core.iota(part.shape[-1]), core.moveaxis(whole, axes, (-2, -1))
        return core.moveaxis(core.where(index[:, None] == index, part[..., None], matrices), (-2, -1), axes)

    def layout(whole: np.ndarray) -> np.ndarray:
        return np.einsum("...ii->...i", np.moveaxis(whole, axes, (-2, -1)))

    return views.viewed(x, views.Step(functools.partial(_read_diagonal, 0, axes), write, layout))


@placed
def diag(x: Any, /, k: int = 0) -> Array:
    """The `k`-th diagonal of a matrix, or the matrix that has a vector there.

    >>> print(diag([1, 2]))
    [[1 0]
     [0 2]]
    """
    x, k = views.base_for(x), operator.index(k)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"diag needs one or two axes, but got shape {x.shape}")
    by_column = core.pad_constant(x, [(max(k, 0), max(-k, 0))])
    index = core.iota(len(by_column))
    return core.where(index[:, None] + k == index, by_column, np.zeros((), x.dtype))
