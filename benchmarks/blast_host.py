"""The host's time in a search under an H100's plan. A CPU stands in for the card, for about two minutes."""

from collections.abc import Iterator

import tpuapps as ta
from benchmarks.blast import prepared
from tpuapps import bio
from tpuapps.bench.harness import Figure


def host_time() -> str:
    data = prepared()
    queries, database = data.queries(100), bio.Database(f"{data.path}.tdb")
    expected, (blastp, _) = data.ours(queries), data.blast("blastp", queries)
    for _ in range(2):  # the first call compiles
        with ta.config(plan_for="gpu-h100", strict=True), ta.profile() as profile:
            assert bio.search(queries, database).equals(expected)
    return f"{profile.host_seconds:.2f} s, 1/{blastp / profile.host_seconds:.0f} of blastp's time (goal 1/20)"


def cases() -> Iterator[Figure]:
    yield Figure("Search, 100 proteins against 20,000: host_seconds for gpu-h100", host_time)
