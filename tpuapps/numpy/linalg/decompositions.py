"""Cholesky, QR, eigenvalues and singular values, with NumPy's signatures."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tpuapps.core import Array
from tpuapps.numpy.linalg.arguments import as_matrices, filled, refuse, stacked, unstacked
from tpuapps.ops.factor import factorizations
from tpuapps.ops.factor.stacks import adjoint, mirrored, real_dtype
from tpuapps.runtime import jit


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


@jit(static_argnames="upper")
def _cholesky(a: Array, upper: bool) -> tuple[Array, Array]:
    factor, is_definite = factorizations.cholesky(mirrored(stacked(a), lower=not upper))
    return unstacked(adjoint(factor) if upper else factor, a), unstacked(~is_definite, a)


def cholesky(a: Any, /, *, upper: bool = False) -> Array:
    """The triangular `L` with `a = L @ Lᴴ`, or `Lᴴ` if `upper`. Only that triangle of `a` is read.

    A matrix that is not positive definite raises `LinAlgError`; inside `ta.jit` it gives NaN.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]))
    array([[2., 0.],
           [1., 3.]])
    """
    a = as_matrices("cholesky", a, square=True)
    if a.size == 0:
        return a
    factor, failed = _cholesky(a, bool(upper))
    refuse("cholesky", failed, "not positive definite", "Check its eigenvalues with eigvalsh.")
    return factor


@jit(static_argnames="complete")
def _qr(a: Array, complete: bool) -> QRResult:
    return QRResult(*(unstacked(part, a) for part in factorizations.qr(stacked(a), complete=complete)))


def qr(a: Any, mode: str = "reduced") -> Any:
    """Orthonormal `Q` and upper triangular `R`. `mode` is "reduced", "complete", or "r" for `R` alone.

    >>> import tpuapps.numpy as tnp
    >>> np.abs(np.asarray(tnp.linalg.qr([[3.0], [4.0]]).R)).round(6)
    array([[5.]])
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f'linalg.qr: mode must be "reduced", "complete" or "r", not {mode!r}.')
    a = as_matrices("qr", a)
    if a.size:
        result = _qr(a, mode == "complete")
    else:
        height, breadth = a.shape[-2:]
        kept = height if mode == "complete" else min(height, breadth)
        result = QRResult(filled(a, (height, kept), np.eye(height, kept)), filled(a, (kept, breadth)))
    return result.R if mode == "r" else result


@jit(static_argnames="lower")
def _eigh(a: Array, lower: bool) -> EighResult:
    return EighResult(*(unstacked(part, a) for part in factorizations.eigh(mirrored(stacked(a), lower))))


def eigh(a: Any, UPLO: str = "L") -> EighResult:
    """Hermitian matrices' ascending eigenvalues, and eigenvectors as columns. Reads the `UPLO` triangle.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues).round(6)
    array([1., 3.])
    """
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f'linalg.eigh: UPLO must be "L" or "U", not {UPLO!r}.')
    a = as_matrices("eigh", a, square=True)
    if a.size == 0:
        return EighResult(filled(a, a.shape[-1:], dtype=real_dtype(a.dtype)), a)
    return _eigh(a, UPLO.upper() == "L")


def eigvalsh(a: Any, UPLO: str = "L") -> Array:
    """The eigenvalues that `eigh` gives.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.eigvalsh([[5.0, 0.0], [0.0, 2.0]]))
    array([2., 5.])
    """
    return eigh(a, UPLO).eigenvalues


@jit
def _eig(a: Array) -> EigResult:
    return EigResult(*(unstacked(part, a) for part in factorizations.eig(stacked(a))))


def eig(a: Any) -> EigResult:
    """Eigenvalues in no order, and unit eigenvectors as columns. Both are always complex.

    >>> import tpuapps.numpy as tnp
    >>> np.sort(np.asarray(tnp.linalg.eig([[0.0, -1.0], [1.0, 0.0]]).eigenvalues).imag).round(6)
    array([-1.,  1.])
    """
    a = as_matrices("eig", a, square=True)
    if a.size == 0:
        dtype = np.result_type(a.dtype, np.complex64)
        return EigResult(filled(a, a.shape[-1:], dtype=dtype), filled(a, a.shape[-2:], dtype=dtype))
    return _eig(a)


def eigvals(a: Any) -> Array:
    """The eigenvalues that `eig` gives.

    >>> import tpuapps.numpy as tnp
    >>> np.sort(np.asarray(tnp.linalg.eigvals([[1.0, 7.0], [0.0, 2.0]])).real).round(6)
    array([1., 2.])
    """
    return eig(a).eigenvalues


@jit(static_argnames="complete")
def _svd(a: Array, complete: bool) -> SVDResult:
    return SVDResult(*(unstacked(part, a) for part in factorizations.svd(stacked(a), complete=complete)))


def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """`U`, descending `S` and `Vh` with `a = U @ diag(S) @ Vh`; `S` alone without `compute_uv`.

    `hermitian` is a hint that changes nothing.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.svd([[0.0, 2.0], [3.0, 0.0]]).S)
    array([3., 2.])
    """
    if not compute_uv:
        return svdvals(a)
    a = as_matrices("svd", a)
    if a.size:
        return _svd(a, bool(full_matrices))
    height, breadth = a.shape[-2:]
    columns, rows = (height, breadth) if full_matrices else (min(height, breadth),) * 2
    left, right = np.eye(height, columns), np.eye(rows, breadth)
    return SVDResult(filled(a, left.shape, left), svdvals(a), filled(a, right.shape, right))


@jit
def _svdvals(x: Array) -> Array:
    return unstacked(factorizations.singular_values(stacked(x)), x)


def svdvals(x: Any, /) -> Array:
    """The singular values, descending.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.svdvals([[3.0, 4.0]])).round(6)
    array([5.])
    """
    x = as_matrices("svdvals", x)
    return _svdvals(x) if x.size else filled(x, (min(x.shape[-2:]),), dtype=real_dtype(x.dtype))
