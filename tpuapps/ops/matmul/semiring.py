"""Matrix products with other operations in place of + and ×."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, ceil_divide
from tpuapps.ops.matmul.arithmetic import Arithmetic, arithmetic_for
from tpuapps.ops.matmul.blocks import BlockStrategy, Product, as_matrices, elements
from tpuapps.ops.operands import deliver, loaded, namespace, operand, resolve_precision, working_dtype
from tpuapps.ops.segments.totals import identity
from tpuapps.ops.tiling import Shape
from tpuapps.runtime import Budget, Operation, Target, UnsupportedError, Work, explainable, spans
from tpuapps.runtime.labels import require_aligned

_NAME = "ops.semiring_matmul"
# Outer products that one pass over the result takes in. More spill a CPU's registers.
_UNROLLED = 16
# A result smaller than this cannot keep a loop busy, so its terms are reduced this many at a time.
_TERMS_PER_STEP = 1 << 16
# With so few rows a product is bound by reading `b`, which should then happen once and on all cores.
_FEW_ROWS = 4

_OPERATIONS = {"plus": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}
_OPERATIONS |= {"or": "logical_or", "and": "logical_and"}


@dataclass(frozen=True)
class Semiring:
    """A pair of operations, named as in "min-plus". They take Arrays or NumPy arrays.

    >>> from tpuapps import ops
    >>> ops.SEMIRINGS["min-plus"].identity("float32")
    array(inf, dtype=float32)
    """

    addition: str
    multiplication: str

    def add(self, x: Any, y: Any) -> Any:
        """x ⊕ y, elementwise."""
        return _apply(self.addition, x, y)

    def multiply(self, x: Any, y: Any) -> Any:
        """x ⊗ y, elementwise."""
        return (x - y) * (x - y) if self.multiplication == "norm" else _apply(self.multiplication, x, y)

    def identity(self, dtype: Any) -> np.ndarray:
        """The value that `add` ignores."""
        selects = self.addition in ("min", "max")
        return np.array(identity(self.addition, np.dtype(dtype)) if selects else 0, dtype)


def _apply(name: str, x: Any, y: Any) -> Any:
    return getattr(namespace(x, y), _OPERATIONS[name])(x, y)


_NAMES = "plus-mul min-plus max-plus min-mul max-mul min-max max-min or-and plus-norm"
SEMIRINGS: Mapping[str, Semiring] = MappingProxyType(
    {name: Semiring(*name.split("-")) for name in _NAMES.split()}
)


def _example() -> Product:
    values = np.arange(400, dtype=np.int32) % 13
    return Product(values.reshape(10, 40), values.reshape(40, 10), Arithmetic(values.dtype), "plus-norm")


SEMIRING_MATMUL: Operation[Product, Any] = Operation(_NAME, example=_example)

# A bare comparison is twice as fast as a minimum that looks for NaN. NaN is put back afterwards.
_SELECTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "min": lambda kept, new: core.where(new < kept, new, kept),
    "max": lambda kept, new: core.where(new > kept, new, kept),
}


def _sweep(a: Array, b: Array, semiring: Semiring) -> Array:
    """Take in a few outer products at a time, so that nothing larger than the result is stored."""
    add = _SELECTIONS.get(semiring.addition, semiring.add)
    multiply = _SELECTIONS.get(semiring.multiplication, semiring.multiply)
    start = core.full(a.shape[:-1] + b.shape[-1:], semiring.identity(a.dtype))
    depth = min(max(_TERMS_PER_STEP // start.size, _UNROLLED), a.shape[-1])
    left, right = core.swapaxes(a, -1, -2), b
    if semiring.addition == "plus":  # for the others, the last block may overlap the one before
        left, right = (core.pad_to_multiple(x, depth, -2) for x in (left, right))

    def step(index: Array, total: Array) -> Array:
        columns, rows = (core.dynamic_slice_axis(x, index * depth, depth, -2) for x in (left, right))
        if depth <= _UNROLLED:
            terms = (multiply(columns[..., k, :, None], rows[..., k, None, :]) for k in range(depth))
            return functools.reduce(add, terms, total)
        stacked = multiply(columns[..., None], rows[..., None, :])
        if semiring.addition == "plus":
            return total + core.sum(stacked, axis=-3, dtype=total.dtype)
        return add(total, (core.min if semiring.addition == "min" else core.max)(stacked, -3, has_nan=False))

    return core.fori_loop(0, ceil_divide(left.shape[-2], depth), step, start)


def _fold(a: Array, b: Array, semiring: Semiring) -> Array:
    """Add a few slices of all the terms in one elementwise pass, then reduce those sums. NaN spreads."""
    left, right = core.swapaxes(a, -1, -2)[..., None], b[..., None, :]

    def terms(span: slice) -> Array:
        return semiring.multiply(left[..., span, :, :], right[..., span, :, :])

    size = a.shape[-1] // _UNROLLED
    sums = functools.reduce(semiring.add, map(terms, spans(_UNROLLED * size, size)))
    sums = core.concat([sums, terms(slice(_UNROLLED * size, None))], -3)
    if semiring.addition == "plus":
        return core.sum(sums, -3, sums.dtype)
    return (core.min if semiring.addition == "min" else core.max)(sums, -3)


def _with_nan(product: Array, a: Array, b: Array, multiplication: str) -> Array:
    """Put NaN where a term is NaN: from NaN itself, from inf − inf, or from inf · 0."""

    def given() -> Array:
        return core.any(core.isnan(a), -1, keepdims=True) | core.any(core.isnan(b), -2, keepdims=True)

    if multiplication in _SELECTIONS:
        return core.where(given(), np.nan, product)

    def searched() -> Array:
        if multiplication == "plus":
            left, right = (a == np.inf, a == -np.inf), (b == -np.inf, b == np.inf)
        else:
            left, right = (core.isinf(a), a == 0), (b == 0, core.isinf(b))
        may_meet = (core.any(left[0]) & core.any(right[0])) | (core.any(left[1]) & core.any(right[1]))
        meets, found = Arithmetic(np.dtype(bool)).product, given()
        is_nan = core.cond(
            may_meet, lambda: found | meets(core.concat(left, -1), core.concat(right, -2)), lambda: found
        )
        return core.where(is_nan, np.nan, product)

    # One sum, far cheaper than the search, shows whether the operands hold such values at all.
    total = core.sum(a) + core.sum(b)
    is_possible = core.isnan(total) if multiplication == "plus" else ~core.isfinite(total)
    return core.cond(is_possible, searched, lambda: product)


class _SemiringBlocks(BlockStrategy):
    def options(self, problem: Product, target: Target) -> Mapping[str, Hashable]:
        return {"arithmetic": problem.arithmetic, "semiring": SEMIRINGS[problem.semiring]}

    def fill(self, problem: Product) -> Any:
        return "edge" if SEMIRINGS[problem.semiring].addition in _SELECTIONS else 0

    def merge(self, problem: Product, first: Any, second: Any) -> Any:
        return SEMIRINGS[problem.semiring].add(first, second)


def _with_initial(product: Array, c: Array | None, semiring: Semiring) -> Array:
    if c is None:
        return product
    merged = semiring.add(c.astype(product.dtype), product)
    if merged.dtype.kind != "f":
        return merged
    return core.where(core.isnan(c) | core.isnan(product), np.nan, merged)


@SEMIRING_MATMUL.register
class Sweep(_SemiringBlocks):
    name = "sweep"

    @staticmethod
    def kernel(
        a: Array, b: Array, c: Array | None = None, *, arithmetic: Arithmetic, semiring: Semiring
    ) -> Array:
        a, b = (x.astype(working_dtype(arithmetic.dtype)) for x in (a, b))
        if a.shape[-2] <= _FEW_ROWS and a.shape[-1] >= _UNROLLED**2:
            return _with_initial(_fold(a, b, semiring), c, semiring)
        product = _sweep(a, b, semiring)
        if product.dtype.kind == "f" and semiring.addition in _SELECTIONS:
            product = _with_nan(product, a, b, semiring.multiplication)
        return _with_initial(product, c, semiring)

    def footprint(self, problem: Product, sizes: Shape, budget: Budget) -> float:
        terms = min(math.prod(sizes), _TERMS_PER_STEP)
        return (3 * elements(sizes) + terms) * working_dtype(problem.arithmetic.dtype).itemsize

    def work(self, problem: Product, target: Target) -> Work:
        operations = math.prod(problem.sizes) * (3 if problem.semiring == "plus-norm" else 2)
        return Work.arithmetic(operations, problem.arithmetic.dtype) + Work(transferred=problem.transferred)

    def loop_steps(self, problem: Product) -> float:
        return min(problem.sizes[-1] / 3, math.prod(problem.sizes) / _TERMS_PER_STEP)


def _squared_distances(a: Array, b: Array, arithmetic: Arithmetic) -> Array:
    """|a|² + |b|² − 2ab. Floats are first moved near zero, since the error grows with their norms."""
    is_float = a.dtype.kind == "f"
    if is_float:
        centre = core.where(core.isfinite(b[..., :1]), b[..., :1], 0)
        a, b = a - core.swapaxes(centre, -1, -2), b - centre
    rows, columns = (core.sum(x * x, axis, x.dtype, keepdims=True) for x, axis in ((a, -1), (b, -2)))
    distances = rows + columns - 2 * arithmetic.product(a, b)
    return core.where(distances < 0, 0, distances) if is_float else distances


@SEMIRING_MATMUL.register
class OrdinaryProduct(_SemiringBlocks):
    name = "matmul"

    @staticmethod
    def kernel(
        a: Array, b: Array, c: Array | None = None, *, arithmetic: Arithmetic, semiring: Semiring
    ) -> Array:
        a, b = (x.astype(working_dtype(arithmetic.dtype)) for x in (a, b))
        is_norm = semiring.multiplication == "norm"
        return _with_initial(
            _squared_distances(a, b, arithmetic) if is_norm else arithmetic.product(a, b), c, semiring
        )

    def footprint(self, problem: Product, sizes: Shape, budget: Budget) -> float:
        return 2 * elements(sizes) * problem.arithmetic.bytes_per_element(budget.target)

    def work(self, problem: Product, target: Target) -> Work:
        if SEMIRINGS[problem.semiring].addition in _SELECTIONS:
            raise UnsupportedError("a matrix unit can only add its products")
        sizes = problem.sizes
        products = problem.arithmetic.work(target, math.prod(sizes), sizes[-1], elements(sizes))
        return products + Work(transferred=problem.transferred)


def _result_dtype(name: str, operands: list[Any]) -> np.dtype:
    dtype = np.dtype(bool) if name == "or-and" else core.result_type(*(x.dtype for x in operands))
    if (dtype.kind == "c" and name != "plus-mul") or (dtype.kind == "b" and name == "plus-norm"):
        raise TypeError(f"{_NAME}: {name!r} is not defined on {dtype}. Convert the operands to real numbers.")
    return dtype


def _initial(c: Any, shape: Shape, matrix_shape: Shape) -> Any:
    if tuple(c.shape) == shape == matrix_shape:
        return c
    try:
        return namespace(c).broadcast_to(loaded(c), shape).reshape(matrix_shape)
    except ValueError:
        raise ValueError(f"{_NAME}: c has shape {c.shape}, but the product has shape {shape}.") from None


@explainable
def semiring_matmul(a: Any, b: Any, semiring: str, c: Any = None, *, strategy: str = "auto") -> Any:
    """The product c[i, j] ⊕ (⊕ₖ a[i, k] ⊗ b[k, j]), where `semiring` names ⊕ and ⊗.

    It is one of "plus-mul", "min-plus", "max-plus", "min-mul", "max-mul", "min-max", "max-min", "or-and"
    and "plus-norm", which sums (a − b)². Shapes are those of `matmul`. NaN spreads and integers wrap as in
    NumPy. Strategies: "sweep", and "matmul" where ⊕ is "plus" or "or".

    >>> from tpuapps import ops
    >>> ops.semiring_matmul([[0, 3], [9, 0]], [[0, 7], [1, 0]], "min-plus")
    array([[0, 3],
           [1, 0]])
    """
    if not isinstance(semiring, str) or semiring not in SEMIRINGS:
        raise ValueError(f"{_NAME}: there is no semiring {semiring!r}. Choose one of {', '.join(SEMIRINGS)}.")
    require_aligned(_NAME, {"a": -1, "b": -2}, a=a, b=b)
    require_aligned(_NAME, {"a": -2, "c": -2}, a=a, c=c)
    require_aligned(_NAME, {"b": -1, "c": -1}, b=b, c=c)
    given = {"a": a, "b": b} | ({} if c is None else {"c": c})
    operands = [operand(_NAME, name, value, streamed=True) for name, value in given.items()]
    left, right, shape = as_matrices(_NAME, *operands[:2])
    # As in NumPy, a Python number, such as c=0 or c=inf, does not widen a result of its own kind.
    dtype = _result_dtype(semiring, operands[:2])
    if not (type(c) is int or (type(c) is float and dtype.kind in "fc")):
        dtype = _result_dtype(semiring, operands)
    elif dtype.kind in "iu" and not np.iinfo(dtype).min <= c <= np.iinfo(dtype).max:
        raise OverflowError(f"{_NAME}: c={c} is out of bounds for {dtype}. Widen the operands with astype.")
    matrix_shape = (*left.shape[:-1], right.shape[-1])
    initial = None if c is None else _initial(operands[2], shape, matrix_shape)

    if 0 in (*matrix_shape, left.shape[-1]):
        result = np.full(matrix_shape, SEMIRINGS[semiring].identity(dtype)) if c is None else loaded(initial)
        return deliver(result.astype(dtype).reshape(shape), dtype, *operands)
    if strategy == "auto" and semiring == "plus-norm" and dtype.kind not in "iu":
        strategy = "sweep"  # the product form loses the distances between close points
    # Only sums of products use digits, so the others are spared a scan and a program for each size of value.
    bits = None if SEMIRINGS[semiring].addition == "plus" else (1, 1)
    arithmetic = arithmetic_for(operands[0], operands[1], dtype, resolve_precision(_NAME, None, dtype), bits)
    problem = Product(left, right, arithmetic, semiring, c=initial)
    result = SEMIRING_MATMUL.run(problem, strategy, stand_in=lambda: np.zeros(matrix_shape, dtype))
    return deliver(result.reshape(shape), dtype, *operands)
