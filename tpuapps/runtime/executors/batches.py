"""Running pieces one after another on one device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.backends import Device
from tpuapps.core import tree
from tpuapps.core.conversion import is_weak, with_weakness
from tpuapps.runtime.executors.base import Executor
from tpuapps.runtime.pieces import Budget, Piece
from tpuapps.runtime.programs import Call
from tpuapps.runtime.strategy import Outputs


class DirectExecutor(Executor):
    """Calls the kernel itself: host and native code, or a kernel that joins the program being traced."""

    def run(self, pieces: Sequence[Piece], budget: Budget) -> Outputs:
        for piece in pieces:
            inputs = piece.load()
            if budget.inline:
                inputs = tree.map_leaves(
                    lambda leaf: with_weakness(core.asarray(leaf), is_weak(leaf)), inputs
                )
            yield piece, self.kernel(*inputs, **piece.options)


class BatchExecutor(Executor):
    """Compiles the kernel. Where memory allows, the host prepares a piece while the device runs the last."""

    def run(self, pieces: Sequence[Piece], budget: Budget) -> Outputs:
        resident: dict[int, Any] = {}
        running: tuple[Piece, Any] | None = None
        for index, piece in enumerate(pieces):
            if running is not None and running[0].nbytes + piece.nbytes > budget.nbytes:
                yield running[0], core.block_until_ready(running[1])
                running = None
            upcoming = {id(item) for item in pieces[index + 1].inputs} if index + 1 < len(pieces) else set()
            inputs = [_load(item, resident, id(item) in upcoming, budget.device) for item in piece.inputs]
            resident = {
                id(item): value
                for item, value in zip(piece.inputs, inputs, strict=True)
                if id(item) in upcoming
            }
            output, compiled = Call(self.kernel, inputs, piece.options).run(budget.device)
            del inputs
            self.compiled |= compiled
            if running is not None:
                yield running[0], core.block_until_ready(running[1])
            running = piece, output
        if running is not None:
            yield running[0], core.block_until_ready(running[1])


def _load(item: Any, resident: dict[int, Any], is_shared: bool, device: Device) -> Any:
    """An input's value. One that the next piece shares goes to the device now, to be moved only once."""
    if id(item) in resident:
        return resident[id(item)]
    value = item() if callable(item) else item
    if is_shared:
        return tree.map_leaves(lambda x: core.to_device(x, device) if isinstance(x, np.ndarray) else x, value)
    return value
