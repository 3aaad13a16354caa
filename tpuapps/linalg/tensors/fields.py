"""Invariants, principal values and principal directions over whole fields of 2 × 2 and 3 × 3 tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array, ceil_divide
from tpuapps.linalg.dense.batched import Batched, Degrees, Stacks, example_stack, run_on_matrices
from tpuapps.linalg.inputs import as_numbers, real_dtype
from tpuapps.linalg.tensors import field_kernels
from tpuapps.linalg.tensors.field_kernels import Tensor
from tpuapps.ops.factor.batches import Parts
from tpuapps.ops.operands import cast
from tpuapps.runtime import Budget, Operation, Target, Work, aligned_spans, current_target, explainable

# A CPU keeps a piece in its outer cache, and a block's intermediate values in an inner one.
# The TPU compiler's time grows with the block.
_TENSORS_IN_CACHE = 1 << 15
_CACHED_BLOCK, _QUICKLY_COMPILED_BLOCK, _LARGEST_BLOCK = 1 << 11, 1 << 13, 1 << 22


class Invariants(NamedTuple):
    """Along the last axis, `primary` holds tr A, tr A², tr A³ and `principal` I₁ = tr A, I₂, I₃ = det A.

    >>> invariants([[1.0, 2.0], [3.0, 4.0]]).principal
    array([ 5., -2.])
    """

    primary: Any
    principal: Any


class PrincipalAxes(NamedTuple):
    """`directions[..., :, i]` is the unit vector that belongs to `values[..., i]`.

    >>> principal_axes(np.diag([3.0, 1.0])).values
    array([1., 3.])
    """

    values: Any
    directions: Any


def _components(stack: Array) -> list[list[Array]]:
    """Each component as a field of its own. A CPU reads them in place; other devices want whole vectors."""
    batch, size, _ = stack.shape
    fields = core.reshape(stack, (batch, size * size)).T
    if not current_target().prefers_cached_blocks:
        (fields,) = core.barrier(fields)
    return [[fields[size * i + j] for j in range(size)] for i in range(size)]


def _over_blocks(compute: Callable[[Tensor], list[Array]], stack: Array, count: int) -> list[Array]:
    """The `count` fields that `compute` gives, a block of tensors at a time.

    The loop keeps the arithmetic apart from the interleaving of its results, and so on whole vectors.
    """
    batch, target = len(stack), current_target()
    most = _QUICKLY_COMPILED_BLOCK if target.compiles_slowly else _LARGEST_BLOCK
    block = min(batch, _CACHED_BLOCK if target.prefers_cached_blocks else most)

    def add_block(number: Array, fields: list[Array]) -> list[Array]:
        # The last block is moved back so that it fits, and then repeats some of the work.
        part = core.dynamic_slice_axis(stack, number * block, block)
        pairs = zip(fields, compute(_components(part)), strict=True)
        return [core.dynamic_update_axis(old, new, number * block) for old, new in pairs]

    return core.fori_loop(0, ceil_divide(batch, block), add_block, [core.zeros(batch, stack.dtype)] * count)


def _interleaved(fields: list[Array]) -> Array:
    return core.stack(fields, axis=-1) if current_target().prefers_cached_blocks else core.stack(fields).T


def _invariant_fields(tensor: Tensor) -> list[Array]:
    return [*field_kernels.primary_invariants(tensor), *field_kernels.principal_invariants(tensor)]


def _principal_fields(tensor: Tensor, directions: bool) -> list[Array]:
    """The values, then the entries of the directions row by row."""
    values, vectors = field_kernels.principal(tensor, directions)
    is_finite = functools.reduce(operator.and_, (core.isfinite(x) for row in tensor for x in row))
    entries = [x for row in zip(*vectors, strict=True) for x in row]
    return [core.where(is_finite, x, np.nan) for x in (*values, *entries)]


class _Elementwise(Batched):
    name = "elementwise"
    uses_one_core = True
    copies = 6
    operations = 100
    """Arithmetic for each tensor."""

    def work(self, problem: Stacks, target: Target) -> Work:
        moving = Work(transferred=2 * problem.batch * problem.bytes_per_item)
        return moving + Work.arithmetic(self.operations * problem.batch, problem.dtype)

    def loop_steps(self, problem: Stacks) -> float:
        return 5 * ceil_divide(problem.batch, _CACHED_BLOCK)  # a block takes many small steps

    def largest_batch(self, problem: Stacks, budget: Budget) -> int | None:
        return _TENSORS_IN_CACHE if budget.target.prefers_cached_blocks else None

    def cuts(self, problem: Stacks, size: int) -> list[slice]:
        return aligned_spans(problem.batch, size, problem.arrays)


INVARIANTS: Operation[Stacks, Parts] = Operation(
    "linalg.invariants", example=lambda: Stacks((example_stack(6, 3),))
)
PRINCIPAL: Operation[Stacks, Parts] = Operation(
    "linalg.principal_axes", example=lambda: Stacks((example_stack(6, 3),), {"directions": False})
)


@INVARIANTS.register
class InvariantsOfField(_Elementwise):
    def degrees(self, problem: Stacks) -> Degrees:
        return dict.fromkeys(Invariants._fields, (np.arange(problem.arrays[0].shape[1]) + 1,))

    @staticmethod
    def kernel(stack: Array) -> Parts:
        size = stack.shape[1]
        fields = _over_blocks(_invariant_fields, stack, 2 * size)
        return {"primary": _interleaved(fields[:size]), "principal": _interleaved(fields[size:])}


@PRINCIPAL.register
class PrincipalOfField(_Elementwise):
    operations = 500

    def degrees(self, problem: Stacks) -> Degrees:
        return {"values": (1,)}

    @staticmethod
    def kernel(stack: Array, *, directions: bool) -> Parts:
        size = stack.shape[1]
        compute = functools.partial(_principal_fields, directions=directions)
        fields = _over_blocks(compute, stack, size + size * size * directions)
        parts = {"values": _interleaved(fields[:size])}
        if directions:
            parts["directions"] = core.reshape(_interleaved(fields[size:]), stack.shape)
        return parts


def _as_field(function: str, tensors: Any) -> Any:
    field = as_numbers(function, "tensors", tensors)
    if field.shape[-2:] not in ((2, 2), (3, 3)):
        is_in_front = field.shape[:2] in ((2, 2), (3, 3))
        remedy = (
            "Move them with np.moveaxis(tensors, (0, 1), (-2, -1))."
            if is_in_front
            else "Use linalg.eigh for other sizes."
        )
        raise ValueError(
            f"{function} needs 2 × 2 or 3 × 3 tensors in the last two axes, not shape {field.shape}. {remedy}"
        )
    return cast(field, real_dtype(function, field))


def _run(operation: Operation[Stacks, Parts], strategy: str, field: Any, **options: bool) -> Parts:
    if field.size:
        return run_on_matrices(operation, strategy, field, **options)
    values = field[..., 0]
    return (
        {"primary": values, "principal": values}
        if operation is INVARIANTS
        else {"values": values, "directions": field}
    )


@explainable
def invariants(tensors: Any, *, strategy: str = "auto") -> Invariants:
    """The primary and the principal invariants of each tensor in the last two axes. It need not be symmetric.

    >>> from tpuapps import linalg
    >>> linalg.invariants(np.diag([1.0, 2.0, 3.0]))
    Invariants(primary=array([ 6., 14., 36.]), principal=array([ 6., 11.,  6.]))
    """
    return Invariants(**_run(INVARIANTS, strategy, _as_field("linalg.invariants", tensors)))


@explainable
def principal_values(tensors: Any, *, strategy: str = "auto") -> Any:
    """The ascending eigenvalues of the symmetric part of each tensor in the last two axes.

    A tensor with a NaN or an infinity gives NaN.

    >>> from tpuapps import linalg
    >>> linalg.principal_values([[2.0, 1.0], [1.0, 2.0]])
    array([1., 3.])
    """
    field = _as_field("linalg.principal_values", tensors)
    return _run(PRINCIPAL, strategy, field, directions=False)["values"]


@explainable
def principal_axes(tensors: Any, *, strategy: str = "auto") -> PrincipalAxes:
    """`principal_values`, with their directions as the columns of a rotation matrix.

    The directions are orthonormal and right-handed, also where values repeat.

    >>> from tpuapps import linalg
    >>> values, directions = linalg.principal_axes([[5.0, 0.0], [0.0, 2.0]])
    >>> values, abs(directions[:, -1])
    (array([2., 5.]), array([1., 0.]))
    """
    field = _as_field("linalg.principal_axes", tensors)
    return PrincipalAxes(**_run(PRINCIPAL, strategy, field, directions=True))
