"""The demo's three jobs, each with its data and with peers that check its answer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from tpuapps import bio, db, physics
from tpuapps.bench.harness import Case, Peer
from tpuapps.bench.jobs import sequences, tables
from tpuapps.bench.jobs.grids import HEAT_STENCIL, RATE, ndimage_loop

# Human haemoglobin's alpha and beta chains (UniProt P69905 and P68871, CC BY 4.0).
ALPHA = (
    "MVLSPADKTNVKAAWGKVGAHAGEYGAEALERMFLSFPTTKTYFPHFDLSHGSAQVKGHGKKVADALTNAVAHVDDMPNALSALSDLHAHKL"
    "RVDPVNFKLLSHCLLVTLAAHLPAEFTPAVHASLDKFLASVSTVLTSKYR"
)
BETA = (
    "MVHLTPEEKSAVTALWGKVNVDEVGGEALGRLLVVYPWTQRFFESFGDLSTPDAVMGNPKVKAHGKKVLGAFSDGLAHLDNLKGTFATLSEL"
    "HCDKLHVDPENFRLLGNVLVCVLAHHFGKEFTPPVQAAYQKVVAGVANALAHKYH"
)
# Their local scores as Biopython gives them, with BLOSUM62 and gaps that cost 12 to open and 1 to extend.
KNOWN_SCORES = [[733, 285], [285, 780]]


def join_case(random: np.random.Generator, rows: int = 60_000) -> Case:
    def table(group: str, value: str) -> pd.DataFrame:
        bounds = {"k": 512, group: 64, value: 1000}
        return pd.DataFrame({name: random.integers(0, bound, rows) for name, bound in bounds.items()})

    a, b = table("g", "v"), table("h", "w")

    def total(left: Any) -> Any:
        return left.merge(b, on="k").groupby(["g", "h"]).agg(total=("v", "sum"))

    def with_duckdb() -> Callable[[], pd.DataFrame]:
        query = "SELECT g, h, SUM(v)::BIGINT AS total FROM a JOIN b USING (k) GROUP BY g, h ORDER BY g, h"
        run = tables.with_duckdb(query, {"a": a, "b": b})
        return lambda: run().set_index(["g", "h"])

    peers = [Peer("pandas", lambda: lambda: total(a)), Peer("DuckDB", with_duckdb, needs=("duckdb",))]
    name = f"join + sum, {rows:,} × {rows:,} rows"
    return Case(name, lambda: total(db.lazy(a)).collect(), peers, pd.testing.assert_frame_equal)


def alignment_case(random: np.random.Generator, queries: int = 8, targets: int = 256) -> Case:
    letters = np.array(list("ACDEFGHIKLMNPQRSTVWY"))

    def mutant(protein: str) -> str:
        residues = np.where(
            random.random(len(protein)) < 0.3, random.choice(letters, len(protein)), [*protein]
        )
        return "".join(residues[random.random(len(protein)) > 0.05])

    proteins = [ALPHA, BETA, *(mutant((ALPHA, BETA)[n % 2]) for n in range(targets - 2))]

    def run() -> np.ndarray:
        scores = np.asarray(bio.scores(proteins[:queries], proteins, mode="local", matrix="BLOSUM62"))
        np.testing.assert_array_equal(scores[:2, :2], KNOWN_SCORES)
        return scores

    peers = [sequences.biopython(proteins[:queries], proteins)]
    return Case(f"protein alignment, {queries} × {targets} pairs", run, peers, np.testing.assert_array_equal)


def heat_case(random: np.random.Generator, side: int = 1024, steps: int = 50) -> Case:
    start = random.random((side, side), np.float32)
    return Case(
        f"heat, {side} × {side}, {steps} steps",
        lambda: physics.heat(start, diffusivity=1.0, dx=1.0, dt=RATE, steps=steps, boundary="periodic"),
        [Peer("SciPy", lambda: lambda: ndimage_loop(start, HEAT_STENCIL, steps, "wrap"))],
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5),
    )


# Each job, and what checks it when no optional peer is installed.
JOBS = ((join_case, "pandas"), (alignment_case, "known scores"), (heat_case, "SciPy"))
