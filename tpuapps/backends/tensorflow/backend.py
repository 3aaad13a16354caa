"""The TensorFlow backend: devices, transfers and compilation with XLA."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf

from tpuapps.backends import environment_default, hardware
from tpuapps.backends.as_written import AsWritten
from tpuapps.backends.base import Backend, Backward, Device, FlatFunction, Forward, Operator, Raw, Spec
from tpuapps.backends.tensorflow import gradients, internals, linalg, sessions
from tpuapps.backends.tensorflow.primitives import CPU_PRIMITIVES, PRIMITIVES, XLA_ONLY

# How eager TensorFlow says that it has no kernel for these dtypes, or for so many axes.
_NO_EAGER_KERNEL = (tf.errors.NotFoundError, tf.errors.UnimplementedError, tf.errors.InvalidArgumentError)
# A program that is exported or lowered may go to a TPU, whose compiler refuses the CPU's form of a sum.
_runs_here: ContextVar[bool] = ContextVar("tpuapps.runs_here", default=False)
_as_written = AsWritten(tf.is_symbolic_tensor, lambda raw: np.dtype(tf.as_dtype(raw.dtype).as_numpy_dtype))


class TensorFlowBackend(Backend):
    name = "tensorflow"
    missing_primitives = linalg.MISSING
    underived = gradients.UNDERIVED
    differentiates = True

    def __init__(self) -> None:
        self._names: dict[Device, str] = {}
        self._tried_tpu = False

    def devices(self, want_tpu: bool = False) -> list[Device]:
        starts_tpu = not self._tried_tpu and (want_tpu or hardware.shows_tpu())
        if starts_tpu or not self._names:
            # TensorFlow reads this as it starts a GPU, and would otherwise take nearly all of its memory.
            with environment_default("TF_FORCE_GPU_ALLOW_GROWTH", "true"):
                if starts_tpu:
                    self._tried_tpu = True
                    _start_tpu()
                self._names = self._find_devices()
        return list(self._names)

    def is_switched_off(self, kind: str) -> bool:
        present = tf.config.list_physical_devices(kind.upper())
        return bool(present) and not tf.config.get_visible_devices(kind.upper())

    def _find_devices(self) -> dict[Device, str]:
        found = {}
        for kind in ("tpu", "gpu", "cpu"):
            for index, logical in enumerate(tf.config.list_logical_devices(kind.upper())):
                if kind == "cpu":
                    found[hardware.cpu_device(self.name, index)] = logical.name
                else:
                    found[Device(kind, index, _model(kind, index), self.name, None)] = logical.name
        return found

    def describe(self, raw: Raw) -> tuple[tuple[int, ...], np.dtype]:
        return tuple(raw.shape), np.dtype(raw.dtype.as_numpy_dtype)

    def put(self, host: np.ndarray, device: Device) -> Raw:
        with tf.device(self._names[device]):
            tensor = tf.convert_to_tensor(host)
            return tensor if device.kind == "cpu" else tf.identity(tensor)

    def get(self, raw: Raw) -> np.ndarray:
        return np.asarray(raw.numpy())

    release = get  # `numpy()` already copies

    def apply(self, name: str, operands: Sequence[Raw], parameters: Mapping[str, Any], device: Device) -> Any:
        is_for_cpu = device.kind == "cpu" and (_runs_here.get() or tf.executing_eagerly())
        table = CPU_PRIMITIVES if is_for_cpu else PRIMITIVES
        if not tf.executing_eagerly():
            return _as_written.apply(
                functools.partial(_run, table), name, operands, device.kind, **parameters
            )
        with tf.device(self._names[device]):
            tensors = _tensors(operands)
            if name not in XLA_ONLY:
                try:
                    return PRIMITIVES[name](*tensors, **parameters)
                except _NO_EAGER_KERNEL:
                    pass
            specs = tuple(Spec(*self.describe(tensor)) for tensor in tensors)
            return _compiled_primitive(table[name], specs, tuple(parameters.items()), device.kind)(*tensors)

    def while_loop(
        self, test: Callable[..., Raw], body: FlatFunction, state: Sequence[Raw], device: Device
    ) -> Sequence[Raw]:
        return self._staged(lambda: tf.while_loop(test, lambda *now: body(*now), _tensors(state)), device)

    def cond(
        self, predicate: Raw, if_true: FlatFunction, if_false: FlatFunction, device: Device
    ) -> Sequence[Raw]:
        def choose() -> Sequence[Raw]:
            # tf.cond unpacks a list of one element.
            return tf.nest.flatten(tf.cond(tf.convert_to_tensor(predicate), if_true, if_false))

        return self._staged(choose, device)

    def _staged(self, function: FlatFunction, device: Device) -> Sequence[Raw]:
        """Add `function` to the program being traced, or else run it as a program of its own."""
        if not tf.executing_eagerly():
            return function()
        return self.compile(function, (), device)[0]()

    def is_placeholder(self, raw: Raw) -> bool:
        return tf.is_symbolic_tensor(raw)

    def vjp(
        self, function: FlatFunction, primals: Sequence[Raw], cotangents: Sequence[Raw]
    ) -> tuple[Sequence[Raw], Sequence[Raw]]:
        return gradients.vjp(function, _tensors(primals), _tensors(cotangents))

    def with_rule(self, forward: Forward, backward: Backward, operands: Sequence[Raw]) -> Sequence[Raw]:
        return gradients.with_rule(forward, backward, _tensors(operands))

    def trace(self, function: FlatFunction, specs: Sequence[Spec]) -> None:
        _jit(function).get_concrete_function(*_placeholders(specs))

    def compile(
        self, function: FlatFunction, specs: Sequence[Spec], device: Device, donated: tuple[int, ...] = ()
    ) -> tuple[FlatFunction, bool]:
        token = _runs_here.set(True)
        try:
            compiled = _compiled(function, specs, device.kind)
        finally:
            _runs_here.reset(token)
        name = self._names[device]

        def program(*raws: Raw) -> Sequence[Raw]:
            with tf.device(name):
                return compiled(*raws)

        return program, True

    def lower(self, function: FlatFunction, specs: Sequence[Spec], platform: str, shards: int = 1) -> str:
        if shards > 1:
            raise NotImplementedError('TensorFlow programs are not sharded. Use backend="jax".')
        return internals.stablehlo(_jit(function), _placeholders(specs))

    def wait(self, raws: Sequence[Raw]) -> None:
        if any("CPU" not in raw.device for raw in raws):
            tf.test.experimental.sync_devices()

    def is_foreign(self, value: Any) -> bool:
        if not isinstance(value, tf.Tensor | tf.Variable) and not hasattr(value, "__tf_tensor__"):
            return False
        tensor = tf.convert_to_tensor(value)  # reading a variable starts its watch
        return tf.is_symbolic_tensor(tensor) or internals.is_on_a_tape(tensor)

    def describe_foreign(self, value: Any) -> tuple[Spec, bool]:
        tensor = tf.convert_to_tensor(value)
        if not tensor.shape.is_fully_defined():
            raise ValueError(
                f"tpuapps compiles for fixed shapes, not {tensor.shape}. Use tf.ensure_shape first."
            )
        return Spec(*self.describe(tensor)), False

    def embed(self, operator: Operator, operands: Sequence[Any]) -> Sequence[Any]:
        return gradients.recorded(self._run_embedded, operator, _tensors(operands))

    def _run_embedded(self, operator: Operator, operands: Sequence[Raw]) -> Sequence[Raw]:
        if tf.executing_eagerly():
            return operator.run(*operands)
        token = _runs_here.set(True)
        try:
            results, status = _jit(lambda *raws: operator.trace(*raws))(*operands)
        finally:
            _runs_here.reset(token)
        message = "A check of tpuapps' has failed, at this value. Call the function eagerly to see why."
        asserted = [tf.debugging.Assert(tf.equal(status[0], 0), [message, status[1]])] if status else []
        with tf.control_dependencies(asserted):
            return list(map(tf.identity, results))

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError) or super().is_out_of_memory(error)


def _run(table: Mapping[str, Callable[..., Any]], name: str, /, *operands: Raw, **parameters: Any) -> Any:
    return table[name](*_tensors(operands), **parameters)


def _start_tpu() -> None:
    """Start the TPU system, unless the user's program has done so or TensorFlow cannot see one."""
    if internals.has_started_tpu():  # starting it again would erase the user's variables
        return
    address = os.environ.get("COLAB_TPU_ADDR")
    if address:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=f"grpc://{address}")
        tf.config.experimental_connect_to_cluster(resolver)
    elif tf.config.list_physical_devices("TPU"):
        # Naming the TPU keeps the resolver from asking a cloud metadata service for it.
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
    else:
        return
    tf.tpu.experimental.initialize_tpu_system(resolver)


def _model(kind: str, index: int) -> str:
    physical = tf.config.list_physical_devices(kind.upper())
    details = tf.config.experimental.get_device_details(physical[index]) if index < len(physical) else {}
    return details.get("device_name", kind.upper())


def _jit(function: Callable[..., Any]) -> Any:
    return tf.function(function, jit_compile=True, autograph=False)


def _compiled(function: Callable[..., Any], specs: Sequence[Spec], kind: str) -> Callable[..., Any]:
    concrete = _jit(function).get_concrete_function(*_placeholders(specs))
    if kind == "cpu":  # elsewhere, a session would pass every argument and result through the host
        return sessions.in_own_session(concrete, _placeholders(specs))
    return lambda *raws: concrete(*_tensors(raws))


def _tensors(raws: Sequence[Raw]) -> list[Raw]:
    return [raw if isinstance(raw, tf.Tensor) else tf.convert_to_tensor(raw) for raw in raws]


def _placeholders(specs: Sequence[Spec]) -> list[Any]:
    return [tf.TensorSpec(spec.shape, tf.as_dtype(spec.dtype)) for spec in specs]


@functools.lru_cache(maxsize=512)
def _compiled_primitive(
    function: Callable[..., Any], specs: tuple[Spec, ...], parameters: tuple[tuple[str, Any], ...], kind: str
) -> Any:
    def primitive(*operands: Raw) -> Any:
        return function(*operands, **dict(parameters))

    return _compiled(primitive, specs, kind)


create = TensorFlowBackend
