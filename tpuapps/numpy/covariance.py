"""Covariance and correlation matrices."""

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.numpy.manipulation import diagonal
from tpuapps.numpy.products import contract, matmul
from tpuapps.numpy.requirements import require
from tpuapps.numpy.statistics import divided, mean
from tpuapps.numpy.support import placed

_MANY_VARIABLES = 256


def _variables(x: Array, rowvar: bool) -> Array:
    """A row for each variable."""
    if x.ndim > 2:
        raise ValueError(f"cov needs vectors or matrices, but got shape {x.shape}.")
    if x.ndim < 2:
        return core.reshape(x, (1, x.size))
    return x if rowvar else core.transpose(x)


def _weights(name: str, weights: Any, count: int) -> Array:
    weights = core.asarray(weights, np.float64)
    if weights.shape != (count,):
        raise RuntimeError(f"cov: {name} needs one value for each of {count} samples, not {weights.shape}.")
    require(~(weights < 0), ValueError(f"cov: {name} cannot be negative."))
    if name == "fweights":
        require(weights == core.rint(weights), TypeError("cov: fweights must be whole. Use aweights."))
    return weights


def _hermitian_product(a: Array, b: Array) -> Array:
    """`a @ b.T`, which is known to be Hermitian, so that its lower left quarter need not be computed."""
    if len(a) < _MANY_VARIABLES:
        return matmul(a, core.transpose(b))
    halves = slice(len(a) // 2), slice(len(a) // 2, None)
    first, upper, last = (contract(a[halves[i]], b[halves[j]], (1, 1)) for i, j in ((0, 0), (0, 1), (1, 1)))
    lower = core.conj(core.transpose(upper))
    return core.concat([core.concat([first, upper], axis=1), core.concat([lower, last], axis=1)])


@placed
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Array:
    """The covariance of each pair of rows of `m` and `y`, or of columns without `rowvar`, as `numpy.cov`.

    >>> print(cov([0, 1, 2], [4, 2, 0]))
    [[ 1. -2.]
     [-2.  4.]]
    """
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"cov: ddof must be an integer, not {ddof}.")
    ddof = int(not bias) if ddof is None else ddof
    parts = [_variables(core.asarray(m), rowvar)]
    if y is not None:
        y = core.asarray(y)
        parts.append(_variables(y, rowvar or y.shape[:1] == (1,)))  # NumPy never turns a single row of y
    dtype = core.result_type(*parts, np.float64) if dtype is None else dtype
    x = core.concat([core.astype(part, dtype) for part in parts])
    if len(x) == 0:
        return core.zeros((0, 0))
    count = x.shape[1]
    degrees: Any = max(count - ddof, 0)
    if fweights is None and aweights is None:
        weighted = x = x - mean(x, 1, keepdims=True)
    else:
        repeats = 1 if fweights is None else _weights("fweights", fweights, count)
        trust = 1 if aweights is None else _weights("aweights", aweights, count)
        weights = repeats * trust
        total = core.sum(weights)
        require(total != 0, ZeroDivisionError("cov: the weights sum to zero."))
        x = x - core.astype(core.sum(x * weights, 1, keepdims=True) / total, dtype)
        weighted = x * weights
        degrees = core.maximum(total - ddof * core.sum(weights * trust) / total, 0)
    return core.squeeze(divided(_hermitian_product(x, core.conj(weighted)), degrees))


@placed
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    """Pearson's correlation of each pair of variables, which are laid out as for `cov`.

    >>> print(corrcoef([0, 1, 2], [4, 2, 0]))
    [[ 1. -1.]
     [-1.  1.]]
    """
    c = cov(x, y, rowvar, dtype=dtype)
    if c.ndim == 0:
        return c / c
    spread = core.sqrt(core.real(diagonal(c)))
    c = divided(divided(c, spread[:, None]), spread)
    real = core.clip(core.real(c), -1, 1)
    return core.complex(real, core.clip(core.imag(c), -1, 1)) if c.dtype.kind == "c" else real
