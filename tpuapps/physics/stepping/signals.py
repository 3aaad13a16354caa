"""Values that change from step to step, and that a rule reads as numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.physics.grid.checks import finite_number, is_traced
from tpuapps.runtime import as_source


@dataclass(frozen=True)
class Time:
    """In the ``args`` of :func:`evolve`: the rule gets ``start + n * dt`` in step ``n``, counted from zero.

    >>> from tpuapps import physics
    >>> physics.evolve([0.0], lambda u, t: u[0] + t, steps=4, args=(Time(dt=0.5),))
    array([3.])
    """

    dt: float = 1.0
    start: float = 0.0
    dtype = np.dtype(np.float64)

    def __post_init__(self) -> None:
        for name in ("dt", "start"):
            object.__setattr__(self, name, finite_number(getattr(self, name), name, "physics.Time"))

    def rows(self, first: int, count: int, dtype: np.dtype) -> Any:
        """The times of so many steps, from step ``first`` on."""
        return (self.start + self.dt * np.arange(first, first + count)).astype(dtype)


@dataclass(frozen=True, eq=False)
class Series:
    """In the ``args`` of :func:`evolve`: the rule gets ``values[n]`` in step ``n``.

    >>> from tpuapps import physics
    >>> physics.evolve([1.0], lambda u, gain: gain * u[0], steps=3, args=(Series([2, 3, 4]),))
    array([24.])
    """

    values: Any

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def rows(self, first: int, count: int, dtype: np.dtype) -> Any:
        """So many values from step ``first`` on, with zeros after the end."""
        part = self.values[first : first + count].astype(dtype)
        widths = [(0, count - len(part)), *[(0, 0)] * (part.ndim - 1)]
        return core.pad_constant(part, widths) if is_traced(part) else np.pad(part, widths)


def as_numbers(values: Any, name: str, operation: str) -> Any:
    """A small array of numbers, on the host unless it is being traced."""
    if isinstance(values, list | tuple) and any(map(is_traced, core.tree.flatten(values)[0])):
        return core.stack([as_numbers(item, name, operation) for item in values])
    array = as_source(values)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{operation}: {name} must hold numbers, but its dtype is {array.dtype}.")
    return array if is_traced(array) else np.asarray(array)
