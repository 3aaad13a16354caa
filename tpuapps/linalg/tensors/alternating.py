"""Alternating least squares for CP and Tucker models: improve one factor at a time, with the others fixed.

A model is a core (for CP, the weights of its components) and a factor for each mode. Only two steps touch the
tensor, contracting it with the other factors and measuring the error, and both add up over slabs of it.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.factor import factorizations
from tpuapps.ops.factor.stacks import euclidean_norm, matmul, nonzero_or_one
from tpuapps.runtime import (
    Budget,
    Outputs,
    Piece,
    Residents,
    Strategy,
    Target,
    Tile,
    Work,
    current_target,
    spans,
)

Factors = Sequence[Array]
_USUAL_SWEEPS = 20


@dataclass(frozen=True)
class Fit:
    """A model of `tensor * scale`, and how far its fitting has come.

    `error` is the norm of the residual, and `gain` how much the last sweep lowered it. A tensor that is cut
    into slabs needs several rounds for a sweep: `stage` counts them, and `contracted` passes from one to the
    next.
    """

    tensor: Any
    scale: float
    core_tensor: np.ndarray
    factors: tuple[np.ndarray, ...]
    sweeps_left: int
    least_gain: float
    error: float = math.inf
    gain: float = math.inf
    stage: int = 0
    contracted: np.ndarray | None = None
    residents: Residents = field(default_factory=Residents, compare=False)


class Model(NamedTuple):
    core_tensor: np.ndarray
    factors: tuple[np.ndarray, ...]
    remaining: Fit | None = None


def unfold(tensor: Array, mode: int) -> Array:
    return core.reshape(core.moveaxis(tensor, mode, 0), (tensor.shape[mode], -1))


def multiply_mode(tensor: Array, matrix: Array, mode: int) -> Array:
    moved = core.moveaxis(tensor, mode, -1)
    product = matmul(core.reshape(moved, (-1, moved.shape[-1])), matrix.T)
    return core.moveaxis(core.reshape(product, (*moved.shape[:-1], len(matrix))), -1, mode)


def khatri_rao(factors: Sequence[Any]) -> Any:
    """Column by column, the Kronecker product."""
    product = factors[0]
    for factor in factors[1:]:
        product = (product[:, None, :] * factor[None, :, :]).reshape(-1, factor.shape[1])
    return product


class AlternatingLeastSquares(Strategy[Fit, Model]):
    name = "matmul"

    @staticmethod
    @abstractmethod
    def contract(tensor: Array, factors: Factors, mode: int) -> Array:
        """A matrix with a row for each index of `mode`: the tensor times all the other factors."""

    @staticmethod
    @abstractmethod
    def update(contracted: Array, core_tensor: Array, factors: Factors, mode: int) -> tuple[Array, Array]:
        """The best core and factor of `mode`."""

    @staticmethod
    @abstractmethod
    def expand(core_tensor: Array, factors: Factors) -> Array:
        """The model's tensor."""

    @classmethod
    def _error(cls, tensor: Array, core_tensor: Array, factors: Factors) -> Array:
        residual = tensor - cls.expand(core_tensor, factors)
        return core.sqrt(core.sum(residual * residual))

    @classmethod
    def _sweeps(
        cls, tensor: Array, core_tensor: Array, factors: Factors, progress: Array, most: Array
    ) -> Any:
        error, least_gain = progress[0], progress[1]

        def sweep(state: tuple[Any, ...]) -> tuple[Any, ...]:
            core_tensor, factors, error, _, done = state
            factors = list(factors)
            for mode in range(tensor.ndim):
                core_tensor, factors[mode] = cls.update(
                    cls.contract(tensor, factors, mode), core_tensor, factors, mode
                )
            new_error = cls._error(tensor, core_tensor, factors)
            return core_tensor, tuple(factors), new_error, error - new_error, done + 1

        start = core_tensor, tuple(factors), error, core.full((), np.inf, tensor.dtype), np.int32(0)
        return core.while_loop(lambda state: (state[3] > least_gain) & (state[4] < most), sweep, start)

    @classmethod
    def kernel(
        cls,
        data: Array,
        scale: Array,
        core_tensor: Array,
        factors: Factors,
        *rest: Array,
        step: str,
        mode: int,
    ) -> Any:
        if step == "update":
            return cls.update(data, core_tensor, factors, mode)
        if step == "contract":
            return cls.contract(data * scale, factors, mode)
        if step == "measure":
            return cls._error(data * scale, core_tensor, factors)
        return cls._sweeps(data * scale, core_tensor, factors, *rest)

    def _widest(self, problem: Fit) -> int:
        return max(factor.shape[1] for factor in problem.factors)

    def work(self, problem: Fit, target: Target) -> Work:
        passes = (len(problem.factors) + 1) * math.prod(problem.tensor.shape)
        products = Work(products=passes * self._widest(problem), dtype=problem.core_tensor.dtype)
        sweep = products + Work(rearranged=6 * passes * problem.core_tensor.dtype.itemsize, launches=1)
        return min(problem.sweeps_left, _USUAL_SWEEPS) * sweep

    def loop_steps(self, problem: Fit) -> float:
        return 3 * len(problem.factors) * min(problem.sweeps_left, _USUAL_SWEEPS)

    def split(self, problem: Fit, budget: Budget) -> Sequence[Piece]:
        dtype, (rows, *others) = problem.core_tensor.dtype, problem.tensor.shape
        model = [np.asarray(problem.scale, dtype), problem.core_tensor, problem.factors]
        model_bytes = 4 * (problem.core_tensor.nbytes + sum(factor.nbytes for factor in problem.factors))
        # Contracting with the largest mode first leaves the least behind.
        row_bytes = math.prod(others) * dtype.itemsize * (4 + self._widest(problem) / max(others))
        size = min(budget.by_memory_alone().batch(rows, row_bytes, fixed_bytes=model_bytes), rows)
        size = rows if rows * row_bytes + model_bytes <= budget.nbytes else size
        nbytes = int(size * row_bytes + model_bytes)

        if size == rows and problem.stage == 0:
            tensor = problem.residents.keep("tensor", Tile(problem.tensor, (slice(rows),), dtype=dtype))
            sweeps = min(
                problem.sweeps_left,
                budget.timely(min(problem.sweeps_left, _USUAL_SWEEPS)) if budget.is_long else 200,
            )
            progress = np.array([problem.error, problem.least_gain], dtype)
            inputs = [tensor, *model, progress, np.int32(sweeps)]
            return [
                Piece(inputs, {"step": "sweeps", "mode": 0}, nbytes, iterations=min(sweeps, _USUAL_SWEEPS))
            ]
        mode, is_update = divmod(problem.stage, 2)
        if is_update:
            return [Piece([problem.contracted, *model], {"step": "update", "mode": mode}, model_bytes)]
        options = {"step": "contract" if mode < len(problem.factors) else "measure", "mode": mode}
        pieces = []
        for slab in spans(rows, size):
            first = np.asarray(Tile(problem.factors[0], (slab,), (size,))())
            inputs = [
                Tile(problem.tensor, (slab,), (size,), dtype=dtype),
                *model[:2],
                (first, *problem.factors[1:]),
            ]
            pieces.append(Piece(inputs, options, nbytes))
        return pieces

    def _advanced(self, problem: Fit, outputs: Outputs) -> Fit:
        piece, output = next(outputs)
        step, mode = piece.options["step"], problem.stage // 2
        if step == "sweeps":
            core_tensor, factors, error, gain, done = core.tree.map_leaves(np.array, output)
            left = problem.sweeps_left - int(done)
            return replace(
                problem,
                core_tensor=core_tensor,
                factors=factors,
                error=float(error),
                gain=float(gain),
                sweeps_left=left,
            )
        if step == "update":
            factors = (*problem.factors[:mode], np.array(output[1]), *problem.factors[mode + 1 :])
            return replace(
                problem,
                core_tensor=np.array(output[0]),
                factors=factors,
                stage=problem.stage + 1,
                contracted=None,
            )
        first, later = np.array(output), (np.asarray(output) for _, output in outputs)
        if step == "measure":
            error = math.hypot(first, *later)
            return replace(
                problem, error=error, gain=problem.error - error, stage=0, sweeps_left=problem.sweeps_left - 1
            )
        contracted = sum(later, first) if mode else np.concatenate([first, *later])[: problem.tensor.shape[0]]
        return replace(problem, contracted=contracted, stage=problem.stage + 1)

    def combine(self, problem: Fit, outputs: Outputs) -> Model:
        fit = self._advanced(problem, outputs)
        goes_on = fit.stage or (fit.sweeps_left and fit.gain > fit.least_gain)
        return Model(fit.core_tensor, fit.factors, fit if goes_on else None)

    def resume(self, problem: Fit, result: Model) -> Fit | None:
        return result.remaining


class TuckerIteration(AlternatingLeastSquares):
    """Higher-order orthogonal iteration."""

    @staticmethod
    def contract(tensor: Array, factors: Factors, mode: int) -> Array:
        for other in reversed(range(tensor.ndim)):
            if other != mode:
                tensor = multiply_mode(tensor, factors[other].T, other)
        return unfold(tensor, mode)

    @staticmethod
    def update(contracted: Array, core_tensor: Array, factors: Factors, mode: int) -> tuple[Array, Array]:
        rank = core_tensor.shape[mode]
        # Zero columns make the SVD fill up a basis for which the other ranks leave too few.
        padded = core.pad_constant(contracted, [(0, 0), (0, max(rank - contracted.shape[1], 0))])
        basis = factorizations.svd(padded[None], complete=False)[0][0, :, :rank]
        # Signs are arbitrary. Fixing them gives the same model on every backend.
        basis = core.where(core.max(basis, axis=0) < -core.min(basis, axis=0), -basis, basis)
        shape = core.moveaxis(core_tensor, mode, 0).shape
        return core.moveaxis(core.reshape(matmul(basis.T, contracted), shape), 0, mode), basis

    @staticmethod
    def expand(core_tensor: Array, factors: Factors) -> Array:
        for mode, factor in enumerate(factors):
            core_tensor = multiply_mode(core_tensor, factor, mode)
        return core_tensor


class CpIteration(AlternatingLeastSquares):
    @staticmethod
    def contract(tensor: Array, factors: Factors, mode: int) -> Array:
        others = [other for other in range(tensor.ndim) if other != mode]
        longest = max(others, key=lambda other: (tensor.shape[other], other))
        rest = [factors[other] for other in others if other != longest]
        partial = core.moveaxis(multiply_mode(tensor, factors[longest].T, longest), (mode, longest), (0, -1))
        if not rest:
            return partial
        return core.sum(
            core.reshape(partial, (len(partial), -1, partial.shape[-1])) * khatri_rao(rest), axis=1
        )

    @staticmethod
    def update(contracted: Array, core_tensor: Array, factors: Factors, mode: int) -> tuple[Array, Array]:
        rank = len(core_tensor)
        gram = math.prod(matmul(factor.T, factor) for other, factor in enumerate(factors) if other != mode)
        # Damping toward the last answer keeps the system definite, and leaves the solution where it is.
        damping = 16 * rank * factorizations.epsilon(core_tensor.dtype, current_target())
        root, _ = factorizations.cholesky(core.astype(gram + damping * np.eye(rank), core_tensor.dtype)[None])
        sides = (contracted + damping * factors[mode] * core_tensor).T[None]
        factor = factorizations.solve_cholesky(root, sides)[0].T
        weights = euclidean_norm(factor, axis=0)
        return weights[0], core.where(weights > 0, factor / nonzero_or_one(weights), factors[mode])

    @staticmethod
    def expand(core_tensor: Array, factors: Factors) -> Array:
        shape = [len(factor) for factor in factors]
        return core.reshape(
            matmul(khatri_rao([factors[0] * core_tensor, *factors[1:-1]]), factors[-1].T), shape
        )
