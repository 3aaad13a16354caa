"""`pad`, with NumPy's modes that copy elements."""

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.errors import UnsupportedError
from tpuapps.numpy.support import placed

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _pairs(values: Any, ndim: int, name: str) -> np.ndarray:
    try:
        return np.broadcast_to(values, (ndim, 2))
    except ValueError:
        raise ValueError(
            f"pad: {name} must be one value, a (before, after) pair, or a pair for each of {ndim} axes; "
            f"got {values!r}"
        ) from None


def _margin(x: Array, sources: np.ndarray, axis: int) -> Array:
    """The elements at `sources`. Slices are preferred, since they fuse with what reads them."""
    first, steps = int(sources[0]), set(np.diff(sources).tolist())
    if steps <= {0}:
        return core.stretch(core.slice_axis(x, first, first + 1, axis), len(sources), axis)
    if steps in ({1}, {-1}):
        run = core.slice_axis(x, int(sources.min()), int(sources.max()) + 1, axis)
        return run if steps == {1} else core.flip(run, axis)
    return core.gather(x, sources, axis)


def _pad_axis(x: Array, before: int, after: int, axis: int, mode: Any) -> Array:
    # NumPy pads the positions, which also gives its errors and its rule for margins wider than the array.
    # Positions farther from both ends than the margins are wide cannot matter.
    length, reach = x.shape[axis], before + after + 2
    positions = np.r_[:reach, length - reach : length] if length > 2 * reach else np.arange(length)
    sources = np.pad(positions, (before, after), mode)
    head = [_margin(x, sources[:before], axis)] if before else []
    tail = [_margin(x, sources[-after:], axis)] if after else []
    return core.concat([*head, x, *tail], axis)


@placed
def pad(x: Any, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    """Add margins, as `numpy.pad`. `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".

    >>> print(pad([1, 2, 3], (2, 1), mode="reflect"))
    [3 2 1 2 3 2]
    """
    x = core.asarray(x)
    if mode not in _MODES:
        np.pad([0], 0, mode)  # type: ignore[call-overload]  # raises ValueError for a mode that NumPy lacks too
        raise UnsupportedError(f"pad has no mode {mode!r} on a device. Choose from {list(_MODES)}.")
    widths = _pairs(pad_width, x.ndim, "pad_width")
    if widths.size and widths.dtype.kind not in "iu":
        raise TypeError(f"pad: pad_width must hold integers, not {pad_width!r}")
    if (widths < 0).any():
        raise ValueError(f"pad: pad_width cannot be negative, but is {pad_width!r}")
    if mode != "constant":
        for axis, (before, after) in enumerate(widths.tolist()):
            x = _pad_axis(x, before, after, axis, mode)
        return x
    if np.ndim(constant_values) == 0:
        return core.pad_constant(x, widths.tolist(), constant_values)
    values = _pairs(constant_values, x.ndim, "constant_values")
    for axis, side in np.ndindex(x.ndim, 2):
        one_margin = np.zeros_like(widths)
        one_margin[axis, side] = widths[axis, side]
        x = core.pad_constant(x, one_margin.tolist(), values[axis, side])
    return x
