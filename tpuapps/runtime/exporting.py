"""`export`: a function as a file that runs without tpuapps."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tpuapps import backends
from tpuapps.core import dtypes, tree
from tpuapps.core.dispatch import Trace
from tpuapps.core.errors import MissingBackendError, UnsupportedError
from tpuapps.core.primitives.reductions import fencing_reductions
from tpuapps.outputs import format_suffix, open_output, replacing
from tpuapps.runtime import devices
from tpuapps.runtime.compiled import Compiled, jit
from tpuapps.runtime.configuration import config, settings
from tpuapps.runtime.planning import compilers
from tpuapps.runtime.programs import Call

_FORMATS = ("savedmodel", "litert", "stablehlo")
_FORMAT_OF_SUFFIX = {".tflite": "litert", ".mlir": "stablehlo"}
_NOTABLE_ERROR = 0.1
_SAVEDMODEL_ENTRIES = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}


def export(
    function: Callable[..., Any],
    /,
    *example_args: Any,
    path: str | os.PathLike[str],
    format: str | None = None,
    calibration: Iterable[Sequence[Any]] = (),
) -> Path:
    """Write a `ta.jit` function to `path`, for the shapes and dtypes of `example_args`, and give that path.

    `format` is "savedmodel" (a folder), "litert" (an int8 file) or "stablehlo" (text). Left out, it follows a
    suffix of .tflite or .mlir, and is otherwise "savedmodel". Static arguments, and arrays that the function
    closes over, are built in. LiteRT's int8 ranges are those met on `example_args` and on each tuple of
    arguments in `calibration`; a warning tells of a large error on them, or of an operator that the Edge TPU
    lacks.

    >>> import tempfile, numpy as np, tpuapps as ta
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = ta.export(ta.jit(lambda x: x @ x), np.eye(2), path=f"{folder}/square.mlir")
    ...     "stablehlo.dot" in file.read_text()
    True
    """
    if not callable(function):
        raise TypeError(f"export needs a function and then example arguments, but got {function!r}.")
    compiled = function if isinstance(function, Compiled) else jit(function)
    target = Path(path).expanduser().resolve()
    if format is None:
        format = _FORMAT_OF_SUFFIX.get(format_suffix(target), "savedmodel")
    if format not in _FORMATS:
        raise ValueError(f'export: format must be "savedmodel", "litert" or "stablehlo", not {format!r}.')
    calls = [compiled.prepare(*example_args), *(_sample(compiled, args) for args in calibration)]
    if len(calls) > 1 and format != "litert":
        raise ValueError(f'export: calibration is for format="litert", but "{format}" is not quantised.')
    _require_replaceable(target, is_folder=format == "savedmodel")
    target.parent.mkdir(parents=True, exist_ok=True)
    if format == "savedmodel":
        with replacing(target) as draft:
            _write_savedmodel(calls[0], draft)
    else:
        content = _litert(compiled.__name__, calls) if format == "litert" else _stablehlo(calls[0]).encode()
        with open_output(target, "wb") as stream:
            stream.write(content)
    return Path(path).expanduser()


def _sample(compiled: Compiled, args: Any) -> Call:
    if not isinstance(args, tuple | list):
        raise TypeError(
            "export: calibration holds tuples of arguments. For one argument, write [(x,), (y,)]."
        )
    return compiled.prepare(*args)


def _stablehlo(call: Call) -> str:
    device = compilers.tracing_device()
    with fencing_reductions():
        return call.stablehlo(device, compilers.PLATFORMS[devices.target_for(device, settings()).kind])


def _load_tensorflow(format: str) -> None:
    if not backends.is_installed("tensorflow"):
        raise MissingBackendError(
            f'export: format="{format}" needs TensorFlow. Run `pip install tensorflow`, or use "stablehlo".'
        )
    backends.load("tensorflow")


def _write_savedmodel(call: Call, folder: Path) -> None:
    _load_tensorflow("savedmodel")
    from tpuapps.backends.export import savedmodel

    structures: list[Hashable] = []
    # The model is only traced here, so the CPU can stand for the device that `plan_for` names.
    with config(backend="tensorflow", device="cpu"), fencing_reductions():
        function = call.flat_function(Trace(devices.current_device()), structures)
        savedmodel.write(
            function, call.specs, lambda results: tree.unflatten(structures[0], results), str(folder)
        )


def _litert(name: str, calls: Sequence[Call]) -> bytes:
    samples = [_calibration_values(name, call, calls[0]) for call in calls]
    _load_tensorflow("litert")
    from tpuapps.backends.export import litert

    device = backends.load(litert.LiteRTBackend.name).devices()[0]
    # A TPU's plans cut floats into exact limbs, which is of no use on 8 bits.
    with config(plan_for="cpu"):
        try:
            content, error_share = litert.convert(
                calls[0].flat_function(Trace(device), []), calls[0].specs, samples
            )
        except NotImplementedError as error:
            raise UnsupportedError(
                f'export: {name} has no int8 LiteRT form, because {error}. Use "savedmodel" or "stablehlo".'
            ) from error
    if error_share > _NOTABLE_ERROR:
        warnings.warn(
            f"export: in int8, {name} is off by up to {error_share:.0%} of its result's range. "
            "Export fewer steps, bring the values near zero, or use another format.",
            stacklevel=3,
        )
    if obstacles := litert.edge_tpu_obstacles(content):
        warnings.warn(
            f"export: an Edge TPU would leave part of {name} to the CPU: it lacks {', '.join(obstacles)}.",
            stacklevel=3,
        )
    return content


def _calibration_values(name: str, call: Call, example: Call) -> list[np.ndarray]:
    values = [np.asarray(leaf) for leaf in call.leaves]
    if not values or any(dtypes.kind(value.dtype) != "f" or not value.size for value in values):
        found = ", ".join(f"{value.dtype}{list(value.shape)}" for value in values) or "no argument"
        raise TypeError(
            f"export: LiteRT quantises floats, but {name} gets {found}. Give non-empty float arrays, "
            "and name other arguments in static_argnames."
        )
    shapes, wanted = ([spec.shape for spec in one.specs] for one in (call, example))
    if shapes != wanted:
        raise ValueError(f"export: a calibration sample has shapes {shapes}, but the example has {wanted}.")
    with np.errstate(over="ignore"):
        values = [value.astype(np.float32) for value in values]
    if not all(np.isfinite(value).all() for value in values):
        raise ValueError(f"export: the arguments of {name} set the int8 ranges, so they must be finite.")
    return values


def _require_replaceable(target: Path, is_folder: bool) -> None:
    if not target.exists():
        return
    entries = set(os.listdir(target)) if target.is_dir() else None
    is_model = entries is not None and "saved_model.pb" in entries and entries <= _SAVEDMODEL_ENTRIES
    if is_folder and not is_model and entries != set():
        raise FileExistsError(f"export: {target} exists and is not just a SavedModel. Choose another path.")
    if not is_folder and not target.is_file():
        raise FileExistsError(
            f"export: {target} exists and is not a file. Give the name of the file to write."
        )
