"""Which nodes reach which: the closure under (or, and)."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csgraph

from tpuapps import graph
from tpuapps.bench.suites.simd2.shared import as_sparse, weights
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload

SIZES = Sizes(64, 1024, 8192, lambda n: 40 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    edges = as_sparse(weights(inputs, "rmat_1024.txt", n, 1e-4, 1, 2))
    baseline = Baseline("SciPy", lambda edges: np.isfinite(csgraph.shortest_path(edges, unweighted=True)))
    yield Workload(f"Transitive closure, {edges.shape[0]} nodes", (edges,), graph.closure, baseline)
