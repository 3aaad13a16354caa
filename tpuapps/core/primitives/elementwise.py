"""Elementwise functions. NumPy's own ufuncs settle the dtypes, and raise the errors for wrong ones."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import checks, dtypes
from tpuapps.core.array import Array
from tpuapps.core.dispatch import ambient, bind, builds_xla_program, device_for, to_device
from tpuapps.core.errors import UnsupportedError
from tpuapps.core.primitives import complex_parts
from tpuapps.core.primitives.conversion import (
    Operand,
    as_operand,
    asarray,
    astype,
    bitcast,
    full_like,
    is_weak,
    promote,
    promotion_type,
    result_type,
    with_weakness,
)
from tpuapps.core.primitives.error_function import erf_by_polynomials

_LARGEST_UNROLLED_POWER = 16


def check_broadcast(*operands: Operand) -> None:
    shapes = {operand.shape for operand in operands} - {()}
    if len(shapes) > 1:
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            listed = " ".join(str(operand.shape) for operand in operands)
            raise ValueError(f"operands could not be broadcast together with shapes {listed}") from None


def require_order(name: str, dtype: np.dtype) -> None:
    if dtype.kind == "c":
        raise TypeError(f"{name} needs real numbers, not {dtype}. Compare their abs or real part.")


def _loop_dtypes(ufunc: np.ufunc, values: tuple[Any, ...]) -> tuple[np.dtype, ...]:
    """The dtypes to which NumPy would convert the operands of this ufunc."""
    kinds = tuple(map(promotion_type, values))
    if not any(isinstance(kind, np.dtype) for kind in kinds):
        kinds = (result_type(*values),) * len(values)
    return _resolve(ufunc, *kinds)


# `typed`, because the dtype float64 equals the Python type float, and promotes differently.
@functools.lru_cache(maxsize=4096, typed=True)
def _resolve(ufunc: np.ufunc, *kinds: Any) -> tuple[np.dtype, ...]:
    common = result_type(*(kind if isinstance(kind, np.dtype) else kind(0) for kind in kinds))
    if dtypes.is_bfloat16(common):
        return (common,) * len(kinds)
    try:
        return ufunc.resolve_dtypes((*kinds, None))[:-1]
    except TypeError:
        names = " and ".join(kind.name if isinstance(kind, np.dtype) else kind.__name__ for kind in kinds)
        raise TypeError(f"{ufunc.__name__} is not defined for {names}. Convert with astype.") from None


def ufunc_operands(ufunc: np.ufunc, *values: Any) -> list[Operand]:
    """`values` in the dtypes that this ufunc computes in, once it is sure that their shapes broadcast."""
    loop = _loop_dtypes(ufunc, values)
    operands = [as_operand(value, dtype) for value, dtype in zip(values, loop, strict=True)]
    check_broadcast(*operands)
    return operands


def _keeping_weakness(result: Array, *values: Any) -> Array:
    weak = result.dtype != bool and all(map(is_weak, values)) and any(isinstance(v, Array) for v in values)
    return with_weakness(result, weak)


def apply_ufunc(name: str, *values: Any) -> Array:
    return _keeping_weakness(bind(name, *ufunc_operands(getattr(np, name), *values)), *values)


def _needs_parts(*values: Any) -> bool:
    return result_type(*values) == np.complex128 and ambient.emulates_64_bit()


def _unary(name: str) -> Callable[[Any], Array]:
    def by_parts(z: Any) -> Array:
        return complex(*complex_parts.FUNCTIONS[name](real(z), imag(z)))

    def function(x: Any) -> Array:
        if name in complex_parts.FUNCTIONS and _needs_parts(x):
            return complex_parts.with_derivative(name, by_parts, x)
        return apply_ufunc(name, x)

    return function


def _binary(name: str) -> Callable[[Any, Any], Array]:
    return lambda x1, x2: apply_ufunc(name, x1, x2)


def _rounding(name: str) -> Callable[[Any], Array]:
    def function(x: Any) -> Array:
        kind = result_type(x).kind
        if kind == "c" and name == "rint":
            return complex(function(real(x)), function(imag(x)))
        return asarray(x) if kind in "biu" else apply_ufunc(name, x)

    return function


def _classifier(name: str, of_integers: bool) -> Callable[[Any], Array]:
    def function(x: Any) -> Array:
        kind = result_type(x).kind
        if kind == "c":
            return (bitwise_and if of_integers else bitwise_or)(function(real(x)), function(imag(x)))
        return full_like(x, of_integers, bool) if kind in "biu" else apply_ufunc(name, x)

    return function


def _extreme(name: str) -> Callable[[Any, Any], Array]:
    def function(x1: Any, x2: Any) -> Array:
        require_order(name, result_type(x1, x2))
        return apply_ufunc(name, x1, x2)

    return function


def _is_beyond(number: Any, array: Any) -> bool:
    """Whether `number` is a Python integer outside the range of an integer array's dtype."""
    if type(number) is not int or (dtype := result_type(array)).kind not in "iu":
        return False
    limits = np.iinfo(dtype)
    return not limits.min <= number <= limits.max


def _may_be_beyond(number: Any, array: Any) -> bool:
    """Whether `number` stands for a Python integer that an integer array's dtype might not hold."""
    if not (isinstance(number, Array) and number.weak and number.dtype.kind in "iu") or is_weak(array):
        return False
    dtype = result_type(array)
    return dtype.kind in "iu" and not np.can_cast(number.dtype, dtype)


def into_range(number: Any, array: Any) -> Any:
    """The nearest value in the dtype of an integer array, if `number` stands for a Python integer."""
    if not _may_be_beyond(number, array):
        return number
    own, wanted = np.iinfo(number.dtype), np.iinfo(result_type(array))
    return clip(number, max(own.min, wanted.min), min(own.max, wanted.max))


def _comparison(name: str) -> Callable[[Any, Any], Array]:
    """As in NumPy, integers compare by their values, even where no dtype holds both."""
    ufunc = getattr(np, name)

    def function(x1: Any, x2: Any) -> Array:
        if _is_beyond(x1, x2):
            return full_like(x2, ufunc(x1, 0), bool)
        if _is_beyond(x2, x1):
            return full_like(x1, ufunc(0, x2), bool)
        # Only the number is checked in its own width, which a TPU may have to emulate.
        if _may_be_beyond(x1, x2):
            near = into_range(x1, x2)
            return where(near == x1, function(astype(near, result_type(x2)), x2), function(x1, near))
        if _may_be_beyond(x2, x1):
            near = into_range(x2, x1)
            return where(near == x2, function(x1, astype(near, result_type(x1))), function(near, x2))
        a, b = ufunc_operands(ufunc, x1, x2)
        if a.dtype != b.dtype:  # int64 against uint64
            signed, when_negative = (a, ufunc(-1, 0)) if a.dtype.kind == "i" else (b, ufunc(0, -1))
            return where(signed < 0, when_negative, function(a.astype(np.uint64), b.astype(np.uint64)))
        if name not in ("equal", "not_equal"):
            require_order(name, a.dtype)
            if a.dtype == bool:
                a, b = a.astype(np.int8), b.astype(np.int8)
        return bind(name, a, b)

    return function


def _float_division(name: str, a: Array, b: Operand) -> Array:
    """Python's rule, from C's exact `fmod`: 1 // 0.1 is 9, and a zero keeps the sign that it would have."""
    rest = bind("fmod", a, b)
    overshoots = (rest != 0) & ((rest < 0) != (b < 0))
    if name == "remainder":
        general = where(overshoots, rest + b, rest)
        return core.with_slope_of(where(rest == 0, where(b < 0, -abs(rest), abs(rest)), general), general)
    whole = rint((a - rest) / b) - astype(overshoots, a.dtype)
    return where(b == 0, a / b, where(whole == 0, a / b * 0, whole))


def _division(name: str) -> Callable[[Any, Any], Array]:
    """An integer over zero gives 0, as in NumPy. Left to themselves, the frameworks disagree."""

    def function(x1: Any, x2: Any) -> Array:
        a, b = ufunc_operands(getattr(np, name), x1, x2)
        if a.dtype.kind not in "iu":
            result = _float_division(name, to_device(a, device_for(x1, x2)), b)
        elif isinstance(b, np.ndarray) and b.all():
            result = bind(name, a, b)
        else:
            result = where(b == 0, 0, bind(name, a, where(b == 0, 1, b)))
        return _keeping_weakness(result, x1, x2)

    return function


def _special(name: str) -> Callable[[Any], Array]:
    def function(x: Any) -> Array:
        dtype = result_type(x, 1.0)
        if dtype.kind == "c":
            raise UnsupportedError(f"{name} has no complex form on a device. Use scipy.special.{name}.")
        if name == "erf" and dtype == np.float64 and builds_xla_program():
            return erf_by_polynomials(astype(x, dtype))
        return bind(name, as_operand(x, dtype))

    return function


negative, _sign, invert, conj = map(_unary, ("negative", "sign", "invert", "conjugate"))
sqrt, exp, expm1, log, log1p = map(_unary, ("sqrt", "exp", "expm1", "log", "log1p"))
sin, cos, tan, sinh, cosh, tanh = map(_unary, ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
asin, acos, atan = map(_unary, ("arcsin", "arccos", "arctan"))
asinh, acosh, atanh = map(_unary, ("arcsinh", "arccosh", "arctanh"))
floor, ceil, rint = map(_rounding, ("floor", "ceil", "rint"))
isnan, isinf, isfinite = (
    _classifier("isnan", False),
    _classifier("isinf", False),
    _classifier("isfinite", True),
)
erf, erfc = map(_special, ("erf", "erfc"))

add, subtract, multiply = map(_binary, ("add", "subtract", "multiply"))
floor_divide, remainder = map(_division, ("floor_divide", "remainder"))
atan2 = _binary("arctan2")
maximum, minimum = map(_extreme, ("maximum", "minimum"))
left_shift, right_shift = map(_binary, ("left_shift", "right_shift"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("bitwise_and", "bitwise_or", "bitwise_xor"))
equal, not_equal, less, less_equal = map(_comparison, ("equal", "not_equal", "less", "less_equal"))
greater, greater_equal = map(_comparison, ("greater", "greater_equal"))


def abs(x: Any) -> Array:
    size = complex_parts.magnitude(real(x), imag(x)) if _needs_parts(x) else apply_ufunc("absolute", x)
    if result_type(x).kind == "c" and (size.device.backend != "numpy" or _needs_parts(x)):
        size = where(isnan(x), np.nan, size)
        return _keeping_weakness(where(isinf(x), np.inf, size), x)  # even beside NaN, as in 1 / 0j
    return size


def sign(x: Any) -> Array:
    signs = _sign(x)
    is_float = dtypes.kind(signs.dtype) == "f"  # XLA keeps the sign of a zero
    return _keeping_weakness(where(signs == 0, 0, signs), x) if is_float else signs


def divide(x1: Any, x2: Any) -> Array:
    if not _needs_parts(x1, x2):
        return apply_ufunc("divide", x1, x2)
    numerator, divisor = (astype(x, np.complex128) for x in (x1, x2))
    return complex_parts.quotient(numerator, real(divisor), imag(divisor))


def _next_in_16_bits(a: Array, b: Array) -> Array:
    """TensorFlow lacks these dtypes. Floats of one sign are ordered as their bits are."""
    bits, one = bitcast(a, np.int16), np.int16(1)
    from_zero = (bitcast(b, np.int16) & np.iinfo(np.int16).min) | one
    moved = where(a == 0, from_zero, where((a < b) == (a > 0), bits + one, bits - one))
    return where(isnan(a) | isnan(b), np.nan, where(a == b, a, bitcast(moved, a.dtype)))


def nextafter(x1: Any, x2: Any) -> Array:
    dtype = _loop_dtypes(np.nextafter, (x1, x2))[0]
    if dtype.itemsize == 2:
        return _next_in_16_bits(*map(asarray, ufunc_operands(np.nextafter, x1, x2)))
    if dtype == np.float64 and ambient.emulates_64_bit():
        raise UnsupportedError(
            "nextafter has no float64 form on a TPU, whose float64 is a pair of float32 and so cannot hold "
            "every neighbour. Use float32."
        )
    return apply_ufunc("nextafter", x1, x2)


def _by_squaring(base: Array, exponent: int) -> Array:
    if exponent <= 1:
        return base if exponent else full_like(base, 1)
    half = _by_squaring(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _refuse_exponent(_: float = 0) -> None:
    raise ValueError("Integers to negative integer powers are not allowed.")


def _integer_power(base: Array, exponent: Operand) -> Array:
    """Square and multiply over every bit. XLA's own power reads only the six lowest."""
    if isinstance(exponent, Array) and exponent.traced:
        bits = 8 * exponent.itemsize
        if exponent.dtype.kind == "i" and checks.is_checking():
            checks.require(core.all(exponent >= 0), 0.0, _refuse_exponent)
    else:
        known = np.asarray(exponent)
        if (known < 0).any():
            _refuse_exponent()
        if known.ndim == 0:
            return _by_squaring(base, int(known))
        bits = int(known.max(initial=1)).bit_length()
    result = full_like(base, 1)
    for bit in range(max(bits, 1)):
        result = where((exponent >> bit) & 1, result * base, result)
        base = base * base
    return result


def power(x1: Any, x2: Any) -> Array:
    base, exponent = ufunc_operands(np.power, x1, x2)
    if base.dtype.kind in "iu":
        result = _integer_power(to_device(base, device_for(x1, x2)).copy(), exponent)
    elif type(x2) in (int, float) and x2 in range(1, _LARGEST_UNROLLED_POWER + 1):
        result = _by_squaring(asarray(base), int(x2))  # much cheaper than a general power
    elif type(x2) is float and x2 == 0.5 and base.dtype.kind != "c":
        result = sqrt(base)  # as in NumPy; a general power differs at −0 and −inf
    elif base.dtype.kind == "c":
        general = exp(exponent * log(base)) if _needs_parts(base) else bind("power", base, exponent)
        result = complex_parts.power_at_zeros(general, base, exponent)
    elif core.is_differentiating():  # the frameworks' slope of 0 ** 0 is NaN
        result = bind("power", where(equal(base, 0) & equal(exponent, 0), 1, base), exponent)
    else:
        result = bind("power", base, exponent)
    return _keeping_weakness(result, x1, x2)


def where(condition: Any, x1: Any, x2: Any) -> Array:
    operands = as_operand(condition, np.dtype(bool)), *promote(x1, x2)
    check_broadcast(*operands)
    return bind("where", *operands)


def clip(x: Any, min: Any = None, max: Any = None) -> Array:
    x = asarray(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def real(x: Any) -> Array:
    x = asarray(x)
    return bind("real", x) if x.dtype.kind == "c" else x


def imag(x: Any) -> Array:
    x = asarray(x)
    return bind("imag", x) if x.dtype.kind == "c" else full_like(x, 0)


def complex(real: Any, imag: Any) -> Array:
    dtype = result_type(real, imag, np.float32)
    return bind("complex", as_operand(real, dtype), as_operand(imag, dtype))


def logical_not(x: Any) -> Array:
    return invert(astype(x, bool))


def logical_and(x1: Any, x2: Any) -> Array:
    return astype(x1, bool) & astype(x2, bool)


def logical_or(x1: Any, x2: Any) -> Array:
    return astype(x1, bool) | astype(x2, bool)


def larger_first(x1: Array, x2: Array) -> tuple[Array, Array]:
    """`maximum` and `minimum` would each be the mean of equal operands, and lose the second derivative."""
    is_ordered = x1 >= x2
    return where(is_ordered, x1, x2), where(is_ordered, x2, x1)


def hypot(x1: Any, x2: Any) -> Array:
    """√(x1² + x2²). Scaling by the longer side keeps the squares from overflowing."""
    x1, x2 = map(asarray, ufunc_operands(np.hypot, x1, x2))
    longer, shorter = larger_first(abs(x1), abs(x2))
    length = where((x1 == 0) & (x2 == 0), 0, longer * sqrt(1 + (shorter / longer) ** 2))
    return where(isinf(x1) | isinf(x2), np.inf, length)
