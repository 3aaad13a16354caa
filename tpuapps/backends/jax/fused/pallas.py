"""What the kernels share: one `pallas_call` for a TPU's Mosaic and a GPU's Triton."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from tpuapps.backends.base import Raw

VMEM_BYTES = 100 << 20  # of the 128 MiB on a v5e or a v6e
Index = Callable[..., tuple[Any, ...]]


def tpu() -> Any:
    return importlib.import_module("jax.experimental.pallas.tpu")


def triton() -> Any:
    return importlib.import_module("jax.experimental.pallas.triton")


def block(array: Any, axes: int, index: Index) -> Any:
    """For each place in the grid, `array[index(*place)]`, where the index has so many axes."""
    rest = array.shape[axes:]
    return pl.BlockSpec((None,) * axes + rest, lambda *place: (*index(*place), *(0,) * len(rest)))


def scalars(array: Raw, language: str) -> Any:
    """A whole small array, whose entries are read one at a time."""
    return pl.BlockSpec(memory_space=tpu().SMEM) if language == "mosaic" else block(array, 0, lambda *_: ())


def kernel_call(
    body: Callable[..., None],
    results: Sequence[jax.ShapeDtypeStruct],
    *,
    language: str,
    interpret: Any,
    grid: tuple[int, ...],
    serial_axes: int = 0,
    prefetched: int = 0,
    warps: int = 4,
    **options: Any,
) -> Callable[..., Sequence[Raw]]:
    """A TPU takes the grid's last `serial_axes` in order. A GPU takes no axis in order.

    On a TPU, the first `prefetched` operands are small arrays that the blocks' indices may read.
    """
    layout = {"grid": grid}
    if prefetched:
        specs = {name: options.pop(name) for name in ("in_specs", "out_specs")}
        layout = {"grid_spec": tpu().PrefetchScalarGridSpec(prefetched, grid, **specs)}
    if language == "mosaic":
        order = ("parallel",) * (len(grid) - serial_axes) + ("arbitrary",) * serial_axes
        parameters = tpu().CompilerParams(vmem_limit_bytes=VMEM_BYTES, dimension_semantics=order)
    else:
        parameters = None if interpret else triton().CompilerParams(num_warps=warps, num_stages=1)
    return pl.pallas_call(
        body, out_shape=list(results), compiler_params=parameters, interpret=interpret, **layout, **options
    )
