"""Three steps of PageRank on a dense matrix."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpuapps import ops
from tpuapps.bench.suites.nds.shared import from_disk, iterated, sweeps
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(128, 4096, 65536, lambda n: 16 * n**2)


def ranks(repeat: Any, product: Any, links: Any) -> np.ndarray:
    pages = links.shape[0]
    start = np.full(pages, 1 / pages, np.float32)
    return repeat(links, start, lambda rank, block: 0.15 / pages + 0.85 * product(rank, block))


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    links = inputs.uniform(0, 1, n, n)
    links /= links.sum(axis=1, keepdims=True)
    ours, theirs = functools.partial(ranks, iterated, ops.matmul), functools.partial(ranks, sweeps, np.matmul)
    yield from_disk(f"PageRank, {n} pages", inputs, links, ours, theirs, 3 * n**2)
