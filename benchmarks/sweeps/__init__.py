"""`strategy="auto"` beside every forced strategy, on shapes drawn from a seed. Each module gives `points`."""

import contextlib
import dataclasses
import functools
import importlib
import math
import os
import pkgutil
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tpuapps as ta
from tpuapps.bench.harness import Figure, format_seconds

GOAL = 1.5
# Seeds up to 100 served to write the strategies' counts of work, so they cannot judge the planner.
SEED = int(os.environ.get("TPUAPPS_SWEEP_SEED", 101))
_SECONDS_PER_CONTENDER = 0.25
_ROUNDS = 7
_HOPELESS, _LEAST_TRIES = 2.5, 2


class Draw(random.Random):
    """Sizes whose logarithms are uniform."""

    def size(self, least: float, most: float) -> int:
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def shape(self, axes: int, least: float, most: float, longest: float = math.inf) -> tuple[int, ...]:
        """A shape of `least` to `most` elements, whose sides differ by a factor of up to 9."""
        weights = [3 ** self.uniform(-1, 1) for _ in range(axes)]
        scale = (self.size(least, most) / math.prod(weights)) ** (1 / axes)
        return tuple(round(min(max(weight * scale, 1), longest)) for weight in weights)


@dataclasses.dataclass(frozen=True)
class Point:
    """One size and shape. `prepare` makes the data, and gives a call that takes `strategy=`.

    `strategies` may leave out one that would take many seconds here. `check(auto's answer, another's)` raises
    AssertionError if they differ.
    """

    name: str
    prepare: Callable[[], Callable[..., Any]]
    strategies: Sequence[str]
    check: Callable[[Any, Any], None]


def best_times(point: Point) -> tuple[dict[str, float], str]:
    """Each contender's least warm time, and what "auto" chose. They take turns, so that drift cancels."""
    call = point.prepare()
    answers = {}
    for strategy in point.strategies:
        with contextlib.suppress(ta.UnsupportedError):
            answers[strategy] = call(strategy=strategy)
    with ta.profile() as profile:
        answer = call(strategy="auto")
    times: dict[str, list[float]] = {strategy: [] for strategy in ("auto", *answers)}
    while answers:
        point.check(answer, answers.popitem()[1])
    for turn in range(_ROUNDS):
        best = min((min(seconds) for seconds in times.values() if seconds), default=0)
        # One contender can leave the caches and the allocator in a worse state for the next.
        for strategy, seconds in random.Random(turn).sample(list(times.items()), len(times)):
            is_long = sum(seconds) > _SECONDS_PER_CONTENDER
            # One short timing can be spoilt by page faults or by another contender's spinning threads.
            is_hopeless = (is_long or len(seconds) >= _LEAST_TRIES) and min(seconds) > _HOPELESS * best
            if (turn >= _LEAST_TRIES and is_long) or (is_hopeless and strategy != "auto"):
                continue
            started = time.perf_counter()
            call(strategy=strategy)
            seconds.append(time.perf_counter() - started)
    chosen = "+".join(dict.fromkeys(step.strategy for step in profile.steps))
    return {strategy: min(seconds) for strategy, seconds in times.items()}, chosen


def points(seed: int) -> Iterator[tuple[str, Point]]:
    for module in pkgutil.iter_modules(__path__):
        for point in importlib.import_module(f"{__name__}.{module.name}").points(
            Draw(f"{module.name} {seed}")
        ):
            yield module.name, point


def cases() -> Iterator[Figure]:
    ratios: list[float] = []

    def verdict(point: Point) -> str:
        with ta.config(progress=False):
            forced, chosen = best_times(point)
        auto = forced.pop("auto")
        ratios.append(ratio := auto / min(forced.values()))
        others = ", ".join(f"{strategy} {format_seconds(seconds)}" for strategy, seconds in forced.items())
        outcome = "met" if ratio <= GOAL else "MISSED"
        return f"{ratio:.2f}× {outcome}: auto ({chosen}) {format_seconds(auto)}; {others}"

    def share() -> str:
        met = sum(ratio <= GOAL for ratio in ratios)
        return f"{met} of {len(ratios)} within {GOAL}× of the best forced strategy"

    for area, point in points(SEED):
        yield Figure(f"sweep {area}: {point.name}", functools.partial(verdict, point))
    yield Figure(f"sweep of seed {SEED}", share)
