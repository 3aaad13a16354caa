"""The papers' benchmarks: a package for each paper, and a module for each of its applications."""

import importlib
import pkgutil
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class Paper:
    """What a paper reports, and on what. `metrics` are its measures of error."""

    title: str
    claim: str
    hardware: str
    metrics: tuple[str, ...] = ("relative error",)
    differences: str = ""


PAPERS = {
    "gptpu": Paper(
        "GPTPU (SC'21)",
        "2.46× one CPU core, with 40% less energy",
        "an 8-bit Edge TPU",
        ("RMSE %", "error rate %"),
        "The paper's own sizes are not confirmed. Baselines here are not held to one core.",
    ),
    "tcudb": Paper(
        "TCUDB (SIGMOD'22) and the Star Schema Benchmark",
        "up to 288× a GPU query engine",
        "an RTX 3090's tensor cores, with fp16 operands",
        differences="Sums here are exact, and the baseline is DuckDB on the CPU.",
    ),
    "simd2": Paper(
        "SIMD² (ISCA'22)",
        "up to 38.59× CUDA programs, and 6.94× on average",
        "a projection for proposed hardware, from fp16 products timed on an RTX 3080",
        differences="Here the semiring products really run.",
    ),
    "shmt": Paper(
        "SHMT (MICRO'23)",
        "1.95× the GPU alone, with 51% less energy (from secondary sources)",
        "a Jetson Nano with an Edge TPU",
        ("error rate %", "1 − SSIM"),
        "Images are synthetic, and int8 is quantised arithmetic, not a trained model of the kernel.",
    ),
    "nds": Paper(
        "NDS (MICRO'21)",
        "5.73× linear storage",
        "custom storage hardware that feeds a GPU",
        differences="Software can imitate only the layout: tpuapps reads tiles, the baseline a row-major "
        "file, both from a warm file cache.",
    ),
    "stencils": Paper(
        "ConvStencil (PPoPP'24) and the TPU Ising model (SC'19)",
        "2.89 to 42.62× cuDNN (from a secondary source); Ising 10% above a V100",
        "an A100's fp64 tensor cores; a TPU core",
    ),
    "alignment": Paper(
        "CUDASW++4.0",
        "up to 5.71 × 10¹² cells a second",
        "an H100, with half-precision and DPX instructions, not matrix products",
    ),
    "tensor-calculus": Paper(
        "Tensor calculus on fields of 3 × 3 tensors", "none: no paper's figure applies", "none"
    ),
}


def applications(suite: str) -> list[ModuleType]:
    package = importlib.import_module(f"{__name__}.{suite.replace('-', '_')}")
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    return [importlib.import_module(f"{package.__name__}.{name}") for name in names if name != "shared"]
