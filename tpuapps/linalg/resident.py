"""Inputs that stay on the device from one round of an iteration to the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from tpuapps import core
from tpuapps.runtime import Budget, Device


def by_memory_alone(budget: Budget) -> Budget:
    """For one round of many: the estimate of the whole work's time says nothing of how to cut it."""
    return replace(budget, seconds=0, workers=1)


class _Kept:
    def __init__(self, load: Callable[[], Any], device: Device) -> None:
        self._load = load
        self._device = device
        self._value: core.Array | None = None

    def __call__(self) -> Any:
        if self._value is None:
            self._value = core.to_device(self._load(), self._device)
        return self._value


class Residents:
    """Belongs to one call, and passes from each round's problem to the next."""

    def __init__(self) -> None:
        self._layout: Hashable = None
        self._kept: dict[Hashable, _Kept] = {}

    def keeper(self, budget: Budget, size: int, nbytes: float) -> Callable[[Hashable, Any], Any]:
        """`keep(name, tile)`, which gives a piece's input. Tiles stay if `nbytes`, the work's whole need,
        fit.

        Those of another `size`, from before the device ran out of memory, are dropped.
        """
        fits = nbytes <= budget.nbytes and not budget.inline
        if (layout := (size, fits, budget.device)) != self._layout:
            self._layout, self._kept = layout, {}
        return lambda name, tile: self._kept.setdefault(name, _Kept(tile, budget.device)) if fits else tile
