"""Sliding position weights along a one-hot sequence, as one convolution."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.bio.constants import BLOCK
from tpuapps.core import Array

_MATRIX_UNIT_SIDE = 128
_MOST_FOLDED = 8


def one_hot(codes: Array, count: int, dtype: Any) -> Array:
    """A new last axis of `count` channels. Codes from `count` on light none."""
    return core.astype(core.astype(codes, np.int32)[..., None] == core.iota(count), dtype)


def slide(text: Array, weights: Array) -> Array:
    """For each position p and filter f, the sum over k of the whole `weights[k, text[p + k], f]`, in float32.

    The result is (blocks, `BLOCK`, filters), and may run past the last whole window. Blocks are the
    convolution's batch. An alphabet alone would fill few of the matrix unit's rows, so letters share each
    tap.
    """
    width, channels, filters = weights.shape
    blocks, reach = -(-(len(text) - width + 1) // BLOCK), 1 - (1 - width) // BLOCK
    padded = core.pad_constant(core.astype(text, np.int32), [(0, (blocks + reach - 1) * BLOCK - len(text))])
    rows = core.reshape(padded, (-1, BLOCK))
    stretches = core.concat([rows[later : later + blocks] for later in range(reach)], axis=1)

    fold = max(
        part
        for part in range(1, _MOST_FOLDED + 1)
        if width % part == 0 and part * channels <= _MATRIX_UNIT_SIDE
    )
    taps = width // fold
    part, symbol = core.iota(fold * channels) // channels, core.iota(fold * channels) % channels
    letters = stretches[:, : BLOCK + taps - 1, None]
    for index in range(1, fold):
        letters = core.where(
            part == index, stretches[:, index * taps :][:, : BLOCK + taps - 1, None], letters
        )
    folded = core.swapaxes(core.reshape(weights, (fold, taps, channels, filters)), 0, 1)
    hot = core.astype(letters == symbol, weights.dtype)
    # A device may convolve by FFT or by Winograd's method, which leave whole numbers slightly off.
    return core.rint(core.conv(hot, core.reshape(folded, (taps, fold * channels, filters)), dtype=np.float32))
