"""Dividing rows by ranges of their codes, so that each piece of a large job reads only its own rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def rows_by_range(codes: np.ndarray, bounds: Sequence[int]) -> list[np.ndarray]:
    """The rows, in order, whose code lies between each bound and the next. The bounds span all codes but -1.

    >>> [rows.tolist() for rows in rows_by_range(np.array([4, 0, -1, 2, 1]), [0, 2, 5])]
    [[1, 4], [0, 3]]
    """
    ranges = len(bounds) - 1
    # NumPy sorts integers of up to 16 bits by radix. The last entry is the one that the code -1 reads.
    numbers = np.arange(ranges + 1, dtype=np.min_scalar_type(ranges))
    range_of = np.repeat(numbers, [*np.diff(bounds), 1])[codes]
    sizes = np.bincount(range_of, minlength=ranges)
    return np.split(np.argsort(range_of, kind="stable"), np.cumsum(sizes[:ranges]))[:ranges]
