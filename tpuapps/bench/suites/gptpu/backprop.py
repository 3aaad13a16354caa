"""One training step of a three-layer network. Weights are scaled by 1/n, or the sigmoids would saturate."""

import functools
from collections.abc import Iterator
from typing import Any

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps import ops
from tpuapps.bench.workloads import Inputs, Sizes, Workload, quantised, written_once

SIZES = Sizes(64, 2048, 8192, lambda n: 100 * n**2)
TARGET, RATE = 0.1, 0.3


def weight_changes(xp: Any, x: Any, first: Any, second: Any, product: Any = None) -> tuple[Any, Any]:
    product = product or xp.matmul

    def layer(values: Any, weights: Any) -> tuple[Any, Any]:
        biased = xp.concat([xp.ones(1, dtype=values.dtype), values])
        return biased, 1 / (1 + xp.exp(-product(biased, weights)))

    given, hidden = layer(x, first)
    passed_on, output = layer(hidden, second)
    output_error = output * (1 - output) * (TARGET - output)
    hidden_error = hidden * (1 - hidden) * product(second[1:], output_error)
    return RATE * xp.outer(given, hidden_error), RATE * xp.outer(passed_on, output_error)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    arguments = inputs.uniform(0, 1, n), *inputs.uniform(0, 1 / n, 2, n + 1, n)
    int8 = ta.jit(functools.partial(weight_changes, tnp, product=quantised(ops.matmul)))
    yield Workload(f"Backprop, {n} units", arguments, *written_once(weight_changes), int8, 5 * n**2)
