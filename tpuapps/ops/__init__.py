"""Operators for the matrix unit: exact products, sums by segment, semirings, convolution, scans and the DFT.

Each takes host arrays and gives NumPy arrays, leaves device arrays on their device, and joins the program
when it is called inside `ta.jit` or a kernel.
"""

from tpuapps.ops.conv.operation import conv
from tpuapps.ops.cumsum import cumsum
from tpuapps.ops.dft import dft
from tpuapps.ops.matmul.operation import matmul
from tpuapps.ops.matmul.semiring import SEMIRINGS, semiring_matmul
from tpuapps.ops.segments.extremes import segment_max, segment_min
from tpuapps.ops.segments.histogram import histogram
from tpuapps.ops.segments.sums import segment_count, segment_sum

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
