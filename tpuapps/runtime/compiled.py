"""`jit`: a user's function as one compiled program."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, overload

import numpy as np

from tpuapps import core
from tpuapps.backends import Device
from tpuapps.core import Array, tree
from tpuapps.core.dispatch import current_trace, with_room
from tpuapps.core.errors import UnsupportedError
from tpuapps.runtime import devices
from tpuapps.runtime.configuration import settings
from tpuapps.runtime.planning.plans import Explanation, PlanEnds, PlanStep, current_explanation
from tpuapps.runtime.programs import Call, as_traced
from tpuapps.runtime.report import profiling
from tpuapps.runtime.tiling import blocks

_REASON = "one program for these exact shapes"


def peak_bytes(sizes: list[int], inputs: int) -> int:
    """Estimate a program's memory: its inputs, and three of its largest arrays alive at once."""
    return sum(sizes[:inputs]) + sum(sorted(sizes[inputs:])[-3:])


def _how(in_blocks: blocks.Blocks | None) -> tuple[str, int]:
    """The reason and the number of batches, for plans and profiles."""
    return (blocks.REASON, in_blocks.count) if in_blocks else (_REASON, 1)


def _run(call: Call, in_blocks: blocks.Blocks | None, device: Device) -> tuple[Any, bool]:
    result, compiled = in_blocks.run(call.leaves, device) if in_blocks else call.run(device)
    # A device may read a host argument in place, so the caller must wait before it can write to one.
    if any(isinstance(leaf, np.ndarray) and leaf.ndim for leaf in call.leaves):
        core.block_until_ready(result)
    return result, compiled


class Compiled:
    """What `jit` returns. The plain function is `__wrapped__`."""

    is_explainable = True
    __name__: str

    def __init__(self, function: Callable[..., Any], static_argnames: tuple[str, ...]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._function = function
        self._static_names = static_argnames
        self._static_positions: dict[int, str] = {}
        if static_argnames:
            parameters = inspect.signature(function).parameters
            takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
            if not takes_any and (unknown := [name for name in static_argnames if name not in parameters]):
                raise ValueError(
                    f"static_argnames names {unknown}, but {self.__name__} takes {list(parameters)}."
                )
            positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
            self._static_positions = {n: name for n, name in enumerate(positional) if name in static_argnames}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        # A decorated function has lost its name to this object, so pickle could not find it.
        module = sys.modules.get(self.__module__)
        if getattr(module, self.__name__, None) is self:
            return _from_recipe, (self._recipe,)
        return Compiled, (self._function, self._static_names)

    @functools.cached_property
    def _recipe(self) -> Callable[[], Any]:
        """Gives the arguments of `Compiled`. pickle finds it by its name, and cloudpickle copies it."""
        function, names = self._function, self._static_names

        def recipe() -> Any:
            return function, names

        recipe.__module__, recipe.__qualname__ = self.__module__, f"{self.__name__}._recipe"
        return recipe

    def _invoke(self, args: list[Any], kwargs: dict[str, Any], *, static: tuple[tuple[Any, Any], ...]) -> Any:
        for place, value in static:
            (args if isinstance(place, int) else kwargs)[place] = value  # type: ignore[index]
        return self._function(*args, **kwargs)

    def _separate(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, tuple[tuple[Any, Any], ...]]:
        """Split the arguments into traced ones, and static ones with their position or name."""
        if not self._static_names:
            return (list(args), kwargs), ()
        static: list[tuple[Any, Any]] = [(n, args[n]) for n in self._static_positions if n < len(args)]
        static += [(name, kwargs.pop(name)) for name in self._static_names if name in kwargs]
        for place, value in static:
            if not isinstance(value, Hashable):
                name = self._static_positions.get(place, place)
                raise TypeError(
                    f"{self.__name__}: static argument {name!r} must be hashable, not {type(value).__name__}."
                )
        return ([None if n in self._static_positions else arg for n, arg in enumerate(args)], kwargs), tuple(
            static
        )

    def prepare(self, *args: Any, **kwargs: Any) -> Call:
        """The call that these arguments make."""
        inputs, static = self._separate(args, kwargs)
        try:
            return Call(self._invoke, inputs, {"static": static})
        except TypeError as error:
            raise TypeError(
                f"{self.__name__}: {error} Name other kinds of argument in static_argnames."
            ) from None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_trace() is not None:
            inputs, static = self._separate(args, kwargs)
            return self._invoke(*as_traced(inputs), static=static)
        call = self.prepare(*args, **kwargs)
        resident = [leaf.device for leaf in call.leaves if isinstance(leaf, Array)]
        device = resident[0] if resident else devices.current_device()
        if device.backend == "numpy" and settings().strict:
            raise UnsupportedError(
                f'{self.__name__}: strict=True rules out the NumPy backend. Use "jax" or "tensorflow".'
            )
        if (explanation := current_explanation()) is not None:
            self._describe(call, device, explanation)
            raise PlanEnds
        with profiling.step() as step:
            in_blocks = blocks.blocks_for(call, device)
            result, compiled = with_room(lambda: _run(call, in_blocks, device), device)
            if not resident:
                result = tree.map_leaves(core.to_host, result)
            if step:
                reason, batches = _how(in_blocks)
                step.describe(self.__name__, "jit", reason, device.label, device.backend, compiled, batches)
        return result

    def _describe(self, call: Call, device: Device, explanation: Explanation) -> None:
        peak = peak_bytes(call.array_sizes(device), len(call.leaves))
        reason, batches = _how(blocks.blocks_for(call, device))
        explanation.plan.steps.append(
            PlanStep(self.__name__, "jit", settings().plan_for or device.label, reason, batches, peak)
        )
        if explanation.compile:
            explanation.add_programs([(call, 1)], 1)


@functools.lru_cache(maxsize=64)
def _from_recipe(recipe: Callable[[], Any]) -> Compiled:
    """The same object for every task of a worker, which so traces it once."""
    return Compiled(*recipe())


@overload
def jit(function: Callable[..., Any], *, static_argnames: str | Iterable[str] = ()) -> Compiled: ...
@overload
def jit(*, static_argnames: str | Iterable[str] = ()) -> Callable[[Callable[..., Any]], Compiled]: ...
def jit(function: Callable[..., Any] | None = None, *, static_argnames: str | Iterable[str] = ()) -> Any:
    """Compile a function written with `tpuapps.numpy`, once for each set of shapes and dtypes.

    NumPy arguments give NumPy results; if any argument is an `Array`, the results stay on its device.
    Arguments named in `static_argnames` are built into the program, so Python may branch on them.
    So are variables that the function reads from outside itself: pass any that change as arguments.

    >>> import numpy as np, tpuapps as ta, tpuapps.numpy as tnp
    >>> @ta.jit
    ... def norms(x):
    ...     return tnp.sqrt(tnp.sum(x * x, axis=1))
    >>> norms(np.array([[3.0, 4.0]]))
    array([5.])
    """
    names = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)
    if function is None:
        return lambda decorated: jit(decorated, static_argnames=names)
    if not callable(function):
        raise TypeError(
            f"jit needs a function, but got {function!r}. Write @ta.jit(static_argnames=...) for options."
        )
    return Compiled(function, names)
