"""Running a long sweep in turns of a few strips, so that Ctrl-C is noticed between them."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tpuapps.bio.align.lanes import Packer, Pairs, Sweep
from tpuapps.runtime import Budget, Outputs, Piece, Strategy, Target, Work, cores, settings
from tpuapps.runtime.planning.targets import host_target
from tpuapps.runtime.tiling.pieces import SECONDS_PER_PIECE


class WavefrontStrategy(Strategy[Pairs, Any]):
    """What scoring and tracing share: "wavefront" multiplies one-hot letters, and "gather" looks them up."""

    uses_one_core = True
    with_paths = False

    def _packer(self, pairs: Pairs, target: Target, backend: str = "jax") -> Packer:
        return Packer(pairs, target, self.name == "wavefront", self.with_paths, backend)

    def work(self, pairs: Pairs, target: Target) -> Work:
        return self._packer(pairs, target).work()

    def loop_steps(self, pairs: Pairs) -> float:
        return pairs.loop_steps * self._packer(pairs, host_target()).passes

    def split(self, pairs: Pairs, budget: Budget) -> list[Any]:
        # A cluster's device is described as NumPy's, whatever its workers use.
        backend = budget.device.backend if settings().cluster is None else "jax"
        return self._packer(pairs, budget.target, backend).pieces(budget)


class _Turn(NamedTuple):
    """A sweep that has made `done` trips, and the kernel's state after them."""

    sweep: Sweep
    done: int = 0
    state: Any = None


class _Progress(NamedTuple):
    result: Any
    turns: list[_Turn]


class InTurns(WavefrontStrategy):
    """The first round runs the short sweeps whole. Each round takes a few of the long ones a turn further."""

    @abstractmethod
    def empty(self, pairs: Pairs) -> Any:
        """A result with room for every pair."""

    @abstractmethod
    def fill(self, pairs: Pairs, result: Any, sweep: Piece, output: Any) -> None: ...

    def finished(self, result: Any) -> Any:
        return result

    def split(self, pairs: Pairs, budget: Budget) -> list[Piece]:
        if pairs.progress is None:
            sweeps = super().split(pairs, budget)
            pieces = [sweep for sweep in sweeps if sweep.seconds <= 2 * SECONDS_PER_PIECE]
            turns = [_Turn(sweep) for sweep in sweeps if sweep.seconds > 2 * SECONDS_PER_PIECE]
        else:
            pieces, turns = [], pairs.progress.turns
        largest = max((turn.sweep.nbytes for turn in turns), default=1)
        at_once = int(np.clip(budget.nbytes // largest, 1, max(cores(), budget.workers)))
        return pieces + [self._next_turn(turn, turns[at_once:]) for turn in turns[:at_once]]

    def _next_turn(self, turn: _Turn, waiting: list[_Turn]) -> Piece:
        sweep, done, state = turn
        if state is None:
            return replace(sweep, options={**sweep.options, "only_starts": True}, where=(turn, waiting))
        stop = done + max(int(sweep.iterations * SECONDS_PER_PIECE / sweep.seconds), 1)
        inputs = [*sweep.inputs, state, np.array([done, stop], np.int32)]
        return replace(sweep, inputs=inputs, where=(_Turn(sweep, stop), waiting))

    def combine(self, pairs: Pairs, outputs: Outputs) -> Any:
        result = self.empty(pairs) if pairs.progress is None else pairs.progress.result
        turns, waiting = [], []
        for piece, output in outputs:
            if not isinstance(piece.where[0], _Turn):
                self.fill(pairs, result, piece, output)
                continue
            turn, waiting = piece.where
            if turn.done < turn.sweep.iterations * (1 + self.with_paths):
                turns.append(turn._replace(state=output))
            else:
                self.fill(pairs, result, turn.sweep, output[-1])
        return _Progress(result, turns + waiting) if turns or waiting else self.finished(result)

    def resume(self, pairs: Pairs, result: Any) -> Pairs | None:
        return replace(pairs, progress=result) if isinstance(result, _Progress) else None
