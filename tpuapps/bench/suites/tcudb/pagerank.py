"""PageRank's three queries: out-degrees, starting ranks, and the rank that one step passes on."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from tpuapps.bench.suites.tcudb.shared import query, table
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(256, 1 << 20, 4096, lambda n: 1000 * n)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    # The authors supply no table of edges.
    edges = pd.DataFrame({end: inputs.random.integers(0, n, 3 * n) for end in ("source", "target")})
    yield query(
        f"PR1, {n:,} nodes", "SELECT source, COUNT(*) AS degree FROM edges GROUP BY source", edges=edges
    )

    nodes = pd.DataFrame({"id": np.arange(n), "degree": np.bincount(edges["source"], minlength=n) + 1})
    if inputs.file("outdegree_4096.tbl"):
        nodes = table(inputs, "outdegree_4096.tbl", n, id=n, degree=n)
    n = len(nodes)
    start = f"SELECT nodes.id, 0.15 / {n} AS ranking FROM nodes, degrees WHERE nodes.id = degrees.id"
    yield query(f"PR2, {n:,} nodes", start, nodes=nodes[["id"]], degrees=nodes)

    step = "SELECT SUM(0.85 * ranking / degree) AS passed FROM ranks, nodes WHERE ranks.id = nodes.id"
    yield query(f"PR3, {n:,} nodes", step, ranks=nodes[["id"]].assign(ranking=0.15 / n), nodes=nodes)
