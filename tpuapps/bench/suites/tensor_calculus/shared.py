"""The fields that the operations work on."""

import functools
from typing import Any

import numpy as np

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload

SIZES = Sizes(512, 1 << 18, 1 << 24, lambda n: 600 * n)


def field(inputs: Inputs, n: int) -> np.ndarray:
    """Tensors near three times the identity, so that all are well conditioned."""
    return inputs.uniform(-1, 1, n, 3, 3) + 3 * np.eye(3, dtype=np.float32)


def batched(name: str, function: Any, *fields: np.ndarray) -> Workload:
    """A `function(xp, ...)` of single tensors, mapped over fields, beside the same function run by NumPy."""
    ours = functools.partial(ta.map_batches, functools.partial(function, tnp))
    return Workload(
        f"{name}, {len(fields[0]):,}", fields, ours, Baseline("NumPy", functools.partial(function, np))
    )
