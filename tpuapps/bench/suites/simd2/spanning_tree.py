"""The minimum spanning tree."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csgraph

from tpuapps import graph
from tpuapps.bench.suites.simd2.shared import as_sparse, weights
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload

SIZES = Sizes(64, 1024, 4096, lambda n: 60 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    edges = as_sparse(weights(inputs, "mst_rmat_1024.txt", n, 0.09, 1, 1e5))
    yield Workload(
        f"Spanning tree, {edges.shape[0]} nodes",
        (edges,),
        graph.minimum_spanning_tree,
        Baseline("SciPy", csgraph.minimum_spanning_tree),
        answer=lambda tree: np.sort(tree.data),  # ties allow several trees, all with the same weights
    )
