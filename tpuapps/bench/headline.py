"""The README's figures, from generated input, within a fixed time.

Our own rows come first, so that a peer that is slow, or keeps the device's memory, cannot harm them.
"""

import contextlib
import dataclasses
import functools
import signal
import threading
import time
import timeit
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from tpuapps.bench import harness
from tpuapps.bench.harness import Case, Peer, Row, Timing
from tpuapps.bench.jobs import grids, products, sequences, tables
from tpuapps.runtime.devices import current_device
from tpuapps.runtime.strategy import HOST, NATIVE

# Of eight minutes, this leaves some for starting Python and for a call that cannot be interrupted at once.
SECONDS = 440.0
_TENSOR_PROGRAM = "tpuapps, tensor program"
_SAMPLE_SECONDS = 6.0
_FIRST_SAMPLE = 1 / 256


@dataclasses.dataclass(frozen=True)
class Job:
    """`case(*inputs(), share=...)` is the work, or a share of it.

    Where a Numba kernel does the job, the tensor program is timed too, on `tensor_share` of it.
    """

    name: str
    case: Callable[..., Case]
    inputs: Callable[[], tuple[Any, ...]]
    tensor_share: float = 1.0


def jobs(size: str, only: str = "") -> list[Job]:
    """The jobs whose name holds `only`."""

    def n(default: int, small: int) -> int:
        return small if size == "small" else default

    side, proteins = n(2048, 96), n(2100, 24)
    listed = [
        Job("join", tables.join, lambda: (tables.join_tables(n(1_000_000, 4000), n(1024, 32)),)),
        Job("group-by", tables.group_sum, lambda: (tables.keyed_values(n(1 << 24, 20_000)), "float64")),
        Job(
            "smith-waterman",
            sequences.smith_waterman,
            lambda: sequences.scoring_input(n(20, 2), n(5478, 200), proteins),
            tensor_share=1 / 4,
        ),
        Job("search", sequences.search, lambda: sequences.search_input(n(500, 10), proteins), 1 / 10),
        Job("heat", grids.heat, lambda: (grids.plate(side), n(2000, 20))),
        Job("varying-heat", grids.varying_heat, lambda: (grids.plate(side), grids.alloy(side), n(300, 10))),
        Job("wave", grids.shot, lambda: (grids.strata(n(1601, 61), n(401, 31)), n(2500, 200))),
        Job("product", products.exact_product, lambda: products.integer_matrices(n(1024, 64))),
    ]
    if chosen := [job for job in listed if only.lower() in job.name]:
        return chosen
    raise ValueError(f"No job's name holds {only!r}. The jobs are {', '.join(job.name for job in listed)}.")


class _OutOfTime(BaseException):
    """Like Ctrl-C, this must pass through the handlers of whatever is running."""


@contextlib.contextmanager
def _interrupted_at(deadline: float) -> Iterator[None]:
    """Only the main thread of a Unix process can be interrupted. Elsewhere the block runs to its end."""

    def interrupt(*_: object) -> NoReturn:
        raise _OutOfTime

    if (seconds := deadline - time.monotonic()) <= 0:
        interrupt()
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 2)  # it repeats, as a finalizer swallows exceptions
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


@dataclasses.dataclass
class _Progress:
    """What a job's later rows need from its first."""

    job: Job
    ours: Row
    sample: Callable[..., Case] | None = None
    case: Case | None = None
    answer: Any = None
    lacks_tensor_row: bool = False


@dataclasses.dataclass
class Run:
    """Shares out the time until `timing.deadline`. `announce` is told of each row before it starts."""

    timing: Timing
    announce: Callable[[str], None]

    def rows(self, jobs: Sequence[Job]) -> Iterator[Row]:
        states = [_Progress(job, Row(job.name, "tpuapps")) for job in jobs]
        for done, state in enumerate(states):
            state.ours = self._attempt(state.ours, functools.partial(_ours, state), len(states) - done)
            yield state.ours
        later: list[tuple[Row, Callable[[Timing], Row]]] = [
            (Row(state.ours.case, _TENSOR_PROGRAM), functools.partial(_tensor_program, state))
            for state in states
            if state.lacks_tensor_row
        ]
        absent = []
        for state in states:
            for peer in state.case.peers if state.case else ():
                row = Row(state.ours.case, peer.name)
                if reason := peer.why_skipped() or (
                    "" if state.ours.status == "ok" else "tpuapps gave no right answer"
                ):
                    absent.append(dataclasses.replace(row, status="skipped", note=reason))
                else:
                    later.append((row, functools.partial(_peer, state, peer)))
        for done, (row, measure) in enumerate(later):
            yield self._attempt(row, measure, len(later) - done)
        yield from absent

    def _attempt(self, row: Row, measure: Callable[[Timing], Row], rows_left: int) -> Row:
        """Give a peer an even share of the time, and stop any row that takes a third of all that is left."""
        self.announce(f"{row.case}: {row.contender}")
        now = time.monotonic()
        left = max(self.timing.deadline - now, 0)
        allowed = left / min(rows_left, 3)
        # Our first call compiles, so our rows may take longer for the sake of a warm one.
        planned = allowed if row.contender in ("tpuapps", _TENSOR_PROGRAM) else left / rows_left
        try:
            with _interrupted_at(now + allowed):
                return measure(dataclasses.replace(self.timing, deadline=now + 0.8 * planned))
        except harness.UnfitPeer as reason:
            return dataclasses.replace(row, status="skipped", note=str(reason))
        except (_OutOfTime, Exception) as error:
            # DuckDB turns an interruption into an error of its own.
            if time.monotonic() >= now + allowed:
                return dataclasses.replace(row, status="timed out", note=f"stopped after {allowed:.0f} s")
            if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from error
            traceback.print_exc()
            note = f"{type(error).__name__}: {harness.one_line(error)}"
            return dataclasses.replace(row, status="failed", note=note)


def _ours(state: _Progress, timing: Timing) -> Row:
    state.sample = functools.partial(state.job.case, *state.job.inputs())
    state.case = state.sample()
    row, answers, profile = harness.time_ours(state.case, timing)
    state.answer = answers[-1]
    strategies = {step.strategy for step in profile.steps}
    is_compiled = any(step.backend != "numpy" for step in profile.steps) and strategies != {HOST}
    state.lacks_tensor_row = current_device().backend != "numpy" and (NATIVE in strategies or not is_compiled)
    return harness.verified(row, state.case, answers)


def _tensor_program(state: _Progress, timing: Timing) -> Row:
    assert state.sample
    case = dataclasses.replace(state.sample(share=state.job.tensor_share), config={"strict": True})
    row, answers, _ = harness.time_ours(case, timing)
    ratio = row.seconds / state.ours.seconds if row.seconds and state.ours.seconds else None
    row = dataclasses.replace(row, case=state.ours.case, contender=_TENSOR_PROGRAM, ratio=ratio)
    return harness.verified(row, case, answers)


def _peer(state: _Progress, peer: Peer, timing: Timing) -> Row:
    assert state.sample and state.case
    case = state.case
    if peer.is_slow:
        seconds = min((timing.deadline - time.monotonic()) / 4, _SAMPLE_SECONDS)
        case = _largest_sample(state.sample, peer.name, seconds)
        (peer,) = case.against({peer.name: None}).peers
    row, theirs = harness.time_peer(case, peer, state.ours, timing)
    answer = state.answer if case.share == 1 else case.run()
    return harness.checked(row, "tpuapps", lambda: (peer.check or case.check)(answer, theirs))


def _largest_sample(sample: Callable[..., Case], peer: str, seconds: float) -> Case:
    """As much of the work as the peer does in about `seconds`, found by trials on growing shares."""
    share = _FIRST_SAMPLE
    while True:
        case = sample(share=share)
        call = case.against({peer: None}).peers[0].prepare()
        taken = min(timeit.repeat(call, number=1, repeat=2 if share == _FIRST_SAMPLE else 1))
        affordable = case.share * seconds / taken
        if affordable >= 1 or taken > seconds / 8:
            return sample(share=min(max(affordable, case.share), 1))
        share = min(4 * max(share, case.share), 1)
