"""NPBench's NumPy kernels, with only their import changed: python -m benchmarks.npbench [NAME ...]

`TPUAPPS_NPBENCH` names a checkout of github.com/spcl/npbench. Results and arguments are compared.
"""

import argparse
import copy
import functools
import json
import os
import runpy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps.bench.harness import Figure
from tpuapps.core import tree

CHECKOUT = Path(os.environ["TPUAPPS_NPBENCH"]) if os.environ.get("TPUAPPS_NPBENCH") else None
# At the small size every whole number is at most this, but for kernels that need more or run long.
SMALL = 7
SMALL_EXCEPTIONS = {
    "lenet": {"H": 16, "W": 16},
    "contour_integral": {"NM": 9},
    "nbody": {"tEnd": 0.5},
    "channel_flow": {"nu": 10.0},
}
WARM_RUNS = 5


def names() -> list[str]:
    return sorted(path.stem for path in (CHECKOUT / "bench_info").glob("*.json")) if CHECKOUT else []


@dataclass
class Kernel:
    original: Callable[..., Any]
    ours: Callable[..., Any]
    arguments: list[Any]

    @classmethod
    def load(cls, name: str, preset: str) -> "Kernel":
        assert CHECKOUT is not None
        info = json.loads((CHECKOUT / "bench_info" / f"{name}.json").read_text())["benchmark"]
        stem = CHECKOUT / "npbench" / "benchmarks" / info["relative_path"] / info["module_name"]
        values = dict(info["parameters"]["S" if preset == "small" else preset])
        if preset == "small":
            values = {key: min(x, SMALL) if type(x) is int else x for key, x in values.items()}
            values |= SMALL_EXCEPTIONS.get(name, {})
        if setup := info.get("init"):
            made = runpy.run_path(f"{stem}.py")[setup["func_name"]](*map(values.get, setup["input_args"]))
            outputs = setup["output_args"]
            values |= zip(outputs, made if len(outputs) > 1 else [made], strict=True)
        source, functions = Path(f"{stem}_numpy.py").read_text(), []
        for module in ("numpy", "tpuapps.numpy"):
            scope = {"__name__": name}
            exec(source.replace("import numpy as np", f"import {module} as np"), scope)  # noqa: S102
            functions.append(scope[info["func_name"]])
        return cls(*functions, [values[key] for key in info["input_args"]])

    def run(self, function: Callable[..., Any], on_device: bool = False) -> tuple[list[Any], float]:
        """The results and then the arguments, and the seconds of the call."""
        arguments = copy.deepcopy(self.arguments)
        if on_device:
            arguments = [tnp.asarray(x) if isinstance(x, np.ndarray) else x for x in arguments]
        with np.errstate(all="ignore"):
            start = time.perf_counter()
            results = function(*arguments)
            seconds = time.perf_counter() - start
        return tree.flatten((results, arguments))[0], seconds

    @functools.cached_property
    def expected(self) -> list[Any]:
        return self.run(self.original)[0]

    def is_right(self, found: Sequence[Any]) -> bool:
        return len(found) == len(self.expected) and all(map(_agree, found, self.expected))


def _agree(ours: Any, theirs: Any) -> bool:
    """Integers are equal. Floats have NumPy's dtype and gaps, and are near it in norm."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or ours.dtype.kind in "biu":
        return ours.dtype == theirs.dtype and np.array_equal(ours, theirs)
    finite = np.isfinite(theirs)
    error = np.linalg.norm(ours[finite] - theirs[finite])
    tolerance = 1e-5 if np.finfo(ours.dtype).bits == 32 else 1e-6
    is_near = error <= tolerance * np.linalg.norm(theirs[finite])
    return bool(is_near) and np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)


def outcome(kernel: Kernel, mode: str) -> str:
    """Whether a kernel is right "eager" on device arrays, under "jit", or compiled "whole"."""
    try:
        with ta.config(strict=mode == "whole"):
            function = kernel.ours if mode == "eager" else ta.jit(kernel.ours)
            return "right" if kernel.is_right(kernel.run(function, mode == "eager")[0]) else "WRONG"
    except ta.UnsupportedError:
        return "refused"


def rightness(chosen: Sequence[str], modes: Sequence[str]) -> Iterator[str]:
    kernels = {name: Kernel.load(name, "small") for name in chosen}
    for mode in modes:
        outcomes = {name: outcome(kernel, mode) for name, kernel in kernels.items()}
        others = [f"{name} {found}" for name, found in outcomes.items() if found != "right"]
        yield f"{mode}: {len(chosen) - len(others)} of {len(chosen)} right. {', '.join(others)}"


def speed(chosen: Sequence[str], preset: str) -> Iterator[str]:
    yield (
        "| Kernel | Ran as | Result | First call, s | NumPy, ms | `ta.jit`, ms | Ratio |\n" + "|---" * 7 + "|"
    )
    ratios, whole = {}, []
    for name in chosen:
        kernel = Kernel.load(name, preset)
        compiled = ta.jit(kernel.ours)
        with ta.profile() as profile:
            found, first = kernel.run(compiled)
        # One that compiles, but stays on NumPy to spare copies, counts among the whole ones all the same.
        how = "spared" if profile.steps[-1].reason.startswith("copying") else profile.steps[-1].strategy
        ours, theirs = (
            statistics.median(kernel.run(function)[1] for _ in range(WARM_RUNS))
            for function in (compiled, kernel.original)
        )
        # Only now, since BLAS's threads spin after NumPy's run, and would take a core from ours.
        result = "right" if kernel.is_right(found) else "WRONG"
        ratios[name] = theirs / ours
        whole += [ratios[name]] if how != "host" else []
        times = f"{first:.2f} | {theirs * 1e3:.2f} | {ours * 1e3:.2f} | {ratios[name]:.2f}"
        yield f"| {name} | {how} | {result} | {times} |"
    if whole:
        yield f"Geometric mean of the {len(whole)} that compile whole: {statistics.geometric_mean(whole):.2f}"
    yield f"Geometric mean of all: {statistics.geometric_mean(ratios.values()):.2f}"
    yield f"Slowest: {min(ratios, key=ratios.__getitem__)}, {min(ratios.values()):.2f}"


def cases() -> Iterator[Figure]:
    if CHECKOUT:
        yield Figure(
            "NPBench, small", lambda: "\n".join(["", *rightness(names(), ("eager", "jit", "whole"))])
        )
        yield Figure("NPBench, preset S", lambda: "\n".join(["", *speed(names(), "S")]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.npbench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the kernels to run (default: all)")
    parser.add_argument("--modes", default="eager,jit,whole", help="what to check at the small size")
    parser.add_argument("--preset", default="S", help="the size to time, or nothing")
    options = parser.parse_args()
    if not names():
        parser.error("set TPUAPPS_NPBENCH to a checkout of github.com/spcl/npbench")
    chosen = options.names or names()
    for line in rightness(chosen, options.modes.split(",")) if options.modes else ():
        print(line, flush=True)
    for line in speed(chosen, options.preset) if options.preset else ():
        print(line, flush=True)


if __name__ == "__main__":
    main()
