"""NumPy's conventions for calls, given once to the whole namespace: `out=`, and the methods of ufuncs."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, dtypes, numbers, views
from tpuapps.core.dispatch import current_trace, on_numpy, running_on_numpy
from tpuapps.core.selected import Selected
from tpuapps.core.tapes import accepting_foreign
from tpuapps.runtime.labels import require_aligned, require_same_labels

_UPDATES = {"add": "add", "subtract": "subtract", "multiply": "multiply", "minimum": "min", "maximum": "max"}
_OUR_KEYWORDS = frozenset(("size", "length", "device"))
_BROADCASTING = ("where", "clip", "isclose", "allclose")
# Of an Array, NumPy's own would give a view of a host copy, which later writes would not reach.
_VIEW_MAKERS = frozenset(
    (
        *("atleast_1d", "atleast_2d", "atleast_3d", "flipud", "fliplr", "rot90", "rollaxis", "trim_zeros"),
        *("array_split", "hsplit", "vsplit", "dsplit", "real_if_close", "nditer", "lib", "ma"),
        *("asanyarray", "ascontiguousarray", "asfortranarray", "asmatrix", "require"),
    )
)


def _suits_numpy(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return Array not in map(type, args) and _OUR_KEYWORDS.isdisjoint(kwargs) and current_trace() is None


def _published(function: Callable[..., Any], name: str, original: Any) -> Callable[..., Any]:
    """`function` as users call it. `original` is NumPy's function of that name."""
    is_ufunc = isinstance(original, np.ufunc) and original.signature is None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if on_numpy.get():
            if _suits_numpy(args, kwargs):
                return original(*args, **kwargs)
            with running_on_numpy(False):
                return call(*args, **kwargs)
        for argument in args:
            if type(argument) is Selected:
                return argument.call(name, args, kwargs)
        out = kwargs.pop("out", None)
        if not is_ufunc:
            if name in _BROADCASTING:
                require_same_labels(name, args)
            elif name in ("matmul", "dot") and len(args) == 2:
                require_aligned(name, {"a": -1, "b": -2}, a=args[0], b=args[1])
            result = function(*args, **kwargs)
            return result if out is None else views.store(out, result, name)
        trace = current_trace()
        if trace and trace.builder and out is None and not kwargs and numbers.are_numbers(args):
            return numbers.calculate(original, *args)
        if len(args) > 1 and type(args[0]) is not Array:
            require_same_labels(name, args)
        if len(args) == original.nin + 1 and out is None:
            args, out = args[:-1], args[-1]
        (out,), where = out if isinstance(out, tuple) else (out,), kwargs.pop("where", True)
        result = function(*args, **kwargs)
        if where is not True:
            kept = core.zeros_like(result) if out is None else out
            result = core.where(where, result, kept)
        return result if out is None else views.store(out, result, name, broadcasts=True)

    published = accepting_foreign(call)
    if is_ufunc:
        outer, at = (
            accepting_foreign(functools.partial(_outer, call, original)),
            functools.partial(_at, original),
        )
        vars(published).update(nin=original.nin, outer=outer, at=at)
    return published


def _outer(function: Callable[..., Any], ufunc: np.ufunc, a: Any, b: Any, /, *, out: Any = None) -> Any:
    """The function of each element of `a` with each of `b`."""
    if ufunc.nin != 2:
        raise ValueError("outer product only supported for binary functions")
    a, b = (x if isinstance(x, Array) else core.as_host(x) for x in (a, b))
    return function(a.reshape(a.shape + (1,) * b.ndim), b, out=out)


def _at(ufunc: np.ufunc, a: Any, indices: Any, /, *values: Any) -> None:
    """Apply the function to `a[indices]` in place. An index that is repeated counts each time."""
    name = ufunc.__name__
    if isinstance(a, Array) and name in _UPDATES and len(values) == 1:
        views.setitem(a, indices, values[0], _UPDATES[name])
    else:
        reason = "only sums, products and extremes are scattered on a device"
        core.exchange.call_on_host(ufunc.at, "numpy", f"{name}.at", (a, indices, *values), {}, reason)


def _isscalar(element: Any) -> bool:
    return element.is_scalar if isinstance(element, Array) else np.isscalar(element)


def _borrowed(module: Any, numpy_module: Any, name: str) -> Any:
    """A name that `module` lacks is NumPy's own, so that a script needs no second import."""
    if numpy_module is np and name in ("bfloat16", "isscalar"):
        return dtypes.load_bfloat16() if name == "bfloat16" else _isscalar
    missing = f"module {module.__name__!r} has no attribute {name!r}"
    if name in _VIEW_MAKERS:
        raise AttributeError(f"{missing}. Use slices, reshape, flip, split or asarray, which keep views.")
    if name.startswith("_") or name not in numpy_module.__all__:
        raise AttributeError(missing)
    return getattr(numpy_module, name)


def publish(*modules: Any) -> None:
    """Replace the functions that the modules export and that NumPy has too, and lend them its other names."""
    made: dict[Any, Any] = {}
    for module in modules:
        numpy_module = importlib.import_module(module.__name__.removeprefix("tpuapps."))
        module.__getattr__ = functools.partial(_borrowed, module, numpy_module)
        for name in module.__all__:
            function, original = vars(module).get(name), getattr(numpy_module, name, None)
            if inspect.isfunction(function) and not name.startswith("_"):
                new = (
                    accepting_foreign(function) if original is None else _published(function, name, original)
                )
                setattr(module, name, made.setdefault(function, new))
    for function, published in made.items():
        setattr(sys.modules[function.__module__], function.__name__, published)  # where pickle looks
