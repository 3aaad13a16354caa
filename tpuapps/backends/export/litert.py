"""Writing a program as an int8 LiteRT file, and checking its operators against those of the Edge TPU.

LiteRT refuses XLA's operations, so the function is traced on a backend of its own. That works out whatever
does not depend on the inputs, and unrolls loops.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tpuapps.backends import hardware
from tpuapps.backends.base import Device, FlatFunction, Raw, Spec
from tpuapps.backends.export.litert_primitives import PRIMITIVES, is_known
from tpuapps.backends.export.savedmodel import named_results
from tpuapps.backends.numpy.backend import NumpyBackend
from tpuapps.backends.tensorflow.internals import litert_parts

schema, ConverterError = litert_parts()
MOST_UNROLLED_STEPS = 256
# The table of supported operations in Coral's "TensorFlow models on the Edge TPU", for runtime 14, less LSTM.
EDGE_TPU_OPERATORS = frozenset(
    (
        *("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "RSQRT", "QUANTIZE"),
        *("LOGISTIC", "TANH", "RELU", "RELU6", "RELU_N1_TO_1", "PRELU", "SOFTMAX", "L2_NORMALIZATION"),
        *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"),
        *("AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"),
        *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SPACE_TO_DEPTH"),
        *("SLICE", "STRIDED_SLICE", "SPLIT", "CONCATENATION", "PACK", "PAD"),
        *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    )
)
_WITHOUT_ACTIVATION = ("CONCATENATION", "AVERAGE_POOL_2D", "MAX_POOL_2D")
_LONGEST_SOFTMAX = 16_000
_OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


@dataclass(frozen=True)
class Unknown:
    """A value that depends on the inputs. Only float32 is quantised, so it stands for every float."""

    tensor: Any
    dtype: np.dtype


def _is_float(dtype: np.dtype) -> bool:
    return tf.as_dtype(dtype).is_floating


def _lowered(raw: Raw) -> Raw:
    if isinstance(raw, Unknown):
        return raw.tensor
    return raw.astype(np.float32, copy=False) if _is_float(raw.dtype) else raw


class LiteRTBackend(NumpyBackend):
    name = "litert"

    def devices(self, want_tpu: bool = False) -> list[Device]:
        return [hardware.cpu_device(self.name)]

    def describe(self, raw: Raw) -> tuple[tuple[int, ...], np.dtype]:
        return tuple(_lowered(raw).shape if isinstance(raw, Unknown) else raw.shape), raw.dtype

    def apply(self, name: str, operands: Sequence[Raw], parameters: Mapping[str, Any], device: Device) -> Any:
        if all(map(is_known, operands)):
            return super().apply(name, operands, parameters, device)
        if name == "barrier":
            return tuple(operands)
        if name not in PRIMITIVES:
            raise NotImplementedError(f"it has no operator for {name}")
        dtypes = [parameters["dtype"]] if "dtype" in parameters else [raw.dtype for raw in operands]
        if name in ("complex", "rfft") or any(dtype.kind == "c" for dtype in dtypes):
            raise NotImplementedError("it has no complex numbers")
        float_dtype = next(filter(_is_float, dtypes), np.dtype(np.float32))
        if "dtype" in parameters and _is_float(parameters["dtype"]):
            parameters = {**parameters, "dtype": np.dtype(np.float32)}

        def raised(result: Raw) -> Raw:
            dtype = np.dtype(tf.as_dtype(result.dtype).as_numpy_dtype)
            dtype = float_dtype if _is_float(dtype) else dtype
            return result.astype(dtype, copy=False) if is_known(result) else Unknown(result, dtype)

        results = PRIMITIVES[name](*map(_lowered, operands), **parameters)
        return tuple(map(raised, results)) if isinstance(results, tuple | list) else raised(results)

    def while_loop(
        self, test: Callable[..., Raw], body: FlatFunction, state: Sequence[Raw], device: Device
    ) -> Sequence[Raw]:
        steps = 0
        while _decided(test(*state), "a loop's length"):
            steps += not all(map(is_known, state))
            if steps > MOST_UNROLLED_STEPS:
                raise NotImplementedError(f"a loop takes more than {MOST_UNROLLED_STEPS} steps")
            state = body(*state)
        return state

    def cond(
        self, predicate: Raw, if_true: FlatFunction, if_false: FlatFunction, device: Device
    ) -> Sequence[Raw]:
        return if_true() if _decided(predicate, "a branch") else if_false()


create = LiteRTBackend


def _decided(predicate: Raw, subject: str) -> bool:
    if not is_known(predicate):
        raise NotImplementedError(f"{subject} depends on the input")
    return bool(predicate)


def convert(
    function: FlatFunction, specs: Sequence[Spec], samples: Sequence[Sequence[np.ndarray]]
) -> tuple[bytes, float]:
    """Give the file, and its largest error on `samples` as a share of the result's range.

    Each tensor's 256 levels span the values that it takes on `samples`. Raises NotImplementedError, with
    the reason, for a program that has no int8 form.
    """

    def program(*tensors: Raw) -> list[Raw]:
        results = function(
            *(Unknown(tensor, spec.dtype) for tensor, spec in zip(tensors, specs, strict=True))
        )
        if any(map(is_known, results)):
            raise NotImplementedError("a result does not depend on the input")
        return list(map(_lowered, results))

    def dataset() -> Iterator[dict[str, np.ndarray]]:
        for sample in samples:
            yield {f"input_{n}": np.array(value, np.float32) for n, value in enumerate(sample)}

    signature = named_results(program, [Spec(spec.shape, np.dtype(np.float32)) for spec in specs])
    converter = tf.lite.TFLiteConverter.from_concrete_functions([signature], tf.Module())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = dataset
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Statistics for quantized inputs")  # they come from the samples
        warnings.filterwarnings("ignore", r"\s*Warning: tf.lite.Interpreter is deprecated")
        try:
            content = converter.convert()
            return content, max(_error(content, signature, inputs) for inputs in dataset())
        except (ConverterError, RuntimeError) as error:
            raise NotImplementedError(f"its converter refused: {str(error).strip()[:300]}") from error


def _error(content: bytes, signature: Any, inputs: dict[str, np.ndarray]) -> float:
    run = tf.lite.Interpreter(model_content=content).get_signature_runner()
    codes = {}
    for name, details in run.get_input_details().items():
        if details["dtype"] != np.int8:
            raise NotImplementedError("an input takes part in no operation")
        scale, zero = details["quantization"]
        codes[name] = np.asarray(np.clip(np.round(inputs[name] / scale + zero), -128, 127), np.int8)
    exact = signature(**{name: tf.constant(values) for name, values in inputs.items()})
    errors = []
    for name, result in run(**codes).items():
        scale, zero = run.get_output_details()[name]["quantization"]
        wanted = exact[name].numpy().astype(np.float64)
        error = np.abs((result.astype(np.float64) - zero) * (scale or 1) - wanted).max(initial=0)
        # An int8 range always holds zero.
        errors.append(error / (wanted.max(initial=0) - wanted.min(initial=0) or 1))
    return float(np.nan_to_num(errors, nan=np.inf).max())


def edge_tpu_obstacles(content: bytes) -> list[str]:
    """What in a LiteRT file breaks the Edge TPU's published rules. Its compiler has the last word."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    obstacles = set()
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            code = model.operatorCodes[operator.opcodeIndex]
            name = _OPERATOR_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
            inputs = [graph.tensors[n] for n in operator.inputs if n >= 0]
            constants = [model.buffers[tensor.buffer].data for tensor in inputs]
            outputs = [graph.tensors[n] for n in operator.outputs]
            varying = outputs + [
                tensor for tensor, data in zip(inputs, constants, strict=True) if data is None
            ]
            if name not in EDGE_TPU_OPERATORS:
                obstacles.add(name)
            elif any(tensor.type != schema.TensorType.INT8 for tensor in varying):
                obstacles.add(f"{name} on values that are not int8")
            elif any(math.prod(tensor.shape[:-3]) > 1 for tensor in varying if tensor.shape is not None):
                obstacles.add(f"{name} on more than three axes")
            elif name == "FULLY_CONNECTED" and math.prod(outputs[0].shape[:-1]) > 1:
                obstacles.add(f"{name} on several rows")
            elif name == "STRIDED_SLICE" and (constants[3].view(np.int32) != 1).any():
                obstacles.add(f"{name} with a step")
            elif (
                name == "SOFTMAX"
                and not math.prod(inputs[0].shape) == inputs[0].shape[-1] <= _LONGEST_SOFTMAX
            ):
                obstacles.add(f"{name} on several rows or more than {_LONGEST_SOFTMAX:,} elements")
            elif name in _WITHOUT_ACTIVATION and operator.builtinOptions.fusedActivationFunction:
                obstacles.add(f"{name} with an activation")
    return sorted(obstacles)
