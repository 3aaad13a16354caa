"""Running pieces one after another on one device."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.backends import Device
from tpuapps.core import tree
from tpuapps.runtime.executors.base import Executor
from tpuapps.runtime.pieces import Budget, Piece
from tpuapps.runtime.programs import Call, as_traced
from tpuapps.runtime.read_ahead import read_ahead
from tpuapps.runtime.strategy import Outputs


class DirectExecutor(Executor):
    """Calls the kernel itself: host and native code, or a kernel that joins the program being traced."""

    def run(self, pieces: Sequence[Piece], budget: Budget) -> Outputs:
        with read_ahead(pieces) as prefetching:
            for piece, loading in zip(pieces, prefetching, strict=True):
                inputs = as_traced(loading.load()) if budget.inline else loading.load()
                yield piece, self.strategy.kernel(*inputs, **piece.options)


class BatchExecutor(Executor):
    """Compiles the kernel. Where memory allows, the host prepares a piece while the device runs the last."""

    def run(self, pieces: Sequence[Piece], budget: Budget) -> Outputs:
        with read_ahead(pieces) as prefetching:
            yield from self._overlapped(pieces, Feeder(prefetching, budget.device), budget)

    def _overlapped(self, pieces: Sequence[Piece], feeder: "Feeder", budget: Budget) -> Outputs:
        running: tuple[Piece, Any] | None = None
        for index, piece in enumerate(pieces):
            if running is not None and running[0].nbytes + piece.nbytes > budget.nbytes:
                yield running[0], core.block_until_ready(running[1])
                running = None
            output, compiled = Call(self.strategy.kernel, feeder.inputs(index), piece.options).run(
                budget.device
            )
            self.compiled |= compiled
            if running is not None:
                yield running[0], core.block_until_ready(running[1])
            running = piece, output
        if running is not None:
            yield running[0], core.block_until_ready(running[1])


class Feeder:
    """Loads pieces' inputs for a device. One that neighbouring pieces share is loaded and moved only once."""

    def __init__(self, pieces: Sequence[Piece], device: Device) -> None:
        self._pieces = pieces
        self._device = device
        self._resident: dict[int, Any] = {}
        self._lock = threading.Lock()

    def inputs(self, index: int) -> list[Any]:
        items = self._pieces[index].inputs
        upcoming = {id(item) for piece in self._pieces[index + 1 : index + 2] for item in piece.inputs}
        with self._lock:
            resident = self._resident = {
                id(x): self._resident[id(x)] for x in items if id(x) in self._resident
            }
            for item in items:
                if id(item) in upcoming and id(item) not in resident:
                    resident[id(item)] = tree.map_leaves(self._place, item() if callable(item) else item)
        return [resident[id(x)] if id(x) in resident else x() if callable(x) else x for x in items]

    def _place(self, value: Any) -> Any:
        return core.to_device(value, self._device) if isinstance(value, np.ndarray) else value
