"""A call of ours as one primitive under the user's own `jax.jit`, `jax.grad` or `jax.vmap`.

JAX would run the rules of ordinary primitives later, outside the 64-bit scope.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuapps.backends import load
from tpuapps.backends.base import Operator, Raw
from tpuapps.backends.jax import cpu_faults
from tpuapps.backends.jax.internals import Primitive, ad, batching, enable_x64, mlir

_call = Primitive("tpuapps_call")
_call.multiple_results = True

# For a call that pushes tangents forward: the operator that it is the transpose of, and how many operands
# come before the tangents.
Transpose = tuple[Operator, int] | None


def apply(operator: Operator, operands: Sequence[Any], transpose: Transpose = None) -> Sequence[Any]:
    with enable_x64(True):
        return _call.bind(*_as_arrays(operands, operator), operator=operator, transpose=transpose)


def _as_arrays(operands: Sequence[Any], operator: Operator) -> list[Any]:
    """JAX passes a Python number on as it is, and in the 64-bit scope that would take another dtype."""
    pairs = zip(operands, operator.operands, strict=True)
    return [x if isinstance(x, jax.Array) else np.asarray(x, like.dtype) for x, like in pairs]


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _zeros(x: Any) -> np.ndarray:
    return np.zeros(x.shape, x.dtype)


def _spread(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


@_call.def_impl
def _run(*operands: Raw, operator: Operator, transpose: Transpose) -> list[Raw]:
    return operator.run(*(load("jax").put(x, operator.device) for x in _as_arrays(operands, operator)))


@_call.def_abstract_eval
def _results(*_: Any, operator: Operator, transpose: Transpose) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in operator.results]


def _lower(context: Any, *operands: Any, operator: Operator, transpose: Transpose) -> Any:
    def program(*raws: Raw) -> list[Raw]:
        results, status = operator.trace(*raws)
        if status:  # as float32, since the callback runs outside the 64-bit scope
            report = functools.partial(jax.debug.callback, operator.raise_failure)
            jax.lax.cond(
                status[0] != 0, lambda: report([status[0], status[1].astype(np.float32)]), lambda: None
            )
        return results

    with enable_x64(True):
        function = cpu_faults.guarded(program) if operator.device.kind == "cpu" else program
        return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, operator: Operator, transpose: Transpose) -> Any:
    mapped = [axis is not None for axis in axes]
    with enable_x64(True):
        stacks = [
            x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)
        ]
    results = apply(operator.batched(mapped, len(stacks[mapped.index(True)])), stacks)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operator: Operator, transpose: Transpose) -> Any:
    """Tangents go forward by the transpose of the way back, which reverse mode then only has to undo."""
    results = apply(operator, primals, transpose)
    wanted = [
        type(t) is not ad.Zero and _is_inexact(x) for x, t in zip(operator.operands, tangents, strict=True)
    ]
    seeded = list(map(_is_inexact, results))
    pushed: Sequence[Any] = [None] * len(results)
    if any(wanted) and any(seeded):
        backward = operator.pulled_back(wanted, seeded)
        forward = backward.pulled_back([False] * len(primals) + [True] * sum(seeded), [True] * sum(wanted))
        origin = [_zeros(x) for x in results if _is_inexact(x)]
        moved = [t for t, flag in zip(tangents, wanted, strict=True) if flag]
        pushed = _spread(apply(forward, [*primals, *origin, *moved], (backward, len(primals))), seeded)
    zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
    return results, [zero if x is None else x for x, zero in zip(pushed, zeros, strict=True)]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, operator: Operator, transpose: Transpose
) -> list[Any]:
    wanted = list(map(ad.is_undefined_primal, operands))
    pairs = zip(cotangents, operator.results, strict=True)
    seeds = [_zeros(spec) if type(x) is ad.Zero else x for x, spec in pairs]
    if transpose is not None and not any(wanted[: transpose[1]]):
        found = apply(transpose[0], [*operands[: transpose[1]], *seeds])
        found = [*[None] * (len(operands) - len(found)), *found]
        return [x if flag else None for x, flag in zip(found, wanted, strict=True)]
    known = [_zeros(x.aval) if flag else x for x, flag in zip(operands, wanted, strict=True)]
    return _spread(apply(operator.pulled_back(wanted, [True] * len(seeds)), [*known, *seeds]), wanted)


mlir.register_lowering(_call, _lower)
batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
