"""Merging values into a total for each slot, and over the frames of a window."""

from __future__ import annotations

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.segments.adders import OneHotAdder, ScatterAdder
from tpuapps.ops.segments.fixed_point import float_sums

MERGES = {"add": core.add, "min": core.minimum, "max": core.maximum, "mul": core.multiply}


def identity(how: str, dtype: np.dtype) -> int:
    return (
        {"add": 0, "mul": 1}[how]
        if how in ("add", "mul")
        else getattr(np.iinfo(dtype), "min" if how == "max" else "max")
    )


def merge_into(totals: Array, slots: Array, values: Array, how: str, strategy: str) -> Array:
    """`totals` after merging each value into its slot, or into none for the slot −1.

    `how` is one of `MERGES`, or "add bits" for float64s that are held as their bits. `strategy` is "scatter",
    "matmul" for sums of integers or bits, or "reduce", which makes a masked pass for each slot.
    """
    values = core.broadcast_to(values, slots.shape)
    adder = OneHotAdder() if strategy == "matmul" else ScatterAdder()
    if how == "add bits":
        slots, values = core.concat([slots, core.iota(len(totals))]), core.concat([values, totals])
        return float_sums(values[None], slots[None], len(totals), adder, False)[0]
    if strategy == "matmul":
        return totals + adder.add_integers(values[None], slots[None], len(totals))[0].astype(totals.dtype)
    values = values.astype(totals.dtype)
    if strategy == "scatter":
        return core.scatter(totals, slots, values, how)
    own = core.where(slots == core.iota(len(totals))[:, None], values, identity(how, totals.dtype))
    if how in ("min", "max"):
        return MERGES[how](totals, getattr(core, how)(own, axis=1))
    return MERGES[how](totals, (core.sum if how == "add" else core.prod)(own, axis=1, dtype=totals.dtype))


def over_frames(values: Array, start: Array, stop: Array, how: str) -> Array:
    """Merge `values[start:stop]` for each row, from one block for each bit of its length.

    Differences of running totals would be quicker, but would cancel the digits of floats.
    """
    size, length = len(values), stop - start
    longest = core.max(length)

    def double(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reach, blocks, result = state  # blocks[row] merges the `reach` rows from `row` on
        block = core.gather(blocks, start + (length & (reach - 1)))
        result = core.where((length & reach) != 0, MERGES[how](result, block), result)
        return reach * 2, MERGES[how](blocks, core.gather(blocks, core.iota(size) + reach)), result

    nothing = core.full((size,), identity(how, values.dtype), values.dtype)
    return core.while_loop(
        lambda state: state[0] <= longest, double, (core.ones((), np.int32), values, nothing)
    )[2]
