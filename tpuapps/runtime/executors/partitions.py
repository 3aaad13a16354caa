"""Running a whole job, of any number of operations, on each partition of a file.

An operation's pieces are cut once its input is known. Here the input is not known until it is read, so
each worker reads a partition, plans its own operations, and gives back a small result.
"""

import dataclasses
import functools
import operator
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

from tpuapps.backends.hardware import cores
from tpuapps.core import activity
from tpuapps.runtime.configuration import config, settings
from tpuapps.runtime.executors import cluster
from tpuapps.runtime.executors.base import in_order
from tpuapps.runtime.executors.pool import TaskGroup
from tpuapps.runtime.planning.plans import current_explanation
from tpuapps.runtime.report import profiling
from tpuapps.runtime.report.profiling import Profile, ProfileStep
from tpuapps.runtime.report.progress import progress
from tpuapps.runtime.tiling.pieces import Piece

Partition = TypeVar("Partition")
Result = TypeVar("Result")

# More threads would spend their time waiting for Python's lock.
_MOST_THREADS = 8


def partition_workers() -> int:
    """How many partitions run at once: the threads of the cluster, or else of this machine."""
    client = settings().cluster
    return min(cores(), _MOST_THREADS) if client is None else cluster.threads(client)


def map_partitions(
    operation: str, job: Callable[[Partition], Result], partitions: Sequence[Partition]
) -> Generator[Result, None, None]:
    """`job(partition)` for each partition, in order: on the cluster if there is one, else on threads.

    Threads share `memory_limit`. For a cluster the job, the partitions and the results must pickle; the job
    may run twice on a partition if a worker dies. Under `explain` only the first partition runs, here.
    """
    client = settings().cluster
    run = _on_threads if client is None else functools.partial(_on_cluster, client, operation)

    def results() -> Generator[Result, None, None]:
        if current_explanation() is not None:
            yield job(partitions[0])
            return
        with progress(operation, len(partitions)) as advance:
            for result in run(job, partitions):
                advance()
                yield result

    return results()


def _results(partitions: Sequence[Any], submit: Callable[[Any], Any], workers: int) -> Iterator[Any]:
    pieces = [Piece([])] * len(partitions)
    for _, result in in_order(pieces, lambda index: submit(partitions[index]), 2 * workers, 0):
        yield result


def _on_threads(job: Callable[[Any], Any], partitions: Sequence[Any]) -> Iterator[Any]:
    threads, limit = min(partition_workers(), len(partitions)), settings().memory_limit
    if threads < 2:
        yield from map(job, partitions)
        return

    def work(partition: Any) -> Any:
        with config(memory_limit=limit and max(limit // threads, 1)):
            return job(partition)

    with TaskGroup(threads, share_cores=True) as tasks:
        yield from _results(partitions, functools.partial(tasks.submit, work), threads)


def _on_cluster(
    client: Any, operation: str, job: Callable[[Any], Any], partitions: Sequence[Any]
) -> Iterator[Any]:
    started, held = time.perf_counter(), cluster.shared(client, cluster.Literal(job))
    steps: dict[tuple[str, str], ProfileStep] = {}
    total = Profile()

    def submit(partition: Any) -> Any:
        return cluster.submit(
            client, operator.call, held, cluster.Literal(partition), also=("strict", "memory_limit")
        )

    try:
        for result, profile in _results(partitions, submit, cluster.threads(client)):
            for step in profile.steps:
                _add_step(steps, step)
            activity.add_figures(total, activity.figures_of(profile))
            yield result
    except BaseException:  # as with any step that does not finish, only the totals show it
        profiling.record_remote(total)
        raise
    finished = time.perf_counter()
    total.steps = [dataclasses.replace(step, device="cluster", finished=finished) for step in steps.values()]
    how = finished - started, False, "the workers read their own partitions", len(partitions), finished
    rest = activity.figures_of(total.outside_steps)
    profiling.record_remote(
        *total.steps, ProfileStep(operation, "partitions", "cluster", "numpy", *how, **rest)
    )


def _add_step(steps: dict[tuple[str, str], ProfileStep], step: ProfileStep) -> None:
    """A profile lists each operation and strategy once, with the figures of all the workers together."""
    if earlier := steps.get((step.operation, step.strategy)):
        added = ("seconds", "batches", *activity.FIGURES)
        sums = {name: getattr(earlier, name) + getattr(step, name) for name in added}
        step = dataclasses.replace(earlier, compiled=earlier.compiled or step.compiled, **sums)
    steps[step.operation, step.strategy] = step
