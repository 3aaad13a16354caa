"""A join, a join with grouping, and a join with one sum, on 32 keys."""

from collections.abc import Iterator

from tpuapps.bench.suites.tcudb.shared import query, table
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(256, 8192, 32768, lambda n: 6 * n**2)
QUERIES = {
    "Q1": "SELECT a.val AS x, b.val AS y FROM a, b WHERE a.id = b.id",
    "Q3": "SELECT b.val, SUM(a.val) AS total FROM a, b WHERE a.id = b.id GROUP BY b.val",
    "Q4": "SELECT SUM(a.val * b.val) AS total FROM a, b WHERE a.id = b.id",
}


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    a, b = (table(inputs, f"micro_k4096_4096{side}.tbl", n, id=32, val=1025) for side in "AB")
    for name, text in QUERIES.items():
        yield query(f"{name}, {len(a):,} rows", text, a=a, b=b)
