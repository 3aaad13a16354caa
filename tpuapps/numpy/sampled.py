"""Derivatives, integrals and interpolation of functions that are known by samples."""

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.primitives.conversion import as_operand
from tpuapps.core.primitives.shapes import Axes, axis_tuple
from tpuapps.numpy.requirements import require
from tpuapps.numpy.searching import searchsorted
from tpuapps.numpy.statistics import diff, divided
from tpuapps.numpy.support import placed


def _as_floats(x: Any) -> Array:
    x = core.asarray(x)
    return core.astype(x, core.result_type(x.dtype, 1.0))


def _derivative(f: Array, spacing: Any, edge_order: int) -> Array:
    """Along the last axis, from the parabola through each point and its neighbours."""
    length = f.shape[-1]
    if length <= edge_order:
        raise ValueError(f"gradient needs {edge_order + 1} elements along an axis, but got {length}.")
    rises = diff(f)
    if np.ndim(spacing) == 0:
        slopes = rises / spacing
        inner = (f[..., 2:] - f[..., :-2]) / (2.0 * spacing)
    elif np.shape(spacing) == (length,):
        steps = diff(_as_floats(spacing))
        slopes = rises / steps
        inner = (steps[1:] * slopes[..., :-1] + steps[:-1] * slopes[..., 1:]) / (steps[:-1] + steps[1:])
    else:
        raise ValueError(f"gradient needs a spacing or {length} coordinates, not shape {np.shape(spacing)}.")
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:  # a parabola's slope between two points is the mean of its slopes at them
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    return core.astype(core.concat([first, inner, last], -1), f.dtype)


@placed
def gradient(f: Any, *varargs: Any, axis: Axes | None = None, edge_order: int = 1) -> Any:
    """The derivative along each axis by central differences, as `numpy.gradient`.

    `varargs` is one spacing for all axes, or for each axis a spacing or its coordinates.

    >>> print(gradient([1, 4, 9, 16], 0.5))
    [ 6.  8. 12. 14.]
    """
    f = _as_floats(f)
    axes = axis_tuple(axis, f.ndim)
    if edge_order not in (1, 2):
        raise ValueError(f"gradient: edge_order must be 1 or 2, not {edge_order!r}.")
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and np.ndim(spacings[0]) == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient got {len(spacings)} spacings for {len(axes)} axes.")
    derivatives = tuple(
        core.moveaxis(_derivative(core.moveaxis(f, index, -1), spacing, edge_order), -1, index)
        for index, spacing in zip(axes, spacings, strict=True)
    )
    return derivatives[0] if len(axes) == 1 else derivatives


@placed
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    """The integral along `axis` by the trapezoidal rule, over the points `x` or at the spacing `dx`.

    >>> print(trapezoid([1, 2, 3], x=[0, 1, 3]))
    6.5
    """
    y = core.asarray(y)
    if x is not None and np.ndim(x) == 1:
        dx = core.moveaxis(core.reshape(diff(x), (-1, *[1] * (y.ndim - 1))), 0, axis)
    elif x is not None:
        dx = diff(x, axis=axis)
    return core.sum(dx * (core.slice_axis(y, 1, None, axis) + core.slice_axis(y, None, -1, axis)) / 2.0, axis)


@placed
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Array:
    """The values at `x` of the straight lines through the points (`xp`, `fp`), where `xp` ascends.

    >>> print(interp([-1, 0.5, 3], [0, 1, 2], [10, 20, 0]))
    [10. 15.  0.]
    """
    x, xp, fp = core.asarray(x, np.float64), core.asarray(xp, np.float64), core.asarray(fp)
    fp = core.astype(fp, core.result_type(fp, np.float64))
    if xp.ndim != 1 or xp.shape != fp.shape or xp.size == 0:
        raise ValueError(f"interp: xp and fp must be vectors of one length, not {xp.shape} and {fp.shape}.")
    if period is not None:
        require(as_operand(period) != 0, ValueError("interp: period must not be zero."))
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = core.argsort(xp)
        xp, fp = core.gather(xp, order), core.gather(fp, order)
        xp, fp = core.concat([xp[-1:] - period, xp, xp[:1] + period]), core.concat([fp[-1:], fp, fp[:1]])
    after = searchsorted(xp, x, side="right")
    x0, x1, y0, y1 = (core.gather(values, index) for values in (xp, fp) for index in (after - 1, after))
    slope = divided(y1 - y0, x1 - x0)
    y = slope * (x - x0) + y0
    y = core.where(core.isnan(y), slope * (x - x1) + y1, y)  # beside an infinity, start from the other end
    is_level = (x == x0) | ((y0 == y1) & ~core.isnan(x))
    y = core.with_slope_of(core.where(is_level, y0, y), core.where(core.isfinite(y), y, y0))
    y = core.where(x < xp[0], fp[0] if left is None else left, y)
    return core.where(x > xp[-1], fp[-1] if right is None else right, y)
