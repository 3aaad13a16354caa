"""What the HLO text of a compiled program shows: cycles, kernel launches and use of the matrix unit."""

import abc
import dataclasses
import functools
import re
from collections.abc import Callable

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(
    r"%?(?P<name>[\w.\-]+) = (?P<shape>.*?) (?P<opcode>[a-z][\w\-]*)\((?P<operands>[^)]*)"
)
_CYCLES = re.compile(r'"estimated_cycles":"(\d+)"')
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_CALLED = re.compile(r"(?:body|calls|to_apply|true_computation|false_computation)=%?([\w.\-]+)")
_CONDITION = re.compile(r"condition=%?([\w.\-]+)")
_BRANCHES = re.compile(r"branch_computations=\{([^}]*)\}")

_CONTROL_FLOW = {"while", "conditional", "call", "async-start"}
_WITHOUT_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_LIBRARY_PRODUCT = re.compile(r'custom_call_target="__(cublas\$(gemm|lt\$matmul)|cudnn\$conv)')
_GEMM_FUSION = re.compile(r'"kind":"__(triton\w*|cudnn\$fusion)"')
_ROUNDED_TO_TF32 = {"f32", "c64"}
# The types that tensor cores multiply, by the card's compute capability.
_TENSOR_CORES = {
    (7, 5): {"s8", "f16"},
    (8, 9): {"s8", "f16", "bf16", *_ROUNDED_TO_TF32},
    **dict.fromkeys([(8, 0), (9, 0)], frozenset({"s8", "f16", "bf16", *_ROUNDED_TO_TF32, "f64", "c128"})),
}


@dataclasses.dataclass(frozen=True)
class Report(abc.ABC):
    """A program as a device's compiler left it. A loop of unknown length makes `iterations` trips."""

    text: str
    temp_bytes: int

    @property
    @abc.abstractmethod
    def uses_matrix_unit(self) -> bool: ...

    def cycles(self, iterations: int = 1) -> int | None:
        """Estimated cycles with loops multiplied out, if the compiler estimates any."""
        return None

    def launches(self, iterations: int = 1) -> int | None:
        """Kernel launches with loops multiplied out, if the device runs a program as separate kernels."""
        return None

    @functools.cached_property
    def _computations(self) -> dict[str, list[str]]:
        """The lines of each computation. The program starts at "ENTRY"."""
        computations: dict[str, list[str]] = {}
        lines: list[str] = []
        for line in self.text.splitlines():
            if header := _COMPUTATION.match(line):
                lines = computations["ENTRY" if header[1] else header[2]] = []
            else:
                lines.append(line)
        return computations

    def _trips(self, loop: str, iterations: int) -> int:
        if known := _TRIPS.search(loop):
            return int(known[1])
        # Without that note, a counted loop's condition compares its counter with a constant.
        condition = "\n".join(self._computations[_CONDITION.findall(loop)[0]])
        bounds = re.findall(r"s32\[\]\S* constant\((\d+)\)", condition)
        is_counted = len(bounds) == 1 and re.search(r"ROOT .* compare\(.*direction=LT", condition)
        return int(bounds[0]) if is_counted else iterations

    def _total(self, own_cost: Callable[[str], int | None], iterations: int, *, with_conditions: bool) -> int:
        """Sum a cost over the program. A line without its own takes that of the dearest part it calls."""

        def of_line(line: str) -> int:
            if (own := own_cost(line)) is not None:
                return own
            branches = _BRANCHES.search(line)
            called = re.findall(r"[\w.\-]+", branches[1]) if branches else _CALLED.findall(line)
            once = max(map(of_computation, called), default=0)
            if " while(" not in line:
                return once
            trips = self._trips(line, iterations)
            if with_conditions and not _TRIPS.search(line):  # a GPU skips the test of a counted loop
                return trips * once + (trips + 1) * of_computation(_CONDITION.findall(line)[0])
            return trips * once

        @functools.cache
        def of_computation(name: str) -> int:
            return sum(map(of_line, self._computations[name]))

        return of_computation("ENTRY")


class TpuReport(Report):
    @property
    def uses_matrix_unit(self) -> bool:
        return " convolution(" in self.text

    def cycles(self, iterations: int = 1) -> int:
        def own_cycles(line: str) -> int | None:
            if own := _CYCLES.search(line):
                return int(own[1]) if int(own[1]) < 2**62 else 0  # negative, or a mark for "unknown"
            return None

        return self._total(own_cycles, iterations, with_conditions=False)


@dataclasses.dataclass(frozen=True)
class GpuReport(Report):
    capability: tuple[int, int]

    @property
    def uses_matrix_unit(self) -> bool:
        """Whether a product goes to cuBLAS, cuDNN or Triton in a type that the tensor cores take.

        XLA's own loops, which get products that are thin or of wide integers, never use them.
        """
        instructions = [match for line in self.text.splitlines() if (match := _INSTRUCTION.search(line))]
        types = {match["name"]: match["shape"].partition("[")[0] for match in instructions}
        products = [match for match in instructions if _LIBRARY_PRODUCT.search(match.string)]
        for fusion in (match.string for match in instructions if _GEMM_FUSION.search(match.string)):
            inside = map(_INSTRUCTION.search, self._computations[_CALLED.findall(fusion)[0]])
            products += [match for match in inside if match and match["opcode"] in ("dot", "convolution")]

        def is_on_tensor_cores(product: re.Match[str]) -> bool:
            dtype = types[product["operands"].partition(",")[0].lstrip("%")]
            if dtype in _ROUNDED_TO_TF32 and re.search(r"operand_precision\W+highest", product.string, re.I):
                return False
            return dtype in _TENSOR_CORES[self.capability]

        return any(map(is_on_tensor_cores, products))

    def launches(self, iterations: int = 1) -> int:
        def own_launches(line: str) -> int | None:
            match = _INSTRUCTION.search(line)
            if match is None or match["opcode"] in _WITHOUT_KERNEL or match["opcode"].endswith("-done"):
                return 0
            return None if match["opcode"] in _CONTROL_FLOW else 1

        return self._total(own_launches, iterations, with_conditions=True)
