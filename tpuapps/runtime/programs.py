"""Turning a Python function of arrays into a compiled program, and the bounded cache of those programs."""

import contextvars
import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tpuapps import backends
from tpuapps.backends import Device, Spec, hardware
from tpuapps.core import Array, activity, tree
from tpuapps.core.dispatch import Trace, as_host, emulates_bf16, raw_on, to_device, tracing, wrap
from tpuapps.core.primitives.conversion import asarray, is_weak, with_weakness
from tpuapps.runtime.configuration import settings
from tpuapps.runtime.forks import in_forked_child

CACHE_SIZE = 256
# A program's many small allocations pin the heap between freed arrays, so new shapes would grow it.
_PROGRAMS_PER_TRIM = 4
_programs_made = itertools.count(1)


class Call:
    """A function with its arguments: `inputs` become a program's parameters, `options` are built into it."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Any,
        options: Mapping[str, Hashable],
        donated: tuple[int, ...] = (),
    ) -> None:
        self.donated = donated  # the leaves whose buffers the program may overwrite
        self.function = function
        self.options = options
        leaves, self._structure = tree.flatten(inputs)
        self._weak = tuple(map(is_weak, leaves))
        self.leaves = [leaf if isinstance(leaf, Array) else as_host(leaf) for leaf in leaves]
        self.specs = tuple(Spec(leaf.shape, leaf.dtype) for leaf in self.leaves)

    @property
    def inputs(self) -> Any:
        return tree.unflatten(self._structure, self.leaves)

    @property
    def signature(self) -> Hashable:
        """Equal for two calls that one program can serve."""
        # 1, 1.0 and True are equal as keys, but make different programs.
        options = tuple((name, value, exact_types(value)) for name, value in self.options.items())
        return self.function, self._structure, self.specs, self._weak, options, self.donated

    def flat_function(self, trace: Trace, structures: list[Hashable]) -> Callable[..., Sequence[Any]]:
        """The function on a backend's own arrays. Tracing it puts its result's nesting in `structures`."""
        # Programs outlive calls, so this must not keep the arguments alive.
        function, options, structure, weak = self.function, self.options, self._structure, self._weak
        device = trace.device

        def program(*raws: Any) -> Sequence[Any]:
            with tracing(trace):
                arrays = (wrap(raw, device, flag) for raw, flag in zip(raws, weak, strict=True))
                leaves, result_structure = tree.flatten(
                    function(*tree.unflatten(structure, arrays), **options)
                )
                structures[:] = [result_structure]
                return [raw_on(to_device(leaf, device), device) for leaf in leaves]

        return program

    def array_sizes(self, device: Device) -> list[int]:
        """The bytes of each array that the function takes or makes, in order."""
        sizes: list[int] = []
        backends.load(device.backend).trace(self.flat_function(Trace(device, sizes), []), self.specs)
        return sizes

    def result_specs(self, device: Device) -> list[Spec]:
        """The shapes and dtypes of what the function gives, without running it."""
        backend, function = backends.load(device.backend), self.flat_function(Trace(device), [])
        specs: list[Spec] = []

        def described(*raws: Any) -> Sequence[Any]:
            results = function(*raws)
            specs.extend(Spec(*backend.describe(raw)) for raw in results)
            return results

        backend.trace(described, self.specs)
        return specs

    def stablehlo(self, device: Device, platform: str, shards: int = 1) -> str:
        return backends.load(device.backend).lower(
            self.flat_function(Trace(device), []), self.specs, platform, shards
        )

    def key(self, device: Device) -> tuple[Any, ...]:
        """Under which `cache` holds this call's program. It starts with the backend."""
        config = settings()
        return (
            backends.load(device.backend),
            self.signature,
            device,
            config.plan_for,
            config.precision,
            emulates_bf16(),
            hardware.cores() == 1,
        )

    def program(self, device: Device) -> tuple["Program", bool]:
        """This call's program, and whether it had to be compiled."""
        if (program := cache.get(key := self.key(device))) is not None:
            return program, False
        with _compiling:  # threads that want the same program wait for the first one's
            if (program := cache.get(key)) is not None:
                return program, False
            structures: list[Hashable] = []
            flat = self.flat_function(Trace(device), structures)
            context = contextvars.copy_context()
            context.run(hardware.spares_memory.set, settings().memory_limit is not None)
            arguments = flat, self.specs, device, self.donated
            executable, compiled = context.run(backends.load(device.backend).compile, *arguments)
            cache.add(key, program := Program(executable, structures))
            if next(_programs_made) % _PROGRAMS_PER_TRIM == 0:
                hardware.return_freed_memory()
            return program, compiled

    def run(self, device: Device, *, to_the_end: bool = False) -> tuple[Any, bool]:
        """Start the call on `device`. Gives its result, and whether it had to be compiled.

        A CPU runs one thread's programs one after another, so threads that share it go on `to_the_end`.
        """
        program, compiled = self.program(device)
        start = functools.partial(program.executable, *[raw_on(leaf, device) for leaf in self.leaves])
        # TensorFlow compiles during a program's first run, and during any that starts before that has ended.
        compiles = device.backend == "tensorflow" and not program.has_run
        results = [
            wrap(raw, device) for raw in activity.launch(start, device, self.leaves, compiles=compiles)
        ]
        if to_the_end:
            backends.load(device.backend).wait([result.raw for result in results])
        program.has_run = True
        activity.arrive_together(results)
        return tree.unflatten(program.structures[0], results), compiled


def as_traced(inputs: Any) -> Any:
    """The arguments of a function that joins the program being traced, as it would get them from a call."""
    return tree.map_leaves(lambda leaf: with_weakness(asarray(leaf), is_weak(leaf)), inputs)


def exact_types(value: Any) -> Any:
    if isinstance(value, float) and value == 0:
        return repr(value)  # tells -0.0 from 0.0
    return tuple(map(exact_types, value)) if isinstance(value, tuple) else type(value)


@dataclass
class Program:
    executable: Callable[..., Sequence[Any]]
    structures: list[Hashable]
    has_run: bool = False


class BoundedCache:
    """Keeps the most recently used `capacity` values. Safe across threads."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Any:
        with _caching:
            value = self._entries.get(key)
            if value is not None:
                self._entries.move_to_end(key)
            return value

    def add(self, key: Hashable, value: Any) -> None:
        with _caching:
            self._entries[key] = value
            while len(self._entries) > self.capacity:
                self._entries.popitem(last=False)


cache = BoundedCache(CACHE_SIZE)
_caching, _compiling = threading.RLock(), threading.RLock()


@in_forked_child
def _renew_locks() -> None:
    global _caching, _compiling
    _caching, _compiling = threading.RLock(), threading.RLock()
