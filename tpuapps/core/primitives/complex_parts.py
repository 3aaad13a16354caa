"""Complex functions built from real ones. The TPU compiler aborts on its own in complex128.

Each takes the real and imaginary parts, x and y, and gives those of the result. The inverse functions are
written in square roots, as Kahan does, so that the sign of a zero picks the side of a branch cut.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core.array import Array
from tpuapps.core.dispatch import ambient

Parts = tuple[Array, Array]
# Beyond this, tanh rounds to 1.
_TANH_SATURATION = 20


def is_negative(x: Array) -> Array:
    """The sign bit, which a zero has too."""
    return core.bitcast(x, f"int{8 * x.itemsize}") < 0


def _with_sign(size: Array, signed: Array) -> Array:
    return core.where(is_negative(signed), -size, size)


def _scaled(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """The larger magnitude of the two parts, and both parts over it, so that squares cannot overflow."""
    scale = core.maximum(abs(x), abs(y))
    scale = core.where((scale == 0) | core.isinf(scale), 1, scale)
    return scale, x / scale, y / scale


def magnitude(x: Array, y: Array) -> Array:
    scale, a, b = _scaled(x, y)
    return scale * core.sqrt(a * a + b * b)


def quotient(numerator: Array, x: Array, y: Array) -> Array:
    scale, a, b = _scaled(x, y)
    product, size = numerator * core.complex(a, -b), scale * (a * a + b * b)
    return core.complex(core.real(product) / size, core.imag(product) / size)


def power_at_zeros(general: Array, base: Any, exponent: Any) -> Array:
    """The `general` power, which comes from a logarithm, with NumPy's answers where an operand is zero."""
    zero = np.zeros((), general.dtype)
    of_zero = core.where(exponent.real > 0, zero, complex(np.nan, np.nan))
    general = core.where(base == 0, of_zero, general)
    result = core.where(exponent == 0, 1, general)
    if not core.is_differentiating():
        return result
    near_zero = core.where(exponent == 1, base, core.where(exponent == 2, core.multiply(base, base), 0))
    return core.with_slope_of(result, core.where(base == 0, near_zero, general))


def _sign(x: Array, y: Array) -> Parts:
    _, a, b = _scaled(x, y)
    size = core.where((x == 0) & (y == 0), 1, core.sqrt(a * a + b * b))
    return a / size, b / size


def _sqrt(x: Array, y: Array) -> Parts:
    larger = core.sqrt(0.5 * abs(x) + 0.5 * magnitude(x, y))
    smaller = core.where(larger == 0, 0, 0.5 * abs(y) / larger)
    return core.where(x < 0, smaller, larger), _with_sign(core.where(x < 0, larger, smaller), y)


def _log_of_magnitude(x: Array, y: Array, excess: Array) -> Array:
    """`excess` is x² + y² − 1, without the cancellation."""
    return core.where(abs(excess) < 0.5, 0.5 * core.log1p(excess), core.log(magnitude(x, y)))


def _log(x: Array, y: Array) -> Parts:
    larger, smaller = core.maximum(abs(x), abs(y)), core.minimum(abs(x), abs(y))
    return _log_of_magnitude(x, y, (larger - 1) * (larger + 1) + smaller * smaller), core.atan2(y, x)


def _log1p(x: Array, y: Array) -> Parts:
    return _log_of_magnitude(1 + x, y, x * (2 + x) + y * y), core.atan2(y, 1 + x)


def _times_sine(size: Array, y: Array) -> Array:
    """On the real axis this is zero, even where `size` has overflowed."""
    return core.where(y == 0, core.sign(size), size) * core.sin(y)


def _exp(x: Array, y: Array) -> Parts:
    return core.exp(x) * core.cos(y), _times_sine(core.exp(x), y)


def _expm1(x: Array, y: Array) -> Parts:
    return core.expm1(x) * core.cos(y) - 2 * core.sin(0.5 * y) ** 2, _times_sine(core.exp(x), y)


def _sinh(x: Array, y: Array) -> Parts:
    return core.sinh(x) * core.cos(y), _times_sine(core.cosh(x), y)


def _cosh(x: Array, y: Array) -> Parts:
    return core.cosh(x) * core.cos(y), _times_sine(core.sinh(x), y)


def _tanh(x: Array, y: Array) -> Parts:
    sinh, cos = core.sinh(x), core.cos(y)
    size = sinh * sinh + cos * cos
    real = core.where(abs(x) > _TANH_SATURATION, core.sign(x), sinh * core.cosh(x) / size)
    return real, core.sin(y) * cos / size


def _asin(x: Array, y: Array) -> Parts:
    (a, b), (c, d) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return core.atan2(x, a * c - b * d), core.asinh(a * d - b * c)


def _acos(x: Array, y: Array) -> Parts:
    (a, b), (c, d) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return 2 * core.atan2(a, c), core.asinh(b * c - a * d)


def _acosh(x: Array, y: Array) -> Parts:
    real, imag = _acos(x, y)
    return abs(imag), _with_sign(real, y)


def _atanh(x: Array, y: Array) -> Parts:
    gap = magnitude(1 - abs(x), y)  # from the nearer pole; its square may underflow
    size = core.where(gap < 1e-17, -0.5 * core.log(0.5 * gap), 0.25 * core.log1p(abs(x) / gap / gap * 4))
    return _with_sign(size, x), 0.5 * core.atan2(2 * y, (1 - x) * (1 + x) - y * y)


def _turned(function: Callable[[Array, Array], Parts]) -> Callable[[Array, Array], Parts]:
    """−i·f(iz), which turns a hyperbolic function into its circular twin, and back."""

    def twin(x: Array, y: Array) -> Parts:
        real, imag = function(-y, x)
        return imag, -real

    return twin


# By the names of the primitives that they replace.
FUNCTIONS: dict[str, Callable[[Array, Array], Parts]] = {
    **{"sign": _sign, "sqrt": _sqrt, "log": _log, "log1p": _log1p},
    **{"exp": _exp, "expm1": _expm1, "sinh": _sinh, "cosh": _cosh, "tanh": _tanh},
    **{"sin": _turned(_sinh), "cos": lambda x, y: _cosh(-y, x), "tan": _turned(_tanh)},
    **{"arcsin": _asin, "arccos": _acos, "arctan": _turned(_atanh)},
    **{"arcsinh": _turned(_asin), "arccosh": _acosh, "arctanh": _atanh},
}


def _of(name: str, z: Array) -> Array:
    """Looked up late, since the module that has these functions imports this one."""
    return getattr(core, name)(z)


# The derivative at z, where the value is w. In terms of w, it is on the same side of a branch cut.
_SLOPES: dict[str, Callable[[Array, Array], Array]] = {
    **{"sqrt": lambda z, w: 0.5 / w, "log": lambda z, w: 1 / z, "log1p": lambda z, w: 1 / (1 + z)},
    **{"exp": lambda z, w: w, "expm1": lambda z, w: _of("exp", z)},
    **{"sin": lambda z, w: _of("cos", z), "cos": lambda z, w: -_of("sin", z), "tan": lambda z, w: 1 + w * w},
    **{
        "sinh": lambda z, w: _of("cosh", z),
        "cosh": lambda z, w: _of("sinh", z),
        "tanh": lambda z, w: 1 - w * w,
    },
    **{"arcsin": lambda z, w: 1 / _of("cos", w), "arccos": lambda z, w: -1 / _of("sin", w)},
    **{"arcsinh": lambda z, w: 1 / _of("cosh", w), "arccosh": lambda z, w: 1 / _of("sinh", w)},
    **{"arctan": lambda z, w: 1 / (1 + z * z), "arctanh": lambda z, w: 1 / (1 - z * z)},
}


def with_derivative(name: str, compute: Callable[[Array], Array], z: Array) -> Array:
    """`compute(z)`, the function of this name. Its formula loses the slope on the axes."""
    if name not in _SLOPES or not core.is_differentiating():
        return compute(z)

    def backward(residuals: Any, seed: Array, _: Any) -> tuple[Array]:
        (argument,), value = residuals
        product = seed * _SLOPES[name](argument, value)
        return (core.where((seed == 0) & core.isnan(product), 0, product),)

    return ambient.custom_vjp(compute, backward)(z)
