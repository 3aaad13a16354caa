"""The 13 queries of the Star Schema Benchmark. n is the number of orders: 1.5 million at scale factor 1."""

from collections.abc import Iterator

from tpuapps.bench import ssb
from tpuapps.bench.suites.tcudb.shared import query
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(20_000, 1_500_000, 12_000_000, lambda n: 1500 * n)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    scale = n / 1_500_000
    tables = ssb.generate(max(scale, 0.1), orders=n)
    for name, definition in ssb.QUERIES.items():
        yield query(f"SSB {name}, scale {scale:.2g}", definition.sql, **tables)
