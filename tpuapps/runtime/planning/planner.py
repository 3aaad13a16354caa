"""The one place that chooses a strategy and a device."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tpuapps import backends
from tpuapps.backends import Device
from tpuapps.core import Array, tree
from tpuapps.core.dispatch import current_trace
from tpuapps.core.errors import MemoryLimitError, UnsupportedError
from tpuapps.runtime import devices, forks, fused
from tpuapps.runtime.configuration import Settings, settings
from tpuapps.runtime.executors import cluster
from tpuapps.runtime.planning.targets import Target, host_target
from tpuapps.runtime.strategy import HOST, NATIVE, Strategy
from tpuapps.runtime.tiling.pieces import Budget, Piece

# Work below these times is not worth importing a framework for, or compiling with one that is there.
SMALL_BEFORE_IMPORT = 0.1
SMALL_AFTER_IMPORT = 0.002
_NUMPY_SLOWDOWN = 4
_NUMPY_SECONDS_PER_STEP = 3e-4


@dataclasses.dataclass(frozen=True)
class Decision:
    """A strategy, where it runs, why it was chosen, and its first round of pieces."""

    strategy: Strategy
    budget: Budget
    pieces: Sequence[Piece]
    reason: str
    on_cluster: bool = False


def decide(
    operation: str, strategies: Mapping[str, Strategy], problem: Any, requested: str, may_move: bool = False
) -> Decision:
    """Choose how to solve `problem`. The rules, in order:

    1. A strategy that the caller names is the only candidate. `strict` rules out "host", "native" and the
       NumPy backend; so does being inside a traced function.
    2. Arrays that are already on a device stay there, unless they `may_move` to the configured one. They get
       a tensor program if one applies, and so does work for several devices, or for an accelerator that
       `plan_for` names.
    3. With a cluster, its workers get the cheapest strategy other than "host", if one applies.
    4. Small work, by its estimated time, runs without a framework: on the host or on the NumPy backend.
    5. Otherwise the cheapest strategy for the configured device wins, if its smallest piece fits in memory.
       "fused" is a candidate only for an accelerator, and not once its kernel has failed there.
    """
    config = settings()
    trace = current_trace()
    search = _Search(operation, problem, config)
    candidates = search.permitted(strategies, requested, tensor_only=config.strict or trace is not None)
    device = trace.device if trace is not None else _resident_device(problem)
    if may_move and device is not None and device.kind != "cpu":
        device = devices.current_device()
    is_spread = config.device == "all" or isinstance(config.device, tuple)
    prefers_tensor = device is not None or is_spread or config.plan_for not in (None, "cpu")

    if device is None and config.cluster is not None:
        return search.on_cluster(candidates)
    if device is None:
        search.may_spread = is_spread
        if config.device not in ("auto", "cpu"):
            devices.current_device()  # an absent device is an error at any size
        if not config.strict and (decision := search.without_framework(candidates, prefers_tensor)):
            return decision
        device = devices.current_device()
    if config.strict and device.backend == "numpy" and trace is None:
        raise UnsupportedError(
            f'{operation}: strict=True rules out the NumPy backend. Use "jax" or "tensorflow".'
        )
    return search.on_device(candidates, device, prefers_tensor)


def running_time(strategy: Strategy, problem: Any, target: Target, device: Device, on_cluster: bool) -> float:
    """The estimated seconds on the device that really runs the work, whatever `plan_for` names."""
    if on_cluster:
        return strategy.cost(problem, target)
    seconds = 0.0
    if device.kind == "cpu":
        with contextlib.suppress(UnsupportedError):  # a strategy for accelerators only
            seconds = strategy.cost(problem, host_target())
    seconds = seconds or strategy.cost(problem, target)
    return seconds * (_NUMPY_SLOWDOWN if device.backend == "numpy" and strategy.is_tensor_program else 1)


def _resident_device(problem: Any) -> Device | None:
    """The device of the first Array among the problem's fields."""
    is_record = dataclasses.is_dataclass(problem)
    fields = (
        [getattr(problem, field.name) for field in dataclasses.fields(problem)] if is_record else [problem]
    )
    for value in fields:
        # A long list holds records such as sequences, not operands.
        leaves = tree.flatten(value)[0] if isinstance(value, tuple | list) and len(value) <= 64 else [value]
        for leaf in leaves:
            if isinstance(leaf, Array):
                return leaf.device
    return None


class _Search:
    """The state of one decision: costs worked out so far, and why strategies stepped aside."""

    def __init__(self, operation: str, problem: Any, config: Settings) -> None:
        self.operation = operation
        self.problem = problem
        self.config = config
        self.forced = False
        self.may_spread = False
        self._cluster_device: Device | None = None
        self.refusals: dict[str, str] = {}
        self._over_limit = False
        self._costs: dict[tuple[str, str], float | None] = {}

    def permitted(
        self, strategies: Mapping[str, Strategy], requested: str, tensor_only: bool
    ) -> list[Strategy]:
        if not strategies:
            raise UnsupportedError(f"{self.operation} has no strategy yet. Add one with its `register`.")
        if requested != "auto" and requested not in strategies:
            known = ", ".join(f'"{name}"' for name in ("auto", *strategies))
            raise ValueError(f"{self.operation} has no strategy {requested!r}. Choose one of {known}.")
        self.forced = requested != "auto"
        named = [strategies[requested]] if self.forced else list(strategies.values())
        for strategy in named:
            if tensor_only and not strategy.is_tensor_program:
                rule = "strict=True" if self.config.strict else "a traced function"
                self.refusals[strategy.name] = f"{rule} allows only tensor programs"
        return [strategy for strategy in named if strategy.name not in self.refusals]

    def cost(self, strategy: Strategy, target: Target) -> float | None:
        key = strategy.name, target.name
        if key not in self._costs:
            try:
                if (seconds := strategy.cost(self.problem, target)) is None:
                    raise UnsupportedError("its `cost` returned None, and not seconds")
                self._costs[key] = seconds
            except UnsupportedError as refusal:
                self._costs[key] = None
                self.refusals.setdefault(strategy.name, str(refusal))
        return self._costs[key]

    def ranked(
        self, candidates: Sequence[Strategy], device: Device, prefers_tensor: bool, compiled: bool
    ) -> list[tuple[float, Strategy]]:
        """The strategies that apply, best first, each with its estimated seconds."""
        target = devices.target_for(device, self.config)
        ranking = []
        for strategy in candidates:
            if strategy.name == NATIVE and self.config.plan_for not in (None, "cpu") and not self.forced:
                continue
            if (
                isinstance(strategy, fused.FusedStrategy)
                and not self.forced
                and (target.kind == "cpu" or not strategy.is_worthwhile(self.problem))
            ):
                continue
            seconds = self.cost(strategy, target if strategy.is_tensor_program else host_target())
            if seconds is None:
                continue
            if strategy.is_tensor_program and current_trace() is None:
                seconds = (
                    seconds + target.seconds(launches=1) if compiled else self._on_numpy(strategy, seconds)
                )
            ranking.append((seconds, strategy))
        return sorted(ranking, key=lambda pair: (prefers_tensor and not pair[1].is_tensor_program, pair[0]))

    def _on_numpy(self, strategy: Strategy, seconds: float) -> float:
        return seconds * _NUMPY_SLOWDOWN + (1 + strategy.loop_steps(self.problem)) * _NUMPY_SECONDS_PER_STEP

    def without_framework(self, candidates: Sequence[Strategy], prefers_tensor: bool) -> Decision | None:
        """A decision that needs no framework, if the work is small or a framework would not help."""
        config, host = self.config, devices.host_device()
        if config.backend == "numpy":
            return None
        if not prefers_tensor and (decision := self._small_on_the_host(candidates, host)):
            return decision
        compiled = self.ranked(candidates, host, prefers_tensor, compiled=True)
        if not any(strategy.is_tensor_program for _, strategy in compiled):
            return self.first_that_fits(compiled, host, "") or self.fail()
        if prefers_tensor:
            return None
        if not compiled[0][1].is_tensor_program and devices.expected_kind(config) == "cpu":
            return self.first_that_fits(compiled[:1], host, _comparison(compiled))

        may_use_numpy = config.backend == "auto" and config.device in ("auto", "cpu")
        eager = [s for s in candidates if may_use_numpy or not s.is_tensor_program]
        is_loaded = config.backend != "auto" or any(map(backends.is_imported, backends.FRAMEWORKS))
        limit = SMALL_AFTER_IMPORT if is_loaded else SMALL_BEFORE_IMPORT
        small = [pair for pair in self.ranked(eager, host, False, compiled=False) if pair[0] < limit]
        return self.first_that_fits(small, host, "small input: not worth compiling")

    def _small_on_the_host(self, candidates: Sequence[Strategy], host: Device) -> Decision | None:
        """Counting the tensor programs' work too would take about as long as doing this."""
        plain = self.ranked([s for s in candidates if not s.is_tensor_program], host, False, compiled=True)
        if self.forced or not plain or plain[0][0] >= SMALL_AFTER_IMPORT:
            return None
        return self.first_that_fits(plain[:1], host, f"small input: estimated {plain[0][0] * 1e3:.2g} ms")

    def on_device(self, candidates: Sequence[Strategy], device: Device, prefers_tensor: bool) -> Decision:
        ranking = self.ranked(candidates, device, prefers_tensor, compiled=device.backend != "numpy")
        why = "; ".join(filter(None, [forks.why_no_framework(), _comparison(ranking)]))
        return self.first_that_fits(ranking, device, why) or self.fail()

    def on_cluster(self, candidates: Sequence[Strategy]) -> Decision:
        workers = cluster.workers(self.config.cluster)
        # Outputs arrive as NumPy arrays, so that this process needs no framework.
        memory = workers.memory if workers.kind == "cpu" else None
        self._cluster_device = device = Device(workers.kind, 0, "cluster", "numpy", memory)
        ranking = self.ranked(candidates, device, prefers_tensor=False, compiled=True)
        ranking.sort(key=lambda pair: pair[1].name == HOST)
        return self.first_that_fits(ranking, device, _comparison(ranking)) or self.fail()

    def first_that_fits(
        self, ranking: Sequence[tuple[float, Strategy]], device: Device, why: str
    ) -> Decision | None:
        for _, strategy in ranking:
            budget = self._budget(strategy, device)
            if isinstance(strategy, fused.FusedStrategy) and (
                reason := fused.refusal(strategy, self.problem, budget, self.forced)
            ):
                self.refusals[strategy.name] = reason
                continue
            try:
                pieces = strategy.split(self.problem, budget)
            except MemoryLimitError as error:
                self.refusals[strategy.name] = str(error)
                self._over_limit = True
                continue
            if len(pieces) and not isinstance(pieces[0], Piece):
                raise TypeError(
                    f'{self.operation}: `split` of "{strategy.name}" gave {type(pieces[0]).__name__}. '
                    "Wrap each piece's inputs in ta.Piece([...])."
                )
            refused = [
                f"not {name}: {reason}" for name, reason in self.refusals.items() if name != strategy.name
            ]
            if strategy.is_tensor_program and not self._over_limit:
                refused = [text for text in refused if not text.startswith((f"not {HOST}", f"not {NATIVE}"))]
            reason = "requested" if self.forced else "; ".join(filter(None, [why, *refused]))
            return Decision(
                strategy, budget, pieces, reason or "the only strategy", self._goes_to_cluster(strategy)
            )
        return None

    def _goes_to_cluster(self, strategy: Strategy) -> bool:
        return self._cluster_device is not None and strategy.name != HOST

    def _budget(self, strategy: Strategy, device: Device) -> Budget:
        target = devices.target_for(device, self.config) if strategy.is_tensor_program else host_target()
        if current_trace() is not None:
            return Budget(sys.maxsize, target, device, inline=True)
        workers, limit, on_cluster = 1, None, self._goes_to_cluster(strategy)
        if on_cluster:
            workers = cluster.threads(self.config.cluster)
        elif not strategy.is_tensor_program:
            device = devices.host_device()
        elif self.may_spread and (device.count == 1 or strategy.uses_one_core):
            # A serial kernel cannot be sharded, so its pieces are dealt out instead.
            members = devices.chosen_devices(self.config)
            device, workers = members[0], len(members)
            limit = min(devices.memory_limit(member, self.config) for member in members)
        seconds = running_time(strategy, self.problem, target, device, on_cluster)
        limit = limit or devices.memory_limit(device, self.config)
        return Budget(
            limit, target, devices.host_device() if on_cluster else device, seconds, workers=workers
        )

    def fail(self) -> Any:
        reasons = "; ".join(f'"{name}": {reason}' for name, reason in self.refusals.items())
        if self._over_limit:
            raise MemoryLimitError(
                f"{self.operation} does not fit in memory ({reasons}). Raise memory_limit."
            )
        remedy = 'Use strategy="auto"' if self.forced else "Change the input"
        remedy += ", or turn off strict." if self.config.strict else "."
        raise UnsupportedError(f"{self.operation} has no strategy for this input ({reasons}). {remedy}")


def _comparison(ranking: Sequence[tuple[float, Strategy]]) -> str:
    if len(ranking) < 2:
        return ""
    times = (f"{strategy.name} {seconds * 1e3:.3g} ms" for seconds, strategy in ranking if seconds < math.inf)
    return f"estimated {', '.join(times)}"
