"""Operators for the matrix unit: exact products, sums by segment, semirings, convolution, scans and the DFT.

Each takes host arrays and gives NumPy arrays, leaves device arrays on their device, and joins the program
when it is called inside `ta.jit` or a kernel.
"""

from tpuapps.ops._conv import conv
from tpuapps.ops._matmul import matmul
from tpuapps.ops._segment_extremes import segment_max, segment_min
from tpuapps.ops._segment_sum import segment_count, segment_sum

__all__ = ["conv", "matmul", "segment_count", "segment_max", "segment_min", "segment_sum"]
