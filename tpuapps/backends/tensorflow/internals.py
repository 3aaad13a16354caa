"""All that the backend and the exports take from outside TensorFlow's public interface.

What is looked up by name does nothing once it has moved. `tests/backends/test_internals.py` notices that.
"""

import sys
from collections.abc import Sequence
from typing import Any

from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python.ops import gradients_util

__all__ = [
    "has_started_tpu",
    "is_on_a_tape",
    "litert_parts",
    "set_gradient",
    "stablehlo",
    "xla",
    "xla_data_pb2",
]

TPU_REGISTRY = "tensorflow.python.tpu.tpu_strategy_util"


def has_started_tpu() -> bool:
    return bool(getattr(sys.modules.get(TPU_REGISTRY), "get_initialized_tpu_systems", dict)())


def is_on_a_tape(tensor: Any) -> bool:
    """Whether a `GradientTape` or a `ForwardAccumulator` would record an operation on `tensor`."""
    return gradients_util.PossibleTapeGradientTypes([tensor]) != gradients_util.POSSIBLE_GRADIENT_TYPES_NONE


def set_gradient(operation: Any, gradient: Any) -> None:
    """`tf.custom_gradient` would register the rule for good, and with it the whole graph."""
    operation._gradient_function = gradient


def stablehlo(function: Any, placeholders: Sequence[Any]) -> str:
    """The text of a `tf.function` that XLA compiles."""
    return function.experimental_get_compiler_ir(*placeholders)(stage="stablehlo")


def litert_parts() -> tuple[Any, Any]:
    """LiteRT's file schema and its converter's error. Only an export fails if these have moved."""
    from tensorflow.lite.python import schema_py_generated
    from tensorflow.lite.python.convert_phase import ConverterError

    return schema_py_generated, ConverterError
