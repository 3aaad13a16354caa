"""Elementwise functions, with NumPy's dtypes, broadcasting and special values."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, dtypes, views
from tpuapps.core.primitives.complex_parts import is_negative
from tpuapps.core.primitives.elementwise import into_range, larger_first, ufunc_operands
from tpuapps.numpy.complex_functions import also_complex
from tpuapps.numpy.support import placed


def _publish(function: Callable[..., Array], call: str, printed: str) -> Callable[..., Array]:
    """Name `function` after the `call` that serves as its example."""
    name = call.partition("(")[0]
    function.__name__ = function.__qualname__ = name
    source = "scipy.special" if name.startswith("erf") else "numpy"
    function.__doc__ = f"`{source}.{name}` of each element.\n\n>>> print({call})\n{printed}\n"
    return placed(function)


def _unary(compute: Callable[[Any], Array], call: str, printed: str) -> Callable[[Any], Array]:
    def function(x: Any, /) -> Array:
        return compute(x)

    return _publish(function, call, printed)


def _binary(compute: Callable[[Any, Any], Array], call: str, printed: str) -> Callable[[Any, Any], Array]:
    def function(x1: Any, x2: Any, /) -> Array:
        return compute(x1, x2)

    return _publish(function, call, printed)


def _like(ufunc: np.ufunc) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Give a formula its operands in the dtypes that `ufunc` would compute in."""

    def decorate(formula: Callable[..., Array]) -> Callable[..., Array]:
        @functools.wraps(formula)
        def compute(*values: Any) -> Array:
            return formula(*map(core.asarray, ufunc_operands(ufunc, *values)))

        return compute

    return decorate


_signbit = _like(np.signbit)(is_negative)


@_like(np.copysign)
def _copysign(x1: Array, x2: Array) -> Array:
    return core.where(_signbit(x1) == _signbit(x2), x1, -x1)


@_like(np.logaddexp)
def _logaddexp(x1: Array, x2: Array) -> Array:
    larger, smaller = larger_first(x1, x2)
    gap = core.where(core.isinf(x1) & (x1 == x2), 0, smaller - larger)  # equal infinities have no difference
    return larger + core.log1p(core.exp(gap))


@_like(np.log)
def _log(x: Array) -> Array:
    return log(x)


def _logarithm(x: Any, base: int) -> Array:
    natural = _log(x)
    if natural.dtype.kind == "c":
        return core.complex(core.real(natural) / math.log(base), core.imag(natural) / math.log(base))
    # Powers of the base must give whole numbers, or floor(log2(x)) would be off by one.
    quotient = natural / math.log(base)
    whole = core.rint(quotient)
    is_whole = core.power(base, whole) == core.astype(x, whole.dtype)
    return core.with_slope_of(core.where(is_whole, whole, quotient), quotient)


def _trunc(x: Any) -> Array:
    x = core.asarray(x)
    return x if dtypes.kind(x.dtype) in "biu" else core.where(x < 0, core.ceil(x), core.floor(x))


@_like(np.reciprocal)
def _reciprocal(x: Array) -> Array:
    return core.where(core.abs(x) == 1, x, 0) if x.dtype.kind in "iu" else 1 / x


@_like(np.square)
def _square(x: Array) -> Array:
    return x * x


@_like(np.positive)
def _positive(x: Array) -> Array:
    return x


def _component(name: str) -> Callable[[Any], Array]:
    return lambda x: views.component(x if isinstance(x, Array) else core.asarray(x), name)


def _logical_xor(x1: Any, x2: Any) -> Array:
    return core.astype(x1, bool) ^ core.astype(x2, bool)


abs = _unary(core.abs, "abs([-1, 2])", "[1 2]")
acos = _unary(also_complex(core.acos, "arccos"), "acos([1.0])", "[0.]")
acosh = _unary(also_complex(core.acosh, "arccosh"), "acosh([1.0])", "[0.]")
asin = _unary(also_complex(core.asin, "arcsin"), "asin([1.0])", "[1.57079633]")
asinh = _unary(also_complex(core.asinh, "arcsinh"), "asinh([1.0])", "[0.88137359]")
atan = _unary(also_complex(core.atan, "arctan"), "atan([1.0])", "[0.78539816]")
atanh = _unary(also_complex(core.atanh, "arctanh"), "atanh([0.5])", "[0.54930614]")
bitwise_invert = _unary(core.invert, "bitwise_invert([0, 5])", "[-1 -6]")
ceil = _unary(core.ceil, "ceil([1.2])", "[2.]")
conj = _unary(core.conj, "conj([1 + 2j])", "[1.-2.j]")
cos = _unary(also_complex(core.cos, "cos"), "cos([0.0])", "[1.]")
cosh = _unary(also_complex(core.cosh, "cosh"), "cosh([1.0])", "[1.54308063]")
erf = _unary(core.erf, "erf([1.0])", "[0.84270079]")
erfc = _unary(core.erfc, "erfc([1.0])", "[0.15729921]")
exp = _unary(also_complex(core.exp, "exp"), "exp([1.0])", "[2.71828183]")
expm1 = _unary(also_complex(core.expm1, "expm1"), "expm1([1e-20])", "[1.e-20]")
floor = _unary(core.floor, "floor([-1.2])", "[-2.]")
imag = _unary(_component("imag"), "imag([1 + 2j])", "[2.]")
isfinite = _unary(core.isfinite, "isfinite([1, np.inf])", "[ True False]")
isinf = _unary(core.isinf, "isinf([1, np.inf])", "[False  True]")
isnan = _unary(core.isnan, "isnan([1, np.nan])", "[False  True]")
log = _unary(also_complex(core.log, "log"), "log([1.0])", "[0.]")
log10 = _unary(lambda x: _logarithm(x, 10), "log10([1000.0])", "[3.]")
log1p = _unary(also_complex(core.log1p, "log1p"), "log1p([1e-20])", "[1.e-20]")
log2 = _unary(lambda x: _logarithm(x, 2), "log2([8.0])", "[3.]")
logical_not = _unary(core.logical_not, "logical_not([0, 2])", "[ True False]")
negative = _unary(core.negative, "negative([1, -2])", "[-1  2]")
positive = _unary(_positive, "positive([1, -2])", "[ 1 -2]")
real = _unary(_component("real"), "real([1 + 2j])", "[1.]")
reciprocal = _unary(_reciprocal, "reciprocal([4.0])", "[0.25]")
rint = _unary(_like(np.rint)(core.rint), "rint([0.5, 1.5])", "[0. 2.]")
sign = _unary(also_complex(core.sign, "sign"), "sign([-3, 0, 3])", "[-1  0  1]")
signbit = _unary(_signbit, "signbit([-0.0, 0.0])", "[ True False]")
sin = _unary(also_complex(core.sin, "sin"), "sin([1.0])", "[0.84147098]")
sinh = _unary(also_complex(core.sinh, "sinh"), "sinh([1.0])", "[1.17520119]")
sqrt = _unary(also_complex(core.sqrt, "sqrt"), "sqrt([4.0])", "[2.]")
square = _unary(_square, "square([3])", "[9]")
tan = _unary(also_complex(core.tan, "tan"), "tan([1.0])", "[1.55740772]")
tanh = _unary(also_complex(core.tanh, "tanh"), "tanh([1.0])", "[0.76159416]")
trunc = _unary(_trunc, "trunc([-1.7, 1.7])", "[-1.  1.]")

add = _binary(core.add, "add([1, 2], 10)", "[11 12]")
atan2 = _binary(core.atan2, "atan2([1.0], -1.0)", "[2.35619449]")
bitwise_and = _binary(core.bitwise_and, "bitwise_and([6], 3)", "[2]")
bitwise_left_shift = _binary(core.left_shift, "bitwise_left_shift([1], 3)", "[8]")
bitwise_or = _binary(core.bitwise_or, "bitwise_or([6], 3)", "[7]")
bitwise_right_shift = _binary(core.right_shift, "bitwise_right_shift([-8], 2)", "[-2]")
bitwise_xor = _binary(core.bitwise_xor, "bitwise_xor([6], 3)", "[5]")
copysign = _binary(_copysign, "copysign([2.0], -0.0)", "[-2.]")
divide = _binary(core.divide, "divide([1], 4)", "[0.25]")
equal = _binary(core.equal, "equal([1, 2], 2)", "[False  True]")
floor_divide = _binary(core.floor_divide, "floor_divide([-7], 2)", "[-4]")
greater = _binary(core.greater, "greater([1, 2], 1)", "[False  True]")
greater_equal = _binary(core.greater_equal, "greater_equal([1, 2], 2)", "[False  True]")
hypot = _binary(core.hypot, "hypot([3.0], 4.0)", "[5.]")
less = _binary(core.less, "less([1, 2], 2)", "[ True False]")
less_equal = _binary(core.less_equal, "less_equal([1, 2], 1)", "[ True False]")
logaddexp = _binary(_logaddexp, "logaddexp([1000.0], 1000.0)", "[1000.69314718]")
logical_and = _binary(core.logical_and, "logical_and([0, 2], True)", "[False  True]")
logical_or = _binary(core.logical_or, "logical_or([0, 2], False)", "[False  True]")
logical_xor = _binary(_logical_xor, "logical_xor([0, 2], True)", "[ True False]")
maximum = _binary(core.maximum, "maximum([1, np.nan], 2)", "[ 2. nan]")
minimum = _binary(core.minimum, "minimum([1, np.nan], 2)", "[ 1. nan]")
multiply = _binary(core.multiply, "multiply([1, 2], 3)", "[3 6]")
nextafter = _binary(core.nextafter, "nextafter([2.0**53], np.inf) - 2.0**53", "[2.]")
not_equal = _binary(core.not_equal, "not_equal([1, 2], 2)", "[ True False]")
pow = _binary(core.power, "pow([2, 3], 3)", "[ 8 27]")
remainder = _binary(core.remainder, "remainder([-7], 2)", "[1]")
subtract = _binary(core.subtract, "subtract([1, 2], 1)", "[0 1]")


@placed
def round(x: Any, /, decimals: int = 0) -> Array:
    """Round to so many decimals, with halves going to the even neighbour.

    >>> print(round([0.5, 1.5, 2.5]))
    [0. 2. 2.]
    """
    x = core.asarray(x)
    if decimals == 0 or (decimals > 0 and x.dtype.kind in "biu"):
        return core.rint(x)
    if x.dtype.kind == "c":
        return core.complex(round(core.real(x), decimals), round(core.imag(x), decimals))
    scale = 10.0 ** math.fabs(decimals)
    values = core.astype(x, core.result_type(x, 1.0))
    rounded = core.rint(values * scale) / scale if decimals > 0 else core.rint(values / scale) * scale
    return core.astype(rounded, x.dtype)


@placed
def clip(x: Any, /, min: Any = None, max: Any = None) -> Array:
    """`x` limited to the range from `min` to `max`. Either may be None.

    >>> print(clip([1, 5, 9], 2, 6))
    [2 5 6]
    """
    x = core.asarray(x)
    if x.dtype.kind in "iu":  # a bound that no element can pass need not fit the dtype
        limits = np.iinfo(x.dtype)
        min = None if type(min) is int and min <= limits.min else min
        max = None if type(max) is int and max >= limits.max else max
    return core.clip(x, into_range(min, x), into_range(max, x))


@placed
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    """Where |a − b| ≤ atol + rtol·|b|.

    >>> print(isclose([1.0, 1.1], 1.000001))
    [ True False]
    """
    dtype = core.result_type(a, b, 1.0)
    a, b = core.asarray(a, dtype), core.asarray(b, dtype)
    close = ((core.abs(a - b) <= atol + rtol * core.abs(b)) & core.isfinite(b)) | (a == b)
    return close | (core.isnan(a) & core.isnan(b)) if equal_nan else close


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `isclose` holds everywhere.

    >>> print(allclose([1.0, 2.0], [1.0, 2.000001]))
    True
    """
    return core.all(isclose(a, b, rtol, atol, equal_nan))
