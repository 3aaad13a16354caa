"""Another library's gradient cannot pass through the host, so values that it is recording are refused."""

from typing import Any

from tpuapps import backends
from tpuapps.core.errors import UnsupportedError


def require_unwatched(value: Any) -> None:
    """JAX and PyTorch raise by themselves when such a value becomes a NumPy array. TensorFlow does not."""
    if not backends.is_imported("tensorflow"):
        return
    if isinstance(value, list | tuple) and len(value) <= 64:  # a longer one holds numbers
        for item in value:
            require_unwatched(item)
    is_tensor = type(value).__module__.startswith(("tensorflow.", "keras.")) and hasattr(value, "numpy")
    if is_tensor and backends.load("tensorflow").is_watched(value):
        raise UnsupportedError(
            "A tf.GradientTape is watching this tensor, but no gradient passes through tpuapps. Pass "
            "tf.stop_gradient(x) to treat it as a constant, or write this step with TensorFlow's functions."
        )
