"""All shortest paths: the closure under (min, +)."""

from collections.abc import Iterator

from scipy.sparse import csgraph

from tpuapps import graph
from tpuapps.bench.suites.simd2.shared import as_sparse, weights
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload

SIZES = Sizes(64, 1024, 16384, lambda n: 60 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    edges = as_sparse(weights(inputs, "parsed_rmat_1024.txt", n, 0.01, 1, 10))
    baseline = Baseline("SciPy", csgraph.floyd_warshall)
    yield Workload(f"Shortest paths, {edges.shape[0]} nodes", (edges,), graph.shortest_path, baseline)
