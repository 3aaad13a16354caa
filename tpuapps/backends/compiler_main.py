"""A script that compiles StableHLO for a device that is not there: one JSON request and one answer a line.

It runs in an environment that has `jax[tpu]` or JAX's CUDA plugin, and need not have tpuapps.
"""

import functools
import json
import os
import sys
from typing import Any


@functools.cache
def _devices(platform: str, topology: str, card: str | None) -> Any:
    from jax.experimental import topologies

    if card is None:
        return topologies.get_topology_desc(topology, platform).devices
    return topologies.get_topology_desc(platform=platform, topology=topology, target_config=card).devices


def _compile(
    program: str, platform: str, topology: str, shards: int, card: str | None = None
) -> dict[str, Any]:
    import jax
    import numpy as np
    from jax.extend import backend
    from jax.extend.mlir import ir
    from jax.interpreters import mlir
    from jaxlib import xla_client

    devices = tuple(_devices(platform, topology, card)[:shards])
    options = backend.get_compile_options(1, shards, device_assignment=np.array([[d.id for d in devices]]))
    options.executable_build_options.use_spmd_partitioning = shards > 1
    options.executable_build_options.use_shardy_partitioner = "sdy." in program
    if card is not None:  # the compiler would otherwise time candidate kernels on the card
        options.env_option_overrides = [("xla_gpu_autotune_level", 0)]
    with mlir.make_ir_context():
        try:
            executable = devices[0].client.compile(
                ir.Module.parse(program), xla_client.DeviceList(devices), options
            )
        except jax.errors.JaxRuntimeError as error:
            return {"error": str(error)[:2000]}
    temp_bytes = executable.get_compiled_memory_stats().temp_size_in_bytes
    return {"text": executable.hlo_modules()[0].to_string(), "temp_bytes": temp_bytes}


def main() -> None:
    # Whatever the libraries print must not get among the answers.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        for line in sys.stdin:
            print(json.dumps(_compile(**json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
