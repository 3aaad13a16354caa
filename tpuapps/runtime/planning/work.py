"""Counts of work. Strategies give them, and a `Target` turns them into time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

# Each unit of work, with the field of `Target` that says how many of them take a second.
RATE_OF = {
    "elementwise": "elementwise_rate",
    "elementwise64": "elementwise64_rate",
    "shifted": "shift_rate",
    "bytes_moved": "bandwidth",
    "convolved": "convolution_rate",
    "rearranged": "rearrangement_rate",
    "butterflies": "butterfly_rate",
    "factored": "factoring_rate",
    "scanned": "scan_rate",
    "gathered": "gather_rate",
    "scattered": "scatter_rate",
    "sorted": "sort_rate",
    "loop_trips": "loop_rate",
    "launches": "launch_rate",
    "transferred": "transfer_rate",
    "host_calls": "host_call_rate",
    "host_steps": "host_step_rate",
    "host_bytes": "host_copy_rate",
    "host_sorted": "host_sort_rate",
    "host_imports": "host_import_rate",
}
_PRODUCT_TYPES = ("int8", "bfloat16", "float16", "float32", "float64")
_PARTS_OF = {"complex64": "float32", "complex128": "float64"}


class Work:
    """So many of each unit of work. Two add up, and one can be multiplied by a number.

    `products` are multiply-adds of `dtype` on the matrix unit. `docs/planner.md` lists the other units.

    >>> import tpuapps as ta
    >>> 2 * (ta.Work(products=8, dtype="int8") + ta.Work(gathered=3))
    Work(int8=16, gathered=6)
    """

    __slots__ = ("counts",)

    def __init__(self, *, products: float = 0, dtype: Any = "float32", **counts: float) -> None:
        if not counts.keys() <= RATE_OF.keys():
            raise TypeError(
                f"{', '.join(counts.keys() - RATE_OF.keys())} is no unit of work. "
                f"The units are products, {', '.join(RATE_OF)}."
            )
        if products:
            name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
            if name in _PARTS_OF:
                name, products = _PARTS_OF[name], 4 * products
            counts[name if name in _PRODUCT_TYPES else "other"] = products
        self.counts: Mapping[str, float] = counts

    @classmethod
    def arithmetic(cls, operations: float, dtype: Any) -> Work:
        """Elementwise operations on values of `dtype`. A vector register holds more of a narrow type."""
        itemsize, is_complex = np.dtype(dtype).itemsize, np.dtype(dtype).kind == "c"
        if dtype in (np.float64, np.complex128):
            return cls(elementwise64=operations * (4 if is_complex else 1))
        return cls(elementwise=operations * (4 if is_complex else itemsize / 4))

    @classmethod
    def slices(cls, operations: float, dtype: Any) -> Work:
        """Arithmetic on shifted slices of an array. Where float64 is slow, that sets the pace."""
        is_double = dtype in (np.float64, np.complex128)
        return cls(shifted=operations * np.dtype(dtype).itemsize / 4, elementwise64=operations * is_double)

    @classmethod
    def convolution(cls, products: float, axes: int, dtype: Any) -> Work:
        """What a convolution adds to its products: more for each axis, and for any type but float32."""
        return cls(convolved=products * 3 ** (axes - 1) * (1 if dtype == np.float32 else 4))

    @classmethod
    def _of(cls, counts: Mapping[str, float]) -> Work:
        work = cls.__new__(cls)
        work.counts = counts
        return work

    def __add__(self, other: Work) -> Work:
        sums = {unit: self.counts.get(unit, 0) + count for unit, count in other.counts.items()}
        return self._of({**self.counts, **sums})

    def __mul__(self, times: float) -> Work:
        return self._of({unit: count * times for unit, count in self.counts.items()})

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"Work({', '.join(f'{unit}={count:.3g}' for unit, count in self.counts.items() if count)})"
