"""Compiled TensorFlow programs for the CPU that free their machine code when they are dropped.

XLA's programs are kept by the device that ran them, in a cache that never evicts, and the devices of eager
mode last as long as the process. A session has a CPU device of its own, which goes when the session does.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tpuapps.backends.base import ALIGNMENT, Raw

_WORTH_BORROWING = 1 << 18


class _Session(tf.compat.v1.Session):
    def __init__(self, graph: Any) -> None:
        self._process = os.getpid()
        # With -1, a program runs on its caller's thread, as in eager mode.
        options = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
        options.graph_options.rewrite_options.disable_meta_optimizer = True
        super().__init__(graph=graph, config=options)

    def __del__(self, process: Callable[[], int] = os.getpid) -> None:
        if process() == self._process:  # in a forked child, closing would crash on threads that are gone
            super().__del__()


def in_own_session(compiled: Callable[..., Any], placeholders: list[Any]) -> Callable[..., Any]:
    """`compiled`, a concrete function of these placeholders, taking tensors or host arrays."""
    # XLA compiles the calls in a graph, and not the graph that a session is given.
    caller = tf.function(lambda *raws: compiled(*raws), autograph=False).get_concrete_function(*placeholders)
    # Each run enters the graph, which a function's graph allows only one thread at a time to do.
    caller.graph.as_default = functools.partial(tf.Graph.as_default, caller.graph)
    session = _Session(caller.graph)
    feeds, fetches = ([tensor.name for tensor in tensors] for tensors in (caller.inputs, caller.outputs))

    def program(*raws: Raw) -> Any:
        if not tf.executing_eagerly():  # inside the user's own `tf.function`
            return caller(*map(tf.convert_to_tensor, raws))
        # Aligned arrays are read in place.
        arrays = map(np.asarray, (*raws, *caller.captured_inputs))
        outputs = session.run(fetches, dict(zip(feeds, arrays, strict=True))) if fetches else []
        return tf.nest.pack_sequence_as(caller.structured_outputs, list(map(_as_tensor, outputs)))

    return program


def _as_tensor(output: Any) -> Raw:
    """A large output as a tensor in the same memory, and any other as a copy."""
    is_large = output.nbytes >= _WORTH_BORROWING and output.dtype.kind in "biufc"
    if is_large and output.ctypes.data % ALIGNMENT == 0:
        return tf.experimental.dlpack.from_dlpack(output.__dlpack__())
    return tf.convert_to_tensor(output)
