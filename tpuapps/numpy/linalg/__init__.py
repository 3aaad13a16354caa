"""The Array API standard's `linalg` extension, with NumPy's signatures, on device arrays."""

from numpy.linalg import LinAlgError

from tpuapps.numpy.linalg.decompositions import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from tpuapps.numpy.linalg.entries import cross, diagonal, outer, trace
from tpuapps.numpy.linalg.norms import matrix_norm, norm, vector_norm
from tpuapps.numpy.linalg.systems import det, inv, lstsq, matrix_power, matrix_rank, pinv, slogdet, solve
from tpuapps.numpy.manipulation import matrix_transpose
from tpuapps.numpy.products import matmul, tensordot, vecdot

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
