"""All that the backend takes from JAX's private, experimental or moving parts.

What is looked up by name does nothing once it has moved. `tests/backends/test_internals.py` notices that.
"""

import copyreg
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tpuapps.backends.base import FlatFunction

__all__ = ["Primitive", "ad", "batching", "buffer_callback", "mlir"]

JAXLIB_VERSION = jax.lib.__version__
# Where JAX reports a plugin that did not start.
PLUGIN_LOG = logging.getLogger("jax._src.xla_bridge")

# The 64-bit scope does not follow threads, so every call enters it afresh.
enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
on_one_device = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)

# JAX 0.12 compares this singleton by identity, so a loop would refuse the results of a program that was read
# back with a copy of it. Pickled by its name, it comes back as itself.
if _singleton := getattr(sys.modules.get("jax._src.layout"), "AutoLayoutSingleton", None):
    copyreg.pickle(_singleton, lambda _: "AutoLayout")

# From JAX 0.11, this cache holds a trace under itself as a weak key, so that the last 2,048 programs would
# outlive their use.
_traces = getattr(sys.modules.get("jax._src.interpreters.pxla"), "_dce_jaxpr", None)
evict_trace = getattr(_traces, "evict_weakref", None)


def trace(function: FlatFunction, arguments: Sequence[Any], donated: tuple[int, ...] = ()) -> Any:
    return jax.jit(function, keep_unused=True, donate_argnums=donated).trace(*arguments)


def with_buffers(
    traced: Any, arguments: Sequence[Any], donated: tuple[int, ...], buffers: Sequence[Any]
) -> Any:
    """A trace that also takes `buffers`, after its arguments, and only writes its results to them."""
    count = len(arguments)

    def program(*raws: Any) -> Any:
        results = jax.core.eval_jaxpr(traced.jaxpr.jaxpr, traced.jaxpr.consts, *raws[:count])
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

    return trace(program, [*arguments, *buffers], (*donated, *range(count, count + len(buffers))))


def lower(traced: Any, platforms: tuple[str] | None = None) -> Any:
    """The lowered program, with all of its arguments and constants."""
    # JAX 0.12 would pass large constants as hidden arguments. The text must hold them, as it is the whole
    # program to an export, to a device's compiler and to the disk cache. `jax.export` asks for the same.
    whole = mlir.LoweringParameters(hoist_constants_as_args=False)
    lowered = traced.lower(lowering_platforms=platforms, _private_parameters=whole)
    if evict_trace:
        evict_trace(traced.jaxpr)
    return lowered


def rewritten(function: FlatFunction, rewrite: Callable[[Any], Callable[..., Any] | None]) -> FlatFunction:
    """`function`, with each equation at any depth replaced by what `rewrite` gives for it, if anything."""

    def inside(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(inside, x))
        if getattr(x, "jaxpr", x) is not x and hasattr(x, "consts"):
            return x.replace(jaxpr=inside(x.jaxpr))
        return x.replace(eqns=list(map(equation, x.eqns))) if hasattr(x, "eqns") else x

    def equation(old: Any) -> Any:
        if (replacement := rewrite(old)) is None:
            return old.replace(params={name: inside(x) for name, x in old.params.items()})
        (new,) = jax.make_jaxpr(jax.jit(replacement, inline=False))(*(x.aval for x in old.invars)).eqns
        return new.replace(invars=old.invars, outvars=old.outvars)

    def program(*raws: Any) -> Sequence[Any]:
        traced = jax.make_jaxpr(function)(*raws)
        return jax.core.eval_jaxpr(inside(traced).jaxpr, traced.consts, *raws)

    return program


def in_one_kernel(staged: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """Mark a call as XLA marks its own tiny loops, which it then compiles into one function for a CPU."""
    return set_xla_metadata(jax.jit(staged)(), xla_cpu_small_call="true", inlineable="false")


def serialize(executable: Any) -> bytes:
    return serialize_executable.serialize(executable)[0]


def deserialize(payload: bytes, lowered: Any, handles: Sequence[Any]) -> Any:
    return serialize_executable.deserialize_and_load(
        payload, lowered.in_tree, lowered.out_tree, handles[0].client, handles
    )
