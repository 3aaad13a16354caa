"""Options and rewrites that keep JAX's programs clear of known faults in XLA's code for CPUs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from tpuapps.backends import hardware
from tpuapps.backends.base import FlatFunction, Raw
from tpuapps.backends.jax import internals

_LIBRARY_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"
_PRODUCTS_ONLY = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"


def options_for(stablehlo: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if jax.__version_info__ >= (0, 10):
        # YNNPACK's fused reductions get sums of broadcasts and of some products wrong, and crash on 7 axes.
        options[_LIBRARY_FUSIONS] = _PRODUCTS_ONLY
    if jax.__version_info__ >= (0, 11) and "stablehlo.fft" in stablehlo:
        # A threaded FFT blocks one of XLA's threads while it waits, so several at once can hang.
        options["xla_cpu_multi_thread_eigen"] = False
    if "xla_cpu_small_call" in stablehlo:
        # Otherwise a loop copies each array that one step reads and an unrelated step overwrites.
        options["xla_cpu_copy_insertion_use_region_analysis"] = True
    if hardware.cores() == 1:
        # The other cores have pieces of their own. A loop shared with them only hops between caches.
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return options


def guarded(function: FlatFunction) -> FlatFunction:
    """For a part of the user's own program, which is compiled without those options."""
    return internals.rewritten(function, _guard) if jax.__version_info__ >= (0, 10) else function


def _guard(equation: Any) -> Callable[..., Raw] | None:
    name, parameters = equation.primitive.name, equation.params
    if name == "fft" and jax.__version_info__ >= (0, 11):
        return functools.partial(_line_by_line, functools.partial(equation.primitive.bind, **parameters))
    if name == "dot_general":  # XLA turns a product of vectors into a sum
        (summed, _), (paired, _) = parameters["dimension_numbers"]
        left, right = (x.aval for x in equation.invars)
        if not left.size == right.size == math.prod(left.shape[axis] for axis in (*summed, *paired)):
            return None
    elif name not in ("reduce_sum", "reduce_prod", "reduce_min", "reduce_max"):
        return None
    return lambda *operands: equation.primitive.bind(*map(_fenced, operands), **parameters)


def _line_by_line(transform: Callable[[Raw], Raw], x: Raw) -> Raw:
    """An FFT shares its lines among threads, so that of one line waits for none."""
    lines = jax.lax.map(lambda line: transform(line[None])[0], x.reshape(-1, x.shape[-1]))
    return lines.reshape(*x.shape[:-1], lines.shape[-1])


def _fenced(x: Raw) -> Raw:
    """YNNPACK takes no choice, so one that is never made keeps the steps before a reduction out of it."""
    if x.dtype.kind in "bc":
        return x
    ramp = jax.lax.iota(x.dtype, x.size).reshape(x.shape)  # without it, the choice moves before a broadcast
    return jax.numpy.where((x < ramp) & (x > ramp), 0, x)


def compile_with(lowered: Any, options: dict[str, Any]) -> Any:
    """Compile, leaving out an option that this version of XLA says it does not know."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        known = {name: value for name, value in options.items() if name not in str(error)}
        if len(known) == len(options):
            raise
    return compile_with(lowered, known)
