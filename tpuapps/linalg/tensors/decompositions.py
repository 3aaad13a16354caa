"""Mode products, and the CP and Tucker decompositions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tpuapps import ops
from tpuapps.linalg.inputs import as_numbers, real_dtype, require_finite
from tpuapps.linalg.tensors.alternating import CpIteration, Fit, Model, TuckerIteration, khatri_rao
from tpuapps.ops.operands import namespace, whole_number
from tpuapps.runtime import Operation, explainable, like_inputs
from tpuapps.runtime.labels import require_aligned

# So many Tucker sweeps find the leading directions of each mode, from which CP starts.
_STARTING_SWEEPS = 2


class CPModel(NamedTuple):
    """A sum of outer products: component r is `weights[r]` times column r, of unit length, of each factor.

    >>> weights, factors = cp(np.ones((2, 3, 4)), 1)
    >>> [factor.shape for factor in factors]
    [(2, 1), (3, 1), (4, 1)]
    """

    weights: Any
    factors: list[Any]

    def to_tensor(self) -> Any:
        """The full tensor that the model stands for.

        >>> CPModel(np.array([2.0]), [np.array([[1.0], [0.0]]), np.array([[0.6], [0.8]])]).to_tensor()
        array([[1.2, 1.6],
               [0. , 0. ]])
        """
        leading = khatri_rao([self.factors[0] * self.weights, *self.factors[1:-1]])
        return ops.matmul(leading, self.factors[-1].T).reshape([len(factor) for factor in self.factors])


class TuckerModel(NamedTuple):
    """A small core, multiplied in each mode by a factor with orthonormal columns.

    >>> tucker(np.ones((2, 3, 4)), (1, 2, 2)).core.shape
    (1, 2, 2)
    """

    core: Any
    factors: list[Any]

    def to_tensor(self) -> Any:
        """The full tensor that the model stands for.

        >>> TuckerModel(np.array([[2.0]]), [np.array([[1.0], [0.0]]), np.array([[0.6], [0.8]])]).to_tensor()
        array([[1.2, 1.6],
               [0. , 0. ]])
        """
        tensor = self.core
        for mode, factor in enumerate(self.factors):
            tensor = mode_product(tensor, factor, mode)
        return tensor


@explainable
def mode_product(tensor: Any, matrix: Any, mode: int, *, strategy: str = "auto") -> Any:
    """Apply `matrix` (new size, old size) to every fibre of `tensor` along axis `mode`.

    A vector removes the axis.

    >>> from tpuapps import linalg
    >>> linalg.mode_product(np.ones((2, 3, 4)), np.ones((5, 3)), 1).shape
    (2, 5, 4)
    """
    mode = normalize_axis_index(mode, np.ndim(tensor), "linalg.mode_product")
    require_aligned("linalg.mode_product", {"tensor": mode, "matrix": -1}, tensor=tensor, matrix=matrix)
    tensor = as_numbers("linalg.mode_product", "tensor", tensor)
    matrix = as_numbers("linalg.mode_product", "matrix", matrix)
    size = tensor.shape[mode]
    if matrix.ndim not in (1, 2) or matrix.shape[-1] != size:
        raise ValueError(
            f"linalg.mode_product: mode {mode} of shape {tensor.shape} needs a matrix with {size} columns "
            f"or a vector of that length, but got shape {matrix.shape}."
        )
    fibres = namespace(tensor).moveaxis(tensor, mode, -1)
    product = ops.matmul(fibres.reshape(math.prod(fibres.shape[:-1]), size), matrix.T, strategy=strategy)
    product = product.reshape(fibres.shape[:-1] + matrix.shape[:-1])
    return product if matrix.ndim == 1 else namespace(product).moveaxis(product, -1, mode)


def _random_columns(rng: np.random.Generator, size: int, count: int, dtype: np.dtype) -> np.ndarray:
    columns = rng.normal(size=(size, count))
    return (columns / np.linalg.norm(columns, axis=0)).astype(dtype)


def _start(
    function: str, tensor: Any, ranks: Sequence[int], max_iter: int, tol: float, seed: int | None
) -> Fit:
    """A random Tucker model. The scale brings the largest entry near one."""
    dtype = real_dtype(function, tensor)
    require_finite(function, "tensor", tensor)
    if not tol >= 0:
        raise ValueError(f"{function}: tol must be zero or more, not {tol!r}.")
    xp = namespace(tensor)
    largest = max(float(xp.max(tensor)), -float(xp.min(tensor)), float(np.finfo(dtype).tiny))
    scale = 2.0 ** -min(math.frexp(largest)[1], np.finfo(dtype).maxexp - 2)
    slabs = (slab.astype(dtype) * scale for slab in (tensor if xp is np else [tensor]))
    norm = math.sqrt(sum(float(xp.sum(slab * slab)) for slab in slabs))
    rng = np.random.default_rng(seed)
    factors = tuple(_random_columns(rng, *sizes, dtype) for sizes in zip(tensor.shape, ranks, strict=True))
    return Fit(
        tensor,
        scale,
        np.zeros(ranks, dtype),
        factors,
        whole_number(function, "max_iter", max_iter),
        tol * norm,
    )


def _as_tensor(function: str, tensor: Any) -> Any:
    tensor = as_numbers(function, "tensor", tensor)
    if tensor.ndim < 2 or tensor.size == 0:
        raise ValueError(
            f"{function} needs at least two axes and no empty one, but got shape {tensor.shape}."
        )
    return tensor


def _example(ranks: tuple[int, ...]) -> Fit:
    return _start("example", np.random.default_rng(0).random((4, 3, 5), np.float32), ranks, 2, 0.0, 0)


TUCKER: Operation[Fit, Model] = Operation("linalg.tucker", example=lambda: _example((2, 2, 2)))
CP: Operation[Fit, Model] = Operation(
    "linalg.cp", example=lambda: replace(_example((2, 2, 2)), core_tensor=np.zeros(2, np.float32))
)
TUCKER.register(TuckerIteration)
CP.register(CpIteration)


@explainable
def tucker(
    tensor: Any,
    rank: int | Sequence[int],
    *,
    max_iter: int = 100,
    tol: float = 1e-8,
    seed: int | None = 0,
    strategy: str = "auto",
) -> TuckerModel:
    """Approximate `tensor` by a core of shape `rank` and an orthonormal factor for each mode.

    One number serves for every mode, as far as its size allows. The iteration ends when a sweep lowers the
    relative error by at most `tol`.

    >>> from tpuapps import linalg
    >>> tensor = np.arange(24.0).reshape(2, 3, 4)
    >>> np.allclose(linalg.tucker(tensor, (2, 2, 2)).to_tensor(), tensor)
    True
    """
    tensor = _as_tensor("linalg.tucker", tensor)
    if np.ndim(rank) == 0:
        ranks = [min(whole_number("linalg.tucker", "rank", rank), size) for size in tensor.shape]
    elif np.shape(rank) == (tensor.ndim,):
        pairs = enumerate(zip(np.asarray(rank).tolist(), tensor.shape, strict=True))
        ranks = [
            whole_number("linalg.tucker", f"rank[{mode}]", n, most=size, of="the size of that mode")
            for mode, (n, size) in pairs
        ]
    else:
        raise ValueError(
            f"linalg.tucker: shape {tensor.shape} needs one rank or {tensor.ndim} of them, not {rank}."
        )
    start = _start("linalg.tucker", tensor, ranks, max_iter, tol, seed)
    fit = TUCKER.run(start, strategy)
    return TuckerModel(
        like_inputs(fit.core_tensor / start.scale, tensor), [like_inputs(x, tensor) for x in fit.factors]
    )


@explainable
def cp(
    tensor: Any,
    rank: int,
    *,
    init: str = "svd",
    max_iter: int = 500,
    tol: float = 1e-8,
    seed: int | None = 0,
    strategy: str = "auto",
) -> CPModel:
    """Approximate `tensor` by a sum of `rank` outer products, heaviest first, by alternating least squares.

    `init` is "svd", for the leading directions of each mode, or "random". The iteration ends when a sweep
    lowers the relative error by at most `tol`. It finds a local optimum, so a hard tensor is worth several
    seeds.

    >>> from tpuapps import linalg
    >>> linalg.cp(np.full((2, 2, 4), 3.0), 1).weights.round(6)
    array([12.])
    """
    tensor = _as_tensor("linalg.cp", tensor)
    rank = whole_number("linalg.cp", "rank", rank)
    if init not in ("svd", "random"):
        raise ValueError(f'linalg.cp: init must be "svd" or "random", not {init!r}.')
    start = _start("linalg.cp", tensor, [1] * tensor.ndim, max_iter, tol, seed)
    rng, dtype = np.random.default_rng(seed), start.core_tensor.dtype
    factors = tuple(_random_columns(rng, size, rank, dtype) for size in tensor.shape)
    if init == "svd":
        leading = tuple(factor[:, : len(factor)] for factor in factors)
        core_tensor = np.zeros([factor.shape[1] for factor in leading], dtype)
        rough = replace(start, core_tensor=core_tensor, factors=leading, sweeps_left=_STARTING_SWEEPS)
        bases = TUCKER.run(rough, strategy, stand_in=lambda: Model(core_tensor, leading)).factors
        factors = tuple(
            np.hstack([basis, x[:, basis.shape[1] :]]) for basis, x in zip(bases, factors, strict=True)
        )
    fit = CP.run(replace(start, core_tensor=np.zeros(rank, dtype), factors=factors), strategy)
    order = np.argsort(-fit.core_tensor, kind="stable")
    return CPModel(
        like_inputs(fit.core_tensor[order] / start.scale, tensor),
        [like_inputs(x[:, order], tensor) for x in fit.factors],
    )
