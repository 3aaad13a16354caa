"""The primitives in the few operators that an Edge TPU has.

An operand is a tensor, or a NumPy array if it is known while exporting. Known indices and masks become
slices, pads and products. Each operator rounds to 8 bits, so one that changes nothing is left out.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpuapps.backends.base import Raw
from tpuapps.backends.tensorflow import primitives

Axes = tuple[int, ...]

_PLAIN = primitives.PRIMITIVES
_MOST_SLICES = 256


def is_known(x: Raw) -> bool:
    return isinstance(x, np.ndarray)


def _is_all(x: Raw, value: int) -> bool:
    return is_known(x) and bool((x == value).all())


def _is_float(x: Raw) -> bool:
    return tf.as_dtype(x.dtype).is_floating


def _tensor(x: Raw) -> Raw:
    return tf.convert_to_tensor(x)


def _compact(x: Raw, other: Raw) -> Raw:
    """A constant that repeats one number, as that number if `other` alone gives the result's shape."""
    if is_known(x) and x.size and _shape_of(x, other) == tuple(other.shape) and (x == x.flat[0]).all():
        x = np.asarray(x.flat[0])
    return _tensor(x)


def _shape_of(*operands: Raw) -> Axes:
    return np.broadcast_shapes(*(tuple(x.shape) for x in operands))


def _broadcast_to(x: Raw, shape: Axes) -> Raw:
    if is_known(x):
        return np.broadcast_to(x, shape)
    if math.prod(x.shape) == math.prod(shape):
        return _reshape(x, shape)
    return x * np.ones(shape, np.float32) if _is_float(x) else tf.broadcast_to(x, shape)


def _reshape(x: Raw, shape: Sequence[int]) -> Raw:
    if is_known(x):
        return x.reshape(shape)
    return x if tuple(x.shape) == tuple(shape) else tf.reshape(x, tf.constant(list(shape), tf.int32))


def _transpose(x: Raw, axes: Sequence[int]) -> Raw:
    if is_known(x):
        return x.transpose(axes)
    long_axes = [axis for axis in axes if x.shape[axis] != 1]
    if long_axes == sorted(long_axes):
        return _reshape(x, [x.shape[axis] for axis in axes])
    return tf.transpose(x, axes)


def _add(a: Raw, b: Raw) -> Raw:
    for x, other in ((a, b), (b, a)):
        if _is_all(other, 0):
            return _broadcast_to(x, _shape_of(a, b))
    return _PLAIN["add"](_compact(a, b), _compact(b, a))


def _multiply(a: Raw, b: Raw) -> Raw:
    for x, other in ((a, b), (b, a)):
        if _is_all(other, 1) or _is_all(x, 0):
            return _broadcast_to(x, _shape_of(a, b))
    return _PLAIN["multiply"](_compact(a, b), _compact(b, a))


def _negative(x: Raw) -> Raw:
    return tf.zeros((), x.dtype) - x


def _maximum(a: Raw, b: Raw) -> Raw:
    """The converter clips the operands of MAXIMUM and MINIMUM to the result's range, for all their uses."""
    a, b = (b, a) if is_known(a) else (a, b)
    if not _is_float(a):
        return tf.maximum(a, b)
    if _is_all(b, 0):
        return _broadcast_to(tf.nn.relu(a), _shape_of(a, b))
    return a + tf.nn.relu(_compact(b, a) - a)


def _minimum(a: Raw, b: Raw) -> Raw:
    a, b = (b, a) if is_known(a) else (a, b)
    return a - tf.nn.relu(a - _compact(b, a)) if _is_float(a) else tf.minimum(a, b)


def _power(a: Raw, b: Raw) -> Raw:
    if _is_all(b, 2):
        return _broadcast_to(_multiply(a, a), _shape_of(a, b))
    return _PLAIN["power"](_tensor(a), _tensor(b))


def _where(mask: Raw, a: Raw, b: Raw) -> Raw:
    shape = _shape_of(mask, a, b)
    if _is_all(mask, True) or _is_all(mask, False):
        return _broadcast_to(a if mask.all() else b, shape)
    if not (is_known(mask) and _is_float(a)):
        return tf.where(mask, a, b)
    chosen = [
        np.where(keep, x, np.float32(0)) if is_known(x) else _multiply(x, keep.astype(np.float32))
        for x, keep in ((a, mask), (b, ~mask))
    ]
    return _add(*chosen)


def _along(x: Raw, axis: int, start: int, stop: int) -> Raw:
    if is_known(x):
        return x[(slice(None),) * axis + (slice(start, stop),)]
    starts, sizes = [0] * len(x.shape), list(x.shape)
    starts[axis], sizes[axis] = start, stop - start
    return x if sizes == list(x.shape) else tf.slice(x, starts, sizes)


def _concat(*operands: Raw, axis: int) -> Raw:
    """An Edge TPU joins no constants, so their places are padded with zeros and they are added afterwards."""
    parts = [x for x in operands if x.shape[axis]]
    if all(map(is_known, parts)):
        return np.concatenate(parts, axis)
    if not _is_float(parts[0]):
        return tf.concat(parts, axis)
    places = np.cumsum([0, *(x.shape[axis] for x in parts)]).tolist()
    unknown = [n for n, x in enumerate(parts) if not is_known(x)]
    padded: list[Raw] = []
    for n, following in zip(unknown, [*unknown[1:], len(parts)], strict=True):
        widths = [(0, 0)] * len(parts[n].shape)
        widths[axis] = (0 if padded else places[n], places[following] - places[n + 1])
        padded.append(tf.pad(parts[n], widths) if any(widths[axis]) else parts[n])
    joined = tf.concat(padded, axis) if len(padded) > 1 else padded[0]
    return _add(
        joined, np.concatenate([x if is_known(x) else np.zeros(x.shape, np.float32) for x in parts], axis)
    )


def _pad(x: Raw, value: Raw, widths: Sequence[tuple[int, int]]) -> Raw:
    if not (is_known(value) and _is_float(x)):
        return _PLAIN["pad"](_tensor(x), _tensor(value), widths)
    border = np.pad(np.zeros(x.shape, np.float32), widths, constant_values=value)
    return _add(tf.pad(x, widths), border)


def _take(x: Raw, indices: Raw, axis: int) -> Raw:
    if is_known(indices) and indices.size:
        flat = np.clip(indices, 0, x.shape[axis] - 1).astype(np.int64).ravel()
        runs = np.split(flat, np.flatnonzero(np.diff(flat) != 1) + 1)
        if len(runs) <= _MOST_SLICES:
            joined = _concat(*(_along(x, axis, int(run[0]), int(run[-1]) + 1) for run in runs), axis=axis)
            return _reshape(joined, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return _PLAIN["take"](_tensor(x), _tensor(indices), axis)


def _flip(x: Raw, axes: Axes) -> Raw:
    for axis in axes:
        x = _take(x, np.arange(x.shape[axis])[::-1], axis)
    return x


def _window(x: Raw, starts: Sequence[Raw], sizes: Sequence[int]) -> list[tuple[int, int]]:
    if not all(map(is_known, starts)):
        raise NotImplementedError("a slice starts at a place that depends on the input")
    lows = [min(max(int(start), 0), n - size) for start, n, size in zip(starts, x.shape, sizes, strict=True)]
    return [(low, low + size) for low, size in zip(lows, sizes, strict=True)]


def _dynamic_slice(x: Raw, *starts: Raw, sizes: Axes) -> Raw:
    for axis, (low, high) in enumerate(_window(x, starts, sizes)):
        x = _along(x, axis, low, high)
    return x


def _dynamic_update_slice(x: Raw, update: Raw, *starts: Raw) -> Raw:
    window = _window(x, starts, update.shape)

    def replaced(block: Raw, axis: int) -> Raw:
        if axis == len(window):
            return update
        (low, high), size = window[axis], block.shape[axis]
        middle = replaced(_along(block, axis, low, high), axis + 1)
        return _concat(_along(block, axis, 0, low), middle, _along(block, axis, high, size), axis=axis)

    return replaced(x, 0)


def _dot(a: Raw, b: Raw, contract: tuple[Axes, Axes], batch: tuple[Axes, Axes], **_: Any) -> Raw:
    def as_matrices(x: Raw, side: int) -> tuple[Raw, list[int]]:
        free = [axis for axis in range(len(x.shape)) if axis not in batch[side] + contract[side]]
        groups = (batch[side], free, contract[side])
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        moved = _transpose(x, [axis for group in groups for axis in group])
        return _reshape(moved, sizes), [x.shape[axis] for axis in free]

    def times_constant(rows: Raw, weights: np.ndarray) -> Raw:
        # The fully connected operator gives one row only. A 1 × 1 convolution gives any number.
        return _conv(rows, weights.transpose(0, 2, 1), (1,), [(0, 0)])

    (left, left_shape), (right, right_shape) = as_matrices(a, 0), as_matrices(b, 1)
    if left.shape[0] == 1 and is_known(right):
        product = times_constant(left, right)
    elif left.shape[0] == 1 and is_known(left):
        product = _transpose(times_constant(right, left), (0, 2, 1))
    else:
        product = tf.matmul(left, right, transpose_b=True)
    return _reshape(product, [a.shape[axis] for axis in batch[0]] + left_shape + right_shape)


def _conv(x: Raw, kernel: Raw, strides: Axes, padding: Sequence[tuple[int, int]], **_: Any) -> Raw:
    if len(strides) == 3 or not is_known(kernel):
        raise NotImplementedError("a convolution needs constant weights and at most two spatial axes")
    if len(strides) == 1:
        image = _conv(_reshape(x, (1, *x.shape)), kernel[None], (1, *strides), [(0, 0), *padding])
        return _reshape(image, image.shape[1:])
    if np.any(padding):
        x = tf.pad(x, [(0, 0), *padding, (0, 0)])
    return tf.nn.conv2d(x, kernel, strides, "VALID")


def _on_tensors(function: Callable[..., Raw]) -> Callable[..., Raw]:
    return lambda *operands, **parameters: function(*map(_tensor, operands), **parameters)


def _always(truth: bool) -> Callable[[Raw], Raw]:
    return lambda x: np.full(x.shape, truth)


def _same_or_cast(x: Raw, dtype: np.dtype) -> Raw:
    return x if x.dtype == tf.as_dtype(dtype) else primitives.cast(_tensor(x), dtype)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: _on_tensors(plain) for name, plain in _PLAIN.items() if name not in primitives.XLA_ONLY},
    # An 8-bit value is always a finite number.
    "isnan": _always(False),
    "isinf": _always(False),
    "isfinite": _always(True),
    "maximum": _maximum,
    "minimum": _minimum,
    "absolute": lambda x: tf.nn.relu(x) + tf.nn.relu(_negative(x)) if _is_float(x) else tf.abs(x),
    "negative": _negative,
    "add": _add,
    "multiply": _multiply,
    "divide": lambda a, b: _multiply(a, np.asarray(1 / b)) if is_known(b) else tf.realdiv(a, b),
    "power": _power,
    "where": _where,
    "astype": _same_or_cast,
    "barrier": lambda *operands: operands,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast_to": _broadcast_to,
    "flip": _flip,
    "concat": _concat,
    "pad": _pad,
    "take": _take,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "dot": _dot,
    "conv": _conv,
}
del PRIMITIVES["bitcast"]
