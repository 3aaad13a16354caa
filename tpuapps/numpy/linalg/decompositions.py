"""Cholesky, QR, eigenvalues and singular values, with NumPy's signatures."""

from __future__ import annotations

from typing import Any, NamedTuple

from tpuapps.core import Array
from tpuapps.numpy.linalg.arguments import as_matrices, compiled
from tpuapps.ops.factor import decompositions
from tpuapps.ops.factor.batches import refuse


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


def cholesky(a: Any, /, *, upper: bool = False) -> Array:
    """The triangular `L` with `a = L @ Lᴴ`, or `Lᴴ` if `upper`. Only that triangle of `a` is read.

    A matrix that is not positive definite raises `LinAlgError`.

    >>> import numpy as np, tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]))
    array([[2., 0.],
           [1., 3.]])
    """
    parts = compiled(decompositions.cholesky)(as_matrices("cholesky", a, square=True), lower=not upper)
    refuse(
        "linalg.cholesky", parts["failed"], "not positive definite", "Check its eigenvalues with eigvalsh."
    )
    return parts["factor"]


def qr(a: Any, mode: str = "reduced") -> Any:
    """Orthonormal `Q` and upper triangular `R`. `mode` is "reduced", "complete", or "r" for `R` alone.

    >>> import numpy as np, tpuapps.numpy as tnp
    >>> np.abs(np.asarray(tnp.linalg.qr([[3.0], [4.0]]).R)).round(6)
    array([[5.]])
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f'linalg.qr: mode must be "reduced", "complete" or "r", not {mode!r}.')
    parts = compiled(decompositions.qr)(as_matrices("qr", a), complete=mode == "complete")
    return parts["r"] if mode == "r" else QRResult(parts["q"], parts["r"])


def eigh(a: Any, UPLO: str = "L") -> EighResult:
    """Hermitian matrices' ascending eigenvalues, and eigenvectors as columns. Reads the `UPLO` triangle.

    >>> import numpy as np, tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues).round(6)
    array([1., 3.])
    """
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f'linalg.eigh: UPLO must be "L" or "U", not {UPLO!r}.')
    parts = compiled(decompositions.eigh)(as_matrices("eigh", a, square=True), lower=UPLO.upper() == "L")
    return EighResult(parts["values"], parts["vectors"])


def eigvalsh(a: Any, UPLO: str = "L") -> Array:
    """The eigenvalues that `eigh` gives.

    >>> import numpy as np, tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.eigvalsh([[5.0, 0.0], [0.0, 2.0]]))
    array([2., 5.])
    """
    return eigh(a, UPLO).eigenvalues


def eig(a: Any) -> EigResult:
    """Eigenvalues in no order, and unit eigenvectors as columns. Both are always complex.

    >>> import numpy as np, tpuapps.numpy as tnp
    >>> np.sort(np.asarray(tnp.linalg.eig([[0.0, -1.0], [1.0, 0.0]]).eigenvalues).imag).round(6)
    array([-1.,  1.])
    """
    parts = compiled(decompositions.eig)(as_matrices("eig", a, square=True))
    return EigResult(parts["values"], parts["vectors"])


def eigvals(a: Any) -> Array:
    """The eigenvalues that `eig` gives.

    >>> import numpy as np, tpuapps.numpy as tnp
    >>> np.sort(np.asarray(tnp.linalg.eigvals([[1.0, 7.0], [0.0, 2.0]])).real).round(6)
    array([1., 2.])
    """
    return eig(a).eigenvalues


def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """`U`, descending `S` and `Vh` with `a = U @ diag(S) @ Vh`; `S` alone without `compute_uv`.

    `hermitian` is a hint that changes nothing.

    >>> import numpy as np, tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.svd([[0.0, 2.0], [3.0, 0.0]]).S)
    array([3., 2.])
    """
    if not compute_uv:
        return svdvals(a)
    parts = compiled(decompositions.svd)(as_matrices("svd", a), vectors=True, complete=bool(full_matrices))
    return SVDResult(parts["left"], parts["values"], parts["right"])


def svdvals(x: Any, /) -> Array:
    """The singular values, descending.

    >>> import numpy as np, tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.svdvals([[3.0, 4.0]])).round(6)
    array([5.])
    """
    return compiled(decompositions.svd)(as_matrices("svdvals", x), vectors=False)["values"]
