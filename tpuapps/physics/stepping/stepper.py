"""What all time stepping shares: rounds of steps, windows with halos, and records kept along the way."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics.grid.checks import differ_by_at_most
from tpuapps.runtime import Budget, Outputs, Piece, Residents, Strategy
from tpuapps.runtime.tiling.windows import HaloTile, Window, cut, held_bytes, window_side


@dataclass(frozen=True, eq=False)
class Solution:
    """How far a run has come. ``series`` has a row for each step, in one block once the run is over."""

    fields: tuple[Any, ...]
    done: Any = 0
    series: tuple[Any, ...] = ()
    snapshots: Any = ()
    converged: Any = False


@dataclass(frozen=True, eq=False, kw_only=True)
class InitialValueProblem:
    """Fields that have ``steps`` steps to go, in each of which a change spreads by ``radius`` cells."""

    fields: tuple[Any, ...]
    dtype: np.dtype
    steps: int
    radius: tuple[int, ...]
    periodic: tuple[bool, ...]
    on_device: bool = False
    out: tuple[Any, ...] | None = None
    snapshot_every: int | None = None
    snapshot_region: tuple[slice, ...] = ()
    snapshot_fields: int = 1  # how many of the first fields a snapshot holds
    tolerance: float | None = None  # the largest change in a step at which the run ends early
    check_every: int = 100
    final_fields: int | None = None  # how many of the fields are wanted at the end, if not all
    past: Solution = Solution(())
    residents: Residents = dataclasses.field(default_factory=Residents)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.fields[0].shape)

    @property
    def points(self) -> int:
        return math.prod(self.shape)

    @property
    def steps_to_next_stop(self) -> int:
        """How far it is to the end, the next snapshot, or either side of the next step that is checked."""
        stops, done = [self.steps], self.past.done
        if self.snapshot_every:
            stops.append(self.snapshot_every - done % self.snapshot_every)
        if self.tolerance is not None:
            stops.append(max(min(self.check_every - done % self.check_every, self.steps) - 1, 1))
        return min(stops)


State = TypeVar("State")
Problem = TypeVar("Problem", bound=InitialValueProblem)


class TimeStepper(Strategy[Problem, Solution]):
    """Takes the steps in rounds. A kernel advances one window and gives ``(fields, series)``.

    ``series`` is ``None`` or has a row for each step, which the windows' contributions add up to.
    """

    most_steps = 2**31 - 1
    has_tails = may_overflow = True

    @abstractmethod
    def point_bytes(self, problem: Problem) -> float:
        """The memory that the kernel holds for each point."""

    @abstractmethod
    def piece_for(self, problem: Problem, window: Window, count: int, budget: Budget) -> Piece:
        """The inputs and options that advance ``window`` by ``count`` steps."""

    def steps_in_round(self, problem: Problem, budget: Budget) -> int:
        return min(budget.timely(problem.steps), self.longest_round(problem))

    def longest_round(self, problem: Problem) -> int:
        return self.most_steps

    def ghost_widths(self, problem: Problem) -> tuple[int, ...]:
        return problem.radius

    def schedule(self, problem: Problem, budget: Budget) -> tuple[list[Window], int]:
        most = problem.steps_to_next_stop
        count = min(most, self.steps_in_round(problem, budget))
        point_bytes = self.point_bytes(problem)
        halo, points = self.ghost_widths(problem), math.inf
        if held_bytes(problem.shape, halo, point_bytes) > budget.nbytes and any(problem.radius):
            # Halos of a twelfth of a window's side balance repeated work against trips to the host.
            side = window_side(problem.shape, budget.nbytes / point_bytes)
            # Ctrl-C acts between windows, so a pass may take longer than a round of the whole grid.
            windows = math.ceil(problem.points * point_bytes / budget.nbytes)
            deepest = max(1, int(side / 12 / max(problem.radius)))
            count = min(most, self.longest_round(problem), count * windows, deepest)
            halo = tuple(max(count, 1) * width for width in problem.radius)
            if 4 * count <= deepest:
                # A shallow pass is mostly traffic. With room for two, storing and stepping overlap.
                points = budget.nbytes / point_bytes / 2
        tile_shape = getattr(problem.fields[0], "tile_shape", ())
        return cut(problem.shape, halo, problem.periodic, point_bytes, budget, points, tile_shape), count

    def split(self, problem: Problem, budget: Budget) -> Sequence[Piece]:
        windows, count = self.schedule(problem, budget)
        pieces = [self.piece_for(problem, window, count, budget) for window in windows]
        ghosts = tuple(map(min, self.ghost_widths(problem), (count * width for width in problem.radius)))
        nbytes = held_bytes(windows[0].shape, ghosts, self.point_bytes(problem))
        is_only_round = count == problem.steps + problem.past.done
        return [
            dataclasses.replace(
                piece,
                inputs=piece.inputs if is_only_round else _with_residents(piece.inputs, problem),
                nbytes=max(nbytes, piece.nbytes),
                where=(window, count),
                # A whole grid stays on the device, and only its series comes back.
                fetched=itemgetter(1 if window.shape == problem.shape else slice(None)),
            )
            for piece, window in zip(pieces, windows, strict=True)
        ]

    def rounds(self, problem: Problem, budget: Budget) -> int:
        return -(-problem.steps // max(self.schedule(problem, budget)[1], 1)) or 1

    def loop_steps(self, problem: Problem) -> float:
        return 3 * problem.steps  # a step has several times the calls of a typical loop

    def combine(self, problem: Problem, outputs: Outputs) -> Solution:
        fields: list[Any] = []
        series: Any = None
        for piece, (advanced, rows) in outputs:
            window, count = piece.where
            is_last = count == problem.steps
            advanced = advanced[: problem.final_fields if is_last else None]
            if rows is not None:
                series = np.asarray(rows)[:count] + (0 if series is None else series)
            if window.shape == problem.shape and not (is_last and problem.out):
                stays = problem.on_device or (not is_last and advanced[0].shape == problem.shape)
                fields = [window.without_halo(field, stays) for field in advanced]
                continue
            fields = fields or list((is_last and problem.out) or (_scratch(problem) for _ in advanced))
            for whole, field in zip(fields, advanced, strict=True):
                whole[window.region] = window.without_halo(field, on_device=False)
        past = problem.past
        done = past.done + count
        blocks = past.series if series is None else (*past.series, series)
        snapshots = past.snapshots
        if problem.snapshot_every and count and done % problem.snapshot_every == 0:
            region = problem.snapshot_region or (slice(None),) * len(problem.shape)
            snapshots += (
                np.array([np.asarray(field[region]) for field in fields[: problem.snapshot_fields]]),
            )
        converged = past.converged
        if problem.tolerance is not None and count and (is_last or done % problem.check_every == 0):
            pairs = zip(problem.fields, fields, strict=False)
            converged = all(differ_by_at_most(old, new, problem.tolerance) for old, new in pairs)
        blocks = (np.concatenate(blocks),) if is_last and blocks else blocks
        return Solution(tuple(fields), done, blocks, snapshots, converged)

    def resume(self, problem: Problem, result: Solution) -> Problem | None:
        steps = problem.steps - (result.done - problem.past.done)
        if steps == 0:
            return None
        past = dataclasses.replace(result, fields=())
        # A last round of no steps puts the fields where they are wanted.
        return dataclasses.replace(
            problem, fields=result.fields, steps=0 if result.converged else steps, past=past
        )


def _with_residents(inputs: Sequence[Any], problem: InitialValueProblem) -> list[Any]:
    """The same inputs. Windows of host arrays other than the fields stay on the device between rounds."""
    kept = list(inputs)
    tiles = [(index, item) for index, item in enumerate(inputs) if isinstance(item, HaloTile)]
    for number, (index, tile) in enumerate(tiles):
        if type(tile.source) is np.ndarray and not any(tile.source is field for field in problem.fields):
            kept[index] = problem.residents.keep(number, tile)
    return kept


def _scratch(problem: InitialValueProblem) -> Any:
    """Room for a field between passes: a temporary file if the caller keeps the grid on disk."""
    in_memory = all(type(sink) is np.ndarray or isinstance(sink, Array) for sink in problem.out or ())
    if in_memory:
        return core.aligned_empty(problem.shape, problem.dtype)
    for sink in problem.out or ():
        if hasattr(sink, "scratch"):  # unlike a memory map, tiles take no memory, and report a full disk
            return sink.scratch(problem.shape, problem.dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, problem.dtype, "w+", shape=problem.shape)


def in_pairs(count: Array, step: Callable[[Array, State], State], state: State) -> State:
    """``count`` steps that each swap two buffers. After two, both are back, so the loop copies neither."""
    pairs = count // 2
    state = core.fori_loop(0, pairs, lambda pair, state: step(2 * pair + 1, step(2 * pair, state)), state)
    return core.fori_loop(2 * pairs, count, step, state)
