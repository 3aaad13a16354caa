"""What every backend provides.

Primitives get operands of one dtype, non-negative axes and valid shapes: `tpuapps.core` sees to that.
`tpuapps/backends/numpy/backend.py` is their reference definition.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

# A framework's own array. Wherever one is expected, a NumPy array may stand as a constant.
Raw = Any
FlatFunction = Callable[..., Sequence[Raw]]
# A derivative rule. The first gives results and residuals. The second takes those residuals and the results'
# cotangents, and gives the operands' cotangents. On either side, None stands for zero.
Forward = Callable[..., tuple[Sequence[Raw], Sequence[Raw]]]
Backward = Callable[[Sequence[Raw], Sequence[Raw | None]], Sequence[Raw | None]]

# XLA on a CPU reads a host array in place only if it starts on a multiple of this: a cache line.
ALIGNMENT = 64

# Elementwise primitives carry the names, and the meaning, of NumPy's ufuncs.
UFUNCS = (
    *("negative", "absolute", "sign", "floor", "ceil", "rint", "sqrt", "exp", "expm1", "log", "log1p"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh"),
    *("arctanh", "isnan", "isinf", "isfinite", "invert", "conjugate"),
    *("add", "subtract", "multiply", "divide", "fmod", "power", "arctan2", "nextafter"),
    *("floor_divide", "remainder"),  # of integers, and not by zero
    *("maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
)


@dataclass(frozen=True)
class Device:
    """A processor that one backend can reach.

    `kind` is "tpu", "gpu" or "cpu"; `memory` is in bytes, or None where the framework does not tell.
    `count` is above 1 for several devices that work as one under `device="all"`.
    """

    kind: str
    index: int
    name: str
    backend: str
    memory: int | None
    count: int = 1

    def __hash__(self) -> int:
        return self.index  # it is in the key of every launch, and a process has few devices

    @property
    def label(self) -> str:
        """A short name, such as "cpu", "gpu:1" or "tpu×4"."""
        if self.count > 1:
            return f"{self.kind}×{self.count}"
        return f"{self.kind}:{self.index}" if self.index else self.kind


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class Operator(Protocol):
    """A traced call of ours, to be one operation in the caller's own use of a framework."""

    @property
    def device(self) -> Device: ...

    @property
    def operands(self) -> Sequence[Any]:
        """Each has a shape and a dtype, as each of `results` does."""

    @property
    def results(self) -> Sequence[Any]: ...

    def run(self, *raws: Raw) -> list[Raw]:
        """The results for arrays that have values."""

    def trace(self, *raws: Raw) -> tuple[list[Raw], list[Raw]]:
        """The results for placeholders, and the status of its checks if it has any: a code and a number."""

    def raise_failure(self, status: Any) -> None: ...

    def pulled_back(self, wanted: Sequence[bool], seeded: Sequence[bool]) -> "Operator":
        """From the operands and the cotangents of the `seeded` results to those of the `wanted` operands."""

    def batched(self, mapped: Sequence[bool], size: int) -> "Operator":
        """The same for `size` members, along a first axis of the `mapped` operands and of all results."""


class KernelError(RuntimeError):
    """A fused kernel did not compile, or gave a wrong result in its trial."""


class Backend(ABC):
    name: str
    # Primitives that the framework lacks or gets wrong. They are built from the others, above the backends.
    missing_primitives: frozenset[str] = frozenset()
    # Primitives whose derivative it lacks, or takes in another way than JAX. The runtime has rules for them.
    underived: frozenset[str] = frozenset()
    differentiates = False
    vectorizes = False
    # Whether its CPU programs read an aligned host array in place.
    borrows_host_memory = False
    # Whether it can write a result into the buffer of an operand.
    donates = False
    # What the framework said of each kind of device that it has but could not start.
    start_failures: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def devices(self, want_tpu: bool = False) -> list[Device]:
        """List devices, best first. A TPU is started only if `want_tpu` or the machine shows one."""

    def lacks_kernels(self, language: str, is_absent: bool = False) -> str | None:
        """Why it cannot run fused kernels in this language, or lower them for a device that `is_absent`."""
        return "its kernels need JAX"

    def is_switched_off(self, kind: str) -> bool:
        """Whether the user has told the framework itself to leave this kind of device alone."""
        return False

    def join(self, devices: Sequence[Device]) -> Device | None:
        """One device whose arrays and programs are sharded over these, if the framework can do that."""
        return None

    @abstractmethod
    def describe(self, raw: Raw) -> tuple[tuple[int, ...], np.dtype]:
        """Shape and dtype."""

    @abstractmethod
    def put(self, host: np.ndarray, device: Device) -> Raw:
        """Move an array to a device. The result may share its memory."""

    @abstractmethod
    def get(self, raw: Raw) -> np.ndarray:
        """Move an array to the host. The result may share its memory, and may be read-only."""

    def start_get(self, raw: Raw) -> None:
        """Have an array copied to the host as soon as it is computed, if the framework can."""
        return None

    def release(self, raw: Raw) -> np.ndarray:
        """Like `get`, but writable, for a program's output that nothing will read again."""
        return np.array(self.get(raw))

    @abstractmethod
    def apply(self, name: str, operands: Sequence[Raw], parameters: Mapping[str, Any], device: Device) -> Any:
        """Run or trace a primitive. Gives one array or a tuple of them."""

    def apply_now(
        self, name: str, operands: Sequence[Raw], parameters: Mapping[str, Any], device: Device
    ) -> Any:
        """`apply`, when no program is being traced."""
        return self.apply(name, operands, parameters, device)

    def overwrite(
        self, name: str, operands: Sequence[Raw], parameters: Mapping[str, Any], device: Device
    ) -> Raw:
        """`apply_now` for an update of the first operand, which nothing will read again."""
        return self.apply_now(name, operands, parameters, device)

    def run_now(self, staged: Callable[[], Sequence[Raw]], device: Device) -> Sequence[Raw]:
        """Call `staged`, which makes a loop or a branch, when no program is being traced."""
        return staged()

    @abstractmethod
    def while_loop(
        self, test: Callable[..., Raw], body: FlatFunction, state: Sequence[Raw], device: Device
    ) -> Sequence[Raw]: ...

    @abstractmethod
    def cond(
        self, predicate: Raw, if_true: FlatFunction, if_false: FlatFunction, device: Device
    ) -> Sequence[Raw]: ...

    def in_one_kernel(self, staged: Callable[[], Sequence[Raw]]) -> Sequence[Raw]:
        """Trace a part of a CPU's program that is best compiled whole, for one thread."""
        return staged()

    def is_placeholder(self, raw: Raw) -> bool:
        """Whether the framework is tracing this array."""
        return False

    def vjp(
        self, function: FlatFunction, primals: Sequence[Raw], cotangents: Sequence[Raw]
    ) -> tuple[Sequence[Raw], Sequence[Raw]]:
        """While tracing: the results, and the primals' cotangents for those of the first few results.

        As in JAX, complex cotangents are multiplied by the plain transpose, with no conjugate.
        """
        raise NotImplementedError

    def with_rule(self, forward: Forward, backward: Backward, operands: Sequence[Raw]) -> Sequence[Raw]:
        """The results of `forward`, for which `vjp` will call `backward`."""
        raise NotImplementedError

    def vmap(self, function: FlatFunction, stacks: Sequence[Raw]) -> Sequence[Raw]:
        """While tracing: `function` of each row of the stacks, all at once."""
        raise NotImplementedError

    @abstractmethod
    def trace(self, function: FlatFunction, specs: Sequence[Spec]) -> None:
        """Call `function` on placeholders of these shapes and discard the program."""

    @abstractmethod
    def compile(
        self, function: FlatFunction, specs: Sequence[Spec], device: Device, donated: tuple[int, ...] = ()
    ) -> tuple[FlatFunction, bool]:
        """Give a program for these shapes, and whether the compiler had to run.

        Where the framework can, the program is kept on disk, and may overwrite the `donated` arguments.
        """

    def lower(self, function: FlatFunction, specs: Sequence[Spec], platform: str, shards: int = 1) -> str:
        """Give the program as StableHLO text, sharded over so many devices."""
        raise NotImplementedError(f"the {self.name} backend builds no programs")

    @abstractmethod
    def wait(self, raws: Sequence[Raw]) -> None:
        """Return once these arrays have been computed."""

    def is_foreign(self, value: Any) -> bool:
        """Whether the user's own use of the framework is tracing this value, or recording its use."""
        return False

    def describe_foreign(self, value: Any) -> tuple[Spec, bool]:
        """Its shape and dtype, and whether it stands for a Python number."""
        raise NotImplementedError

    def callers_dtype(self, dtype: np.dtype) -> np.dtype:
        """The dtype in which the user's own use of the framework gets such a result."""
        return dtype

    def embed(self, operator: Operator, operands: Sequence[Any]) -> Sequence[Any]:
        """Apply `operator` to foreign values."""
        raise NotImplementedError

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)
