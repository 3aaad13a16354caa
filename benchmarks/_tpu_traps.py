"""What makes a TPU plan poor: products that leave the matrix unit nearly idle, and large temporaries."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from unittest import mock

from tpuapps.runtime.planning import compilers

_PRODUCT = re.compile(r"stablehlo\.(dot_general|dot|convolution)\b(.*): \(tensor<(\S+)>, tensor<(\S+)>\)")
_KERNEL_AXES = re.compile(r"\]x\[(.*?)\]")
_TENSOR = re.compile(r"tensor<((?:\d+x)*)(complex<)?[a-z]+(\d+)")


def traps(stablehlo: str) -> Iterator[str]:
    """Each product of 64-bit numbers, which a TPU emulates, and each convolution of one channel to one."""
    for kind, attributes, left, right in _PRODUCT.findall(stablehlo):
        if re.search(r"[fi]64>?$", left):
            yield f"an emulated 64-bit {kind} of {left} and {right}"
        if kind == "convolution":
            sizes = dict(zip(_KERNEL_AXES.findall(attributes)[0].split(", "), right.split("x"), strict=False))
            if sizes["i"] == sizes["o"] == "1":
                yield f"a one-channel convolution of {left}"


def _input_and_output_bytes(stablehlo: str) -> int:
    (signature,) = re.findall(r"func\.func (?:public )?@main.*", stablehlo)
    return sum(
        math.prod(map(int, sizes.split("x")[:-1])) * max(int(bits) // 8, 1) * (2 if is_complex else 1)
        for sizes, is_complex, bits in _TENSOR.findall(signature)
    )


@dataclasses.dataclass
class Findings:
    """The byte counts are the largest among a call's programs, which run one after another.

    Temporaries are those in the chip's main memory. What the compiler keeps in vector memory is not counted.
    """

    traps: list[str] = dataclasses.field(default_factory=list)
    temp_bytes: int = 0
    input_and_output_bytes: int = 0

    @property
    def temporaries(self) -> float:
        """As a multiple of input plus output."""
        return self.temp_bytes / max(self.input_and_output_bytes, 1)


@contextlib.contextmanager
def watching() -> Iterator[Findings]:
    """Examine every program that is sent to the TPU compiler inside the block."""
    findings = Findings()
    analyse = compilers.analyse

    def watched(stablehlo: str, target: str, shards: int = 1) -> compilers.Report:
        report = analyse(stablehlo, target, shards)
        findings.traps += traps(stablehlo)
        findings.temp_bytes = max(findings.temp_bytes, report.temp_bytes)
        findings.input_and_output_bytes = max(
            findings.input_and_output_bytes, _input_and_output_bytes(stablehlo)
        )
        return report

    with mock.patch.object(compilers, "analyse", watched):
        yield findings
