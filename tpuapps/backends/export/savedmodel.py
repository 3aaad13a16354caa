"""Writing a program as a TensorFlow SavedModel."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpuapps.backends.base import FlatFunction, Raw, Spec


def named_results(function: FlatFunction, specs: Sequence[Spec]) -> Any:
    """`function` as a signature, whose inputs and outputs are named by their positions."""

    def serve(*inputs: Raw) -> dict[str, Raw]:
        return {f"output_{n}": tf.convert_to_tensor(result) for n, result in enumerate(function(*inputs))}

    return tf.function(serve, autograph=False).get_concrete_function(*_placeholders(specs))


def write(
    function: FlatFunction, specs: Sequence[Spec], nest: Callable[[Sequence[Raw]], Any], folder: str
) -> None:
    """The loaded model can be called. `nest` puts its results as the user's function gives them."""
    program = tf.function(lambda *inputs: list(function(*inputs)), jit_compile=True, autograph=False)
    module = tf.Module()
    module.__call__ = tf.function(
        lambda *inputs: nest(program(*inputs)), _placeholders(specs), autograph=False
    )
    tf.saved_model.save(module, folder, signatures=named_results(program, specs))


def _placeholders(specs: Sequence[Spec]) -> list[Any]:
    return [tf.TensorSpec(spec.shape, tf.as_dtype(spec.dtype), f"input_{n}") for n, spec in enumerate(specs)]
