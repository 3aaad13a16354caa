"""Sliding position weights along a one-hot sequence, as one convolution."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array

_MATRIX_UNIT_SIDE = 128


def one_hot(codes: Array, count: int, dtype: Any) -> Array:
    """A new last axis of `count` channels. Codes from `count` on light none."""
    return core.astype(core.astype(codes, np.int32)[..., None] == core.iota(count), dtype)


def slide(text: Array, weights: Array) -> Array:
    """`out[p, f]` is the sum over k of `weights[k, text[p + k], f]`, in float32.

    An alphabet alone would fill few of the matrix unit's rows, so several letters share each tap.
    """
    width, channels, filters = weights.shape
    fold = max(
        part for part in range(1, width + 1) if width % part == 0 and part * channels <= _MATRIX_UNIT_SIDE
    )
    taps = width // fold
    size = len(text) - width + taps
    letters = core.stack([text[part * taps : part * taps + size] for part in range(fold)], axis=1)
    hot = core.reshape(one_hot(letters, channels, weights.dtype), (1, size, fold * channels))
    folded = core.swapaxes(core.reshape(weights, (fold, taps, channels, filters)), 0, 1)
    return core.conv(hot, core.reshape(folded, (taps, fold * channels, filters)), dtype=np.float32)[0]
