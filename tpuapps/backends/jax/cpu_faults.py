"""Compiler options that keep JAX's programs clear of known faults in XLA's code for CPUs."""

from typing import Any

import jax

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
    return options


def compile_with(lowered: Any, options: dict[str, Any]) -> Any:
    """Compile, leaving out an option that this version of XLA says it does not know."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        known = {name: value for name, value in options.items() if name not in str(error)}
        if len(known) == len(options):
            raise
    return compile_with(lowered, known)
