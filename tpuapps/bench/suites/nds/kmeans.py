"""The assignment step of k-means: each row's nearest of 16 centres."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps.bench.suites.nds.shared import from_disk
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(128, 2048, 65536, lambda n: 32 * n**2)


def nearest(xp: Any, rows: Any, centres: Any) -> Any:
    return xp.argmin(xp.sum(centres**2, axis=1) - 2 * rows @ centres.T, axis=1)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    centres = inputs.uniform(0, 10, 16, n)
    points = centres[inputs.random.integers(0, 16, n)] + inputs.uniform(-1, 1, n, n)
    assign = functools.partial(nearest, tnp)
    yield from_disk(
        f"k-means, {n}²",
        inputs,
        points,
        lambda rows: ta.map_batches(assign, rows, shared=(centres,)),
        lambda rows: nearest(np, rows, centres),
        16 * n**2,
    )
