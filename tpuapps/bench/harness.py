"""Timing tpuapps beside its peers: same cores, host data in to host result out, answers compared."""

import contextlib
import dataclasses
import gc
import importlib.metadata
import math
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import tpuapps as ta
from tpuapps.bench.limits import MinimumWork, roofline
from tpuapps.core.optional import is_available
from tpuapps.runtime import TaskGroup, cores, format_bytes, host_memory, settings
from tpuapps.runtime.devices import current_device, host_device
from tpuapps.runtime.planning.targets import nearest
from tpuapps.runtime.report.energy import NOT_MEASURED, Meter
from tpuapps.runtime.report.tables import format_table

# Repeats stop early once a contender has used this much time.
_SECONDS_PER_CONTENDER = 4.0
_PACKAGES = (
    *("jax", "libtpu", "tensorflow", "numpy", "scipy", "pandas", "pyarrow", "numba"),
    *("duckdb", "polars", "biopython", "pyopal", "devito", "cupy", "torch", "cudf"),
)


class UnfitPeer(Exception):
    """A peer is installed, but turns out to be built for other hardware."""


@dataclasses.dataclass(frozen=True)
class Peer:
    """Another program that does the same work.

    `prepare` does what is not timed, such as imports, and returns the call to time. `needs` names packages
    without which the peer is skipped, and `absent` is any other reason to skip it. `goal` is the ratio that
    tpuapps aims for. If the peer does only a `share` of the work, its time is scaled up, and the report says
    so. A run that is short of time may give such a share to a peer that `is_slow`.
    """

    name: str
    prepare: Callable[[], Callable[[], Any]]
    needs: tuple[str, ...] = ()
    goal: float | None = None
    share: float = 1.0
    check: Callable[[Any, Any], None] | None = None
    absent: str = ""
    is_slow: bool = False

    def why_skipped(self) -> str:
        missing = [package for package in self.needs if not is_available(package)]
        return self.absent or (f"{', '.join(missing)} is not installed" if missing else "")


@dataclasses.dataclass(frozen=True)
class Reference:
    """An outside answer that needs no optional package. `verify(ours)` asserts that ours agrees."""

    name: str
    verify: Callable[[Any], None]


@dataclasses.dataclass(frozen=True)
class Case:
    """One piece of work. `check(ours, theirs)` raises AssertionError if the answers differ.

    With `work`, the report says how near the device's limits the run came. A case that is a sample of a
    larger one does a `share` of its work.
    """

    name: str
    run: Callable[[], Any]
    peers: Sequence[Peer]
    check: Callable[[Any, Any], None] = np.testing.assert_array_equal
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    work: MinimumWork | None = None
    reference: Reference | None = None
    share: float = 1.0

    def against(self, goals: Mapping[str, float | None], **changes: Any) -> "Case":
        """The same work beside only the peers that `goals` names."""
        peers = {peer.name: peer for peer in self.peers}
        chosen = [dataclasses.replace(peers[name], goal=goal) for name, goal in goals.items()]
        return dataclasses.replace(self, peers=chosen, **changes)


@dataclasses.dataclass(frozen=True)
class Figure:
    """A result that is not a timing, such as the TPU compiler's estimate or a recall.

    `describe` works it out, and is called only if the figure is wanted.
    """

    name: str
    describe: Callable[[], str]


@dataclasses.dataclass(frozen=True)
class Row:
    """One contender's result. `ratio` is its warm time over that of tpuapps; `joules` is per call.

    `seconds` is scaled up from the `share` of the work that was done, and `first_call` is not. `roofline` is
    the least time that the device's `limit` allows, over the warm time. `status` is "ok", "skipped",
    "timed out", "wrong" or "failed", and `check` says what the answer was compared with.
    """

    case: str
    contender: str
    seconds: float | None = None
    first_call: float | None = None
    ratio: float | None = None
    goal: float | None = None
    peak_bytes: int | None = None
    note: str = ""
    joules: float | None = None
    energy_source: str = NOT_MEASURED
    steps: int = 0
    share: float = 1.0
    strategy: str = ""
    host_share: float | None = None
    roofline: float | None = None
    limit: str = ""
    status: str = "ok"
    check: str = ""


@contextlib.contextmanager
def _watching_memory() -> Iterator[list[int]]:
    """Samples how far the process's resident memory has risen. Without psutil there are no samples."""
    rises: list[int] = []
    if not is_available("psutil"):
        yield rises
        return
    import psutil

    process, stop = psutil.Process(), threading.Event()
    start = process.memory_info().rss

    def watch() -> None:
        while not stop.wait(0.005):
            rises.append(process.memory_info().rss - start)

    with TaskGroup(1, background=True) as tasks:
        try:
            tasks.submit(watch)
            yield rises
        finally:
            stop.set()
    rises += [0, process.memory_info().rss - start]


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    answer = call()
    return time.perf_counter() - started, answer


@dataclasses.dataclass(frozen=True)
class Timing:
    """How often to repeat a call. No repeat starts that would end after the monotonic `deadline`."""

    repeats: int = 5
    watts: float | None = None
    deadline: float = math.inf


def _measure(row: Row, call: Callable[[], Any], timing: Timing, is_peer: bool) -> tuple[Row, list[Any]]:
    """Fill in the row's times, and give the answers of the first call and of the last warm one."""
    gc.collect()
    with _watching_memory() as rises:
        first_call, answer = _timed(call)
    answers = [answer]
    times: list[float] = []
    meter = Meter(timing.watts)
    # A peer that is this slow has nothing to gain from being warm.
    repeats = 0 if is_peer and first_call > 2 * _SECONDS_PER_CONTENDER else timing.repeats
    while len(times) < repeats and sum(times) < _SECONDS_PER_CONTENDER:
        if time.monotonic() + min(times, default=first_call) > timing.deadline:
            break
        seconds, answer = _timed(call)
        times.append(seconds)
        answers[1:] = [answer]
    notes = [] if times else ["timed once"]
    if row.share != 1:
        notes.append(f"scaled up from {row.share:.1%} of the work")
    seconds = statistics.median(times or [first_call]) / row.share
    row = dataclasses.replace(
        row,
        seconds=seconds,
        first_call=first_call,
        peak_bytes=max(rises, default=None),
        note="; ".join(notes),
    )
    if not times:
        return row, answers
    energy = meter.read()
    joules = None if energy.joules is None else energy.joules / len(times)
    return dataclasses.replace(row, joules=joules, energy_source=energy.source), answers


def _roofline(work: MinimumWork, profile: ta.Profile) -> tuple[float, str]:
    """An accelerator is held to its published peaks, whatever a calibration has measured."""
    if all(step.device.startswith("cpu") for step in profile.steps):
        return roofline(work)
    device = current_device()
    least, limit = roofline(work, nearest(device.kind, device.name))
    return least / device.count, limit


def time_ours(case: Case, timing: Timing) -> tuple[Row, list[Any], ta.Profile]:
    """Time tpuapps. Gives its row, its cold and warm answers, and the profile of a warm call if any ran."""
    profiles: list[ta.Profile] = []

    def profiled_twice() -> Any:
        if len(profiles) == 2:
            return case.run()
        with ta.profile() as profile:
            profiles.append(profile)
            return case.run()

    with ta.config(progress=False, **case.config):
        row, answers = _measure(Row(case.name, "tpuapps", share=case.share), profiled_twice, timing, False)
    profile = profiles[-1]
    ways = dict.fromkeys(f"{step.strategy} on {step.device} ({step.backend})" for step in profile.steps)
    row = dataclasses.replace(row, strategy=", ".join(ways), steps=len(profile.steps))
    if len(profiles) == 2:
        share = profile.host_seconds / (profile.host_seconds + profile.device_seconds)
        row = dataclasses.replace(row, host_share=share)
    if case.work and row.seconds:
        least, limit = _roofline(case.work, profile)
        row = dataclasses.replace(row, roofline=least / (row.seconds * case.share), limit=limit)
    return row, answers, profile


def time_peer(case: Case, peer: Peer, ours: Row, timing: Timing) -> tuple[Row, Any]:
    """Time a peer that is present. Gives its row and its answer."""
    row = Row(ours.case, peer.name, goal=peer.goal, share=case.share * peer.share)
    row, answers = _measure(row, peer.prepare(), timing, True)
    ratio = row.seconds / ours.seconds if row.seconds and ours.seconds else None
    return dataclasses.replace(row, ratio=ratio), answers[-1]


def checked(row: Row, against: str, check: Callable[[], None]) -> Row:
    try:
        check()
    except AssertionError as difference:
        note = f"differs from {against}: {one_line(difference)}"
        return dataclasses.replace(row, status="wrong", ratio=None, note=note)
    return dataclasses.replace(row, check=f"matches {against}")


def verified(row: Row, case: Case, answers: Sequence[Any]) -> Row:
    """A warm call can go wrong by itself, as it may use what an earlier one left on the device."""
    reference = case.reference
    assert reference is not None

    def check() -> None:
        for answer in answers:
            reference.verify(answer)

    return checked(row, reference.name, check)


def run_case(case: Case, repeats: int = 5, watts: float | None = None) -> list[Row]:
    """Time tpuapps and then each peer. Raises AssertionError if a peer or the reference disagrees."""
    timing = Timing(repeats, watts)
    ours, (*_, answer), _ = time_ours(case, timing)
    if case.reference:
        case.reference.verify(answer)
    notes = filter(None, [ours.strategy, format_roofline(ours), ours.note])
    rows = [dataclasses.replace(ours, note="; ".join(notes))]
    for peer in case.peers:
        if reason := peer.why_skipped():
            rows.append(Row(case.name, peer.name, note=f"skipped: {reason}", status="skipped"))
            continue
        row, theirs = time_peer(case, peer, ours, timing)
        (peer.check or case.check)(answer, theirs)
        rows.append(row)
    return rows


def hardware() -> dict[str, Any]:
    device = current_device()
    return {
        "device": f"{device.label} ({device.name})",
        "device memory": format_bytes(device.memory) if device.memory else "unknown",
        "backend": device.backend,
        "processor": host_device().name,
        "cores": cores(),
        "memory": format_bytes(host_memory()),
        "system": platform.platform(),
        "python": platform.python_version(),
        "precision": settings().precision,
    }


def versions() -> dict[str, str]:
    """The installed frameworks and peers, with their builds for a device, such as jax-cuda13-plugin."""
    found: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        # An interrupted installation leaves a distribution without metadata.
        if distribution.read_text("METADATA"):
            name = distribution.name.lower().replace("_", "-")
            if name == "jaxlib" or name.partition("-")[0] in _PACKAGES:
                found.setdefault(name, distribution.version)
    return dict(sorted(found.items()))


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400]


def format_share(share: float | None) -> str:
    if share is None:
        return ""
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"


def format_roofline(row: Row) -> str:
    return "" if row.roofline is None else f"{format_share(row.roofline)} of {row.limit}"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def format_rows(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> tuple[str, ...]:
        ratio = "" if row.ratio is None else f"{row.ratio:,.2f}×"
        goal = (
            ""
            if row.goal is None or row.ratio is None
            else f"{row.goal:,.4g}× {'met' if row.ratio >= row.goal else 'MISSED'}"
        )
        peak = "" if row.peak_bytes is None else format_bytes(row.peak_bytes)
        return (
            row.case,
            row.contender,
            format_seconds(row.seconds),
            format_seconds(row.first_call),
            ratio,
            goal,
            peak,
            row.note,
        )

    return format_table(
        ("work", "by", "warm", "first call", "ratio", "goal", "peak memory", "note"), map(cells, rows)
    )
