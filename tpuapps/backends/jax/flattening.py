"""Elementwise programs on arrays of short rows, such as points in space, run on flat arrays.

A CPU's vectors lie along the last axis, so XLA takes three values at a time from an array of shape (n, 3).
"""

import math
from typing import Any

import jax
from jax import lax

from tpuapps.backends.base import FlatFunction, Raw

_SHORT_ROW, _LEAST_SIZE = 16, 1 << 16
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min"),
    *("pow", "integer_pow", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan"),
    *("tanh", "atan2", "erf", "erfc", "is_finite", "floor", "ceil", "round", "and", "or"),
    *("xor", "not", "eq", "ne", "lt", "le", "gt", "ge", "select_n", "convert_element_type"),
}


def flattened(traced: Any) -> FlatFunction | None:
    """The traced function on flat arrays, if it is elementwise on one shape with short rows."""
    closed = traced.jaxpr
    jaxpr = closed.jaxpr
    shape: tuple[int, ...] = max((x.aval.shape for x in jaxpr.outvars), default=())
    if len(shape) < 2 or shape[-1] >= _SHORT_ROW or math.prod(shape) < _LEAST_SIZE:
        return None
    used = [x for part in (jaxpr, *jaxpr.eqns) for x in (*part.invars, *part.outvars)]
    # A number may have been given axes of length one, which broadcast.
    if any(x.aval.shape != shape and x.aval.size != 1 for x in (*jaxpr.constvars, *used)):
        return None
    if not {equation.primitive.name for equation in jaxpr.eqns} <= {*_ELEMENTWISE, "broadcast_in_dim"}:
        return None

    def flat_shape(x: Any) -> tuple[int, ...]:
        return () if x.aval.size == 1 else (x.aval.size,)

    def program(*raws: Raw) -> Any:
        # Without the barriers, XLA would move the two reshapes together and drop them.
        given = list(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *raws), strict=True))
        flat = lax.optimization_barrier([lax.reshape(raw, flat_shape(x)) for x, raw in given])
        values = {x: raw for (x, _), raw in zip(given, flat, strict=True)}

        def read(x: Any) -> Raw:
            if not hasattr(x, "val"):
                return values[x]
            return lax.reshape(x.val, flat_shape(x)) if x.aval.shape else x.val

        for equation in jaxpr.eqns:
            operands, (result,) = [*map(read, equation.invars)], equation.outvars
            if equation.primitive.name == "broadcast_in_dim":
                values[result] = jax.numpy.broadcast_to(operands[0], flat_shape(result))
            else:
                values[result] = equation.primitive.bind(*operands, **equation.params)
        results = lax.optimization_barrier([*map(read, jaxpr.outvars)])
        shaped = [lax.reshape(raw, x.aval.shape) for raw, x in zip(results, jaxpr.outvars, strict=True)]
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), shaped)

    return program
