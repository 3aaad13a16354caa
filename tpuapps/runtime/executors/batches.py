"""Running pieces one after another on one device."""

import dataclasses
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tpuapps import core
from tpuapps.backends import Device
from tpuapps.core.dispatch import library_kernel
from tpuapps.runtime.executors.base import Executor
from tpuapps.runtime.executors.read_ahead import read_ahead
from tpuapps.runtime.programs import Call, as_traced
from tpuapps.runtime.ranges import RangeCheck
from tpuapps.runtime.strategy import Outputs
from tpuapps.runtime.tiling.pieces import Budget, Piece
from tpuapps.runtime.tiling.resident import Resident, Residents, make_room


class DirectExecutor(Executor):
    """Calls the kernel itself: host and native code, or a kernel that joins the program being traced."""

    def run(self, pieces: Sequence[Piece], budget: Budget) -> Outputs:
        with read_ahead(pieces) as prefetching:
            for piece, loading in zip(pieces, prefetching, strict=True):
                inputs = as_traced(loading.load()) if budget.inline else loading.load()
                with library_kernel():
                    output = self.strategy.kernel(*inputs, **piece.options)
                yield piece, output


class BatchExecutor(Executor):
    """Compiles the kernel. Where memory allows, the host prepares a piece while the device runs the last."""

    def run(self, pieces: Sequence[Piece], budget: Budget) -> Outputs:
        with read_ahead(pieces) as prefetching:
            yield from self._overlapped(
                pieces, InputLoader(prefetching, budget, self.range_check(budget), at_once=2), budget
            )

    def _overlapped(self, pieces: Sequence[Piece], loader: "InputLoader", budget: Budget) -> Outputs:
        running: tuple[Piece, Any] | None = None
        for index, piece in enumerate(pieces):
            if running is not None and running[0].nbytes + piece.nbytes > budget.nbytes:
                yield running[0], core.block_until_ready(running[1])
                running = None
            call = Call(self.strategy.kernel, loader.inputs(index, budget.device), piece.options)
            output, compiled = start(piece, call, budget.device, loader.check)
            self.compiled |= compiled
            if running is not None:
                yield running[0], core.block_until_ready(running[1])
            running = piece, output
        if running is not None:
            yield running[0], core.block_until_ready(running[1])


def start(piece: Piece, call: Call, device: Device, check: RangeCheck) -> tuple[Any, bool]:
    """`call.run(device)`, with the way back to the host queued behind it."""
    output, compiled = check.run(call, device)
    if piece.fetched is not None:
        core.dispatch.start_fetching(piece.fetched(output))
    return output, compiled


class InputLoader:
    """Loads pieces' inputs for devices, on each of which up to `at_once` pieces run at a time.

    An input that neighbouring pieces share is resident until the last of them has it. Other resident values
    may take the memory that the running pieces leave.
    """

    def __init__(self, pieces: Sequence[Piece], budget: Budget, check: RangeCheck, at_once: int) -> None:
        self.check = check
        largest = max((piece.nbytes for piece in pieces), default=0)
        running = min(at_once, len(pieces), max(budget.nbytes // max(largest, 1), 1))
        self._spare_bytes = max(budget.nbytes - running * largest, 0)
        self._shared = Residents()
        self._inputs = list(self._with_sharing(pieces))
        self._uses_left = Counter(x for items in self._inputs for x in items if isinstance(x, Resident))
        self._lock = threading.Lock()

    def _with_sharing(self, pieces: Sequence[Piece]) -> Iterator[list[Any]]:
        shared: dict[int, Resident] = {}
        for index, piece in enumerate(pieces):
            upcoming = {id(item) for later in pieces[index + 1 : index + 2] for item in later.inputs}
            shared = {
                id(x): shared.get(id(x)) or self._shared.keep((index, id(x)), partial(_loaded, x))
                for x in piece.inputs
                if (id(x) in shared or id(x) in upcoming) and not isinstance(x, Resident)
            }
            yield [shared.get(id(x), x) for x in piece.inputs]

    def _checked(self, value: Resident) -> Resident:
        """Once a value is on the device, what that could not hold is gone."""

        def load() -> Any:
            self.check.inputs(loaded := value.load())
            return loaded

        return dataclasses.replace(value, load=load)

    def inputs(self, index: int, device: Device) -> list[Any]:
        items = self._inputs[index]
        kept = [x for x in items if isinstance(x, Resident)]
        make_room(device, self._spare_bytes, in_use=kept, wanted=self._uses_left)
        loaded = [self._checked(x).on(device) if isinstance(x, Resident) else _loaded(x) for x in items]
        with self._lock:
            self._uses_left.subtract(kept)
            for value in kept:
                if value.owner is self._shared and not self._uses_left[value]:
                    value.release()
        return loaded


def _loaded(item: Any) -> Any:
    return item() if callable(item) else item
