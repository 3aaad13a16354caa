"""Exact integer products, from the products of short signed digits."""

import math
from collections.abc import Iterator

import numpy as np

from tpuapps import core
from tpuapps.core import Array, ceil_divide
from tpuapps.runtime import Target, current_target

Bits = tuple[int, int]
# Each product of two int8 digits is at most 2¹⁴, so this many fit in an int32.
_INT8_TERMS = 2**17 - 1
# Below this many rows or columns, converting the other operand costs a CPU more than its integer loop.
_THIN = 4


def _digit_count(bits: int, digit_bits: int, width: int) -> int:
    """How many digits hold a magnitude below 2^bits, or any value modulo 2^width."""
    return 1 if bits < digit_bits else ceil_divide(min(bits + 2, width), digit_bits)


def _biased(x: Array, count: int, digit_bits: int) -> Array:
    """`x` with half the base added to every digit, which makes all the carries that signed digits need."""
    width = 8 * x.dtype.itemsize
    bias = sum(2 ** (digit_bits - 1) << (index * digit_bits) for index in range(count)) % 2**width
    return x + (bias - 2**width if bias >= 2 ** (width - 1) else bias)


def _wide_digits(x: Array, count: int, digit_bits: int) -> list[Array]:
    """Digits in [−2^(digit_bits−1), 2^(digit_bits−1)), least first, of an int32 or int64 array."""
    if digit_bits >= 8 * x.dtype.itemsize:
        return [x]
    biased, half = _biased(x, count, digit_bits), 2 ** (digit_bits - 1)
    return [((biased >> (index * digit_bits)) & (2 * half - 1)) - half for index in range(count)]


def int8_digits(x: Array, count: int, *, falling: bool) -> Array:
    """The signed base-256 digits of `x` on a new first axis: the least first, or if `falling` last."""
    if count == 1:
        return x.astype(np.int8)[None]
    biased = _biased(x, count, 8)
    place = core.iota(count).reshape(count, *[1] * x.ndim)
    place = count - 1 - place if falling else place
    word = biased.astype(np.int32)
    if count > 4:
        # The barrier keeps the emulated 64-bit work from being repeated for each digit.
        word = core.where(place < 4, *core.barrier(word, (biased >> 32).astype(np.int32)))
    return core.barrier((((word >> ((place & 3) * 8)) & 255) - 128).astype(np.int8))[0]


def sum_of_products(a: Array, b: Array) -> Array:
    """Σ a[d] @ b[d] over the first axis of int8 stacks, exactly: in int32 if it fits, else in int64."""
    chunk = _INT8_TERMS // len(a)
    is_long = a.shape[-1] > chunk
    if is_long:
        a = core.moveaxis(core.split_axis(a, chunk, -1), -2, 1)
        b = core.moveaxis(core.split_axis(b, chunk, -2), -3, 1)
    batch = range(1, a.ndim - 2)
    sums = core.dot(a, b, ((0, -1), (0, -2)), (batch, batch), dtype=np.int32)
    return core.sum(sums, axis=0) if is_long else sums


def diagonal_sums(a: Array, b: Array, diagonals: range) -> Iterator[Array]:
    """For each t in `diagonals`, the sum of the products of digits i and j with i + j = t.

    The digits of `a` rise and those of `b` fall, so that each sum is one product of two slices.
    """
    for diagonal in diagonals:
        first, stop = max(diagonal - len(b) + 1, 0), min(diagonal + 1, len(a))
        offset = len(b) - 1 - diagonal
        slices: tuple[Array, ...] = a[first:stop], b[first + offset : stop + offset]
        if not current_target().fuses_product_operands:
            # The GPU compiler would fuse the slices into the product, and then find no way to tile it.
            slices = core.barrier(*slices)
        yield sum_of_products(*slices)


def _on_int8_unit(a: Array, b: Array, bits: Bits, width: int) -> Array:
    left = int8_digits(a, _digit_count(bits[0], 8, width), falling=False)
    right = int8_digits(b, _digit_count(bits[1], 8, width), falling=True)
    diagonals = range(min(len(left) + len(right) - 1, width // 8))
    terms = [
        sums.astype(a.dtype) << (8 * diagonal)
        for diagonal, sums in zip(diagonals, diagonal_sums(left, right, diagonals), strict=True)
    ]
    return sum(terms[1:], terms[0])


def _pairs(bits: Bits, digit_bits: Bits, width: int) -> list[Bits]:
    """The pairs of digits whose product reaches the low `width` bits."""
    counts = [_digit_count(n, size, width) for n, size in zip(bits, digit_bits, strict=True)]
    return [(i, j) for i, j in np.ndindex(*counts) if i * digit_bits[0] + j * digit_bits[1] < width]


def _float_digit_bits(bits: Bits, inner: int, width: int) -> Bits:
    """The digit widths that need the fewest float64 products, with every sum within 2⁵³."""
    room = 55 - (inner - 1).bit_length()
    sizes = {room // 2, (room + 1) // 2, bits[0] + 1, room - bits[1] - 1}
    choices = [(size, room - size) for size in sorted(sizes) if 2 <= size <= room - 2]
    return min(choices, key=lambda choice: len(_pairs(bits, choice, width)))


def _fits_float32(bits: Bits, inner: int) -> bool:
    return sum(bits) + (inner - 1).bit_length() <= 24


def _on_float_unit(a: Array, b: Array, bits: Bits, width: int) -> Array:
    inner = a.shape[-1]
    if _fits_float32(bits, inner):
        product = core.matmul(a.astype(np.float32), b.astype(np.float32), precision="highest")
        return product.astype(a.dtype)
    sizes = _float_digit_bits(bits, inner, width)
    left, right = (
        [
            d.astype(np.float64)
            for d in ([x] if n < size else _wide_digits(x, _digit_count(n, size, width), size))
        ]
        for x, n, size in zip((a, b), bits, sizes, strict=True)
    )
    terms = [
        core.matmul(left[i], right[j], precision="highest").astype(np.int64) << (i * sizes[0] + j * sizes[1])
        for i, j in _pairs(bits, sizes, width)
    ]
    return sum(terms[1:], terms[0])


def integer_product(a: Array, b: Array, bits: Bits) -> Array:
    """`a @ b` for matrices or stacks of one integer dtype, with |a| < 2^bits[0] and |b| < 2^bits[1]."""
    dtype = a.dtype
    if dtype.kind == "b":
        return integer_product(a.astype(np.int32), b.astype(np.int32), (1, 1)) != 0
    # Sums wrap modulo 2^width, where signed and unsigned arithmetic are the same.
    width = 8 * dtype.itemsize
    a, b = (x.astype(np.int64 if width == 64 else np.int32) for x in (a, b))
    if current_target().has_matrix_unit:
        return _on_int8_unit(a, b, bits, width).astype(dtype)
    if min(a.shape[-2], b.shape[-1]) <= _THIN:
        return core.matmul(a, b).astype(dtype)
    return _on_float_unit(a, b, bits, width).astype(dtype)


def product_passes(dtype: np.dtype, bits: Bits, inner: int, target: Target) -> tuple[int, str]:
    """How many products `integer_product` makes, and in which dtype."""
    width = 8 * dtype.itemsize
    if target.has_matrix_unit:
        return len(_pairs(bits, (8, 8), width)), "int8"
    if _fits_float32(bits, inner):
        return 1, "float32"
    return len(_pairs(bits, _float_digit_bits(bits, inner, width), width)), "float64"


def magnitude_bits(x: np.ndarray | Array) -> int:
    """The least p with |x| < 2^p."""
    return max(-int(x.min()), int(x.max())).bit_length() if math.prod(x.shape) else 0
