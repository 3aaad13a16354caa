"""Numbers as integers of the same order, which every device compares exactly."""

from __future__ import annotations

from typing import Any

import numpy as np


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
