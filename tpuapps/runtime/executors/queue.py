"""Running pieces side by side: threads, each with a device, take them from one queue."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.backends import Device
from tpuapps.core import activity
from tpuapps.runtime.executors.base import Executor, in_order
from tpuapps.runtime.executors.batches import InputLoader, start
from tpuapps.runtime.executors.pool import TaskGroup, with_share
from tpuapps.runtime.programs import Call
from tpuapps.runtime.strategy import Outputs, Pipelined, Strategy
from tpuapps.runtime.tiling.pieces import Budget, Piece
from tpuapps.runtime.tiling.resident import Resident

# Past this ratio of the largest to the median magnitude, 8 bits leave a typical value fewer than 2.
_WIDE_RANGE = 32
_SAMPLE_SIZE = 4096


def has_wide_range(values: Any) -> bool:
    magnitudes = np.abs(np.asarray(values)).ravel()
    magnitudes = magnitudes[magnitudes != 0]
    if magnitudes.size == 0:
        return False
    # An odd stride does not fall into step with the rows of a padded tile.
    sample = magnitudes[:: magnitudes.size // _SAMPLE_SIZE | 1]
    return not magnitudes.max() <= _WIDE_RANGE * np.median(sample)


def _has_foreign_source(item: Any) -> bool:
    """Whether another library reads this input. Some, such as netCDF4, cannot read on two threads at once."""
    source = getattr(item.load if isinstance(item, Resident) else item, "source", None)
    return not isinstance(source, np.ndarray | None) and not type(source).__module__.startswith("tpuapps.")


class QueueExecutor(Executor):
    """`workers` holds a device for each thread. A CPU stands there once for each core that is to be used.

    The `exact` device, if there is one, never quantises, and takes all pieces that would suffer from it.
    """

    def __init__(self, strategy: Strategy, workers: Sequence[Device], exact: Device | None = None) -> None:
        super().__init__(strategy)
        self._workers = workers
        self._exact = exact
        self._idle = list(workers)
        self._changed = threading.Condition()
        self._reading: Any = contextlib.nullcontext()
        self._taken: Counter[str] = Counter()
        self.device = "+".join(dict.fromkeys(device.label for device in workers))

    @contextlib.contextmanager
    def _idle_device(self, required: Device | None) -> Iterator[Device]:
        with activity.waiting(), self._changed:
            self._changed.wait_for(lambda: required in self._idle if required else self._idle)
            device = required or self._idle[0]
            self._idle.remove(device)
            self._taken[device.label] += 1
        try:
            yield device
        finally:
            with self._changed:
                self._idle.append(device)
                self._changed.notify_all()

    def _load(self, load: Callable[..., Any], *args: Any) -> Any:
        with self._reading:
            return load(*args)

    def _work(self, piece: Piece, index: int, loader: InputLoader) -> Any:
        if not self.strategy.is_tensor_program:
            return self.strategy.kernel(*self._load(piece.load), **piece.options)
        may_suffer = self._exact is not None and piece.exact_options is not None
        is_critical = may_suffer and has_wide_range(self._load(Piece(piece.inputs[:1]).load)[0])
        with self._idle_device(self._exact if is_critical else None) as device:
            options = piece.exact_options if may_suffer and device == self._exact else piece.options
            inputs = with_share(len(self._workers), self._load, loader.inputs, index, device)
            call = Call(self.strategy.kernel, inputs, options or {})
            output, compiled = start(piece, call, device, loader.check)
            self.compiled = self.compiled or compiled
            return core.block_until_ready(output)

    def run(self, pieces: Sequence[Piece], budget: Budget) -> Outputs:
        threads = Counter(self._workers)
        loader = InputLoader(pieces, budget, self.range_check(budget), at_once=max(threads.values()))
        for first in pieces[:1]:
            if any(map(_has_foreign_source, first.inputs)):
                self._reading = threading.Lock()
            blanks = self.strategy.blank_inputs(first) if isinstance(self.strategy, Pipelined) else None
            if blanks is not None and len(threads) == 1:
                self.compiled |= Call(self.strategy.kernel, blanks, first.options).program(*threads)[1]
        is_serial = self.strategy.is_tensor_program and self.strategy.uses_one_core and len(threads) == 1
        with TaskGroup(min(len(self._workers), len(pieces)), share_cores=is_serial) as tasks:

            def submit(index: int) -> Any:
                return tasks.submit(self._work, pieces[index], index, loader)

            yield from in_order(pieces, submit, 2 * len(self._workers), budget.nbytes * len(threads))

    def notes(self) -> list[str]:
        shares = ", ".join(f"{label} took {count}" for label, count in sorted(self._taken.items()))
        return [shares] if len(set(self._workers)) > 1 else []
