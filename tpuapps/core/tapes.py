"""Foreign values: JAX's tracers, and tensors that TensorFlow is tracing or a `GradientTape` is watching.

A call that meets one is traced as a whole, and handed to that framework as a single operation. Nothing may
take such a value to the host, where its gradient would be lost.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tpuapps import backends, core
from tpuapps.core import tree
from tpuapps.core.errors import ForeignValueError

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGES = {"jax": "jax", "tensorflow": "tensorflow", "keras": "tensorflow"}
_CONTAINERS = (tuple, list, dict)
_SHORT = 64


@functools.lru_cache(maxsize=1024)
def home_of(kind: type) -> str | None:
    """The framework whose arrays are of this type, or "nested" for a container."""
    if issubclass(kind, _CONTAINERS):
        return "nested"
    framework = _PACKAGES.get(str(kind.__module__).partition(".")[0])
    is_array = hasattr(kind, "dtype") and hasattr(kind, "shape")
    return framework if framework and is_array and backends.is_imported(framework) else None


def _suspects(items: Any) -> Iterable[Any]:
    """The items of a long list that are worth the time.

    NumPy refuses a tracer of JAX's that is missed here, but it would read a watched tensor.
    """
    if not backends.is_imported("tensorflow"):
        return next(iter(items)), next(reversed(items))
    return items if any(map(home_of, set(map(type, items)))) else ()


def framework_of(values: Iterable[Any]) -> str | None:
    """Whose foreign value is among these, at any depth."""
    for value in values:
        home = home_of(type(value))  # type: ignore[arg-type]
        if home == "nested":
            items = value.values() if isinstance(value, dict) else value
            home = framework_of(items if len(value) <= _SHORT else _suspects(items))
        elif home and not backends.load(home).is_foreign(value):
            continue
        if home:
            return home
    return None


def require_unwatched(value: Any) -> None:
    if framework := framework_of([value]):
        stop = "jax.lax.stop_gradient" if framework == "jax" else "tf.stop_gradient"
        raise ForeignValueError(
            f"{framework} is tracing or watching a value whose numbers are needed here. Pass it to a "
            f"function under ta.jit as an argument. Outside compiled code, {stop}(x) makes a constant of it.",
            framework,
        )


def adopted(value: Any) -> Any:
    """`value`, with traced Arrays for the foreign values in it."""
    if not (framework := framework_of([value])):
        return value
    trace = core.dispatch.current_trace()
    builder = None if trace is None else (trace.outer or trace).builder
    if builder is None or not builder.adopts or builder.device.backend != framework:
        require_unwatched(value)

    def adopt(leaf: Any) -> Any:
        return core.dispatch.wrap(*builder.adopt(leaf)) if framework_of([leaf]) else leaf  # type: ignore[union-attr]

    return tree.map_leaves(adopt, value, as_is=True)


def accepting_foreign(function: Function) -> Function:
    """`function`, for foreign values too: among its arguments, or wherever else it finds them."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        framework = framework_of(args) or (kwargs and framework_of(kwargs.values()))
        if not framework:
            try:
                return function(*args, **kwargs)
            except ForeignValueError as error:
                if core.dispatch.current_trace() is not None:
                    raise
                framework = error.framework
        return embedded(framework, function, args, kwargs)

    return call  # type: ignore[return-value]


def embedded(framework: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def traced() -> Any:
        inputs = adopted((args, kwargs))
        pairs = zip(*(tree.flatten(side, as_is=True)[0] for side in ((args, kwargs), inputs)), strict=True)
        placeholders = [x for given, x in pairs if x is not given]
        result = function(*inputs[0], **inputs[1])
        for x in placeholders:
            if x.viewing and x.viewing.storage.version:
                raise TypeError(
                    f"An array of {framework}'s cannot be written to. Return the changed copy instead."
                )
        return result

    dispatch = core.dispatch
    if dispatch.current_trace() is not None:
        return traced()
    return dispatch.ambient.embed(framework, traced, (*args, *kwargs.values()))
