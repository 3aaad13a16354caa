"""What all the functions of `tpuapps.numpy` share: choosing a device, and compiling long formulae."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

from tpuapps.core import Array
from tpuapps.core.dispatch import ambient, as_device, current_trace, device_for, library_kernel, placing
from tpuapps.runtime import Device, config, current_target
from tpuapps.runtime.devices import current_device
from tpuapps.runtime.programs import Call

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
DeviceLike = Device | str | None


def named_device(name: str) -> Device:
    with config(device=name):
        return current_device()


def emulates_64_bit() -> bool:
    return not current_target().has_native_64_bit


def _first_device(arguments: tuple[Any, ...]) -> Device | None:
    for argument in arguments:
        for value in argument[:8] if isinstance(argument, list | tuple) else (argument,):
            if isinstance(value, Array):
                return value.device
    return None


def placed(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make new arrays on the device that `device=` names, or beside the first Array argument."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if current_trace() is not None:
            return function(*args, **kwargs)
        named: Any = kwargs.get("device")
        device = _first_device(args) if named is None else as_device(named)
        if device is None:
            return function(*args, **kwargs)
        with placing(device):
            return function(*args, **kwargs)

    return call


def run_fused(function: Callable[..., Result], *inputs: Any, **options: Hashable) -> Result:
    """Run `function` as one program, or as part of the one being traced. For loops and long formulae."""
    if current_trace() is not None:
        with library_kernel():
            return function(*inputs, **options)
    call, name = Call(function, inputs, options), function.__name__.lstrip("_")
    return ambient.in_range(name, inputs, device_for(*inputs), lambda device: call.run(device)[0])


def require_values(x: Array, caller: str, remedy: str) -> None:
    """Refuse a traced array where the shape of the result depends on its values."""
    x.require_concrete(f"the shape of {caller}'s result", remedy)
