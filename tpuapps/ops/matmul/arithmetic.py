"""The product of two matrices inside a kernel, by the method that suits their dtype and the device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.float_bits import as_values, to_bits, travels_as_bits
from tpuapps.ops.matmul import ozaki
from tpuapps.ops.matmul.limbs import Bits, integer_product, magnitude_bits, product_passes
from tpuapps.ops.operands import working_dtype
from tpuapps.ops.tiling import LANES, Shape
from tpuapps.runtime import Target, Work, current_target, custom_vjp

# How many values along the summed axis share one int8 scale.
INT8_TILE = 1024
_TINY_SIDE = 16


def _quantized(x: Array, axis: int) -> tuple[Array, Array]:
    scale = core.max(abs(x), axis=axis, keepdims=True) / 127
    return core.clip(core.rint(x / core.where(scale > 0, scale, 1)), -127, 127).astype(np.int8), scale


def _int8_product(a: Array, b: Array) -> Array:
    def tile_product(a: Array, b: Array) -> Array:
        (left, row_scale), (right, column_scale) = _quantized(a, -1), _quantized(b, -2)
        return core.matmul(left, right, dtype=np.int32).astype(a.dtype) * row_scale * column_scale

    if a.shape[-1] <= INT8_TILE:
        return tile_product(a, b)
    a, b = core.pad_to_multiple(a, INT8_TILE, -1), core.pad_to_multiple(b, INT8_TILE, -2)

    def step(index: Array, total: Array) -> Array:
        start = index * INT8_TILE
        return total + tile_product(
            core.dynamic_slice_axis(a, start, INT8_TILE, -1), core.dynamic_slice_axis(b, start, INT8_TILE, -2)
        )

    return core.fori_loop(0, a.shape[-1] // INT8_TILE, step, core.zeros(a.shape[:-1] + b.shape[-1:], a.dtype))


def _along_lanes(a: Array, b: Array) -> Array:
    """Products of tiny matrices, with the stack last. A matrix unit would pad each to 128 columns."""
    a, b = (core.moveaxis(x, 0, -1) for x in (a, b))
    return core.moveaxis(core.sum(a[:, :, None] * b[None], axis=1), -1, 0)


@dataclass(frozen=True)
class Arithmetic:
    """How to multiply: the result's dtype, the precision, and what is known of the operands' magnitudes."""

    dtype: np.dtype
    precision: str = "highest"
    bits: Bits = (64, 64)
    is_finite: bool = False
    is_normwise: bool = False  # an error relative to the row and the column will do, as in a transform

    def splits_floats(self, target: Target) -> bool:
        return travels_as_bits(self.dtype, target) and self.precision != "int8"

    def is_plain(self, target: Target) -> bool:
        """Whether the device's own product or convolution gives the answer."""
        return self.dtype.kind not in "biu" and self.precision != "int8" and not self.splits_floats(target)

    def runs_along_lanes(self, sizes: Shape, target: Target) -> bool:
        """Whether a product of ([stack,] rows, columns, inner) is of matrices too small for a TPU's unit."""
        is_many_tiny = len(sizes) == 4 and sizes[0] >= LANES and max(sizes[1:]) <= _TINY_SIDE
        return is_many_tiny and target.has_tiled_layout and self.is_plain(target)

    def work(self, target: Target, products: float, inner: int, elements: float) -> Work:
        """The work of so many multiply-adds, `inner` to a sum, on operands and results of `elements`."""
        passes, unit = 1, working_dtype(self.dtype).name
        if self.dtype.kind in "biu":
            passes, unit = product_passes(self.dtype, self.bits, inner, target)
        elif self.precision == "int8":
            unit = "int8"
        elif self.splits_floats(target):
            passes, unit = ozaki.passes(inner) * (4 if self.dtype.kind == "c" else 1), "int8"
        elif self.precision == "fast" and unit == "float32" and target.has_matrix_unit:
            unit = "bfloat16"
        moved = elements * self.bytes_per_element(target)
        return Work(products=products * passes, dtype=unit, bytes_moved=moved)

    def bytes_per_element(self, target: Target) -> int:
        """The memory that an element of an operand or of the result takes, with its digits."""
        itemsize = working_dtype(self.dtype).itemsize
        return itemsize if self.is_plain(target) else 5 * max(itemsize, 4)

    def raw_product(self, a: Array, b: Array) -> Array:
        """As `product`, but where floats are split, operands may be bits and the result is."""
        if core.is_differentiating() and self.dtype.kind not in "biu" and not self.is_plain(current_target()):
            operands = (as_values(x, self.dtype).astype(working_dtype(self.dtype)) for x in (a, b))
            return custom_vjp(self.product, self._backward)(*operands)
        if self.splits_floats(current_target()):
            split = ozaki.complex128_product if self.dtype.kind == "c" else ozaki.float64_product
            return split(to_bits(a), to_bits(b), self.is_finite, self.is_normwise)
        a, b = (as_values(x, self.dtype).astype(working_dtype(self.dtype)) for x in (a, b))
        if self.dtype.kind in "biu":
            return integer_product(a, b, self.bits)
        if self.precision == "int8":
            return _int8_product(a, b)
        if self.runs_along_lanes((*a.shape[:-1], b.shape[-1], a.shape[-1]), current_target()):
            return _along_lanes(a, b)
        return core.matmul(a, b, precision=self.precision)

    def _backward(self, residuals: Any, seed: Array, wanted: tuple[bool, bool]) -> tuple[Any, Any]:
        """Digits have no derivative. That of the product is two more products, in the same arithmetic."""
        a, b = (core.swapaxes(x, -1, -2) for x in residuals[0])
        product = replace(self, is_finite=False).product
        return product(seed, b) if wanted[0] else None, product(a, seed) if wanted[1] else None

    def product(self, a: Array, b: Array) -> Array:
        """`a @ b` for two matrices, or two stacks of as many. 16-bit floats give float32."""
        dtype = working_dtype(self.dtype)
        return as_values(self.raw_product(a.astype(dtype), b.astype(dtype)), dtype)


def without_quantisation(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """The options with which a kernel that quantises to int8 does not; None for any other kernel."""
    arithmetic = options["arithmetic"]
    if arithmetic.precision != "int8":
        return None
    return {**options, "arithmetic": replace(arithmetic, precision="highest")}


def bound_bits(x: Any) -> int:
    """A p with |x| < 2^p: scanned for an integer array on the host, and else that of the dtype.

    Rounding p up leaves few distinct programs.
    """
    if x.dtype.kind not in "iu":
        return 1
    if not isinstance(x, np.ndarray):
        return 8 * x.dtype.itemsize
    bits = magnitude_bits(x)
    return next(step for step in (1, 4, 7, 10, 14, 18, 20, 22, 30, 38, 46, 54, 64) if step >= bits)


def arithmetic_for(a: Any, b: Any, dtype: np.dtype, precision: str, bits: Bits | None = None) -> Arithmetic:
    if dtype.kind not in "biu":
        return Arithmetic(dtype, precision)
    return Arithmetic(dtype, precision, bits or (bound_bits(a), bound_bits(b)))
