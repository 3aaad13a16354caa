"""Order statistics of many stretches of rows at once, by a wavelet matrix that is built a level at a time.

The keys are int32 and not negative. `bounds` are the starts and stops, in turn, of each query's stretches.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.kernels.totals import top_bit, totals_before

State = tuple[Array, Array, list[Array], Array, Array]


def nth_least(keys: Array, rank: Array, *bounds: Array) -> Array:
    """The key that has `rank` others before it in ascending order."""
    return _descend(keys, rank, bounds, is_rank=True)


def count_less(keys: Array, key: Array, *bounds: Array) -> Array:
    return _descend(keys, key, bounds, is_rank=False)


def _descend(keys: Array, wanted: Array, bounds: Sequence[Array], *, is_rank: bool) -> Array:
    """Each level moves the keys without its bit to the front, and each query follows one of the halves."""
    rows = core.iota(len(keys))

    def level(state: State) -> State:
        bit, keys, bounds, found, below = state
        is_low = (keys & bit) == 0
        lows = totals_before(is_low.astype(np.int32))
        ends = [core.gather(lows, bound) for bound in bounds]
        count = sum(stop - start for start, stop in zip(ends[::2], ends[1::2], strict=True))
        is_high = wanted - below >= count if is_rank else (wanted & bit) != 0
        return (
            bit >> 1,
            core.scatter(keys, core.where(is_low, lows[:-1], lows[-1] + rows - lows[:-1]), keys, "set"),
            [core.where(is_high, lows[-1] + one - end, end) for one, end in zip(bounds, ends, strict=True)],
            core.where(is_high, found | bit, found),
            core.where(is_high, below + count, below),
        )

    most = core.max(keys) if is_rank else core.maximum(core.max(keys), core.max(wanted))
    zeros = core.zeros(bounds[0].shape, np.int32)
    first = top_bit(most), keys, list(bounds), zeros, zeros
    return core.while_loop(lambda state: state[0] > 0, level, first)[3 if is_rank else 4]
