"""One undamped step of PageRank on a dense matrix in which a twentieth of the links exist."""

from collections.abc import Iterator

import numpy as np

from tpuapps import ops
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload, quantised

SIZES = Sizes(128, 4096, 32768, lambda n: 16 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    links = (inputs.uniform(0, 20, n, n) < 1).astype(np.float32)
    links /= np.maximum(links.sum(axis=0), 1)
    ranks = np.full(n, 1 / n, np.float32)
    numpy = Baseline("NumPy", np.matmul)
    yield Workload(f"PageRank, {n} pages", (links, ranks), ops.matmul, numpy, quantised(ops.matmul), n**2)
