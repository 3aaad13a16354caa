"""The errors that tpuapps adds to Python's."""


class DeviceError(RuntimeError):
    """The device or backend that was asked for is not there."""


class MissingBackendError(DeviceError, ImportError):
    """The framework behind a backend is not installed."""


class UnsupportedError(NotImplementedError):
    """No permitted strategy can do this work. A strategy's `cost` raises it, with a reason, to step aside."""


class ForeignValueError(UnsupportedError):
    """A value that the caller's own JAX or TensorFlow is tracing was met outside a program made for it."""

    def __init__(self, message: str, framework: str = "") -> None:
        super().__init__(message)
        self.framework = framework


class MemoryLimitError(MemoryError):
    """Even the smallest piece of the work needs more memory than the limit allows."""


class TracedValueError(TypeError):
    """Python asked for the value of an array that is only a placeholder while a program is traced."""


class UntraceableError(UnsupportedError, TracedValueError):
    """A function cannot be one program, and `strict=True` rules out running it on NumPy."""
