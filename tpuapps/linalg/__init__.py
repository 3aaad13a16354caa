"""Linear algebra with SciPy's signatures, tensor calculus, nearest neighbours and k-means."""

from numpy.linalg import LinAlgError
from scipy.linalg import LinAlgWarning

from tpuapps.linalg.dense.solving import inv, solve
from tpuapps.linalg.dense.spectral import eigh, matrix_rank, svd
from tpuapps.linalg.dense.triangular import cholesky, lu, qr
from tpuapps.linalg.iterative import cg
from tpuapps.linalg.points.clustering import Clusters, kmeans
from tpuapps.linalg.points.neighbors import Neighbors, knn
from tpuapps.linalg.tensors.decompositions import CPModel, TuckerModel, cp, mode_product, tucker
from tpuapps.linalg.tensors.fields import (
    Invariants,
    PrincipalAxes,
    invariants,
    principal_axes,
    principal_values,
)

__all__ = [
    "CPModel",
    "Clusters",
    "Invariants",
    "LinAlgError",
    "LinAlgWarning",
    "Neighbors",
    "PrincipalAxes",
    "TuckerModel",
    "cg",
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
