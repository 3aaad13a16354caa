"""Sends the heavy steps of pandas' own calls to tensor programs, or back to pandas with a reason.

pandas validates the arguments and labels the result, so both are its own. Only the step in between is
replaced, by a *hook*: one of its functions, swapped for a wrapper while any route is open.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from tpuapps.core.dispatch import current_trace
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Piece,
    Strategy,
    Target,
    UnsupportedError,
    config,
    fall_back,
    settings,
)
from tpuapps.runtime.devices import expected_kind
from tpuapps.runtime.planning import planner, plans
from tpuapps.runtime.planning.targets import host_target
from tpuapps.runtime.report import profiling

# No step takes less as tensor programs: planning, threads, padding and labelling.
CALL_SECONDS = 5e-3

Describer = TypeVar("Describer", bound=Callable[..., Any])


@dataclass(frozen=True)
class Route:
    """How calls are placed: by a named strategy, from a number of rows on, or else by the planner."""

    strategy: str = "auto"
    min_rows: int | None = None


@dataclass(frozen=True)
class Request:
    """A step that can run as tensor programs: `run(strategy)` gives what pandas' function would.

    `obstacle()` may scan the values for a reason why it cannot after all, so it is asked only if needed.
    `strategies` are those that can be named, if not all of the call's.
    """

    operation: str
    rows: int
    host_seconds: float
    tensor_seconds: Callable[[Target], float]
    run: Callable[[str], Any]
    obstacle: Callable[[], str | None] = lambda: None
    strategies: Sequence[str] = ()


@dataclass(frozen=True)
class Refusal:
    """A step that only pandas can do."""

    operation: str
    reason: str


@dataclass(frozen=True)
class Steps:
    """A call whose steps are routed one by one. None of them takes pandas over `host_seconds`."""

    host_seconds: float


@dataclass(frozen=True)
class Shortcut:
    """Host work that is quicker our way, whoever does the rest. `run` is given pandas' function."""

    run: Callable[[Callable[..., Any]], Any]


Description = Request | Refusal | Steps | None

_OPTIONAL_METHODS = (
    "sort_values",
    "nlargest",
    "nsmallest",
    "drop_duplicates",
    "duplicated",
    "isin",
    "merge_asof",
)
_PLANNED = Route()
_patches: list[tuple[Any, str, Callable[[Any], Any]]] = []
_originals: list[tuple[Any, str, Any]] = []
_lock = threading.Lock()
_users = 0
_process_routes: list[Route] = []
_observers: list[Callable[[Request | Refusal], None]] = []
_local_route: ContextVar[Route | None] = ContextVar("tpuapps.db.route")
_is_placed: ContextVar[bool] = ContextVar("tpuapps.db.is_placed", default=False)


def patch(owner: Any, name: str, change: Callable[[Any], Any]) -> None:
    """While any route is open, `owner.name` is `change` of itself. A name that pandas lacks is left out."""
    if name in vars(owner):
        _patches.append((owner, name, change))


def hook(name: str, *owners: Any, is_optional: bool = False) -> Callable[[Describer], Describer]:
    """Register a function that describes a call of `owner.name`, or gives None to let it pass unseen.

    pandas calls an optional step from many other methods. So only `accelerate` routes it, and `strict` holds
    it only to the user's own call of one of `_OPTIONAL_METHODS`.
    """

    def register(describe: Describer) -> Describer:
        for owner in owners:
            patch(owner, name, functools.cache(lambda original: _wrapper(original, describe, is_optional)))
        return describe

    return register


def shortcut(name: str, *owners: Any) -> Callable[[Describer], Describer]:
    """As `hook`, for a function that gives a `Shortcut` or None. It serves pandas' steps too."""

    def register(describe: Describer) -> Describer:
        for owner in owners:
            patch(owner, name, functools.cache(lambda original: _with_shortcut(original, describe)))
        return describe

    return register


@contextlib.contextmanager
def routed(route: Route, most_seconds: float = math.inf) -> Iterator[None]:
    """Route this thread's or task's pandas calls, of which no step takes pandas over `most_seconds`."""
    if _needs_no_plan(route, most_seconds):
        with unrouted():
            yield
    else:
        with _hooks_in_place(), _set(_local_route, route), _set(_is_placed, False):
            yield


def unrouted() -> contextlib.AbstractContextManager[None]:
    """Leave this thread's or task's pandas calls to pandas."""
    return _set(_local_route, None)


@contextlib.contextmanager
def routed_everywhere(route: Route) -> Iterator[None]:
    """Route the pandas calls of all threads: a notebook's cells do not share a context."""
    with _hooks_in_place():
        _process_routes.append(route)
        try:
            yield
        finally:
            with _lock:
                _process_routes[:] = [other for other in _process_routes if other is not route]


@contextlib.contextmanager
def observed(observe: Callable[[Request | Refusal], None]) -> Iterator[None]:
    """Report each routed step once. A profile cannot count them, as it has an entry for each kernel."""
    _observers.append(observe)
    try:
        yield
    finally:
        _observers.remove(observe)


@contextlib.contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def _hooks_in_place() -> Iterator[None]:
    global _users
    with _lock:
        if _users == 0:
            for owner, name, change in _patches:
                _originals.append((owner, name, vars(owner)[name]))
                setattr(owner, name, change(vars(owner)[name]))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            while _users == 0 and _originals:
                setattr(*_originals.pop())


def _route() -> Route | None:
    return _local_route.get(next(reversed(_process_routes), None))


def _with_shortcut(original: Callable[..., Any], describe: Callable[..., Shortcut | None]) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        route = _route()
        step = None if route is None or route.strategy == "host" else describe(*args, **kwargs)
        return original(*args, **kwargs) if step is None else step.run(original)

    return wrapper


def _wrapper(original: Callable[..., Any], describe: Callable[..., Description], is_optional: bool) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        route = _route()
        if route is None or _is_placed.get() or (is_optional and _local_route.get(None)):
            return original(*args, **kwargs)
        token = _is_placed.set(True)  # what a step calls in its turn is not routed
        try:
            step = describe(*args, **kwargs)
            if isinstance(step, Request | Steps) and _needs_no_plan(route, step.host_seconds):
                return original(*args, **kwargs)
            if isinstance(step, Request | Refusal):
                return _place(step, route, is_optional, lambda: original(*args, **kwargs))
        finally:
            _is_placed.reset(token)
        return original(*args, **kwargs)

    return wrapper


def _place(step: Request | Refusal, route: Route, is_optional: bool, on_pandas: Callable[[], Any]) -> Any:
    if isinstance(step, Request) and (reason := _reason_for_host(step, route)):
        step = Refusal(step.operation, reason)
    for observe in _observers:
        observe(step)
    if isinstance(step, Request):
        # The engine has one name for looking keys up in slots and for scattering into them.
        return step.run("gather" if route.strategy == "scatter" else route.strategy)
    is_excused = is_optional and settings().strict and _called_method() not in _OPTIONAL_METHODS
    with config(strict=False) if is_excused else contextlib.nullcontext():
        return hand_to_pandas(step, route.strategy, on_pandas)


def _called_method() -> str | None:
    """The pandas method that the nearest code outside pandas has called, unless it is a group-by's."""
    frame, name = inspect.currentframe(), None
    while frame and (module := frame.f_globals.get("__name__", "")).startswith((__name__, "pandas.")):
        if module.startswith("pandas.core."):
            name = None if ".groupby." in module else frame.f_code.co_name
        elif module == __name__ and "original" in frame.f_locals:  # a hook stands for its method
            name = frame.f_locals["original"].__name__
        frame = frame.f_back
    return name


def hand_to_pandas(refusal: Refusal, strategy: str, call: Callable[[], Any]) -> Any:
    """Run `call` on plain pandas, unless the caller insists on a tensor program."""
    if strategy not in ("auto", "host"):
        raise UnsupportedError(
            f'{refusal.operation} has no "{strategy}" strategy for this call: {refusal.reason}. '
            'Use strategy="auto".'
        )
    with _set(_is_placed, True):
        return fall_back(refusal.operation, refusal.reason, call)


def check_strategy(operation: str, strategy: str, tensor_strategies: Sequence[str]) -> None:
    known = ("auto", *tensor_strategies, "host")
    if strategy not in known:
        names = ", ".join(f'"{name}"' for name in known)
        raise ValueError(f"{operation} has no strategy {strategy!r}. Choose one of {names}.")


def _is_watched() -> bool:
    """Whether anyone will read why a step ran where it did."""
    return bool(_observers) or profiling.is_recording() or plans.current_explanation() is not None


def _needs_no_plan(route: Route, host_seconds: float) -> bool:
    """Whether the planner is sure to choose pandas. Asking it would then take as long as the step."""
    return host_seconds < CALL_SECONDS and route == _PLANNED and _only_cost_matters()


def _only_cost_matters() -> bool:
    """Whether nothing insists on a device, and nobody will read the reason for a choice."""
    if _is_watched() or current_trace() is not None:
        return False
    options = settings()
    insists = options.strict or options.cluster is not None or options.plan_for not in (None, "cpu")
    return not insists and options.device in ("auto", "cpu")


def _reason_for_host(request: Request, route: Route) -> str | None:
    if route == _PLANNED:
        return _planned_reason_for_host(request)
    if request.strategies and route.strategy not in ("auto", "host", *request.strategies):
        return "it has " + " and ".join(f'"{name}"' for name in request.strategies)
    reason = "requested" if route.strategy == "host" else None
    if route.min_rows is not None and request.rows < route.min_rows:
        reason = f"fewer rows than min_rows={route.min_rows:,}"
    return reason if reason and not _is_watched() else request.obstacle() or reason


def _planned_reason_for_host(request: Request) -> str | None:
    """The planner may load a framework, so obstacles come first, unless pandas is sure to win."""
    is_on_cpu = _only_cost_matters() and expected_kind(settings()) == "cpu"
    if is_on_cpu and request.host_seconds <= request.tensor_seconds(host_target()):
        return "pandas is faster"
    if obstacle := request.obstacle():
        return obstacle
    decision = planner.decide(request.operation, _SIDES, request, "auto")
    return None if decision.strategy.is_tensor_program else decision.reason


class _Pandas(HostStrategy[Request, Any]):
    """The two sides that the planner weighs. It only chooses: the wrapper runs the winner."""

    def cost(self, problem: Request, target: Target) -> float:
        return problem.host_seconds

    def run(self, problem: Request) -> Any:
        raise AssertionError("only the cost is used")


class _TensorPrograms(Strategy[Request, Any]):
    name = "tensor programs"

    def cost(self, problem: Request, target: Target) -> float:
        return problem.tensor_seconds(target)

    def split(self, problem: Request, budget: Budget) -> Sequence[Piece]:
        return []

    def combine(self, problem: Request, outputs: Any) -> Any:
        raise AssertionError("only the cost is used")


_SIDES: dict[str, Strategy[Request, Any]] = {side.name: side for side in (_Pandas(), _TensorPrograms())}
