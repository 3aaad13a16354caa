"""The two primitives that run on the matrix unit: contraction and convolution.

These are the hardware's own products. `tpuapps.ops` builds exact and 64-bit ones from them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tpuapps.core import dtypes
from tpuapps.core.array import Array
from tpuapps.core.dispatch import ambient, bind, emulates_bf16
from tpuapps.core.primitives.conversion import asarray, astype, barrier, promote, zeros
from tpuapps.core.primitives.reductions import fenced
from tpuapps.core.primitives.shapes import Axes, broadcast_to


def _prepare(a: Any, b: Any, dtype: Any, precision: str | None) -> tuple[Array, Array, np.dtype, bool]:
    if precision not in (None, "highest", "fast"):
        raise ValueError(f'precision must be "highest", "fast" or None, not {precision!r}')
    a, b = map(asarray, promote(a, b))
    result = a.dtype if dtype is None else dtypes.as_dtype(dtype)
    if a.dtype.kind not in "fc":  # integers and bfloat16 are multiplied exactly at any precision
        return a, b, result, False
    fast = ambient.fast_products() if precision is None else precision == "fast"
    if fast and a.dtype == np.float32 and emulates_bf16():
        rounded = barrier(astype(a, "bfloat16"), astype(b, "bfloat16"))
        a, b = (astype(x, np.float32) for x in rounded)
    return a, b, result, not fast


def dot(
    a: Any,
    b: Any,
    contract: tuple[Axes, Axes] = (-1, 0),
    batch: tuple[Axes, Axes] = ((), ()),
    *,
    dtype: Any = None,
    precision: str | None = "highest",
) -> Array:
    """Sum products over the `contract` axes of `a` and `b`, separately for each of the `batch` axes.

    The result has the batch axes, then the other axes of `a`, then those of `b`. Sums are kept in `dtype`:
    give float32 for bfloat16 operands and int32 for int8. At `precision="fast"` a device may round float32
    operands to bfloat16; None follows the configuration.
    """
    a, b, dtype, highest = _prepare(a, b, dtype, precision)
    summed, paired = (
        (normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim))
        for left, right in (contract, batch)
    )
    for left, right in (summed, paired):
        if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
            raise ValueError(f"shapes {a.shape} and {b.shape} differ on axes {left} and {right}")
    if a.size == 0 or b.size == 0:
        free_a = [n for axis, n in enumerate(a.shape) if axis not in summed[0] + paired[0]]
        free_b = [n for axis, n in enumerate(b.shape) if axis not in summed[1] + paired[1]]
        return zeros([a.shape[axis] for axis in paired[0]] + free_a + free_b, dtype)
    if a.dtype == bool:
        return astype(dot(astype(a, np.int8), astype(b, np.int8), summed, paired, dtype=np.int32), dtype)
    if a.size == b.size == math.prod(a.shape[axis] for axis in summed[0] + paired[0]):
        a, b = fenced(a), fenced(b)  # XLA turns a product of vectors into a sum
    return bind("dot", a, b, contract=summed, batch=paired, dtype=dtype, highest=highest)


def matmul(a: Any, b: Any, *, dtype: Any = None, precision: str | None = None) -> Array:
    """`np.matmul`, by the device's own product."""
    a, b = map(asarray, promote(a, b))
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"matmul needs at least one axis on each side, but got {a.shape} and {b.shape}")
    inner = -2 if b.ndim > 1 else -1
    if a.shape[-1] != b.shape[inner]:
        raise ValueError(
            f"matmul: shapes {a.shape} and {b.shape} do not align: {a.shape[-1]} is not {b.shape[inner]}"
        )
    if b.ndim <= 2 or a.ndim == 1:
        return dot(a, b, (-1, inner), dtype=dtype, precision=precision)
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
    return dot(a, b, (-1, -2), (range(len(stack)),) * 2, dtype=dtype, precision=precision)


def conv(
    x: Any,
    kernel: Any,
    *,
    strides: Sequence[int] | None = None,
    padding: Sequence[tuple[int, int]] | None = None,
    dtype: Any = None,
    precision: str | None = "highest",
) -> Array:
    """Correlate `x` (batch, *space, channels) with `kernel` (*taps, channels, filters) in 1 to 3 dimensions.

    `padding` is a pair of widths of zeros for each spatial axis. `dtype` and `precision` are as in `dot`.
    """
    x, kernel, dtype, highest = _prepare(x, kernel, dtype, precision)
    rank = x.ndim - 2
    if not 1 <= rank <= 3 or kernel.ndim != x.ndim or x.shape[-1] != kernel.shape[-2]:
        raise ValueError(
            "conv needs shapes (batch, *space, channels) and (*taps, channels, filters) "
            f"with 1 to 3 spatial axes, but got {x.shape} and {kernel.shape}"
        )
    widths = tuple((int(low), int(high)) for low, high in padding or [(0, 0)] * rank)
    steps = tuple(strides or (1,) * rank)
    return bind("conv", x, kernel, strides=steps, padding=widths, dtype=dtype, highest=highest)
