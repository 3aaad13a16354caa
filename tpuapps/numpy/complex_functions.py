"""Complex functions with NumPy's branch cuts, range and limits, which the frameworks' own do not keep."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.dispatch import device_for
from tpuapps.core.primitives.complex_parts import FUNCTIONS, is_negative, with_derivative
from tpuapps.numpy.support import emulates_64_bit, run_fused

# Examples of each class of part. The finite ones lie on both sides of 1, and in each quadrant as angles.
_SIZES = ((0.0,), (0.5, 2.0, 4.0, 5.5), (math.inf,), (math.nan,))
_REALS = (*_SIZES, *(tuple(-size for size in sizes) for sizes in _SIZES))


@functools.cache
def _limits(name: str, part: str) -> dict[str, int]:
    """Each value that NumPy gives throughout a class of special input, with a bit for each such class."""
    classes: dict[str, int] = defaultdict(int)
    for bit, (reals, imaginaries) in enumerate(itertools.product(_REALS, _SIZES)):
        points = np.array([complex(x, y) for x in reals for y in imaginaries])
        with np.errstate(all="ignore"):
            # NumPy's own expm1 has NaN where there is a limit.
            results = np.exp(points) - 1 if name == "expm1" else getattr(np, name)(points)
        values = set(map(float.hex, getattr(results, part)))
        if len(values) == 1 and not (np.isfinite(points).all() and points.any()):
            classes[values.pop()] |= 1 << bit
    return classes


def _size_class(x: Array) -> Array:
    classes = core.where(core.isinf(x), np.uint32(2), core.astype(x != 0, np.uint32))
    return core.where(core.isnan(x), np.uint32(3), classes)


def _complex_function(z: Array, *, name: str) -> Array:
    """Each function has f(z̄) = conj f(z), so only the upper half plane is computed."""
    x, y = core.real(z), abs(core.imag(z))
    bit = np.uint32(1) << (16 * core.astype(is_negative(x), np.uint32) + 4 * _size_class(x) + _size_class(y))
    parts = dict(zip(("real", "imag"), FUNCTIONS[name](x, y), strict=True))
    for part in parts:
        for value, classes in _limits(name, part).items():
            parts[part] = core.where(bit & np.uint32(classes), float.fromhex(value), parts[part])
    return core.complex(parts["real"], core.where(is_negative(core.imag(z)), -parts["imag"], parts["imag"]))


def also_complex(compute: Callable[[Any], Array], name: str) -> Callable[[Any], Array]:
    """`compute`, which is the ufunc of that name, with complex input taken over."""

    def function(x: Any) -> Array:
        if core.result_type(x).kind != "c" or (device_for(x).backend == "numpy" and not emulates_64_bit()):
            return compute(x)
        return with_derivative(
            name, functools.partial(run_fused, _complex_function, name=name), core.asarray(x)
        )

    return function
