"""Running pieces side by side: threads, each with a device, take them from one queue."""

import contextvars
import queue
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tpuapps import core
from tpuapps.backends import Device
from tpuapps.runtime.executors.base import Executor
from tpuapps.runtime.executors.batches import Feeder
from tpuapps.runtime.pieces import Budget, Piece
from tpuapps.runtime.programs import Call
from tpuapps.runtime.strategy import Outputs, Strategy


class QueueExecutor(Executor):
    """`workers` holds a device for each thread. A CPU stands there once for each core that is to be used."""

    def __init__(self, strategy: Strategy, workers: Sequence[Device]) -> None:
        super().__init__(strategy)
        self.workers = workers

    def run(self, pieces: Sequence[Piece], budget: Budget) -> Outputs:
        feeders = {device: Feeder(pieces, device) for device in self.workers}
        idle: queue.SimpleQueue[Device] = queue.SimpleQueue()
        for device in self.workers:
            idle.put(device)

        def work(index: int) -> Any:
            piece = pieces[index]
            if not self.strategy.is_tensor_program:
                return self.strategy.kernel(*piece.load(), **piece.options)
            device = idle.get()
            try:
                call = Call(self.strategy.kernel, feeders[device].inputs(index), piece.options)
                output, compiled = call.run(device)
                self.compiled = self.compiled or compiled
                return core.block_until_ready(output)
            finally:
                idle.put(device)

        memory = budget.nbytes * len(feeders)
        return in_order(pieces, work, len(self.workers), memory)


def in_order(pieces: Sequence[Piece], work: Callable[[int], Any], threads: int, memory: int) -> Outputs:
    """Run `work(index)` for each piece on a pool, with no more pieces under way than fit in `memory`."""
    pending: deque[tuple[Piece, Future]] = deque()
    pool = ThreadPoolExecutor(threads, thread_name_prefix="tpuapps")
    try:
        for index, piece in enumerate(pieces):
            while len(pending) >= 2 * threads or (
                pending and piece.nbytes + sum(earlier.nbytes for earlier, _ in pending) > memory
            ):
                yield pending[0][0], pending.popleft()[1].result()
            pending.append((piece, pool.submit(contextvars.copy_context().run, work, index)))
        while pending:
            yield pending[0][0], pending.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)
