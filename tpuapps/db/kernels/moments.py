"""Sums of powers of the distances from a mean, which stay accurate however far the mean is from zero."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.kernels.totals import merged_stretches

Powers = tuple[int, ...]  # one for each column


def up_to(powers: Powers) -> list[Powers]:
    """All that are nowhere higher, from the zeros on."""
    return list(itertools.product(*(range(power + 1) for power in powers)))


def shifted(sums: Mapping[Powers, Any], shifts: Sequence[Any], powers: Powers) -> Any:
    """Σ Π (d + shift)^power, from the sums of the lower powers of d. Those that are not given are 0."""
    total = None
    for lower in filter(sums.__contains__, up_to(powers)):
        term = sums[lower] * float(math.prod(map(math.comb, powers, lower)))
        for shift, power, own in zip(shifts, powers, lower, strict=True):
            for _ in range(power - own):
                term = term * shift
        total = term if total is None else total + term
    return total


def over_frames(valid: Array, *rest: Any) -> Array:
    """A central moment of some columns, over the valid rows between each start and stop that follow them.

    Blocks merge by Pébay's formulas. A block's mean is one of its values plus a small offset.
    """
    *arrays, powers = rest
    width, higher = len(powers), [one for one in up_to(powers) if sum(one) > 1]
    columns, bounds = [core.where(valid, one, 0.0) for one in arrays[:width]], arrays[width:]

    def merge(one: Sequence[Array], other: Sequence[Array]) -> list[Array]:
        count, has_first = one[0] + other[0], one[0] > 0
        shares = [side[0] / core.maximum(count, 1.0) for side in (one, other)]
        means, gaps = [], []
        for at in range(1, 1 + 2 * width, 2):
            gap = (other[at] - one[at]) + (other[at + 1] - one[at + 1])
            gaps.append(core.where(has_first & (other[0] > 0), gap, 0.0))
            means.append(core.where(has_first, one[at], other[at]))
            means.append(core.where(has_first, one[at + 1] + gaps[-1] * shares[1], other[at + 1]))
        sides = [
            ({(0,) * width: side[0], **dict(zip(higher, side[1 + 2 * width :], strict=True))}, shifts)
            for side, shifts in (
                (one, [-x * shares[1] for x in gaps]),
                (other, [x * shares[0] for x in gaps]),
            )
        ]
        return [count, *means, *(shifted(*sides[0], own) + shifted(*sides[1], own) for own in higher)]

    zeros = core.zeros(valid.shape, np.float64)
    alone = core.where(core.all(core.isfinite(core.stack(columns)), axis=0), zeros, np.nan)
    states = [valid.astype(np.float64), *(x for one in columns for x in (one, zeros)), *[alone] * len(higher)]
    results = [zeros] * len(states)
    for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
        results = merged_stretches(merge, states, start, stop, results)
    return results[-1]
