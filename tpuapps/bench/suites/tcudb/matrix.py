"""A matrix product, written as a join of tables of (i, j, val)."""

import math
from collections.abc import Iterator

import numpy as np

from tpuapps.bench.suites.tcudb.shared import query, table
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(32, 512, 8192, lambda n: 300 * n**2)
QUERY = "SELECT a.j, b.i, SUM(a.val * b.val) AS total FROM a, b WHERE a.i = b.j GROUP BY a.j, b.i"


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    a, b = (table(inputs, f"{side}_256x256.tbl", n * n, i=n, j=n, val=256) for side in "AB")
    n = math.isqrt(len(a))
    if not inputs.file("A_256x256.tbl"):
        rows, columns = np.divmod(np.arange(n * n), n)
        a, b = (matrix.assign(i=rows, j=columns) for matrix in (a, b))
    yield query(f"Matrix query, {n}²", QUERY, n**3, a=a, b=b)
