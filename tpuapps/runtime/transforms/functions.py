"""`grad`, `value_and_grad`, `vjp` and `vmap`, with JAX's conventions."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tpuapps import backends, core
from tpuapps.backends import Spec
from tpuapps.core import Array, checks, dtypes, tree
from tpuapps.core.dispatch import device_for, running_on_numpy
from tpuapps.core.errors import UnsupportedError, UntraceableError
from tpuapps.runtime.compiled import Compiled
from tpuapps.runtime.configuration import Settings
from tpuapps.runtime.programs import as_traced
from tpuapps.runtime.tracing.arguments import Identity
from tpuapps.runtime.tracing.graphs import Block, Value
from tpuapps.runtime.tracing.traces import Opaque
from tpuapps.runtime.transforms import evaluation  # noqa: F401 (it runs the instructions that are made here)
from tpuapps.runtime.transforms.closures import call, close, emit, is_inexact, pull_back, spread

Function = Callable[..., Any]


class Transformed(Compiled):
    """`transform(function, *options, *args, **kwargs)` as a compiled function, which cannot run on NumPy.

    Two that are made alike are equal, and so share their traces and programs.
    """

    def __init__(self, name: str, transform: Function, function: Function, *options: Any) -> None:
        if not callable(function):
            raise TypeError(f"{name} needs a function, but got {function!r}.")

        @functools.wraps(function, updated=())
        def transformed(*args: Any, **kwargs: Any) -> Any:
            with running_on_numpy(False):
                return transform(function, *options, *args, **kwargs)

        super().__init__(transformed, ())
        self._is_kernel, self._made_from = False, (name, transform, function, *options)
        self.__name__ = f"{name}({getattr(function, '__name__', type(function).__name__)})"
        # A method is a new object each time that it is looked up.
        parts = (function.__self__, function.__func__) if hasattr(function, "__func__") else (function,)  # type: ignore[attr-defined]
        self._key = (
            transform,
            repr(options),
            *(x if isinstance(x, Transformed) else Identity(x) for x in parts),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transformed) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Transformed, self._made_from

    def _permit_numpy(self, reason: str, config: Settings) -> None:
        raise UntraceableError(f"{self.__name__} must be traced as one program, but cannot be: {reason}.")


def _primals(name: str, values: Any) -> Any:
    """The arguments to differentiate by, as traced arrays."""
    if not backends.load(device_for().backend).differentiates:
        raise UnsupportedError(
            'the NumPy backend has no gradients. Use backend="jax" or "tensorflow", and arrays made there'
        )
    for leaf in tree.flatten(values)[0]:
        if not isinstance(leaf, int | float | complex) and not hasattr(leaf, "__array__"):
            raise TypeError(
                f"{name} differentiates by arrays, or by tuples, lists and dicts of them, "
                f"not by a {type(leaf).__name__}."
            )
    return as_traced(values)


def _value_and_grad(
    function: Function, argnums: Any, has_aux: bool, holomorphic: bool, /, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if any(not -len(args) <= n < len(args) for n in numbers):
        raise TypeError(f"grad: argnums is {argnums}, but the call has {len(args)} positional arguments.")
    positions = [n % len(args) for n in numbers]
    if len(set(positions)) < len(positions):
        raise ValueError(f"grad: argnums {argnums} names an argument twice.")
    originals = [args[n] for n in positions]
    primals = _primals("grad", originals)
    leaves, structure = tree.flatten(primals)
    for x in leaves:
        if not is_inexact(x) or (holomorphic and x.dtype.kind != "c"):
            kind = "complex" if holomorphic else "float or complex"
            raise TypeError(f"grad needs {kind} arguments, not {x.dtype}. Convert it, as from 3 to 3.0.")

    def scalar(*varied: Any) -> tuple[Any, Any]:
        given = dict(zip(positions, tree.ordered_like(originals, varied), strict=True))
        value, aux = _with_aux(
            "grad", function(*(given.get(n, x) for n, x in enumerate(args)), **kwargs), has_aux
        )
        if value is None or isinstance(value, tuple | list | dict):
            remedy = "Pass has_aux=True if it returns a pair, or use ta.vjp."
            raise TypeError(f"grad needs a scalar result, not a {type(value).__name__}. {remedy}")
        value = core.asarray(value)
        if value.shape:
            raise TypeError(f"grad needs a scalar result, not shape {value.shape}. Sum it, or use ta.vjp.")
        if dtypes.kind(value.dtype) != ("c" if holomorphic else "f"):
            raise TypeError(
                f"grad needs a function that returns a {'complex' if holomorphic else 'real float'} scalar, "
                f"not {value.dtype}. A complex one takes holomorphic=True."
            )
        return value, aux

    closure = close(scalar, primals, differentiated=True)
    wanted = [True] * len(leaves) + [False] * len(closure.captured)
    seed = np.ones((), closure.block.outputs[0].dtype)
    outputs, gradients = pull_back(closure.block, [*leaves, *closure.captured], wanted, [seed])
    value, aux = closure.result(outputs)
    gradient = tree.ordered_like(originals, tree.unflatten(structure, gradients))
    return (value, aux) if has_aux else value, tuple(gradient) if isinstance(argnums, tuple) else gradient[0]


def _with_aux(name: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"{name}: with has_aux=True, the function must return a pair, (result, aux).")
    return tuple(result) if has_aux else (result, None)


def _grad(function: Function, argnums: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    value, gradient = _value_and_grad(function, argnums, has_aux, *args, **kwargs)
    return (gradient, value[1]) if has_aux else gradient


def _positions(argnums: int | Sequence[int]) -> int | tuple[int, ...]:
    try:
        return (
            tuple(map(operator.index, argnums)) if isinstance(argnums, Sequence) else operator.index(argnums)
        )
    except TypeError:
        raise TypeError(f"argnums must be an integer or a sequence of integers, not {argnums!r}.") from None


def grad(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Compiled:
    """The gradient of a function that returns a scalar, compiled as by `ta.jit`.

    It has the nesting, shapes and dtypes of the argument at `argnums`, or is a tuple if that is a sequence.
    With `has_aux`, `fun` returns `(scalar, aux)`, and the result is `(gradient, aux)`.

    >>> import numpy as np, tpuapps as ta, tpuapps.numpy as tnp
    >>> ta.grad(lambda x: tnp.sum(x**2))(np.array([1.0, 2.0]))
    array([2., 4.])
    """
    return Transformed("grad", _grad, fun, _positions(argnums), has_aux, holomorphic)


def value_and_grad(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Compiled:
    """Like `grad`, but gives `(value, gradient)`, or with `has_aux`, `((value, aux), gradient)`.

    >>> import tpuapps as ta
    >>> [float(x) for x in ta.value_and_grad(lambda x: x**3)(2.0)]
    [8.0, 12.0]
    """
    return Transformed("value_and_grad", _value_and_grad, fun, _positions(argnums), has_aux, holomorphic)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Traced(Opaque):
    """A function at the time of a call of `vjp`, with the nesting of its arguments and of its result."""

    block: Block
    arguments: Hashable
    order: Any  # the arguments without their arrays
    results: Hashable
    count: int


def _forward(function: Function, has_aux: bool, /, *primals: Any) -> tuple[Any, ...]:
    def with_aux(*args: Any) -> tuple[Any, Any]:
        return _with_aux("vjp", function(*tree.ordered_like(primals, args)), has_aux)

    traced = _primals("vjp", primals)
    leaves, structure = tree.flatten(traced)
    closure = close(with_aux, traced, differentiated=True)
    inputs = [*leaves, *closure.captured]
    result, aux = closure.result(call(closure.block, inputs))
    # Copies, since the caller may write to an argument before the pullback is called.
    kept = [x.copy() for x in inputs]
    order = tree.map_leaves(lambda _: 0, primals, as_is=True)
    return result, aux, _Traced(closure.block, structure, order, tree.flatten(result)[1], len(leaves)), kept


def _backward(traced: _Traced, inputs: list[Array], cotangent: Any) -> Any:
    seeds, structure = tree.flatten(cotangent)
    if structure != traced.results:
        raise TypeError("vjp: the cotangent must have the nesting of the function's result.")
    for n, (seed, x) in enumerate(zip(seeds, traced.block.outputs, strict=False)):
        if np.shape(seed) != x.shape:
            raise ValueError(f"vjp: a result of shape {x.shape} got a cotangent of shape {np.shape(seed)}.")
        if x.dtype.kind != "c" and core.result_type(seed).kind == "c":
            raise TypeError(f"vjp: a {x.dtype} result got a complex cotangent.")
        seeds[n] = core.astype(seed, x.dtype) if is_inexact(x) else None
    # The caller's own JAX may have narrowed them.
    inputs = [core.astype(x, like.dtype) for x, like in zip(inputs, traced.block.inputs, strict=True)]
    wanted = [n < traced.count and is_inexact(x) for n, x in enumerate(inputs)]
    found = zip(pull_back(traced.block, inputs, wanted, seeds)[1], inputs, strict=True)
    cotangents = tree.unflatten(traced.arguments, (core.zeros_like(x) if g is None else g for g, x in found))
    return tree.ordered_like(traced.order, cotangents)


_pullback = Transformed("vjp", operator.call, _backward)


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function from a cotangent of that result to a tuple of the primals' cotangents.

    With `has_aux`, `fun` returns `(result, aux)`, and `aux` is given third.

    >>> import numpy as np, tpuapps as ta
    >>> squares, pullback = ta.vjp(lambda x: x**2, np.array([1.0, 2.0]))
    >>> pullback(np.array([1.0, 10.0]))
    (array([ 2., 40.]),)
    """
    result, aux, traced, inputs = Transformed("vjp", _forward, fun, has_aux)(*primals)
    pullback = functools.partial(_pullback, traced, inputs)
    return (result, pullback, aux) if has_aux else (result, pullback)


def _axis(name: str, axis: Any, ndim: int) -> int:
    if not isinstance(axis, int | np.integer):
        raise TypeError(f"vmap: {name} must hold integers or None, not {axis!r}.")
    if not -ndim <= axis < ndim:
        raise ValueError(f"vmap: {name} names axis {axis} of an array with {ndim} axes. None leaves it out.")
    return int(axis)


def _vmap(
    function: Function, in_axes: Any, out_axes: Any, size: int | None, /, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(in_axes, tuple | list) and len(in_axes) != len(args):
        raise ValueError(f"vmap: in_axes has {len(in_axes)} entries, for {len(args)} positional arguments.")
    leaves, structure = tree.flatten((args, kwargs), as_is=True)
    axes = tree.broadcast_prefix((in_axes, 0), structure, "vmap: in_axes")
    is_mapped = [axis is not None for axis in axes]
    stacks = [
        core.moveaxis(x, _axis("in_axes", axis, np.ndim(x)), 0)
        for x, axis in zip(leaves, axes, strict=True)
        if axis is not None
    ]
    sizes = {len(x) for x in stacks} | ({size} if size is not None else set())
    if len(sizes) != 1:
        raise ValueError(f"vmap needs one length for all mapped axes, but got {sorted(sizes) or 'none'}.")
    size, returned = sizes.pop(), list[Any]()

    def member(rows: list[Array]) -> Any:
        row_args, row_kwargs = tree.unflatten(structure, spread(rows, is_mapped, leaves))
        returned.append(function(*row_args, **row_kwargs))
        return returned[-1]

    stacks = stacks or [core.iota(size)]
    if backends.load(device_for().backend).vectorizes:
        closure = close(member, [[Value(x.shape[1:], x.dtype) for x in stacks]])
        specs = [Spec((size, *x.shape), x.dtype) for x in closure.block.outputs]
        result = closure.result(
            emit("vmap", [*stacks, *closure.captured], specs, closure.block, mapped=len(stacks))
        )
    else:
        result = core.scan(lambda _, rows: (None, member(rows)), None, stacks)[1]
    outputs, nesting = tree.flatten(tree.ordered_like(returned[-1], result), as_is=True)
    placed = zip(outputs, tree.broadcast_prefix(out_axes, nesting, "vmap: out_axes"), strict=True)
    return tree.unflatten(
        nesting,
        (
            _shared(x) if axis is None else core.moveaxis(x, 0, _axis("out_axes", axis, x.ndim))
            for x, axis in placed
        ),
    )


def _refuse_unshared(_: float = 0) -> None:
    raise ValueError("vmap: out_axes is None for a result that differs along the mapped axis.")


def _shared(stack: Array) -> Array:
    if not len(stack):
        raise ValueError("vmap: out_axes is None for a result of an empty batch.")
    checks.require(core.all((stack == stack[0]) | core.isnan(stack)), 0.0, _refuse_unshared)
    return stack[0].copy()


def vmap(fun: Function, in_axes: Any = 0, out_axes: Any = 0, *, axis_size: int | None = None) -> Compiled:
    """`fun` for every slice of its arguments along `in_axes`, with the results stacked along `out_axes`.

    Each is an axis, None for a value that all slices share, or tuples, lists and dicts of those that follow
    the values' nesting. Keyword arguments are mapped along their first axis.

    >>> import numpy as np, tpuapps as ta
    >>> ta.vmap(lambda row, weights: row @ weights, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0]))
    array([3., 4.])
    """
    return Transformed("vmap", _vmap, fun, in_axes, out_axes, axis_size)
