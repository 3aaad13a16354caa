"""The host's time in a search under an H100's plan.

A CPU cannot sweep the card's padded shapes in reasonable time, and its own shapes take ten times as many
launches. So the traceback keeps the card's shapes, but its kernel gives blanks, in whose place the host
unpacks paths that the native kernel found beforehand. All the other kernels run.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

import tpuapps as ta
from benchmarks.blast import prepared
from tpuapps import bio, core
from tpuapps.bench.harness import Figure
from tpuapps.bio.constants import PAIR
from tpuapps.bio.search import traceback


def blanks(batch: Any, targets: Any, **_: Any) -> Any:
    (strips, rows, lanes), width = batch.strips.shape, len(targets)
    return [core.zeros(lanes, np.int32)] * 3, core.zeros((strips * rows + width, lanes), np.uint8)


@contextlib.contextmanager
def replayed_traceback() -> Iterator[None]:
    """The first search in the block finds the paths, and a repeat of it reuses them."""
    outputs, fill = {}, traceback.Wavefront.fill

    def replay(self: Any, pairs: traceback.Tracing, result: Any, sweep: Any, output: Any) -> None:
        rows, moves = sweep.where.queries, np.asarray(output[1])
        if (key := (pairs.cells, rows.tobytes())) not in outputs:
            paths, moves = traceback.Native.kernel(pairs.some(rows)), moves.copy()
            for lane, path in enumerate(np.split(paths.moves, np.cumsum(paths.lengths)[:-1])):
                places = np.cumsum(1 + (path == PAIR))
                end = paths.query_ends[lane] + paths.target_ends[lane]
                moves[places + end - places.max(initial=0), lane] = path
            outputs[key] = paths[:3], moves
        fill(self, pairs, result, sweep, outputs[key])

    with (
        mock.patch.object(traceback, "_MOST_REHEARSED_BYTES", np.inf),
        mock.patch.multiple(traceback.Wavefront, kernel=staticmethod(blanks), fill=replay),
    ):
        yield


def host_time() -> str:
    data = prepared()
    queries, database = data.queries(100), bio.Database(f"{data.path}.tdb")
    expected, (blastp, _) = data.ours(queries), data.blast("blastp", queries)
    with replayed_traceback():
        for _ in range(2):  # the first call compiles
            with ta.config(plan_for="gpu-h100", strict=True), ta.profile() as profile:
                assert bio.search(queries, database).equals(expected)
    return (
        f"{profile.host_seconds:.2f} s, 1/{blastp / profile.host_seconds:.0f} of blastp's time (goal 1/20); "
        "the traceback's kernel is replayed"
    )


def cases() -> Iterator[Figure]:
    yield Figure("Search, 100 proteins against 20,000: host_seconds for gpu-h100", host_time)
