"""Blocking for entity matching: the pairs of records that agree on one attribute."""

from collections.abc import Iterator

from tpuapps.bench.suites.tcudb.shared import query, table
from tpuapps.bench.workloads import Inputs, Sizes, Workload

# n is the percentage of the real tables' rows.
SIZES = Sizes(5, 100, 100, lambda n: 3e4 * n**2)
BEER = {"id": 4000, "beer": 6000, "factory": 1600, "style": 100, "abv": 20}
ITUNES = {
    "id": 60_000,
    "song": 40_000,
    "artist": 400,
    "album": 5000,
    "genre": 200,
    "price": 3,
    "copyright": 8000,
}
# The join on iTunes' price has 160 million rows, and is left out.
SETS = (
    ("beer", (3777, 2670), BEER, ("beer", "factory", "style", "abv")),
    (
        "iTunes",
        (6907, 55_923),
        {**ITUNES, "elapse": 300},
        ("album", "copyright", "artist", "elapse", "genre"),
    ),
)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    for name, lengths, columns, keys in SETS:
        sides = zip("AB", lengths, strict=True)
        a, b = (table(inputs, f"{name}_table{side}.tbl", rows * n // 100, **columns) for side, rows in sides)
        for key in keys:
            text = f"SELECT a.id AS x, b.id AS y FROM a, b WHERE a.{key} = b.{key}"
            yield query(f"{name} by {key}, {len(a):,} × {len(b):,}", text, a=a, b=b)
