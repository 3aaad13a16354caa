"""The real TPU and GPU compilers, without the device: a subprocess compiles StableHLO and sends back HLO."""

import atexit
import dataclasses
import importlib.resources
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import tomllib
from collections.abc import Mapping
from pathlib import Path

from tpuapps import backends
from tpuapps.backends import Device
from tpuapps.core.errors import DeviceError, UnsupportedError
from tpuapps.runtime import devices, forks
from tpuapps.runtime.configuration import config, settings
from tpuapps.runtime.planning.compiler_reports import GpuReport, Report, TpuReport
from tpuapps.runtime.planning.targets import TARGETS

# What each kind of device is called when a program is lowered for it.
PLATFORMS = {"cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}
CHIPS = 4
_TPU_TOPOLOGIES = {"tpu-v5e": "v5e:2x2", "tpu-v6e": "v6e:2x2"}


@dataclasses.dataclass(frozen=True)
class _Toolchain:
    """How to find and start the compiler for one kind of device."""

    name: str
    requirement: str
    modules: tuple[str, ...]  # any of them shows that this Python has the compiler
    environment: Mapping[str, str]

    @property
    def variable(self) -> str:
        return f"TPUAPPS_{self.name}_PYTHON"


_TOOLCHAINS = {
    "tpu": _Toolchain(
        "TPU",
        "jax[tpu]",
        ("libtpu",),
        # With these, libtpu asks no cloud metadata service what it is running on.
        {
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_ACCELERATOR_TYPE": "v5litepod-4",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_WORKER_ID": "0",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            "TPU_LOG_DIR": "disabled",
        },
    ),
    "gpu": _Toolchain(
        "GPU",
        "jax[cuda13]",
        ("jax_cuda13_plugin", "jax_cuda12_plugin"),
        # The plugin loads without a driver, and leaves alone any card that this process is using.
        {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "CUDA_VISIBLE_DEVICES": ""},
    ),
}


def tracing_device() -> Device:
    """A device whose backend can write StableHLO."""
    if settings().backend != "numpy":
        return devices.current_device()
    with config(backend="auto"):
        return devices.current_device()


def interpreter(kind: str) -> str | None:
    """The Python that has the compiler for a "tpu" or a "gpu", or None."""
    toolchain = _TOOLCHAINS[kind]
    named = os.environ.get(toolchain.variable)
    return named or (sys.executable if any(map(importlib.util.find_spec, toolchain.modules)) else None)


def _without_network() -> list[str]:
    """A command prefix that takes the network away, where the system allows that."""
    prefix = ["unshare", "-rn"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else []


class _Compiler:
    """The subprocess. It stays for later requests, since starting takes longer than most compilations."""

    def __init__(self, python: str, toolchain: _Toolchain) -> None:
        script = importlib.resources.files(backends) / "compiler_main.py"
        self.toolchain = toolchain
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (lives as long as the subprocess)
        self.process = subprocess.Popen(
            [*_without_network(), python, "-P", str(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env={**os.environ, "JAX_PLATFORMS": "cpu", **toolchain.environment},
            text=True,
        )
        atexit.register(self.close)

    def ask(self, request: dict[str, object]) -> dict:
        assert self.process.stdin is not None and self.process.stdout is not None
        try:
            print(json.dumps(request), file=self.process.stdin, flush=True)
            answer = self.process.stdout.readline()
        except BrokenPipeError:
            answer = ""
        except KeyboardInterrupt:  # the answer would otherwise be taken for that of the next request
            self.close()
            raise
        if not answer:
            status, toolchain = self.process.wait(), self.toolchain
            self.log.seek(0)
            lines = self.log.read().strip().splitlines()
            if status < 0:  # a signal: the compiler aborts on some programs that it does not support
                cause = next((line for line in lines if "Check failed" in line), f"signal {-status}")
                raise UnsupportedError(
                    f"The {toolchain.name} compiler crashed on this program: {cause[:500]}"
                )
            last_line = "".join(lines[-1:])
            raise DeviceError(
                f"The {toolchain.name} compiler stopped: {last_line} "
                f'Check that {toolchain.variable} names a Python with "{toolchain.requirement}" installed.'
            )
        return json.loads(answer)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


_compilers: dict[tuple[str, str], _Compiler] = {}
_lock = threading.Lock()


@forks.in_forked_child
def _leave_compilers_to_the_parent() -> None:
    global _lock
    _lock = threading.Lock()
    for compiler in _compilers.values():
        atexit.unregister(compiler.close)
    _compilers.clear()


def _ask(target: str, request: dict[str, object]) -> dict:
    kind = TARGETS[target].kind
    toolchain, python = _TOOLCHAINS[kind], interpreter(kind)
    if python is None or shutil.which(python) is None:
        detail = f", but {python} is not a program" if python else ""
        raise DeviceError(
            f'compile=True needs the {toolchain.name} compiler{detail}. Install "{toolchain.requirement}" '
            f"in a virtual environment of its own, and set {toolchain.variable} to its python."
        )
    with _lock:
        key = kind, python
        if key not in _compilers or _compilers[key].process.poll() is not None:
            _compilers[key] = _Compiler(python, toolchain)
        answer = _compilers[key].ask({"platform": PLATFORMS[kind], **request})
    if "error" in answer:
        raise UnsupportedError(f"The {target} compiler refused this program: {answer['error']}")
    return answer


def analyse(stablehlo: str, target: str, shards: int = 1) -> Report:
    """Compile a program for the accelerator that `target` names."""
    request = {"program": stablehlo, "shards": shards}
    if TARGETS[target].kind == "tpu":
        return TpuReport(**_ask(target, {**request, "topology": _TPU_TOPOLOGIES[target]}))
    card, capability = _card(target)
    answer = _ask(target, {**request, "topology": f"1x1x{shards}", "card": card})
    return GpuReport(**answer, capability=capability)


def _card(target: str) -> tuple[str, tuple[int, int]]:
    """The card as the text of XLA's GpuTargetConfigProto, and its compute capability."""
    cards = tomllib.loads(Path(__file__).with_name("cards.toml").read_text(encoding="utf-8"))
    figures = cards["every_card"] | cards[target]
    name, (major, minor) = figures.pop("name"), figures.pop("capability")
    listed = " ".join(f"{key}: {value}" for key, value in figures.items())
    return (
        f"gpu_device_info {{ {listed} cuda_compute_capability {{ major: {major} minor: {minor} }} }} "
        f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 4 }} device_description_str: "{name}"'
    ), (major, minor)
