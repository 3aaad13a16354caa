"""The matrix product."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.tiles import Region, Sink
from tpuapps.ops.matmul import in_place
from tpuapps.ops.matmul.arithmetic import Arithmetic, arithmetic_for
from tpuapps.ops.matmul.blocks import BlockStrategy, Product, as_matrices, elements
from tpuapps.ops.matmul.limbs import Bits, magnitude_bits
from tpuapps.ops.operands import (
    deliver,
    is_known_finite,
    is_on_disk,
    is_tracing,
    nbytes,
    operand,
    resolve_precision,
    whole_number,
    working_dtype,
)
from tpuapps.ops.tiling import Shape
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Piece,
    Target,
    UnsupportedError,
    Work,
    explainable,
    settings,
    spans,
)
from tpuapps.runtime.devices import host_device, memory_limit
from tpuapps.runtime.labels import require_aligned
from tpuapps.runtime.strategy import Pipelined
from tpuapps.runtime.tiling.sinks import open_sink

_NAME = "ops.matmul"
# Ctrl-C is noticed only between calls of BLAS, and each call packs the whole of `b`.
_PRODUCTS_PER_CALL, _FEWEST_ROWS = 1 << 36, 512
_SCANNED_BYTES = 32 << 20


def _example() -> Product:
    values = np.arange(-60.0, 60.0) / 8
    return Product(values.reshape(10, 12), values.reshape(12, 10), Arithmetic(values.dtype))


MATMUL: Operation[Product, Any] = Operation(_NAME, example=_example)


@MATMUL.register
class Blocks(BlockStrategy, Pipelined):
    """On a CPU, cores idle while XLA packs an operand and while the host copies a block."""

    name = "matmul"

    @staticmethod
    def kernel(a: Any, b: Any, *, arithmetic: Arithmetic) -> Array:
        if isinstance(a, tuple):
            return in_place.product(a, b)
        if a.size == 0 or b.size == 0:
            rank = a.ndim - (arithmetic.dtype.kind == "c" and a.dtype == np.int64)
            return core.zeros((*a.shape[: rank - 1], b.shape[rank - 1]), arithmetic.dtype)
        return arithmetic.raw_product(a, b)

    def split(self, problem: Product, budget: Budget) -> Sequence[Piece]:
        if (parts := in_place.operands(problem, budget)) is None:
            return super().split(problem, budget)
        whole = tuple(slice(0, size) for size in problem.sizes)
        return [Piece(parts, {"arithmetic": problem.arithmetic}, problem.a.nbytes, whole)]

    def options(self, problem: Product, target: Target) -> Mapping[str, Hashable]:
        is_finite = self.takes_bits(problem, target) and all(map(is_known_finite, (problem.a, problem.b)))
        return {"arithmetic": replace(problem.arithmetic, is_finite=is_finite)}

    def footprint(self, problem: Product, sizes: Shape, budget: Budget) -> float:
        return elements(sizes) * problem.arithmetic.bytes_per_element(budget.target)

    def takes_bits(self, problem: Product, target: Target) -> bool:
        return problem.arithmetic.splits_floats(target)

    def work(self, problem: Product, target: Target) -> Work:
        sizes = problem.sizes
        products = problem.arithmetic.work(target, math.prod(sizes), max(sizes[-1], 1), elements(sizes))
        return products + Work(transferred=problem.transferred)


@MATMUL.register
class Host(HostStrategy[Product, Any]):
    def work(self, problem: Product, target: Target) -> Work:
        if problem.arithmetic.precision == "int8":
            raise UnsupportedError("NumPy has no quantised product")
        if problem.out is not None or is_on_disk(problem.a) or is_on_disk(problem.b):
            raise UnsupportedError("NumPy cannot work a block at a time")
        dtype, sizes = working_dtype(problem.arithmetic.dtype), problem.sizes
        if dtype.kind in "biu":
            return Work(host_steps=math.prod(sizes))
        moved = elements(sizes) * dtype.itemsize
        converts = problem.a.dtype != dtype or problem.b.dtype != dtype
        if converts and moved > memory_limit(host_device(), settings()):
            return Work(host_bytes=math.inf)  # its copies would pass the limit, so it runs only if named
        return Work(products=math.prod(sizes), dtype=dtype, bytes_moved=moved)

    def run(self, problem: Product) -> np.ndarray:
        dtype = working_dtype(problem.arithmetic.dtype)
        a, b = np.asarray(problem.a), np.asarray(problem.b, dtype)
        result = np.empty(problem.sizes[:-1], dtype)
        step = len(a) * _PRODUCTS_PER_CALL // max(math.prod(problem.sizes), 1)
        with np.errstate(all="ignore"):
            for part in spans(len(a), max(step, _FEWEST_ROWS if a.ndim == 2 else 1)):
                np.matmul(np.asarray(a[part], dtype), b if b.ndim == 2 else b[part], out=result[part])
        return result


@dataclass(frozen=True)
class _ReshapedSink:
    """Takes blocks of the matrix or stack of `shape`, for a result whose leading axes were merged into it."""

    result: Sink
    shape: Shape

    def __setitem__(self, region: Region, values: np.ndarray) -> None:
        wanted = tuple(self.result.shape)
        if len(wanted) == 1 and 1 in self.shape[-2:] and len(self.shape) == 2:
            self.result[region[self.shape[0] == 1]] = values.reshape(-1)
            return
        # Each row of the block is part of one row of the result, or a single element of it.
        lines = wanted[:-1] if wanted[-1:] == self.shape[-1:] else wanted
        numbers = np.ravel_multi_index(np.mgrid[region[:-1]], self.shape[:-1]).reshape(-1)
        for number, row in zip(numbers, values.reshape(len(numbers), -1), strict=True):
            place = (*(slice(i, i + 1) for i in np.unravel_index(number, lines)), region[-1])[: len(wanted)]
            self.result[place] = row.reshape([span.stop - span.start for span in place])


def _as_matrix_sink(sink: Any, shape: Shape) -> Sink | None:
    if sink is None or tuple(sink.shape) == shape:
        return sink
    is_contiguous = isinstance(sink, np.ndarray) and sink.flags.c_contiguous
    return sink.reshape(shape) if is_contiguous else _ReshapedSink(sink, shape)


def _refuse_bits(bits: Bits, name: str, needed: float) -> None:
    raise ValueError(f"{_NAME}: bits={bits}, but `{name}` needs {needed:.0f}. Leave `bits` out.")


def _require_bits(x: Any, count: int, bits: Bits, name: str) -> None:
    """Under `ta.jit`, the error comes once the program has run."""
    if isinstance(x, Array) and is_tracing():
        if core.checks.is_checking():
            # The least int64 is its own negative, but as an unsigned number that is its magnitude.
            ends = core.stack([core.min(x), core.max(x)]).astype(
                np.uint64 if x.dtype.kind == "u" else np.int64
            )
            powers = np.uint64(1) << np.arange(64, dtype=np.uint64)
            needed = core.sum(core.max(core.abs(ends).astype(np.uint64)) >= powers, dtype=np.int32)
            core.checks.require(needed <= count, needed.astype(np.float64), _refuse_bits, bits, name)
        return
    parts: Any = [x]
    if is_on_disk(x):
        rows = min(_SCANNED_BYTES, memory_limit(host_device(), settings())) * x.shape[0] // nbytes(x)
        parts = (x[(span, *(slice(None) for _ in x.shape[1:]))] for span in spans(x.shape[0], max(rows, 1)))
    if (most := max(map(magnitude_bits, parts))) > count:
        _refuse_bits(bits, name, most)


def _promised_bits(bits: Any, a: Any, b: Any) -> Bits | None:
    if bits is None:
        return None
    if not isinstance(bits, tuple | list) or len(bits) != 2:
        raise TypeError(f"{_NAME}: `bits` must be a pair such as (8, 20), not {bits!r}.")
    left, right = (min(whole_number(_NAME, "bits", count, 0), 64) for count in bits)
    for name, x, count in (("a", a, left), ("b", b, right)):
        if x.dtype.kind in "biu" and count < 8 * x.dtype.itemsize and nbytes(x):
            _require_bits(x, count, (left, right), name)
    return left, right


@explainable
def matmul(
    a: Any,
    b: Any,
    *,
    precision: str | None = None,
    bits: tuple[int, int] | None = None,
    out: Any = None,
    strategy: str = "auto",
) -> Any:
    """`np.matmul`, exact for integers and accurate for floats on every device.

    Integers wrap as in NumPy. `bits=(p, q)` promises that |a| < 2**p and |b| < 2**q, which saves products;
    it matters for device arrays, since host arrays are scanned. A false promise raises `ValueError`.
    `precision` is "highest", "fast" or "int8" and affects only floats; None follows the configuration.
    Operands may be arrays on disk, and `out`, an array or a path, takes the result a block at a time.
    Strategies: "matmul" and "host".

    >>> from tpuapps import ops
    >>> ops.matmul([[2**40, 1]], [[2**20], [1]], strategy="matmul")
    array([[1152921504606846977]])
    """
    require_aligned(_NAME, {"a": -1, "b": -2}, a=a, b=b)
    return _multiply(a, b, precision, bits, out, strategy, is_normwise=False)


def normwise_matmul(a: Any, b: Any, precision: str | None) -> Any:
    """`matmul` for transforms and factorisations, whose error is relative to whole rows anyway."""
    return _multiply(a, b, precision, None, None, "auto", is_normwise=True)


def _multiply(
    a: Any, b: Any, precision: str | None, bits: Any, out: Any, strategy: str, *, is_normwise: bool
) -> Any:
    a, b = operand(_NAME, "a", a, streamed=True), operand(_NAME, "b", b, streamed=True)
    left, right, shape = as_matrices(_NAME, a, b)
    dtype = core.result_type(a.dtype, b.dtype)
    precision = resolve_precision(_NAME, precision, dtype)
    arithmetic = arithmetic_for(a, b, dtype, precision, _promised_bits(bits, a, b))
    arithmetic = replace(arithmetic, is_normwise=is_normwise)
    matrix_shape = (*left.shape[:-1], right.shape[-1])
    with open_sink(_NAME, out, shape, dtype, inputs=(a, b)) as sink:
        problem = Product(left, right, arithmetic, out=_as_matrix_sink(sink, matrix_shape))
        result = MATMUL.run(problem, strategy, stand_in=lambda: np.zeros(matrix_shape, dtype))
    if sink is not None:
        return out if isinstance(out, np.ndarray) else sink
    return deliver(result.reshape(shape), dtype, a, b)
