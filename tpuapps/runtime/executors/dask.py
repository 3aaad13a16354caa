"""Running pieces as tasks on a Dask cluster. Dask schedules them, and repeats those of a worker that dies."""

import functools
import pickle
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tpuapps import backends, core
from tpuapps.core import activity, tree
from tpuapps.core.optional import require
from tpuapps.runtime import devices
from tpuapps.runtime.executors import cluster
from tpuapps.runtime.executors.base import Executor, in_order
from tpuapps.runtime.programs import Call
from tpuapps.runtime.report import profiling
from tpuapps.runtime.strategy import Outputs, Strategy
from tpuapps.runtime.tiling.pieces import Budget, Piece


@functools.lru_cache(maxsize=32)
def _unpickled(job: bytes) -> Any:
    """Programs are kept by their function, so a lambda must come out as the same object for every piece."""
    return pickle.loads(job)


def _run_piece(job: bytes, *items: Any) -> tuple[Any, bool, str]:
    """Give the kernel's output as host arrays, whether it was compiled, and the backend that ran it."""
    strategy, options, check = _unpickled(job)
    inputs = Piece(items).load()
    if not strategy.is_tensor_program:
        return strategy.kernel(*inputs, **options), False, "numpy"
    device = devices.current_device()
    try:
        output, compiled = check.run(Call(strategy.kernel, inputs, options), device)
        return tree.map_leaves(core.to_host, output), compiled, device.backend
    except Exception as error:
        if backends.load(device.backend).is_out_of_memory(error):
            raise MemoryError(str(error)) from None  # the caller may not have this framework
        raise


class DaskExecutor(Executor):
    """Workers read stored inputs themselves. Others are sent in tasks, which Dask can repeat."""

    def __init__(self, strategy: Strategy, client: Any) -> None:
        super().__init__(strategy)
        self.client = client
        self.device = "cluster"

    def run(self, pieces: Sequence[Piece], budget: Budget) -> Outputs:
        cloudpickle = require("cloudpickle")
        uses_left = Counter(id(item) for piece in pieces for item in piece.inputs)
        shared: dict[int, Any] = {}

        def argument(item: Any) -> Any:
            uses_left[id(item)] -= 1
            if id(item) not in shared:
                is_local = callable(item) and not getattr(item, "is_stored", False)
                literal = cluster.Literal(tree.map_leaves(_portable, item() if is_local else item))
                if not uses_left[id(item)] or callable(literal.value):
                    return literal
                shared[id(item)] = cluster.shared(self.client, literal)
            return shared[id(item)] if uses_left[id(item)] else shared.pop(id(item))

        def submit(index: int) -> Any:
            parts = self.strategy, dict(pieces[index].options), self.range_check(budget)
            job = cluster.Literal(cloudpickle.dumps(parts))
            return cluster.submit(self.client, _run_piece, job, *map(argument, pieces[index].inputs))

        host = devices.host_device()
        depth = 2 * budget.workers
        is_tensor, usage = self.strategy.is_tensor_program, activity.Usage()
        try:
            for piece, (outcome, profile) in in_order(pieces, submit, depth, depth * budget.nbytes):
                output, compiled, self.backend = outcome
                self.compiled |= compiled
                activity.add_figures(usage, activity.figures_of(profile))
                yield (
                    piece,
                    tree.map_leaves(lambda x: core.to_device(x, host), output) if is_tensor else output,
                )
        finally:
            profiling.record_remote(usage)


def _portable(value: Any) -> Any:
    return core.as_host(value) if isinstance(value, core.Array) else value
