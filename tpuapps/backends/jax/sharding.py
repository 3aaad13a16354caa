"""Spreading one program over several devices. XLA's partitioner adds the exchanges of halos and sums."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tpuapps.backends.base import FlatFunction, Raw

_AXIS = "devices"
# Every device gets a whole copy of a smaller array, such as a stencil's weights.
_SMALLEST_SHARDED = 256


def mesh_of(handles: Sequence[Any]) -> Any:
    return jax.sharding.Mesh(np.array(handles), (_AXIS,))


def imagined_mesh(count: int) -> Any:
    """A mesh of devices that this machine does not have, to lower programs for."""
    return jax.sharding.AbstractMesh((count,), (_AXIS,))


def sharding_for(shape: tuple[int, ...], mesh: Any, *, evenly: bool = True) -> Any:
    """Cut along the first axis that is long enough. Outside a program, JAX can only cut evenly."""
    axis = next((axis for axis, size in enumerate(shape) if size >= mesh.size), None)
    if axis is None or math.prod(shape) < _SMALLEST_SHARDED or (evenly and shape[axis] % mesh.size):
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*[None] * axis, _AXIS))


def sharded(function: FlatFunction, mesh: Any) -> FlatFunction:
    """`function` with its arguments cut, those of awkward sizes too."""

    def program(*raws: Raw) -> Sequence[Raw]:
        cuts = [sharding_for(raw.shape, mesh, evenly=False) for raw in raws]
        return function(*map(jax.lax.with_sharding_constraint, raws, cuts))

    return program
