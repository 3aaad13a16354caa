"""Elementwise functions. NumPy's own ufuncs settle the dtypes, and raise the errors for wrong ones."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps.core import dtypes
from tpuapps.core.array import Array
from tpuapps.core.conversion import (
    Operand,
    as_operand,
    asarray,
    astype,
    full_like,
    is_weak,
    promote,
    promotion_type,
    result_type,
    with_weakness,
)
from tpuapps.core.dispatch import bind

_LARGEST_UNROLLED_POWER = 16


def check_broadcast(*operands: Operand) -> None:
    shapes = {operand.shape for operand in operands} - {()}
    if len(shapes) > 1:
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            listed = " ".join(str(operand.shape) for operand in operands)
            raise ValueError(f"operands could not be broadcast together with shapes {listed}") from None


def _loop_dtypes(ufunc: np.ufunc, values: tuple[Any, ...]) -> tuple[np.dtype, ...]:
    """The dtypes to which NumPy would convert the operands of this ufunc."""
    kinds = [promotion_type(value) for value in values]
    common = result_type(*values)
    if common == dtypes.bfloat16:
        return (common,) * len(values)
    if not any(isinstance(kind, np.dtype) for kind in kinds):
        kinds = [common] * len(values)
    return ufunc.resolve_dtypes((*kinds, None))[:-1]


def apply_ufunc(name: str, *values: Any) -> Array:
    loop = _loop_dtypes(getattr(np, name), values)
    operands = [as_operand(value, dtype) for value, dtype in zip(values, loop, strict=True)]
    check_broadcast(*operands)
    result = bind(name, *operands)
    weak = result.dtype != bool and all(map(is_weak, values)) and any(isinstance(v, Array) for v in values)
    return with_weakness(result, weak)


def _unary(name: str) -> Callable[[Any], Array]:
    return lambda x: apply_ufunc(name, x)


def _binary(name: str) -> Callable[[Any, Any], Array]:
    return lambda x1, x2: apply_ufunc(name, x1, x2)


def _rounding(name: str) -> Callable[[Any], Array]:
    """Integers are already round."""
    return lambda x: asarray(x) if result_type(x).kind in "biu" else apply_ufunc(name, x)


def _classifier(name: str, of_integers: bool) -> Callable[[Any], Array]:
    return lambda x: full_like(x, of_integers, bool) if result_type(x).kind in "biu" else apply_ufunc(name, x)


def _special(name: str) -> Callable[[Any], Array]:
    return lambda x: bind(name, as_operand(x, result_type(x, 1.0)))


negative, abs, sign, invert, conj = map(_unary, ("negative", "absolute", "sign", "invert", "conjugate"))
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

add, subtract, multiply, divide = map(_binary, ("add", "subtract", "multiply", "divide"))
floor_divide, remainder, atan2, nextafter = map(
    _binary, ("floor_divide", "remainder", "arctan2", "nextafter")
)
maximum, minimum, left_shift, right_shift = map(_binary, ("maximum", "minimum", "left_shift", "right_shift"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("bitwise_and", "bitwise_or", "bitwise_xor"))
equal, not_equal, less, less_equal = map(_binary, ("equal", "not_equal", "less", "less_equal"))
greater, greater_equal = map(_binary, ("greater", "greater_equal"))


def power(x1: Any, x2: Any) -> Array:
    if type(x2) is int and 0 < x2 <= _LARGEST_UNROLLED_POWER and result_type(x1) != bool:
        # Squaring is much cheaper than a general power, and more exact.
        base = asarray(x1)
        if x2 == 1:
            return base
        half = power(base, x2 // 2)
        return half * half * base if x2 % 2 else half * half
    return apply_ufunc("power", x1, x2)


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
