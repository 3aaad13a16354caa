"""Kernel parts that order rows, and running totals over rows in that order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.runtime import current_target


def as_bits(values: np.ndarray) -> tuple[np.ndarray, str]:
    """Numbers as signed integers of the same bits, and their kind for `order_key`.

    Integers are compared exactly on every device. Floats are not: a TPU's float64 is short of bits and
    range, and XLA flushes subnormals to zero.
    """
    if values.dtype == np.float16:
        values = values.astype(np.float32)
    return values.view(f"i{values.itemsize}"), values.dtype.kind


def order_key(bits: Any, kind: str) -> Any:
    """Integers that ascend with the numbers. Both zeros give 0, and every NaN the largest integer.

    Only operators are used, so that this serves on the host and in a kernel alike.
    """
    limits = np.iinfo(bits.dtype)
    if kind == "u":
        return bits ^ limits.min
    if kind != "f":
        return bits
    magnitude, sign = bits & limits.max, bits >> (limits.bits - 1)
    key = (magnitude ^ sign) - sign
    infinity = int(np.array(np.inf, f"f{limits.bits // 8}").view(bits.dtype))
    return key + (magnitude > infinity).astype(bits.dtype) * (limits.max - key)


def from_order_key(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The numbers behind some results of `order_key`."""
    lowest = np.iinfo(keys.dtype).min
    if dtype.kind == "u":
        keys = keys ^ lowest
    if dtype.kind == "f":
        keys = np.where(keys < 0, -keys | lowest, keys)
    return keys.astype(f"i{dtype.itemsize}").view(dtype)


def sort_codes(codes: Array) -> tuple[Array, Array]:
    """Sort integers stably. Gives them in order, and the row that each came from."""
    rows = core.iota(len(codes))
    if codes.dtype.itemsize > 4 or not current_target().has_native_64_bit:
        ordered, order = core.sort_together(codes, rows)
        return ordered, order
    # On a CPU, XLA sorts one array five times as fast as it sorts two together.
    packed = core.sort((codes.astype(np.int64) << 32) | rows.astype(np.int64))
    return (packed >> 32).astype(codes.dtype), (packed & 0x7FFFFFFF).astype(np.int32)


def starts_run(ordered: Array) -> Array:
    """Which elements differ from the one before."""
    return core.concat([core.ones((1,), bool), ordered[1:] != ordered[:-1]])


def ends_run(ordered: Array) -> Array:
    """Which elements differ from the one after."""
    return core.concat([ordered[1:] != ordered[:-1], core.ones((1,), bool)])


def scan_runs(ordered: Array, values: Array, merge: Callable[[Array, Array], Array]) -> Array:
    """The running `merge` of `values`, starting afresh wherever `ordered` changes.

    Each step doubles the reach. No value ever meets one of another run, so a NaN or a huge total stays
    in its own group, as it would not in a difference of global running totals.
    """
    size = len(values)
    rows = core.iota(size)
    rank = rows - core.accumulate(core.where(starts_run(ordered), rows, 0), "max")

    def widen(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        running, reach = state
        earlier = core.dynamic_slice(core.concat([running, running]), [size - reach], [size])
        return core.where(rank >= reach, merge(earlier, running), running), reach * 2

    return core.fori_loop(0, scan_steps(size), widen, (values, core.ones((), np.int32)))[0]


def scan_steps(rows: int) -> int:
    return max(rows - 1, 1).bit_length()
