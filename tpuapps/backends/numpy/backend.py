"""The NumPy backend: runs the same kernels eagerly, and defines what each primitive means."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tpuapps.backends import hardware
from tpuapps.backends.base import UFUNCS, Backend, Device, FlatFunction, Raw, Spec
from tpuapps.backends.numpy import linalg, loops

Axes = tuple[int, ...]
_COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def _special(name: str) -> Callable[[np.ndarray], np.ndarray]:
    def function(x: np.ndarray) -> np.ndarray:
        import scipy.special

        return np.asarray(getattr(scipy.special, name)(x)).astype(x.dtype, copy=False)

    return function


def _complex(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.result_type(real.dtype, np.complex64))
    result.real = real
    result.imag = imag
    return result


def _bitcast(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """As in XLA, a narrower type adds a last axis and a wider one consumes it."""
    flat = np.ascontiguousarray(x).reshape(-1).view(dtype)
    if dtype.itemsize < x.dtype.itemsize:
        return flat.reshape(*x.shape, x.dtype.itemsize // dtype.itemsize)
    return flat.reshape(x.shape if dtype.itemsize == x.dtype.itemsize else x.shape[:-1])


def _pad(x: np.ndarray, value: np.ndarray, widths: Sequence[tuple[int, int]]) -> np.ndarray:
    result = np.full([n + low + high for n, (low, high) in zip(x.shape, widths, strict=True)], value, x.dtype)
    result[tuple(slice(low, low + n) for n, (low, _) in zip(x.shape, widths, strict=True))] = x
    return result


def _window(shape: Axes, starts: Sequence[np.ndarray], sizes: Axes) -> tuple[slice, ...]:
    """As in XLA, a window that would stick out is moved inside."""
    lows = [min(max(int(start), 0), n - size) for start, n, size in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(low, low + size) for low, size in zip(lows, sizes, strict=True))


@loops.can_overwrite
def _dynamic_update_slice(
    x: np.ndarray, update: np.ndarray, *starts: np.ndarray, overwrite: bool = False
) -> np.ndarray:
    result = x if overwrite else x.copy()
    result[_window(x.shape, starts, update.shape)] = update
    return result


def _scatter(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, how: str, overwrite: bool = False
) -> np.ndarray:
    inside = (indices >= 0) & (indices < len(x))
    if not inside.all():
        indices, updates = indices[inside], updates[inside]
    result = x if overwrite else x.copy()
    if how == "set":
        result[indices] = updates
    else:
        _COMBINERS[how].at(result, indices, updates)
    return result


def _sort(*operands: np.ndarray, keys: int) -> tuple[np.ndarray, ...]:
    if len(operands) == 1 and operands[0].dtype.kind in "iu":
        return (np.sort(operands[0], axis=-1),)
    order = np.lexsort(operands[:keys][::-1], axis=-1)
    return tuple(np.take_along_axis(operand, order, -1) for operand in operands)


def _product(a: np.ndarray, b: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "iu":
        # BLAS is far faster than NumPy's integer loop, and exact while sums stay below 2⁵³.
        exact_in_float = a.dtype.itemsize == 1
        work = np.dtype(np.float64) if exact_in_float else dtype
        product = np.matmul(a.astype(work, copy=False), b.astype(work, copy=False))
        return product.astype(np.int64).astype(dtype) if exact_in_float else product
    work = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    return np.matmul(a.astype(work, copy=False), b.astype(work, copy=False)).astype(dtype, copy=False)


def _dot(
    a: np.ndarray,
    b: np.ndarray,
    contract: tuple[Axes, Axes],
    batch: tuple[Axes, Axes],
    dtype: np.dtype,
    highest: bool,
) -> np.ndarray:
    def as_matrices(x: np.ndarray, side: int) -> tuple[np.ndarray, list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in batch[side] + contract[side]]
        groups = (batch[side], free, contract[side])
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([*itertools.chain(*groups)]).reshape(sizes), [x.shape[axis] for axis in free]

    (left, left_shape), (right, right_shape) = as_matrices(a, 0), as_matrices(b, 1)
    shape = [a.shape[axis] for axis in batch[0]] + left_shape + right_shape
    return _product(left, right.swapaxes(1, 2), dtype).reshape(shape)


def _conv(
    x: np.ndarray,
    kernel: np.ndarray,
    strides: Axes,
    padding: Sequence[tuple[int, int]],
    dtype: np.dtype,
    highest: bool,
) -> np.ndarray:
    x = _pad(x, np.zeros((), x.dtype), [(0, 0), *padding, (0, 0)])
    taps = kernel.shape[:-2]
    sizes = [(n - k) // stride + 1 for n, k, stride in zip(x.shape[1:-1], taps, strides, strict=True)]
    result = np.zeros((len(x), *sizes, kernel.shape[-1]), dtype)
    for tap in np.ndindex(*taps):
        window = (slice(t, t + (n - 1) * s + 1, s) for t, n, s in zip(tap, sizes, strides, strict=True))
        result += _product(x[:, *window], kernel[tap], dtype)
    return result


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in UFUNCS},
    **linalg.PRIMITIVES,
    "erf": _special("erf"),
    "erfc": _special("erfc"),
    "real": np.real,
    "imag": np.imag,
    "complex": _complex,
    "where": np.where,
    "astype": lambda x, dtype: x.astype(dtype),
    "bitcast": _bitcast,
    "constant": lambda x: x,
    "stop_gradient": lambda x: x.view(),
    "barrier": lambda *operands: operands,
    "iota": lambda size, dtype: np.arange(size, dtype=dtype),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes: x.transpose(axes),
    "broadcast_to": lambda x, shape: np.broadcast_to(x, shape),
    "slice": lambda x, starts, stops, steps: x[tuple(map(slice, starts, stops, steps))],
    "flip": lambda x, axes: np.flip(x, axes),
    "concat": lambda *operands, axis: np.concatenate(operands, axis),
    "pad": _pad,
    "dynamic_slice": lambda x, *starts, sizes: x[_window(x.shape, starts, sizes)],
    "dynamic_update_slice": _dynamic_update_slice,
    "take": lambda x, indices, axis: np.take(x, indices, axis, mode="clip"),
    "take_along_last": lambda x, indices: np.take_along_axis(x, np.clip(indices, 0, x.shape[-1] - 1), -1),
    "scatter": _scatter,
    "reduce": lambda x, how, axes: _COMBINERS[how].reduce(x, axes, dtype=x.dtype),
    "accumulate": lambda x, how, axis: _COMBINERS[how].accumulate(x, axis, dtype=x.dtype),
    "argmax": lambda x, axis: np.argmax(x, axis).astype(np.int32),
    "argmin": lambda x, axis: np.argmin(x, axis).astype(np.int32),
    "sort": _sort,
    "dot": _dot,
    "conv": _conv,
    "fft": lambda x: np.fft.fft(x).astype(x.dtype, copy=False),
    "rfft": lambda x, length: np.fft.rfft(x).astype(np.result_type(x.dtype, np.complex64), copy=False),
    "irfft": lambda x, length: np.fft.irfft(x, length).astype(x.real.dtype, copy=False),
    "ifft": lambda x: np.fft.ifft(x).astype(x.dtype, copy=False),
}


class NumpyBackend(Backend):
    name = "numpy"
    donates = True

    def devices(self, want_tpu: bool = False) -> list[Device]:
        return [hardware.cpu_device(self.name)]

    def describe(self, raw: Raw) -> tuple[tuple[int, ...], np.dtype]:
        return raw.shape, raw.dtype

    def put(self, host: np.ndarray, device: Device) -> Raw:
        return host

    def get(self, raw: Raw) -> np.ndarray:
        view = raw.view()
        view.flags.writeable = False
        return view

    def apply(self, name: str, operands: Sequence[Raw], parameters: Mapping[str, Any], device: Device) -> Any:
        # Devices raise no floating-point warnings, and kernels compute on padding.
        with np.errstate(all="ignore"):
            result = PRIMITIVES[name](*operands, **parameters)
        result = tuple(map(np.asarray, result)) if isinstance(result, tuple) else np.asarray(result)
        return loops.recorded(PRIMITIVES[name], operands, parameters, result)

    def overwrite(
        self, name: str, operands: Sequence[Raw], parameters: Mapping[str, Any], device: Device
    ) -> Raw:
        return self.apply(name, operands, {**parameters, "overwrite": True}, device)

    def while_loop(
        self, test: Callable[..., Raw], body: FlatFunction, state: Sequence[Raw], device: Device
    ) -> Sequence[Raw]:
        return loops.while_loop(test, body, state)

    def cond(
        self, predicate: Raw, if_true: FlatFunction, if_false: FlatFunction, device: Device
    ) -> Sequence[Raw]:
        loops.spoil_tape()
        return if_true() if predicate else if_false()

    def trace(self, function: FlatFunction, specs: Sequence[Spec]) -> None:
        function(*(np.ones(spec.shape, spec.dtype) for spec in specs))

    def compile(
        self, function: FlatFunction, specs: Sequence[Spec], device: Device, donated: tuple[int, ...] = ()
    ) -> tuple[FlatFunction, bool]:
        return function, False

    def wait(self, raws: Sequence[Raw]) -> None:
        """NumPy has finished by the time it returns."""


create = NumpyBackend
