"""The Array API standard's `linalg` extension, with NumPy's signatures, on device arrays."""

from numpy.linalg import LinAlgError

from tpuapps.numpy._manipulation import matrix_transpose
from tpuapps.numpy._products import matmul, tensordot, vecdot
from tpuapps.numpy.linalg._decompositions import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from tpuapps.numpy.linalg._entries import cross, diagonal, outer, trace
from tpuapps.numpy.linalg._norms import matrix_norm, norm, vector_norm
from tpuapps.numpy.linalg._systems import det, inv, lstsq, matrix_power, matrix_rank, pinv, slogdet, solve

__all__ = [
    "LinAlgError",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
