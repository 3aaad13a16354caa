"""`strategy="auto"` beside every forced strategy, over sizes and shapes. Each module gives `points()`."""

import dataclasses
import functools
import importlib
import pkgutil
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tpuapps as ta
from tpuapps.bench.harness import Figure, format_seconds

GOAL = 1.25
# Choosing takes time too, and small work is never compiled, so a loss below this is counted apart.
_NEGLIGIBLE_SECONDS = 0.003
_SECONDS_PER_CONTENDER = 0.4
_ROUNDS = 7
_HOPELESS, _LEAST_TRIES = 2.5, 3


@dataclasses.dataclass(frozen=True)
class Point:
    """One size and shape. `prepare` makes the data, and gives a call that takes `strategy=`.

    `strategies` may leave out one that would take minutes here. `check(auto's answer, another's)` raises
    AssertionError if they differ.
    """

    name: str
    prepare: Callable[[], Callable[..., Any]]
    strategies: Sequence[str]
    check: Callable[[Any, Any], None]


def _best_times(point: Point) -> tuple[dict[str, float], str]:
    """Each contender's least warm time, and what "auto" chose. They take turns, so that drift cancels."""
    call = point.prepare()
    with ta.profile() as profile:
        answer = call(strategy="auto")
    times: dict[str, list[float]] = {"auto": []}
    for strategy in point.strategies:
        try:
            point.check(answer, call(strategy=strategy))
        except ta.UnsupportedError:
            continue
        times[strategy] = []
    for turn in range(_ROUNDS):
        best = min((min(seconds) for seconds in times.values() if seconds), default=0)
        # One contender can leave the caches and the allocator in a worse state for the next.
        for strategy, seconds in random.Random(turn).sample(list(times.items()), len(times)):
            is_known = turn >= 2 and sum(seconds) > _SECONDS_PER_CONTENDER
            # One short timing can be spoilt by page faults or by another contender's spinning threads.
            is_tried = len(seconds) >= _LEAST_TRIES or sum(seconds) > _SECONDS_PER_CONTENDER
            if is_known or (is_tried and min(seconds) > _HOPELESS * best + _NEGLIGIBLE_SECONDS):
                continue
            started = time.perf_counter()
            call(strategy=strategy)
            seconds.append(time.perf_counter() - started)
    chosen = "+".join(dict.fromkeys(step.strategy for step in profile.steps))
    return {strategy: min(seconds) for strategy, seconds in times.items()}, chosen


def _verdict(point: Point) -> str:
    with ta.config(progress=False):
        forced, chosen = _best_times(point)
    auto = forced.pop("auto")
    best = min(forced.values())
    is_negligible = auto - best < _NEGLIGIBLE_SECONDS
    verdict = "met" if auto <= GOAL * best else "over, by under 3 ms" if is_negligible else "MISSED"
    others = ", ".join(f"{strategy} {format_seconds(seconds)}" for strategy, seconds in forced.items())
    return f"{auto / best:.2f}× {verdict}: auto ({chosen}) {format_seconds(auto)}; {others}"


def cases() -> Iterator[Figure]:
    for module in pkgutil.iter_modules(__path__):
        for point in importlib.import_module(f"{__name__}.{module.name}").points():
            yield Figure(f"sweep {module.name}: {point.name}", functools.partial(_verdict, point))
