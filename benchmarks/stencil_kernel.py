"""Counts for the fused stencil kernel, from the code that it is lowered to. Nothing here is a timing."""

import collections
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks import _lowered
from tpuapps import physics
from tpuapps.bench.harness import Figure
from tpuapps.physics.stepping.arguments import evolution_of
from tpuapps.physics.stepping.evolution import Evolution
from tpuapps.physics.stepping.evolve import EVOLVE

_ARITHMETIC = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": operator.floordiv,
    "minsi": min,
}


def diffusion(u: Any, k: Any) -> Any:
    ndim = u.ndim
    sides = [u[tuple(sign * axis)] for axis in np.eye(ndim, dtype=int) for sign in (-1, 1)]
    return u[(0,) * ndim] + k[(0,) * ndim] * (sum(sides[1:], sides[0]) - 2 * ndim * u[(0,) * ndim])


def leapfrog(u: Any, older: Any, k: Any) -> Any:
    weights = enumerate((8 / 5, -1 / 5, 8 / 315, -1 / 560), 1)
    terms = (weight * (u[d, 0] + u[-d, 0] + u[0, d] + u[0, -d]) for d, weight in weights)
    return 2 * u[0, 0] - older[0, 0] + k[0, 0] * sum(terms, -205 / 36 * u[0, 0]), u[0, 0]


def problem_of(rule: Callable[..., Any], *shape: int, fields: int = 1, **options: Any) -> Evolution:
    grid = np.broadcast_to(np.float32(0.1), shape)
    return evolution_of("benchmark", (grid,) * fields, rule, 1000, args=(grid,), strategy="fused", **options)[
        0
    ]


def _shot() -> Evolution:
    line = physics.Probe([(2, x) for x in range(0, 4096, 4)])
    return problem_of(leapfrog, 4096, 4096, fields=2, sources=physics.Source([(2, 2048)], [1.0]), probes=line)


PROBLEMS = {
    "5 points, 8192²": functools.partial(problem_of, diffusion, 8192, 8192),
    "7 points, 512³": functools.partial(problem_of, diffusion, 512, 512, 512),
    "wave of order 8, 4096²": _shot,
}


class Traffic(NamedTuple):
    """Bytes for a point and step. `cached` are the loads and stores of a GPU's buffers, and all rereading."""

    steps: int  # in a pass
    main: float
    cached: float = 0
    buffer_bytes: int = 0  # of all of a GPU's blocks


def _name(value: Any) -> str:
    return getattr(value.owner, "name", "")


def _most(value: Any) -> float:
    """The largest that a loop's bound can be, or infinity if it is read from memory."""
    name = _name(value).removeprefix("arith.")
    if name == "constant":
        return value.owner.attributes["value"].value
    return _ARITHMETIC[name](*map(_most, value.owner.operands)) if name in _ARITHMETIC else math.inf


def _walk(operation: Any, trips: float = 1, steps: int = 0) -> Iterator[tuple[Any, float, int]]:
    """Each operation, the trips of the loops round it, and apart from those the most steps.

    Only the loop over steps has results. Branches count as taken, and a loop over points as one trip.
    """
    for one in (one.operation for region in operation.regions for block in region for one in block):
        yield one, trips, steps
        count = _most(one.operands[1]) - _most(one.operands[0]) if one.name == "scf.for" else 1
        if one.name == "scf.for" and len(one.results):
            yield from _walk(one, trips, int(count)) if count else ()
        else:
            yield from _walk(one, trips * (count if math.isfinite(count) else 1), steps)


def _bytes(value: Any) -> int:
    found = re.match(r"(?:\w+<)?((?:\d+x)*)[fi](\d+)", str(value.type))
    return math.prod(map(int, found[1].split("x")[:-1])) * int(found[2]) // 8


def tpu_traffic(program: str, points: int) -> Traffic:
    """Every copy between main memory and VMEM."""
    with _lowered.mosaic_module(program) as module:
        found = list(_walk(module.operation))
        depth = max(steps for _, _, steps in found)
        copies = ((one, n * (steps or 1)) for one, n, steps in found if one.name == "tpu.enqueue_dma")
        moved = sum(_bytes(one.operands[0]) * count for one, count in copies)
    return Traffic(depth, _lowered.mosaic(program).steps * moved / points / depth)


def gpu_traffic(program: str, points: int) -> Traffic:
    """Every load and store, masked or not. The last array is the blocks' buffers."""
    from jax._src.pallas.triton.lowering import _new_ir_context
    from jax.extend.mlir import ir

    (line,) = (line for line in program.splitlines() if re.search("custom_call @.*triton", line))
    main, cached = collections.Counter[bool](), 0
    with _new_ir_context():
        code = ir.StringAttr(ir.Attribute.parse(re.findall(r'\bir = ("[^"]*")', line)[0])).value_bytes
        module = ir.Module.parse(code)
        buffers, depth = list(module.body.operations[0].regions[0].blocks[0].arguments)[-1], 0
        for one, trips, steps in _walk(module.operation):
            depth = max(depth, steps)
            is_store = one.name == "tt.store"
            # Pallas puts a load before each store, which the compiler drops as nothing uses it.
            if is_store or (one.name == "tt.load" and list(one.result.uses)):
                array, nbytes = one.operands[0], trips * _bytes(one.operands[1] if is_store else one.result)
                while _name(array):
                    array = array.owner.operands[0]
                main[array == buffers] += nbytes
                cached += nbytes * ((steps or 1) - (array != buffers))
    blocks = int(re.findall(r"grid_x = (\d+)", line)[0])
    cells, bits = re.findall(r"tensor<(\d+)xf(\d+)>", line)[-1]
    share = blocks / points / depth
    return Traffic(depth, main[False] * share, cached * share, int(cells) * int(bits) // 8)


def on_a_tpu(name: str, chip: str) -> str:
    problem = PROBLEMS[name]()
    (program,) = _lowered.programs(EVOLVE, problem, chip)
    traffic, kernel = tpu_traffic(program, problem.points), _lowered.mosaic(program)
    return (
        f"{traffic.main:.2f} bytes of main memory a point and step, with {traffic.steps} steps a pass; "
        f"{kernel.vmem_bytes / 2**20:.0f} MiB of VMEM"
    )


def on_a_gpu(name: str) -> str:
    problem = PROBLEMS[name]()
    (program,) = _lowered.programs(EVOLVE, problem, "gpu-h100")
    traffic, kernel = gpu_traffic(program, problem.points), _lowered.cubin(program, "stencil")
    return (
        f"{traffic.main:.2f} bytes of main memory a point and step, with {traffic.steps} steps a pass, "
        f"if the cache holds {traffic.buffer_bytes / 2**20:.0f} MiB of buffers and so serves "
        f"{traffic.cached:.0f} bytes more; {kernel.registers} registers, {kernel.spilled_bytes} bytes spilled"
    )


def cases() -> Iterator[Figure]:
    for name in PROBLEMS:
        for chip in ("v5e", "v6e"):
            yield Figure(f"{name}, {chip}", functools.partial(on_a_tpu, name, f"tpu-{chip}"))
        yield Figure(f"{name}, H100", functools.partial(on_a_gpu, name))
