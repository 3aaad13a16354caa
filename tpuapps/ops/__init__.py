"""Operators for the matrix unit: exact products, sums by segment, semirings, convolution, scans and the DFT.

Each takes host arrays and gives NumPy arrays, leaves device arrays on their device, and joins the program
when it is called inside `ta.jit` or a kernel.
"""

from tpuapps.ops._conv import conv
from tpuapps.ops._cumsum import cumsum
from tpuapps.ops._dft import dft
from tpuapps.ops._histogram import histogram
from tpuapps.ops._matmul import matmul
from tpuapps.ops._segment_extremes import segment_max, segment_min
from tpuapps.ops._segment_sum import segment_count, segment_sum
from tpuapps.ops._semiring import SEMIRINGS, semiring_matmul

__all__ = [
    "SEMIRINGS",
    "conv",
    "cumsum",
    "dft",
    "histogram",
    "matmul",
    "segment_count",
    "segment_max",
    "segment_min",
    "segment_sum",
    "semiring_matmul",
]
