"""The JAX backend: devices, transfers and compilation."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from tpuapps.backends import hardware
from tpuapps.backends.as_written import AsWritten
from tpuapps.backends.base import Backend, Backward, Device, FlatFunction, Forward, Operator, Raw, Spec
from tpuapps.backends.jax import (
    cpu_faults,
    disk_cache,
    embedding,
    flattening,
    fused,
    huge_pages,
    internals,
    platforms,
    sharding,
)
from tpuapps.backends.jax.internals import enable_x64
from tpuapps.backends.jax.primitives import PRIMITIVES

_PRIMITIVE_PROGRAMS = 1024
_as_written = AsWritten(lambda raw: isinstance(raw, jax.core.Tracer), lambda raw: raw.dtype)


class JaxBackend(Backend):
    name = "jax"
    borrows_host_memory = True
    donates = differentiates = vectorizes = True

    def __init__(self) -> None:
        self._handles: dict[Device, Any] = {}
        self._meshes: dict[Device, Any] = {}
        self._primitive_program = functools.lru_cache(_PRIMITIVE_PROGRAMS)(self._compile_primitive)

    def devices(self, want_tpu: bool = False) -> list[Device]:
        if not self._handles:
            handles, self.start_failures = platforms.start(want_tpu)
            self._handles = {
                self._device(kind, index, handle): handle
                for kind, of_kind in handles.items()
                for index, handle in enumerate(of_kind)
            }
        return [device for device in list(self._handles) if device.count == 1]

    def _device(self, kind: str, index: int, handle: Any) -> Device:
        if kind == "cpu":
            return hardware.cpu_device(self.name, index)
        memory = (handle.memory_stats() or {}).get("bytes_limit")
        return Device(kind, index, handle.device_kind, self.name, memory)

    def lacks_kernels(self, language: str, is_absent: bool = False) -> str | None:
        return fused.lacking(language, is_absent)

    def is_switched_off(self, kind: str) -> bool:
        return platforms.is_switched_off(kind)

    def join(self, devices: Sequence[Device]) -> Device | None:
        first = devices[0]
        memory = first.memory and first.memory * (1 if first.kind == "cpu" else len(devices))
        joined = dataclasses.replace(first, memory=memory, count=len(devices))
        self._meshes[joined] = sharding.mesh_of([self._handles[device] for device in devices])
        self._handles[joined] = self._handles[first]
        return joined

    def _sharding(self, shape: tuple[int, ...], device: Device) -> Any:
        if device.count > 1:
            return sharding.sharding_for(shape, self._meshes[device])
        return internals.on_one_device(self._handles[device])

    def describe(self, raw: Raw) -> tuple[tuple[int, ...], np.dtype]:
        return raw.shape, raw.dtype

    def put(self, host: np.ndarray, device: Device) -> Raw:
        with enable_x64(True), jax.ensure_compile_time_eval():  # the user's own `jax.jit` would trace it
            return jax.device_put(_afresh(host), self._sharding(host.shape, device))

    def get(self, raw: Raw) -> np.ndarray:
        return np.asarray(raw)

    def start_get(self, raw: Raw) -> None:
        if not isinstance(raw, np.ndarray | np.generic | jax.core.Tracer):
            raw.copy_to_host_async()

    def release(self, raw: Raw) -> np.ndarray:
        view = np.asarray(raw)
        if view.dtype.kind == "V" or view.size == 0:
            return view.copy()
        # JAX marks the view read-only. The namespace keeps its memory alive.
        interface = {**view.__array_interface__, "data": (view.ctypes.data, False)}
        return np.asarray(SimpleNamespace(owner=view, __array_interface__=interface))

    def apply(self, name: str, operands: Sequence[Raw], parameters: Mapping[str, Any], device: Device) -> Any:
        # A jitted jnp function would keep its trace for every shape that it ever saw.
        with jax.disable_jit():
            return self._bind(name, operands, parameters, device)

    def _bind(self, name: str, operands: Sequence[Raw], parameters: Mapping[str, Any], device: Device) -> Any:
        with enable_x64(True), jax.default_device(self._handles[device]), jax.numpy_rank_promotion("allow"):
            return _as_written.apply(_run, name, operands, device.kind, **parameters)

    def apply_now(
        self, name: str, operands: Sequence[Raw], parameters: Mapping[str, Any], device: Device
    ) -> Any:
        """Left to JAX, each primitive would be compiled anew in every process."""
        if name == "slice" and max(parameters["steps"]) == 1:  # or a loop over x[i] compiles for each i
            starts = np.array(parameters["starts"], np.int64)
            name, operands = "dynamic_slice", [*operands, *starts]
            parameters = {"sizes": tuple((parameters["stops"] - starts).tolist())}
        if name == "constant" or not _can_run_alone(operands, device):
            return self._bind(name, operands, parameters, device)
        return self._primitive_program(name, _specs(operands), tuple(parameters.items()), device)(*operands)

    def overwrite(
        self, name: str, operands: Sequence[Raw], parameters: Mapping[str, Any], device: Device
    ) -> Raw:
        if not _can_run_alone(operands, device):
            return self._bind(name, operands, parameters, device)
        program = self._primitive_program(name, _specs(operands), tuple(parameters.items()), device, (0,))
        return program(*operands)

    def _compile_primitive(
        self,
        name: str,
        specs: Sequence[Spec],
        parameters: tuple[tuple[str, Any], ...],
        device: Device,
        donated: tuple[int, ...] = (),
    ) -> FlatFunction:
        def primitive(*raws: Raw) -> Any:
            return self.apply(name, raws, dict(parameters), device)

        return self.compile(primitive, specs, device, donated)[0]

    def run_now(self, staged: Callable[[], Sequence[Raw]], device: Device) -> Sequence[Raw]:
        """The arrays that `staged` reads become arguments, so that the stored program serves other values."""
        with enable_x64(True), jax.default_device(self._handles[device]):
            traced = jax.make_jaxpr(staged)()

            def evaluate(*arrays: Raw) -> Sequence[Raw]:
                return jax.core.eval_jaxpr(traced.jaxpr, arrays)

            if not _can_run_alone(traced.consts, device):
                return evaluate(*traced.consts)
        return self.compile(evaluate, _specs(traced.consts), device)[0](*traced.consts)

    def while_loop(
        self, test: Callable[..., Raw], body: FlatFunction, state: Sequence[Raw], device: Device
    ) -> Sequence[Raw]:
        with enable_x64(True), jax.default_device(self._handles[device]):
            return jax.lax.while_loop(lambda now: test(*now), lambda now: list(body(*now)), list(state))

    def cond(
        self, predicate: Raw, if_true: FlatFunction, if_false: FlatFunction, device: Device
    ) -> Sequence[Raw]:
        with enable_x64(True), jax.default_device(self._handles[device]):
            return jax.lax.cond(predicate, if_true, if_false)

    def in_one_kernel(self, staged: Callable[[], Sequence[Raw]]) -> Sequence[Raw]:
        return internals.in_one_kernel(staged)

    def is_placeholder(self, raw: Raw) -> bool:
        return isinstance(raw, jax.core.Tracer)

    def vjp(
        self, function: FlatFunction, primals: Sequence[Raw], cotangents: Sequence[Raw]
    ) -> tuple[Sequence[Raw], Sequence[Raw]]:
        def with_all_results(*raws: Raw) -> tuple[list[Raw], Sequence[Raw]]:
            results = function(*raws)
            return list(results[: len(cotangents)]), results

        with enable_x64(True), jax.numpy_rank_promotion("allow"):
            _, pullback, results = jax.vjp(with_all_results, *primals, has_aux=True)
            return results, pullback(list(cotangents))

    def with_rule(self, forward: Forward, backward: Backward, operands: Sequence[Raw]) -> Sequence[Raw]:
        def pull_back(residuals: Sequence[Raw], cotangents: Sequence[Raw]) -> tuple[Raw | None, ...]:
            return tuple(backward(residuals, [None if x.dtype == jax.float0 else x for x in cotangents]))

        function = jax.custom_vjp(lambda *raws: forward(*raws)[0])
        function.defvjp(forward, pull_back)
        return function(*operands)

    def vmap(self, function: FlatFunction, stacks: Sequence[Raw]) -> Sequence[Raw]:
        with enable_x64(True):
            return jax.vmap(function)(*stacks)

    def trace(self, function: FlatFunction, specs: Sequence[Spec]) -> None:
        with enable_x64(True):
            jax.eval_shape(function, *_placeholders(specs))

    def compile(
        self, function: FlatFunction, specs: Sequence[Spec], device: Device, donated: tuple[int, ...] = ()
    ) -> tuple[FlatFunction, bool]:
        handle = self._handles[device]
        shardings = [self._sharding(spec.shape, device) for spec in specs]
        is_sharded = device.count > 1
        if is_sharded:
            function = sharding.sharded(function, self._meshes[device])
        with enable_x64(True), jax.default_device(handle), fused.naming_failures():
            arguments = _placeholders(specs, shardings)
            traced = internals.trace(function, arguments, donated)
            allocate: Callable[[], Sequence[Raw]] = tuple
            if device.kind == "cpu" and not is_sharded:
                if flat := flattening.flattened(traced):
                    traced = internals.trace(flat, arguments, donated)
                results = _specs(jax.tree.leaves(traced.out_info))
                if large := huge_pages.wanted(results, [specs[index] for index in donated]):
                    buffers = _placeholders(large, [internals.on_one_device(handle)] * len(large))
                    traced = internals.with_buffers(traced, arguments, donated, buffers)
                    allocate = huge_pages.allocator(large, handle)
            lowered = internals.lower(traced)
            handles = list(self._meshes[device].devices) if is_sharded else [handle]
            text = lowered.as_text()
            options = cpu_faults.options_for(text) if device.kind == "cpu" else {}
            path = disk_cache.path_for(text, options, handles)
            executable = disk_cache.read(path, lowered, handles)
            compiled = executable is None
            if executable is None:
                executable = cpu_faults.compile_with(lowered, options)
                disk_cache.write(path, executable)

        def program(*raws: Raw) -> Sequence[Raw]:
            arrays = list(map(_afresh, raws))
            with enable_x64(True):
                # An earlier program may have left its output cut another way.
                return executable(*(jax.device_put(arrays, shardings) if is_sharded else arrays), *allocate())

        return program, compiled

    def lower(self, function: FlatFunction, specs: Sequence[Spec], platform: str, shards: int = 1) -> str:
        shardings = None
        if shards > 1:
            mesh = sharding.imagined_mesh(shards)
            function = sharding.sharded(function, mesh)
            shardings = [sharding.sharding_for(spec.shape, mesh) for spec in specs]
        with enable_x64(True):
            return internals.lower(
                internals.trace(function, _placeholders(specs, shardings)), (platform,)
            ).as_text()

    def wait(self, raws: Sequence[Raw]) -> None:
        for raw in raws:
            raw.block_until_ready()

    def is_foreign(self, value: Any) -> bool:
        return self.is_placeholder(value)

    def describe_foreign(self, value: Any) -> tuple[Spec, bool]:
        return Spec(value.shape, value.dtype), value.weak_type

    def callers_dtype(self, dtype: np.dtype) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(dtype)

    def embed(self, operator: Operator, operands: Sequence[Any]) -> Sequence[Any]:
        return embedding.apply(operator, operands)

    def is_out_of_memory(self, error: Exception) -> bool:
        # JAX raises ValueError for some failed allocations and its runtime error for the others.
        reported = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        from_jax = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
        return (from_jax and reported) or super().is_out_of_memory(error)


def _run(name: str, /, *operands: Raw, **parameters: Any) -> Any:
    return (fused.launch if name == "fused" else PRIMITIVES[name])(*operands, **parameters)


def _afresh(raw: Raw) -> Raw:
    """JAX remembers a NumPy array that the user's own code has narrowed to 32 bits, by its identity."""
    return raw.view() if isinstance(raw, np.ndarray) else raw


def _can_run_alone(operands: Sequence[Raw], device: Device) -> bool:
    """Not in the user's own transformation or `disable_jit`, nor on shards, whose layout JAX carries."""
    is_traced = any(isinstance(raw, jax.core.Tracer) for raw in operands)
    return device.count == 1 and not is_traced and not jax.config.jax_disable_jit


def _specs(operands: Sequence[Raw]) -> tuple[Spec, ...]:
    return tuple(Spec(raw.shape, raw.dtype) for raw in operands)


def _placeholders(specs: Sequence[Spec], shardings: Sequence[Any] | None = None) -> list[Any]:
    pairs = zip(specs, shardings or [None] * len(specs), strict=True)
    return [jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=layout) for spec, layout in pairs]


create = JaxBackend
