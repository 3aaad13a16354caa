"""The primitives in TensorFlow's terms. Where its own operations lack dtypes or a precision, XLA's serve."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpuapps.backends.base import Raw
from tpuapps.backends.rounding import rounding_bits
from tpuapps.backends.tensorflow import linalg
from tpuapps.backends.tensorflow.internals import xla, xla_data_pb2

Axes = tuple[int, ...]

# These have no eager kernel: outside a program, each is compiled by itself.
XLA_ONLY = {
    "barrier",
    "dynamic_slice",
    "dynamic_update_slice",
    "scatter",
    "accumulate",
    "sort",
    "dot",
    "conv",
}
_LEAST_FOR_YNNPACK = 4096


def _by_kind(for_bool: Callable[..., Raw], otherwise: Callable[..., Raw]) -> Callable[..., Raw]:
    return lambda x, *rest: (for_bool if x.dtype == tf.bool else otherwise)(x, *rest)


def _extreme(wins: Callable[[Raw, Raw], Raw], plain: Callable[[Raw, Raw], Raw]) -> Callable[[Raw, Raw], Raw]:
    """TensorFlow compiles `maximum` and `minimum` to instructions that drop NaN."""
    return lambda a, b: (
        tf.where(wins(a, b) | tf.not_equal(a, a), a, b) if a.dtype.is_floating else plain(a, b)
    )


def _shifts_all_out(x: Raw, count: Raw) -> Raw:
    """Eager TensorFlow clamps a count that is too large, where XLA and NumPy shift every bit out."""
    return (count < 0) | (count >= 8 * x.dtype.size)


def _left_shift(x: Raw, count: Raw) -> Raw:
    shifted = tf.bitwise.left_shift(x, count)
    return (
        tf.where(_shifts_all_out(x, count), tf.zeros((), x.dtype), shifted)
        if tf.executing_eagerly()
        else shifted
    )


def _right_shift(x: Raw, count: Raw) -> Raw:
    shifted = tf.bitwise.right_shift(x, count)
    if tf.executing_eagerly() and x.dtype.is_unsigned:
        return tf.where(_shifts_all_out(x, count), tf.zeros((), x.dtype), shifted)
    return shifted


def cast(x: Raw, dtype: np.dtype) -> Raw:
    target = tf.as_dtype(dtype)
    if target == tf.bool:
        return tf.not_equal(x, tf.zeros((), x.dtype))
    if target.is_complex and not x.dtype.is_complex:
        real = _astype(x, np.finfo(dtype).dtype)
        return tf.complex(real, tf.zeros_like(real))
    return tf.cast(x, target)


def _astype(x: Raw, dtype: np.dtype) -> Raw:
    converted = cast(x, dtype)
    bits = None if tf.executing_eagerly() else rounding_bits(np.dtype(x.dtype.as_numpy_dtype), dtype)
    return _shaped(xla.reduce_precision(converted, *bits), x.shape) if bits else converted


_maximum = _by_kind(tf.logical_or, _extreme(tf.greater, tf.maximum))
_minimum = _by_kind(tf.logical_and, _extreme(tf.less, tf.minimum))
_add = _by_kind(tf.logical_or, lambda a, b: tf.raw_ops.AddV2(x=a, y=b))
_multiply = _by_kind(tf.logical_and, tf.multiply)
_COMBINERS = {
    "set": lambda old, new: new,
    "add": _add,
    "guarded add": lambda a, b: tf.where(tf.equal(a, a), a + b, a),  # the same sum, for `_reduce_on_cpu`
    "mul": _multiply,
    "min": _minimum,
    "max": _maximum,
}
_REDUCTIONS = {"add": tf.reduce_sum, "mul": tf.reduce_prod, "min": tf.reduce_min, "max": tf.reduce_max}


@functools.cache
def _combiner(how: str, dtype: Any) -> Any:
    scalar = tf.TensorSpec((), dtype)
    return tf.function(lambda a, b: _COMBINERS[how](a, b), autograph=False).get_concrete_function(
        scalar, scalar
    )


@functools.cache
def _comparator(dtypes: tuple[Any, ...], keys: int) -> Any:
    def precedes(a: Raw, b: Raw) -> Raw:
        if a.dtype == tf.bool:
            return ~a & b
        return (a < b) | (tf.equal(a, a) & tf.not_equal(b, b)) if a.dtype.is_floating else a < b

    def compare(*pairs: Raw) -> Raw:
        result = precedes(*pairs[2 * keys - 2 : 2 * keys])
        for key in reversed(range(keys - 1)):
            a, b = pairs[2 * key : 2 * key + 2]
            result = precedes(a, b) | (~precedes(b, a) & result)
        return result

    scalars = [tf.TensorSpec((), dtype) for dtype in dtypes for _ in range(2)]
    return tf.function(compare, autograph=False).get_concrete_function(*scalars)


def _sort(*operands: Raw, keys: int) -> tuple[Raw, ...]:
    comparator = _comparator(tuple(operand.dtype for operand in operands), keys)
    return tuple(xla.variadic_sort(operands, operands[0].shape.rank - 1, comparator, len(operands) > 1))


def _scatter(x: Raw, indices: Raw, updates: Raw, how: str) -> Raw:
    numbers = xla_data_pb2.ScatterDimensionNumbers(
        update_window_dims=range(1, x.shape.rank),
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[0],
        index_vector_dim=1,
    )
    return xla.scatter(x, indices[:, None], updates, _combiner(how, x.dtype), numbers)


def _reduce(x: Raw, how: str, axes: Axes) -> Raw:
    if x.dtype == tf.bool:
        return (tf.reduce_any if how == "max" else tf.reduce_all)(x, axes)
    return _REDUCTIONS[how](x, axes)


def _reduce_on_cpu(x: Raw, how: str, axes: Axes) -> Raw:
    """From TensorFlow 2.22, XLA gives large float sums to YNNPACK, whose threads race on a broadcast.

    TensorFlow takes no options for one program, so the sum is written in a form that YNNPACK does not know.
    """
    if how != "add" or not x.dtype.is_floating or x.shape.num_elements() < _LEAST_FOR_YNNPACK:
        return _reduce(x, how, axes)
    (total,) = xla.variadic_reduce([x], [tf.zeros((), x.dtype)], axes, _combiner("guarded add", x.dtype))
    return _shaped(total, [n for axis, n in enumerate(x.shape) if axis not in axes])


def _accumulate(x: Raw, how: str, axis: int) -> Raw:
    low, high = (-np.inf, np.inf) if not x.dtype.is_integer else (x.dtype.min, x.dtype.max)
    identity = tf.constant(
        np.array({"add": 0, "mul": 1, "min": high, "max": low}[how], x.dtype.as_numpy_dtype)
    )
    window = [n if index == axis else 1 for index, n in enumerate(x.shape)]
    padding = [(n - 1, 0) for n in window]
    return _shaped(xla.reduce_window(x, identity, _combiner(how, x.dtype), window, padding=padding), x.shape)


def _shaped(x: Raw, shape: Sequence[int]) -> Raw:
    """Some XLA operations leave their result's shape for the caller to state."""
    x.set_shape(shape)
    return x


def _precision(highest: bool) -> Any:
    level = xla_data_pb2.PrecisionConfig.HIGHEST if highest else xla_data_pb2.PrecisionConfig.DEFAULT
    return xla_data_pb2.PrecisionConfig(operand_precision=[level, level])


def _dot(
    a: Raw, b: Raw, contract: tuple[Axes, Axes], batch: tuple[Axes, Axes], dtype: np.dtype, highest: bool
) -> Raw:
    numbers = xla_data_pb2.DotDimensionNumbers(
        lhs_contracting_dimensions=contract[0],
        rhs_contracting_dimensions=contract[1],
        lhs_batch_dimensions=batch[0],
        rhs_batch_dimensions=batch[1],
    )
    return xla.dot_general(a, b, numbers, _precision(highest), tf.as_dtype(dtype), use_v2=True)


def _dot_on_cpu(
    a: Raw, b: Raw, contract: tuple[Axes, Axes], batch: tuple[Axes, Axes], dtype: np.dtype, highest: bool
) -> Raw:
    """XLA turns a product of vectors into a plain sum, which `_reduce_on_cpu` must keep from YNNPACK too."""
    stack, summed = ([a.shape[axis] for axis in axes[0]] for axes in (batch, contract))
    terms = math.prod(stack + summed)
    are_vectors = a.shape.num_elements() == b.shape.num_elements() == terms
    if not are_vectors or terms < _LEAST_FOR_YNNPACK or not tf.as_dtype(dtype).is_floating:
        return _dot(a, b, contract, batch, dtype, highest)

    def as_rows(x: Raw, axes: Axes) -> Raw:
        ordered = tf.transpose(x, [*axes, *(axis for axis in range(x.shape.rank) if axis not in axes)])
        wide = tf.float64 if dtype == np.float64 else tf.float32
        return tf.cast(tf.reshape(ordered, (math.prod(stack), -1)), wide)

    left, right = as_rows(a, batch[0] + contract[0]), as_rows(b, batch[1] + contract[1])
    free_axes = a.shape.rank + b.shape.rank - 2 * len(stack + summed)
    return tf.reshape(tf.cast(_reduce_on_cpu(left * right, "add", (1,)), dtype), stack + [1] * free_axes)


def _conv(
    x: Raw, kernel: Raw, strides: Axes, padding: Sequence[tuple[int, int]], dtype: np.dtype, highest: bool
) -> Raw:
    rank = len(strides)
    numbers = xla_data_pb2.ConvolutionDimensionNumbers(
        input_batch_dimension=0,
        input_spatial_dimensions=range(1, rank + 1),
        input_feature_dimension=rank + 1,
        kernel_spatial_dimensions=range(rank),
        kernel_input_feature_dimension=rank,
        kernel_output_feature_dimension=rank + 1,
        output_batch_dimension=0,
        output_spatial_dimensions=range(1, rank + 1),
        output_feature_dimension=rank + 1,
    )
    ones = [1] * rank
    result = xla.conv(
        x,
        kernel,
        strides,
        padding,
        ones,
        ones,
        numbers,
        1,
        _precision(highest),
        tf.as_dtype(dtype),
        use_v2=True,
    )
    axes = zip(x.shape[1:-1], kernel.shape[:-2], strides, padding, strict=True)
    sizes = [(n + sum(widths) - taps) // stride + 1 for n, taps, stride, widths in axes]
    return _shaped(result, [x.shape[0], *sizes, kernel.shape[-1]])


def _clipped(indices: Raw, size: int) -> Raw:
    return tf.minimum(tf.maximum(indices, 0), size - 1)


def _barrier(*operands: Raw) -> tuple[Raw, ...]:
    return tuple(xla.optimization_barrier(*operands))


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(tf.math, name) for name in ("floor", "ceil", "sqrt", "exp", "expm1", "log", "log1p")},
    **{name: getattr(tf.math, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "erf", "erfc")},
    **{f"arc{name}": getattr(tf.math, f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(tf.math, name) for name in ("equal", "not_equal", "less", "less_equal", "greater")},
    **{name: getattr(tf.math, name) for name in ("greater_equal", "subtract", "nextafter", "real", "imag")},
    **linalg.PRIMITIVES,
    "negative": lambda x: tf.subtract(tf.zeros((), x.dtype), x) if x.dtype.is_unsigned else tf.negative(x),
    "absolute": lambda x: x if x.dtype.is_unsigned or x.dtype == tf.bool else tf.abs(x),
    "sign": lambda x: tf.minimum(x, 1) if x.dtype.is_unsigned else tf.sign(x),
    "rint": tf.math.round,
    "isnan": lambda x: tf.not_equal(x, x),
    "isinf": tf.math.is_inf,
    "isfinite": tf.math.is_finite,
    "invert": _by_kind(tf.logical_not, tf.bitwise.invert),
    "conjugate": tf.math.conj,
    "add": _add,
    "multiply": _multiply,
    "divide": tf.realdiv,
    "floor_divide": lambda a, b: tf.raw_ops.FloorDiv(x=a, y=b),
    "remainder": tf.math.floormod,
    "fmod": lambda a, b: tf.raw_ops.Mod(x=a, y=b),
    "power": tf.pow,
    "arctan2": tf.math.atan2,
    "maximum": _maximum,
    "minimum": _minimum,
    "bitwise_and": _by_kind(tf.logical_and, tf.bitwise.bitwise_and),
    "bitwise_or": _by_kind(tf.logical_or, tf.bitwise.bitwise_or),
    "bitwise_xor": _by_kind(tf.not_equal, tf.bitwise.bitwise_xor),
    "left_shift": _left_shift,
    "right_shift": _right_shift,
    "complex": tf.complex,
    "where": tf.where,
    "astype": _astype,
    "bitcast": lambda x, dtype: tf.bitcast(x, tf.as_dtype(dtype)),
    "constant": tf.identity,
    "stop_gradient": tf.stop_gradient,
    "barrier": _barrier,
    "iota": lambda size, dtype: tf.range(size, dtype=tf.as_dtype(dtype)),
    "reshape": lambda x, shape: tf.reshape(x, tf.constant(shape, tf.int64)),
    "transpose": lambda x, axes: tf.transpose(x, axes),
    "broadcast_to": lambda x, shape: tf.broadcast_to(x, tf.constant(shape, tf.int64)),
    "slice": lambda x, starts, stops, steps: tf.strided_slice(x, starts, stops, steps),
    "flip": lambda x, axes: tf.reverse(x, axes),
    "concat": lambda *operands, axis: tf.concat(operands, axis),
    "pad": lambda x, value, widths: tf.raw_ops.PadV2(input=x, paddings=widths, constant_values=value),
    "dynamic_slice": lambda x, *starts, sizes: _shaped(xla.dynamic_slice(x, tf.stack(starts), sizes), sizes),
    "dynamic_update_slice": lambda x, update, *starts: xla.dynamic_update_slice(x, update, tf.stack(starts)),
    "take": lambda x, indices, axis: tf.gather(x, _clipped(indices, x.shape[axis]), axis=axis),
    "take_along_last": lambda x, indices: tf.gather(
        x, _clipped(indices, x.shape[-1]), axis=x.shape.rank - 1, batch_dims=x.shape.rank - 1
    ),
    "scatter": _scatter,
    "reduce": _reduce,
    "accumulate": _accumulate,
    "argmax": lambda x, axis: tf.argmax(x, axis, tf.int32),
    "argmin": lambda x, axis: tf.argmin(x, axis, tf.int32),
    "sort": _sort,
    "dot": _dot,
    "conv": _conv,
    "fft": tf.signal.fft,
    "ifft": tf.signal.ifft,
    "rfft": lambda x, length: tf.signal.rfft(x, [length]),
    "irfft": lambda x, length: tf.signal.irfft(x, [length]),
}
CPU_PRIMITIVES: dict[str, Callable[..., Any]] = {**PRIMITIVES, "reduce": _reduce_on_cpu, "dot": _dot_on_cpu}
