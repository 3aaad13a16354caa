"""An operation's outside answer, and values that show a device's rounding."""

from collections.abc import Callable
from typing import Any

import numpy as np


class Known:
    """`answer(problem)` is what an operation must give, with floats in the width that it must reach.

    Each of `variants` turns the operation's example into a harder problem. Examples are small, and many hold
    round numbers that survive bf16, tf32 and 32 bits. A compiler may also keep tiny products off the
    matrix unit.
    """

    def __init__(self, answer: Callable[[Any], Any], *variants: Callable[[Any], Any]) -> None:
        self.answer = answer
        self.variants = variants


def noise(dtype: Any, *shape: int, seed: int = 0) -> np.ndarray:
    """Floats that fill their mantissa, or integers that leave 12 bits for sums."""
    random = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind == "f":
        return random.standard_normal(shape).astype(dtype)
    bound = np.iinfo(dtype).max >> 12
    return random.integers(-bound, bound, shape, dtype)


def widened(values: Any) -> np.ndarray:
    values = np.asarray(values)
    return values.astype({"f": np.float64, "c": np.complex128}.get(values.dtype.kind, np.int64))
