"""One pass of a stencil: each window of the grid is fetched, takes several steps, and is written back.

`physics/stepping/fused/` describes the `code`, the `layout` and the `walls`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from tpuapps.backends.base import Raw
from tpuapps.backends.jax.fused import pallas
from tpuapps.backends.jax.fused.stencil import gpu, tpu
from tpuapps.backends.jax.fused.stencil.window import Arrays
from tpuapps.backends.jax.internals import enable_x64


def call(
    *operands: Raw, code: Any, layout: Any, walls: Any, language: str, interpret: Any
) -> tuple[Raw, ...]:
    """The states, each (2, *padded), with their other side advanced, and then the probes' patches."""
    arrays = Arrays.of(operands, code)
    shapes = [state.shape for state in arrays.states]
    shapes += [
        (layout.depth, len(corners), *layout.patch) for corners in arrays.patches[2 * code.sources + 1 :: 2]
    ]
    launch = (tpu if language == "mosaic" else gpu).launch_of(arrays, shapes, code, layout, walls, interpret)

    def body(*refs: Any) -> None:
        results, scratch = refs[len(operands) :][: len(shapes)], refs[len(operands) + len(shapes) :]
        own = Arrays.of([*refs[: len(operands)], *results[code.fields :]], code)
        launch.body(own._replace(states=results[: code.fields]), scratch, jnp.int32(pl.program_id(0)))

    # Primitives are traced with `jit` disabled, under which JAX would unroll every loop of a fixed length.
    with enable_x64(language != "mosaic"), jax.disable_jit(False):
        outputs = pallas.kernel_call(
            body,
            [jax.ShapeDtypeStruct(shape, code.dtype) for shape in launch.results],
            language=language,
            interpret=interpret,
            input_output_aliases={1 + field: field for field in range(code.fields)},
            name="stencil",
            **launch.options,
        )(*launch.operands)
        return tuple(output.reshape(shape) for output, shape in zip(outputs, shapes, strict=False))
