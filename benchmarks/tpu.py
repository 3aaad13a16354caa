"""The TPU compiler's estimates, at real sizes, for the work that no other benchmark compiles.

No kernel runs, so most input is there only for its shape.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

import tpuapps as ta
import tpuapps.numpy as tnp
from benchmarks import graphs, motifs, stencils
from benchmarks._files import random_grid
from benchmarks._shared import tpu_estimate
from tpuapps import bio, db, graph, linalg, ops, physics
from tpuapps.bench.harness import Figure
from tpuapps.bench.jobs.tables import QUERY, join_tables
from tpuapps.runtime import explainable

ROWS = 4 << 20


def _ones(shape: Any, dtype: str = "float32") -> np.ndarray:
    return np.broadcast_to(np.ones((), dtype), shape)


@functools.cache
def _table(rows: int) -> pd.DataFrame:
    """Keys that mostly differ, and are too far apart to be their own codes."""
    random = np.random.default_rng(0)
    return pd.DataFrame({"k": 1000 * random.integers(1 << 20, size=rows), "v": random.normal(size=rows)})


def _shot() -> physics.WaveResult:
    survey = {"sources": [stencils.SOURCE], "wavelet": stencils.WAVELET, "receivers": stencils.RECEIVERS}
    return physics.wave(2000 * _ones((1601, 401)), dx=stencils.DX, dt=stencils.DT, duration=2, **survey)


def _varying_heat() -> np.ndarray:
    return physics.heat(random_grid(4096), diffusivity=random_grid(4096), dx=1, steps=100, boundary="neumann")


CALLS: dict[str, Callable[[], Any]] = {
    "join + sum, 1M rows, 1,024² groups": lambda: db.sql(QUERY, join_tables(1_000_000, 1024)),
    "merge, 4M rows with 1M": lambda: db.merge(_table(ROWS), _table(1 << 20), on="k"),
    "sort, 4M rows by a float64": lambda: db.lazy(_table(ROWS)).sort_values("v").collect(),
    "dft, 4,096 rows of 4,096 complex64": lambda: ops.dft(_ones((4096, 4096), "complex64")),
    "cumsum, 4M float32": lambda: ops.cumsum(_ones(ROWS)),
    "cumsum, 4M float64": lambda: ops.cumsum(_ones(ROWS, "float64")),
    "histogram, 4M float32, 256 bins": lambda: ops.histogram(_ones(ROWS), 256, (0, 2)),
    "min-plus product, 2048³ float32": lambda: ops.semiring_matmul(*[_ones((2048, 2048))] * 2, "min-plus"),
    "PageRank, 1M nodes and 10M edges": graphs.rank_pages,
    "components, the same graph": lambda: graph.connected_components(graphs.web()),
    "solve, n = 2,048, float32": lambda: linalg.solve(random_grid(2048), random_grid(2048)[0]),
    "solve, n = 2,048, float64": lambda: linalg.solve(random_grid(2048).astype(float), np.ones(2048)),
    "Poisson 2048²": lambda: physics.poisson(random_grid(2048), dx=1, boundary="dirichlet"),
    "varying diffusivity 4096², 100 steps": _varying_heat,
    "seismic shot 1,601 × 401, 2,500 steps": _shot,
    "flow 1024², 100 steps": lambda: physics.flow(random_grid(1024), viscosity=1, dx=1, duration=1, dt=0.01),
    "Ising 4096², 100 sweeps": lambda: physics.ising((4096, 4096), temperature=2.3, sweeps=100, seed=0),
    "6-mer counts, 10 Mb": lambda: bio.kmer_counts(motifs.genome(), 6),
    "21-mer counts, 10 Mb": lambda: bio.kmer_counts(motifs.genome(), 21),
    "Smith-Waterman, 20 G cells": lambda: bio.scores(["MKVL" * 256] * 4, ["HEAG" * 150] * 8192),
    "logarithm, 1M complex128": lambda: ta.jit(tnp.log)(_ones(1 << 20, "complex128")),
}


def cases() -> Iterator[Figure]:
    for name, call in CALLS.items():
        yield tpu_estimate(name, explainable(functools.partial(call)))
