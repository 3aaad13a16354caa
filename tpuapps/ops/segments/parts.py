"""What another package's strategy needs to sum by segment in its own kernel. Not part of the public API.

`strategy` is "scatter" or "matmul". `columns` and `ids` are those of `segment_sum`.
"""

from typing import Any

import numpy as np

from tpuapps.core import Array
from tpuapps.ops.segments.problem import Columns, Segments, cpu_piece_rows, row_batches
from tpuapps.ops.segments.sums import SEGMENT_SUM, OneHotProduct
from tpuapps.runtime import Target

__all__ = ["cpu_piece_rows", "one_hot_bytes", "row_batches", "sum_float64_bits", "sum_seconds"]


def sum_seconds(columns: Columns, ids: Any, segments: int, strategy: str, target: Target) -> float:
    """The estimated time of the sums."""
    return SEGMENT_SUM.strategies[strategy].cost(Segments(columns, ids, segments), target)


def one_hot_bytes(columns: Columns, ids: Any, segments: int) -> int:
    """The bytes for each row that "matmul" stores on any device but a TPU."""
    return OneHotProduct().scratch_bytes(Segments(columns, ids, segments), segments)


def sum_float64_bits(columns: Columns, ids: Array, segments: int, strategy: str) -> Columns:
    """In a kernel for a TPU: the bits of the sums of float64 columns that are given as their bits."""
    dtypes = tuple(np.dtype(bool if column is None else np.float64) for column in columns)
    kernel = SEGMENT_SUM.strategies[strategy].kernel
    return kernel(ids, *columns, segments=segments, dtypes=dtypes, how="add", skip_nan=False)
