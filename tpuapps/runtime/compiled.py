"""`jit`: a user's function as one compiled program."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, overload

import numpy as np

from tpuapps import backends, core
from tpuapps.backends import Device
from tpuapps.core import Array, checks, donation, tree, views
from tpuapps.core.dispatch import current_trace, emulates_bf16, library_kernel, with_room, wrap
from tpuapps.core.errors import TracedValueError, UnsupportedError, UntraceableError
from tpuapps.core.tapes import accepting_foreign
from tpuapps.runtime import devices, programs
from tpuapps.runtime.configuration import Settings, settings
from tpuapps.runtime.labels import require_same_labels
from tpuapps.runtime.operation import fall_back
from tpuapps.runtime.planning.plans import Explanation, PlanEnds, PlanStep, current_explanation
from tpuapps.runtime.planning.targets import Target
from tpuapps.runtime.programs import CACHE_SIZE, BoundedCache, Call, as_traced, exact_types
from tpuapps.runtime.ranges import RangeCheck, in_range
from tpuapps.runtime.report import profiling
from tpuapps.runtime.tiling import blocks
from tpuapps.runtime.tracing.arguments import Arguments
from tpuapps.runtime.tracing.on_host import run_on_host
from tpuapps.runtime.tracing.replay import Replay
from tpuapps.runtime.tracing.traces import Graph, Verdict, verdict_on
from tpuapps.runtime.tracing.watching import Watch
from tpuapps.runtime.transforms import staging

# For each kind of call, the positions of the numbers that are built in, and a trace for their values.
_fixed_numbers, _verdicts = BoundedCache(4 * CACHE_SIZE), BoundedCache(CACHE_SIZE)
_KERNEL_MODULES = ("tpuapps.ops.factor.", "tpuapps.numpy.linalg.")
_OVERLAP = "it writes to an argument that overlaps another array. Pass a copy of one of them."
_COPIES = (
    "copying its NumPy arguments would take longer than the work on them. "
    "Place them with tnp.asarray to compile it."
)
_HANDLES = "it may catch an error that a program raises only at its end. Test for it with tnp.where."
_REASON = "one program for these exact shapes"


def peak_bytes(sizes: list[int], inputs: int) -> int:
    """Estimate a program's memory: its inputs, and three of its largest arrays alive at once."""
    return sum(sizes[:inputs]) + sum(sorted(sizes[inputs:])[-3:])


class _Place(NamedTuple):
    """Where a call runs. `moved` says why it has left a device that lacks the range, if it has."""

    device: Device
    config: Settings
    target: Target
    moved: str

    @property
    def limits(self) -> RangeCheck:
        return RangeCheck(self.target, may_overflow=True)


def _how(in_blocks: blocks.Blocks | None, moved: str) -> tuple[str, int]:
    """The reason and the number of batches, for plans and profiles."""
    return (blocks.REASON, in_blocks.count) if in_blocks else (moved or _REASON, 1)


def _may_be_native(place: _Place) -> bool:
    config = place.config
    return place.device.kind == "cpu" and not config.strict and config.plan_for in (None, "cpu")


def _run(call: Call, in_blocks: blocks.Blocks | None, place: _Place) -> tuple[Any, bool]:
    device = place.device
    result, compiled = in_blocks.run(call.leaves, device) if in_blocks else place.limits.run(call, device)
    # A device may read a host argument in place, so the caller must wait before it can write to one.
    if any(isinstance(leaf, np.ndarray) and leaf.ndim for leaf in call.leaves):
        core.block_until_ready(result)
    return result, compiled


def _run_again(verdict: Verdict, arguments: Arguments, numbers: Any, device: Device) -> list[Array] | None:
    """The short way for a program that has run before, on arrays that are on its device, if it applies."""
    key = verdict.program
    if key is None or key[0] is not backends.load(device.backend) or current_explanation() is not None:
        return None
    raws = [x.raw for x in arguments.arrays.values() if type(x) is Array and x.device is device]
    if len(raws) < len(arguments.arrays) or (program := programs.cache.get(key)) is None:
        return None
    raws += tree.flatten(numbers)[0] if numbers else []
    return [wrap(raw, device) for raw in with_room(lambda: program.executable(*raws), device)]


def _objection(graph: Graph, arguments: Arguments, verdict: Verdict, place: _Place) -> str:
    """Why this call should not run as the program, if there is a reason."""
    if graph.written and any(
        arguments.overlaps(position, verdict.watch.arrays) for position in graph.written
    ):
        return _OVERLAP
    if verdict.acts and arguments.overlap_any(verdict.watch.changes()):  # the program would read it too late
        return _OVERLAP
    if (
        graph.is_bound_by_copies
        and arguments.device is None
        and not (place.config.strict or place.config.plan_for)
    ):
        device = place.device
        return _COPIES if device.kind == "cpu" and device.count == 1 and device.backend != "numpy" else ""
    return ""


def _call(graph: Graph, arguments: Arguments, numbers: Any, place: _Place) -> Call:
    """Device arrays that are written give their buffers to the program, unless that may fail a check."""
    arrays, donated, device, limits = dict(arguments.arrays), [], place.device, place.limits
    donates = backends.load(device.backend).donates and device.backend != "numpy" and device.count == 1
    limits.constants(graph.replay.block)
    donates = donates and not limits.may_refuse(graph.replay.block.outputs)
    for index, (position, x) in enumerate(arguments.arrays.items()):
        if position not in graph.written:
            continue
        given = arguments.leaves[position]
        if isinstance(x, np.ndarray) and not (isinstance(given, np.ndarray) and given.flags.writeable):
            raise ValueError(
                f"assignment destination is read-only: the function writes to a {type(given).__name__}. "
                f"Pass a writable NumPy array."
            )
        if (
            isinstance(x, Array)
            and donates
            and x.device == device
            and not graph.has_checks
            and current_explanation() is None
        ):
            donated.append(index)
            if x.viewing is None or x.viewing.steps or not donation.is_sole_owner(x.viewing.storage.value):
                (arrays[position],) = core.bind("barrier", x)  # a copy, so that one program serves both cases
    return Call(graph.replay, (list(arrays.values()), numbers), {}, tuple(donated))


def _is_handled(status: Any, watch: Watch) -> bool:
    """Whether a check has failed with an error that the function has an `except` for. Others are raised."""
    try:
        checks.raise_failure(status)
    except (LookupError, ValueError, ArithmeticError) as error:
        if watch.has_handler and any(kind.__name__ in watch.names for kind in type(error).__mro__):
            return True
        raise
    return False


def _write(targets: list[Any], outputs: list[Any]) -> None:
    changed = [
        x if isinstance(target, Array) else core.to_host(x)
        for target, x in zip(targets, outputs, strict=True)
    ]
    for target, values in zip(targets, changed, strict=True):
        target[...] = values
        if isinstance(values, Array) and values.device.backend == "jax":
            donation.keep_private(values.raw)


def _finish(graph: Graph, arguments: Arguments, outputs: list[Any]) -> Any:
    """Change the arguments that were written, and give the results."""
    outputs = outputs[:-2] if graph.has_checks else outputs
    first_written = len(outputs) - len(graph.written)
    computed, changed = outputs[:first_written], outputs[first_written:]
    # On the NumPy backend an output may be a view of a host argument, so fetch all before writing any.
    if arguments.device is None:
        computed = [*map(core.to_host, computed)]
    elif arguments.device.backend == "numpy" and any(isinstance(x, np.ndarray) for x in arguments.leaves):
        computed, changed = (
            [core.to_device(core.to_host(x), x.device) for x in xs] for xs in (computed, changed)
        )
    if changed:
        _write([arguments.leaves[position] for position in graph.written], changed)
    leaves = [computed.pop(0) if kind == "output" else x for kind, x in graph.results]
    numbers: list[Any] = []
    for position, (kind, x) in enumerate(graph.results):
        if kind == "number":
            numbers = numbers or graph.numbers.values(arguments.numbers)
            leaves[position] = numbers[x]
        elif kind == "output" and isinstance(leaves[position], Array):
            leaves[position].is_scalar = x
        elif kind == "output" and x:  # `+=` would change an array without axes, but not a scalar
            leaves[position] = leaves[position][()]
        elif kind in ("argument", "result"):
            base = leaves[x[0]] if kind == "result" else _base(arguments, x[0])
            leaves[position] = views.viewed(base, *x[1])
    return tree.unflatten(graph.structure, leaves)


def _base(arguments: Arguments, position: int) -> Any:
    """The argument itself if the results are arrays of its kind, and else a copy of that kind."""
    given, x = arguments.leaves[position], arguments.arrays[position]
    if arguments.device is None:
        return given if type(given) in (np.ndarray, np.memmap) else np.array(x)
    return x if isinstance(x, Array) else core.to_device(x.copy(), arguments.device)


class Compiled:
    """What `jit` returns. The plain function is `__wrapped__`."""

    is_explainable = True
    __name__: str

    def __init__(self, function: Callable[..., Any], static_argnames: tuple[str, ...]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._function = function
        self._static_names = static_argnames
        # The library's own kernels are traced straight into a program.
        self._is_kernel = str(getattr(function, "__module__", "")).startswith(_KERNEL_MODULES)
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
        args, kwargs = list(args), dict(kwargs)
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
        """The call that these arguments make, with every number as a parameter of the program."""
        inputs, static = self._separate(args, kwargs)
        try:
            return Call(self._invoke, inputs, {"static": static})
        except TypeError as error:
            raise TypeError(
                f"{self.__name__}: {error} Name other kinds of argument in static_argnames."
            ) from None

    @accepting_foreign
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_trace() is not None:
            return self._join(*self._separate(args, kwargs))
        return in_range(lambda moved: self._attempt(args, dict(kwargs), moved))

    def _attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any], moved: str) -> Any:
        if self._is_kernel:
            call = self.prepare(*args, **kwargs)
            resident = next((leaf.device for leaf in call.leaves if isinstance(leaf, Array)), None)
            with profiling.step() as step:
                result = self._launch(call, self._place(resident, moved), step)
                return result if resident else tree.map_leaves(core.to_host, result)
        inputs, static = self._separate(args, kwargs)
        function, arguments = functools.partial(self._invoke, static=static), Arguments(inputs)
        require_same_labels(self.__name__, arguments.leaves)
        place = self._place(arguments.device, moved)
        with profiling.step() as step:
            verdict, numbers = self._verdict(function, arguments, static, place)
            graph = verdict.graph
            reason = verdict.reason if graph is None else _objection(graph, arguments, verdict, place)
            if graph is not None and not reason:
                for captured in verdict.watch.labelled:
                    require_same_labels(self.__name__, [*arguments.leaves, captured])
                outputs = None if step else _run_again(verdict, arguments, numbers, place.device)
                if outputs is None:
                    outputs = self._launch(call := _call(graph, arguments, numbers, place), place, step)
                    is_plain = arguments.device and not graph.written and place.target.has_native_64_bit
                    if is_plain and not staging.has_kernels(graph.replay.block):
                        verdict.program = call.key(place.device)
                if not (graph.has_checks and _is_handled(outputs[-2:], verdict.watch)):
                    return _finish(graph, arguments, outputs)
                reason = _HANDLES
            if graph is not None and verdict.acts:
                verdict.watch.undo()
            reason = reason.rstrip(".")
            self._permit_numpy(reason, place.config)
            run = functools.partial(run_on_host, function, inputs, arguments, verdict.watch)
            result = fall_back(self.__name__, reason, run)
            verdict.acts = verdict.acts or (graph is None and not verdict.watch.is_current())
            return result

    def _permit_numpy(self, reason: str, config: Settings) -> None:
        if config.strict:
            raise UntraceableError(
                f"{self.__name__} cannot be compiled: {reason}. Turn off strict to run it on NumPy."
            )

    def _place(self, resident: Device | None, moved: str) -> _Place:
        device = resident if resident and (resident.kind == "cpu" or not moved) else devices.current_device()
        config = settings()
        if device.backend == "numpy" and config.strict:
            raise UnsupportedError(
                f'{self.__name__}: strict=True rules out the NumPy backend. Use "jax" or "tensorflow".'
            )
        return _Place(device, config, devices.target_for(device, config), moved)

    def _join(self, inputs: Any, static: tuple[tuple[Any, Any], ...]) -> Any:
        """Become part of the program that is being traced."""
        if self._is_kernel:
            with library_kernel():
                return self._invoke(*as_traced(inputs), static=static)
        leaves, structure = tree.flatten(inputs, as_is=True)
        copies = {n: core.asarray(x) for n, x in enumerate(leaves) if isinstance(x, np.ndarray)}
        if copies:
            inputs = tree.unflatten(structure, (copies.get(n, x) for n, x in enumerate(leaves)))
        result = self._invoke(*inputs, static=static)
        if any(x.viewing and x.viewing.storage.version for x in copies.values()):
            raise TracedValueError(
                f"{self.__name__} writes to a NumPy array of its caller's. Make that with tpuapps.numpy."
            )
        return result

    def _verdict(
        self, function: Any, arguments: Arguments, static: Any, place: _Place
    ) -> tuple[Verdict, Any]:
        """The trace that serves this call, and the numbers that its program takes."""
        device, config = place.device, place.config
        plan = device, config.plan_for, config.precision, config.memory_limit, config.strict, emulates_bf16()
        kind = self, arguments.key, static, exact_types(static), plan
        fixed = _fixed_numbers.get(kind) or ()
        verdict = _verdicts.get((kind, fixed, fixed and arguments.values_of(fixed)))
        if verdict is not None and verdict.acts and verdict.graph is None and not config.strict:
            if arguments.device is not None:  # it may overlap other arrays by now
                verdict.watch = Watch(self._function, static, arguments.others, minds_elements=False)
            return verdict, None
        if verdict is not None and not verdict.acts and verdict.watch.is_current():
            if verdict.graph is None:
                return verdict, None
            if (numbers := verdict.graph.numbers.evaluate(arguments.numbers)) is not None:
                return verdict, numbers
        needed = set(fixed)
        verdict = verdict_on(
            function, arguments, Watch(self._function, static, arguments.others), device, needed
        ).sharing_program_with(verdict)
        fixed = tuple(sorted(needed))
        _fixed_numbers.add(kind, fixed)
        _verdicts.add((kind, fixed, arguments.values_of(fixed)), verdict)
        return verdict, verdict.graph and verdict.graph.numbers.evaluate(arguments.numbers)

    def _launch(self, call: Call, place: _Place, step: profiling.OpenStep | None) -> Any:
        device = place.device
        if (explanation := current_explanation()) is not None:
            self._describe(call, place, explanation)
            raise PlanEnds
        if (
            isinstance(call.function, Replay)
            and _may_be_native(place)
            and staging.has_kernels(call.function.block)
        ):
            arrays, numbers = call.inputs
            result, compiled = staging.run(call.function.block, arrays, numbers, device)
            if step:
                step.describe(
                    self.__name__, "native", staging.REASON, device.label, device.backend, compiled, 1
                )
            return result
        in_blocks = blocks.blocks_for(call, device)
        result, compiled = with_room(lambda: _run(call, in_blocks, place), device)
        if step:
            reason, batches = _how(in_blocks, place.moved)
            step.describe(self.__name__, "jit", reason, device.label, device.backend, compiled, batches)
        return result

    def _describe(self, call: Call, place: _Place, explanation: Explanation) -> None:
        device, config, _, moved = place
        place.limits.inputs(call.leaves)
        peak = peak_bytes(call.array_sizes(device), len(call.leaves))
        reason, batches = _how(blocks.blocks_for(call, device), moved)
        explanation.plan.steps.append(
            PlanStep(self.__name__, "jit", config.plan_for or device.label, reason, batches, peak)
        )
        if explanation.compile and not moved:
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
    Writes to arguments reach the caller's arrays. Arguments named in `static_argnames` are built into the
    program, and so are numbers that set a loop's length or a shape, and variables from outside the function:
    a change traces it again. A function that branches on array values runs on NumPy, and profiles say why.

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
