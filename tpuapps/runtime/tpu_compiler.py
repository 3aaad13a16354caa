"""The real TPU compiler, without a TPU: a subprocess compiles StableHLO, and its output gives estimates."""

import atexit
import dataclasses
import functools
import importlib.resources
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading

from tpuapps import backends
from tpuapps.backends import Device
from tpuapps.core.errors import DeviceError, UnsupportedError
from tpuapps.runtime import devices, forks
from tpuapps.runtime.configuration import config, settings

_TOPOLOGIES = {"tpu-v5e": "v5e:2x2", "tpu-v6e": "v6e:2x2"}
CHIPS = 4
# With these, libtpu asks no cloud metadata service what it is running on.
_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) .*\{$")
_CYCLES = re.compile(r'"estimated_cycles":"(\d+)"')
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_CALLED = re.compile(r"(?:body|calls|to_apply|true_computation|false_computation)=%?([\w.\-]+)")
_BRANCHES = re.compile(r"branch_computations=\{([^}]*)\}")


@dataclasses.dataclass(frozen=True)
class Report:
    """A program as the TPU compiler left it."""

    text: str
    temp_bytes: int

    @property
    def uses_matrix_unit(self) -> bool:
        return " convolution(" in self.text

    def cycles(self, iterations: int = 1) -> int:
        """Estimated cycles with loops multiplied out. A loop of unknown length makes `iterations` trips."""
        computations: dict[str, list[str]] = {}
        entry = ""
        lines: list[str] = []
        for line in self.text.splitlines():
            if header := _COMPUTATION.match(line):
                lines = computations[header[2]] = []
                entry = header[2] if header[1] else entry
            else:
                lines.append(line)

        def trips(line: str) -> int:
            if known := _TRIPS.search(line):
                return int(known[1])
            # Without that note, a counted loop's condition compares its counter with a constant.
            condition = "\n".join(computations[re.findall(r"condition=%?([\w.\-]+)", line)[0]])
            bounds = re.findall(r"s32\[\]\S* constant\((\d+)\)", condition)
            is_counted = len(bounds) == 1 and re.search(r"ROOT .* compare\(.*direction=LT", condition)
            return int(bounds[0]) if is_counted else iterations

        def of_line(line: str) -> int:
            if own := _CYCLES.search(line):
                return int(own[1]) if int(own[1]) < 2**62 else 0  # negative, or a mark for "unknown"
            branches = _BRANCHES.search(line)
            called = re.findall(r"[\w.\-]+", branches[1]) if branches else _CALLED.findall(line)
            return max(map(of_computation, called), default=0) * (trips(line) if " while(" in line else 1)

        @functools.cache
        def of_computation(name: str) -> int:
            return sum(map(of_line, computations[name]))

        return of_computation(entry)


def tracing_device() -> Device:
    """A device whose backend can write StableHLO."""
    if settings().backend != "numpy":
        return devices.current_device()
    with config(backend="auto"):
        return devices.current_device()


def interpreter() -> str | None:
    """The Python that has the TPU compiler, or None."""
    named = os.environ.get("TPUAPPS_TPU_PYTHON")
    return named or (sys.executable if importlib.util.find_spec("libtpu") else None)


def _without_network() -> list[str]:
    """A command prefix that takes the network away, where the system allows that."""
    prefix = ["unshare", "-rn"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else []


class _Compiler:
    """The subprocess. It stays for later requests, since starting takes longer than most compilations."""

    def __init__(self, python: str) -> None:
        script = importlib.resources.files(backends) / "tpu_compiler_main.py"
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (lives as long as the subprocess)
        self.process = subprocess.Popen(
            [*_without_network(), python, "-P", str(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env={**os.environ, **_OFFLINE},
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
            status = self.process.wait()
            self.log.seek(0)
            lines = self.log.read().strip().splitlines()
            if status < 0:  # a signal: the compiler aborts on some programs that it does not support
                cause = next((line for line in lines if "Check failed" in line), f"signal {-status}")
                raise UnsupportedError(f"The TPU compiler crashed on this program: {cause[:500]}")
            last_line = "".join(lines[-1:])
            raise DeviceError(
                f"The TPU compiler stopped: {last_line} "
                'Check that TPUAPPS_TPU_PYTHON names a Python with "jax[tpu]" installed.'
            )
        return json.loads(answer)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


_compilers: dict[str, _Compiler] = {}
_lock = threading.Lock()


@forks.in_forked_child
def _leave_compilers_to_the_parent() -> None:
    global _lock
    _lock = threading.Lock()
    for compiler in _compilers.values():
        atexit.unregister(compiler.close)
    _compilers.clear()


def analyse(stablehlo: str, target: str, shards: int = 1) -> Report:
    """Compile a program for a TPU."""
    python = interpreter()
    if python is None or shutil.which(python) is None:
        detail = f", but {python} is not a program" if python else ""
        raise DeviceError(
            f"compile=True needs the TPU compiler{detail}. Install "
            '"jax[tpu]" in a virtual environment of its own, and set TPUAPPS_TPU_PYTHON to its python.'
        )
    with _lock:
        if python not in _compilers or _compilers[python].process.poll() is not None:
            _compilers[python] = _Compiler(python)
        answer = _compilers[python].ask(
            {"program": stablehlo, "topology": _TOPOLOGIES[target], "shards": shards}
        )
    if "error" in answer:
        raise UnsupportedError(f"The {target} compiler refused this program: {answer['error']}")
    return Report(answer["text"], answer["temp_bytes"])
