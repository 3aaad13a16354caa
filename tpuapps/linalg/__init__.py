"""Dense linear algebra with SciPy's signatures, tensor calculus, nearest neighbours and k-means."""

from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning

from tpuapps.linalg._clustering import Clusters, kmeans
from tpuapps.linalg._fields import Invariants, PrincipalAxes, invariants, principal_axes, principal_values
from tpuapps.linalg._neighbors import Neighbors, knn
from tpuapps.linalg._solving import inv, solve
from tpuapps.linalg._spectral import eigh, matrix_rank, svd
from tpuapps.linalg._tensors import CPModel, TuckerModel, cp, mode_product, tucker
from tpuapps.linalg._triangular import cholesky, lu, qr

__all__ = [
    "CPModel",
    "Clusters",
    "Invariants",
    "LinAlgError",
    "LinAlgWarning",
    "Neighbors",
    "PrincipalAxes",
    "TuckerModel",
    "cholesky",
    "cp",
    "eigh",
    "inv",
    "invariants",
    "kmeans",
    "knn",
    "lu",
    "matrix_rank",
    "mode_product",
    "principal_axes",
    "principal_values",
    "qr",
    "solve",
    "svd",
    "tucker",
]
