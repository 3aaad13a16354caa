"""A large host matrix times a vector, read where it lies.

XLA on a CPU copies an array that does not start on a cache line, and NumPy's seldom do. The copy would take
ten times as long as the product. But from its first cache line on, the matrix's memory is another matrix, in
which each row runs on into the start of the next. Zeros in the vector leave those entries out.
"""

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import ALIGNMENT, Array
from tpuapps.ops.matmul.blocks import Product
from tpuapps.runtime import Budget

LEAST_BYTES = 4 << 20
# In shorter rows, the starts that are copied would be much of the matrix.
_LEAST_ROW_BYTES = 8 * ALIGNMENT


def operands(problem: Product, budget: Budget) -> tuple[Any, Any] | None:
    """The matrix and the vector in the parts that `product` takes, if this way applies."""
    a, b, dtype = problem.a, problem.b, problem.arithmetic.dtype
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and b.shape[1:] == (1,)):
        return None
    is_direct = budget.target.shares_host_memory and budget.device.backend != "numpy" and budget.workers == 1
    is_direct = is_direct and budget.device.count == 1 and not (budget.inline or budget.is_long)
    is_plain = (
        a.dtype == dtype and dtype in (np.float32, np.float64) and problem.arithmetic.precision != "int8"
    )
    is_large = LEAST_BYTES <= a.nbytes <= budget.nbytes and len(a) > 1 and a[0].nbytes >= _LEAST_ROW_BYTES
    if not (is_direct and is_plain and is_large and a.flags.c_contiguous and a.flags.aligned):
        return None
    line, skipped = ALIGNMENT // a.itemsize, -a.ctypes.data % ALIGNMENT // a.itemsize
    (rows, columns), starts = a.shape, core.aligned_empty((len(a), line), dtype)
    starts[...] = a[:, :line]
    if not np.isfinite(starts).all():  # zero times these is not zero
        return None
    skewed = a.reshape(-1)[skipped:][: (rows - 1) * columns].reshape(-1, columns)
    vectors = np.zeros((3, columns), dtype)  # as one array, since each argument adds to the launch
    vectors[0], vectors[1] = b[:, 0], a[-1]
    vectors[2, line - skipped : columns - skipped] = vectors[0, line:]
    return (skewed, starts), vectors


def product(matrices: tuple[Array, ...], vectors: Array) -> Array:
    (skewed, starts), (vector, last_row, shifted) = matrices, vectors
    rows = core.dot(starts, vector[: starts.shape[1]])[:-1] + core.dot(skewed, shifted)
    return core.concat([rows, core.dot(last_row, vector)[None]])[:, None]
