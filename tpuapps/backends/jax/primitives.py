"""The primitives in JAX's terms."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tpuapps.backends.base import UFUNCS, Raw
from tpuapps.backends.jax import linalg
from tpuapps.backends.rounding import rounding_bits

Axes = tuple[int, ...]

_SCATTERS = {
    "set": lax.scatter,
    "add": lax.scatter_add,
    "mul": lax.scatter_mul,
    "min": lax.scatter_min,
    "max": lax.scatter_max,
}
_REDUCTIONS = {"add": lax.reduce_sum, "mul": lax.reduce_prod, "min": jnp.min, "max": jnp.max}
_ACCUMULATIONS = {"add": lax.cumsum, "mul": lax.cumprod, "min": lax.cummin, "max": lax.cummax}


def _precision(highest: bool) -> Any:
    return lax.Precision.HIGHEST if highest else lax.Precision.DEFAULT


def _astype(x: Raw, dtype: np.dtype) -> Raw:
    converted = lax.convert_element_type(x, dtype)
    bits = rounding_bits(x.dtype, dtype)
    return lax.reduce_precision(converted, *bits) if bits else converted


def _scatter(x: Raw, indices: Raw, updates: Raw, how: str) -> Raw:
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    return _SCATTERS[how](x, indices[:, None], updates, numbers, mode=lax.GatherScatterMode.FILL_OR_DROP)


def _dot(
    a: Raw, b: Raw, contract: tuple[Axes, Axes], batch: tuple[Axes, Axes], dtype: np.dtype, highest: bool
) -> Raw:
    return lax.dot_general(a, b, (contract, batch), _precision(highest), preferred_element_type=dtype)


def _conv(
    x: Raw, kernel: Raw, strides: Axes, padding: Sequence[tuple[int, int]], dtype: np.dtype, highest: bool
) -> Raw:
    space = "DHW"[-len(strides) :]
    return lax.conv_general_dilated(
        x,
        kernel,
        strides,
        padding,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        precision=_precision(highest),
        preferred_element_type=dtype,
    )


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in UFUNCS},
    **linalg.PRIMITIVES,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "real": jnp.real,
    "imag": jnp.imag,
    "complex": lambda real, imag: lax.complex(*jnp.broadcast_arrays(real, imag)),
    "where": jnp.where,
    "astype": _astype,
    "bitcast": lambda x, dtype: lax.bitcast_convert_type(x, dtype),
    "constant": jnp.asarray,
    "stop_gradient": lambda x: lax.stop_gradient(jnp.asarray(x)),
    "barrier": lambda *operands: lax.optimization_barrier(operands),
    "iota": lambda size, dtype: lax.iota(dtype, size),
    "reshape": lambda x, shape: lax.reshape(jnp.asarray(x), shape),
    "transpose": lambda x, axes: lax.transpose(jnp.asarray(x), axes),
    "broadcast_to": lambda x, shape: jnp.broadcast_to(x, shape),
    "slice": lambda x, starts, stops, steps: lax.slice(x, starts, stops, steps),
    "flip": lambda x, axes: lax.rev(x, axes),
    "concat": lambda *operands, axis: lax.concatenate([*map(jnp.asarray, operands)], axis),
    "pad": lambda x, value, widths: lax.pad(x, value, [(low, high, 0) for low, high in widths]),
    "dynamic_slice": lambda x, *starts, sizes: lax.dynamic_slice(
        x, starts, sizes, allow_negative_indices=False
    ),
    "dynamic_update_slice": lambda x, update, *starts: lax.dynamic_update_slice(
        x, update, starts, allow_negative_indices=False
    ),
    "take": lambda x, indices, axis: jnp.take(x, indices, axis, mode="clip"),
    "take_along_last": lambda x, indices: jnp.take_along_axis(x, jnp.maximum(indices, 0), -1, mode="clip"),
    "scatter": _scatter,
    "reduce": lambda x, how, axes: _REDUCTIONS[how](x, axes),
    "accumulate": lambda x, how, axis: _ACCUMULATIONS[how](x, axis),
    "argmax": lambda x, axis: lax.argmax(x, axis, np.int32),
    "argmin": lambda x, axis: lax.argmin(x, axis, np.int32),
    "sort": lambda *operands, keys: tuple(lax.sort(operands, is_stable=len(operands) > 1, num_keys=keys)),
    "dot": _dot,
    "conv": _conv,
    "fft": jnp.fft.fft,
    "ifft": jnp.fft.ifft,
    "rfft": lambda x, length: jnp.fft.rfft(x),
    "irfft": lambda x, length: jnp.fft.irfft(x, length),
}
