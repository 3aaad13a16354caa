"""Read a fused kernel as its compiler has it: Mosaic's text for a TPU, and the machine code for an H100."""

from __future__ import annotations

import base64
import collections
import contextlib
import inspect
import json
import math
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import SkipTest, mock

import numpy as np

import tpuapps as ta
from tpuapps.backends.jax.internals import enable_x64
from tpuapps.core import tree
from tpuapps.core.dispatch import Trace
from tpuapps.runtime.planning import compilers, planner
from tpuapps.runtime.programs import Call

_REGISTER = 8 * 128 * 4  # bytes in one of a TPU's vector registers
_FREE = ("constant", "shape_cast", "bitcast", "yield")


@contextlib.contextmanager
def _planning_for(target: str) -> Iterator[None]:
    import jax

    fields = target.replace("tpu-", "TPU "), 1, "tpu"  # JAX 0.7 has only the first two
    chip = jax.sharding.AbstractDevice(
        *fields[: len(inspect.signature(jax.sharding.AbstractDevice).parameters)]
    )
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=chip if target.startswith("tpu") else None)
    with ta.config(backend="jax", plan_for=target), jax.sharding.use_abstract_mesh(mesh):
        yield


def planned(target: str, function: Callable[..., Any], *args: Any, **options: Any) -> list[str]:
    """The StableHLO of each program in a call's plan for that device."""
    found = []

    def analyse(program: str, *_: Any) -> Any:
        found.append(program)
        return mock.Mock(temp_bytes=0, **{"cycles.return_value": None, "launches.return_value": None})

    with _planning_for(target), mock.patch.object(compilers, "analyse", analyse):
        ta.explain(function, *args, plan_for=target, compile=True, **options)
    return found


def indexed(texts: Iterable[str]) -> collections.Counter[str]:
    """How many gathers, scatters and sorts some programs hold, and how many calls of a TPU's kernels."""
    names = re.findall(r"stablehlo\.(gather|scatter|sort)\b(?!<)|@(tpu_custom_call)", "\n".join(texts))
    return collections.Counter(plain or "kernel" for plain, _ in names)


def kernels(texts: Iterable[str]) -> list[str]:
    """Each call of a TPU's kernel, for `mosaic` and `main_memory_bytes`."""
    return [line for text in texts for line in text.splitlines() if "@tpu_custom_call" in line]


def programs(operation: ta.Operation, problem: Any, target: str) -> list[str]:
    """The StableHLO of each piece that the fused strategy makes of a problem, for that device."""
    with _planning_for(target):
        decision = planner.decide(operation.name, operation.strategies, problem, "fused")
        calls = (Call(decision.strategy.kernel, piece.load(), piece.options) for piece in decision.pieces)
        platform = compilers.PLATFORMS[decision.budget.target.kind]
        return [call.stablehlo(decision.budget.device, platform) for call in calls]


def with_race_detector(operation: ta.Operation, problem: Any) -> Any:
    """The result of the TPU's kernel on a model of its memories, with two cores. A race is an error."""
    import jax
    from jax.experimental.pallas import tpu

    if "num_cores_or_threads" not in inspect.signature(tpu.InterpretParams).parameters:
        raise SkipTest("this JAX's race detector cannot run a 32-bit kernel inside a 64-bit program")
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call

    model = tpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
    with ta.config(backend="jax", plan_for="tpu-v5e"), tpu.force_tpu_interpret_mode(model), enable_x64(True):
        decision = planner.decide(operation.name, operation.strategies, problem, "fused")
        device, outputs = decision.budget.device, []
        for piece in decision.pieces:
            call, nesting = Call(decision.strategy.kernel, piece.load(), piece.options), list[Any]()
            raws = jax.jit(call.flat_function(Trace(device), nesting))(*map(np.asarray, call.leaves))
            outputs.append((piece, tree.unflatten(nesting[0], map(np.asarray, raws))))
            assert not interpret_pallas_call.races.races_found
        return decision.strategy.combine(problem, iter(outputs))


def _bytes(shape: str) -> int:
    """Of a type such as 24x128xi32, with its last two axes padded to whole registers."""
    *sizes, element = shape.split("x")
    *outer, rows, lanes = [1, 1, *map(int, sizes)]
    size = max(int(re.sub(r"\D", "", element) or 32), 8) // 8 if element != "i1" else 4
    return math.prod(outer) * -(-rows * size // 32) * -(-lanes // 128) * _REGISTER


def main_memory_bytes(program: str) -> int:
    """All the operands and results of the kernel, once each."""
    (line,) = (line for line in program.splitlines() if re.search("custom_call @(tpu_|.*triton)", line))
    shapes = re.findall(r"tensor<([\dx]*)\D+?(\d+)>", line.rpartition("} : ")[2])
    return sum(math.prod(map(int, filter(None, sizes.split("x")))) * int(bits) // 8 for sizes, bits in shapes)


@dataclass(frozen=True)
class Mosaic:
    """`loop` counts each operation of the busiest innermost loop, or else of the kernel, in registers."""

    text: str
    loop: collections.Counter[str]
    vmem_bytes: int

    @property
    def steps(self) -> int:
        """Of its grid."""
        return math.prod(
            map(int, re.findall(r"iteration_bounds = array<i64: (.*?)>", self.text)[0].split(","))
        )

    @property
    def most_vmem_bytes(self) -> int:
        """With a place of its own for the result of every operation in `loop`."""
        return self.vmem_bytes + self.loop.total() * _REGISTER


@contextlib.contextmanager
def mosaic_module(program: str) -> Iterator[Any]:
    from jax.experimental.mosaic.dialects import tpu
    from jax.extend.mlir import ir, passmanager
    from jax.interpreters import mlir

    (config,) = re.findall(r'tpu_custom_call.*backend_config = "(.*?)"', program)
    config = json.loads(config.replace("\\22", '"').replace("\\0A", ""))["custom_call_config"]
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(base64.b64decode(config["body"]))
        passmanager.PassManager.parse("builtin.module(mosaic-serde{serialize=false})").run(module.operation)
        yield module


def mosaic(program: str) -> Mosaic:
    from jax.extend.mlir import ir

    with mosaic_module(program) as module:
        kernel = module.body.operations[0]
        # The pipeline keeps two buffers of each block. Scratch comes last, and has one.
        sizes = [
            _bytes(found[1]) if (found := re.match(r"memref<(\w+), .*vmem", str(one.type))) else 0
            for one in kernel.regions[0].blocks[0].arguments
        ]
        scratch = ir.IntegerAttr(kernel.attributes["scratch_operands"]).value
        loop = max(_loops(kernel), key=collections.Counter.total)
        return Mosaic(str(module), loop, sum(sizes) + sum(sizes[: len(sizes) - scratch]))


def _loops(operation: Any) -> list[collections.Counter[str]]:
    counts, inner = collections.Counter[str](), []
    for one in (one for region in operation.regions for block in region for one in block):
        name = one.operation.name
        if name in ("scf.for", "scf.while"):
            inner += _loops(one)
        elif one.regions:
            counts += max(_loops(one), key=collections.Counter.total)
        elif not name.endswith(_FREE):
            types = [str(value.type) for value in (*one.results, *one.operands)]
            if shapes := re.findall(r"vector<(\w+)>", " ".join(types)):
                counts[name] += max(map(_bytes, shapes)) // _REGISTER
    return inner or [counts]


@dataclass(frozen=True)
class Cubin:
    """`loop` counts the instructions of the longest innermost loop, or else of the kernel, for one thread.

    It is empty without NVIDIA's disassembler, the package nvidia-cuda-nvdisasm, beside the GPU compiler.
    """

    registers: int
    spilled_bytes: int
    shared_bytes: int
    loop: collections.Counter[str]


def cubin(program: str, kernel: str) -> Cubin:
    python = compilers.interpreter("gpu")
    assert python is not None, "set TPUAPPS_GPU_PYTHON to a Python that has jax[cuda13]"
    tools = next(Path(python).parents[1].glob("lib/*/site-packages/nvidia/*/bin/ptxas")).parent
    with tempfile.TemporaryDirectory() as folder:
        flags = {"XLA_FLAGS": f"--xla_dump_to={folder}"}
        with mock.patch.dict(os.environ, flags), mock.patch.dict(compilers._compilers, clear=True):
            compilers.analyse(program, "gpu-h100")
            for compiler in compilers._compilers.values():
                compiler.close()
        ptx = next(one for one in Path(folder).glob("*.ptx") if f".entry {kernel}" in one.read_text())
        name = re.findall(rf"\.entry ({kernel}\w*)", ptx.read_text())[0]
        command = [tools / "ptxas", "-v", "-arch=sm_90a", "-e", name, ptx, "-o", f"{folder}/cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        code = ""
        if (tools / "nvdisasm").exists():
            code = subprocess.check_output([tools / "nvdisasm", "-c", f"{folder}/cubin"], text=True)

    def figure(pattern: str) -> int:
        return sum(map(int, re.findall(pattern, report)))

    spilled = figure(r"(\d+) bytes spill")
    return Cubin(figure(r"Used (\d+) registers"), spilled, figure(r"(\d+) bytes smem"), _longest_loop(code))


def _longest_loop(code: str) -> collections.Counter[str]:
    labels, names, loops = {}, [], []
    for line in code.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(names)
        elif found := re.match(r"\s*/\*\w+\*/\s+(?:@!?\w+ )?([A-Z][\w.]*)(?:.*`\((\.L_\w+)\))?", line):
            names.append(found[1])
            if found[2] in labels and len(names) - labels[found[2]] > 1:
                loops.append((labels[found[2]], len(names)))
    innermost = [
        (a, b) for a, b in loops if not any(a <= c and d <= b and (c, d) != (a, b) for c, d in loops)
    ]
    start, stop = max(innermost, key=np.ptp, default=(0, len(names)))
    return collections.Counter(names[start:stop])
