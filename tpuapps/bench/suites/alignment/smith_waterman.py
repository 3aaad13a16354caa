"""Smith-Waterman scores of queries against n database sequences of 256 letters: BLOSUM62, gaps 11 and 1."""

import functools
from collections.abc import Iterator

import numpy as np

from tpuapps import bio
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload

SIZES = Sizes(16, 512, 1_000_000, lambda n: 2000 * n)
LETTERS = np.frombuffer(b"ACDEFGHIKLMNPQRSTVWY", np.uint8)


def with_pyopal(queries: list[str], database: list[str]) -> np.ndarray:
    import pyopal

    encoded = pyopal.Database(database)
    scores = np.zeros((len(queries), len(database)), np.int64)
    for row, query in zip(scores, queries, strict=True):
        for hit in pyopal.align(query, encoded, "BLOSUM62", gap_open=11, gap_extend=1, algorithm="sw"):
            row[hit.target_index] = hit.score
    return scores


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    def protein(length: int) -> str:
        return inputs.random.choice(LETTERS, length).tobytes().decode()

    database = [protein(256) for _ in range(n)]
    lengths = [144, 189] if n == SIZES.small else np.geomspace(144, 5478, 20).astype(int)
    path = inputs.file("cudasw_allqueries.fasta") or inputs.file("allqueries.fasta")
    queries = [record.sequence for record in bio.read(path)] if path else [protein(size) for size in lengths]
    cells = sum(map(len, queries)) * 256 * n
    ours = functools.partial(bio.scores, matrix="BLOSUM62", gap_open=11, gap_extend=1)
    baseline = Baseline("pyopal", with_pyopal, ("pyopal",))
    yield Workload(f"Smith-Waterman, {cells:.2g} cells", (queries, database), ours, baseline)
