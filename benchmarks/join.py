"""A many-to-many join followed by a sum, against engines that build the row pairs.

`TPUAPPS_OTHER_CHECKOUT` may name a checkout of another version, which is then a peer too.
"""

import dataclasses
import functools
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from benchmarks._shared import tpu_estimate
from tpuapps import db
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.jobs.tables import QUERY, join, join_tables, same_totals
from tpuapps.runtime import settings

_SERVER = """
import pickle, sys
import tpuapps
from tpuapps import db

backend, query, frames = pickle.load(sys.stdin.buffer)
tpuapps.configure(backend=backend)
while request := sys.stdin.buffer.read(1):
    if request == b"r":
        answer = db.sql(query, frames)
    pickle.dump(answer if request == b"a" else None, sys.stdout.buffer)
    sys.stdout.flush()
"""


class Checkout:
    """The query in a process of another checkout. Only the check, which is not timed, fetches its answer."""

    def __init__(self, folder: str, frames: Mapping[str, pd.DataFrame]) -> None:
        # Python looks for tpuapps in the working folder first.
        pipe = subprocess.PIPE
        self._child = subprocess.Popen([sys.executable, "-c", _SERVER], stdin=pipe, stdout=pipe, cwd=folder)
        weakref.finalize(self, self._child.communicate)
        self._ask(pickle.dumps((settings().backend, QUERY, dict(frames))) + b".")

    def _ask(self, request: bytes) -> Any:
        assert self._child.stdin is not None and self._child.stdout is not None
        self._child.stdin.write(request)
        self._child.stdin.flush()
        return pickle.load(self._child.stdout)

    def __call__(self) -> Callable[[], pd.DataFrame]:
        self._ask(b"r")
        return functools.partial(self._ask, b"a")


def beside_checkout(frames: Mapping[str, pd.DataFrame], goal: float) -> Case:
    folder, case = os.environ.get("TPUAPPS_OTHER_CHECKOUT", ""), join(frames)
    is_checkout = bool(folder) and os.path.isdir(os.path.join(folder, "tpuapps"))
    peer = Peer(
        "the other checkout",
        functools.partial(Checkout, folder, frames),
        goal=goal,
        check=lambda ours, fetch: same_totals(ours, fetch()),
        absent="" if is_checkout else "TPUAPPS_OTHER_CHECKOUT names no checkout of tpuapps",
    )
    return dataclasses.replace(case, name=f"{case.name}, beside another checkout", peers=[peer])


def chain(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    pairs = db.lazy(a).merge(db.lazy(b), on="k").assign(x=lambda t: t.v * t.w)
    return pairs.groupby(["g", "h"], as_index=False).agg(total=("x", "sum")).collect()


def cases() -> Iterator[Case | Figure]:
    frames, goals = join_tables(200_000, 256), {"DuckDB": 100, "Polars": None, "pandas": None}
    case = join(frames).against(goals)
    yield dataclasses.replace(case, name=f"{case.name}, db.sql")
    yield dataclasses.replace(case, name=f"{case.name}, db.lazy", run=functools.partial(chain, **frames))
    yield join(join_tables(200_000, 256, floats=True)).against(goals, name=f"{case.name}, float64")
    yield beside_checkout(frames, 1)
    large = join_tables(1_000_000, 1024)
    yield beside_checkout(large, 1.5)
    yield join(large).against({"DuckDB": 1000})
    yield join(join_tables(10_000_000, 1024)).against({})
    yield tpu_estimate("join + sum, 200k rows, 256² groups", db.sql, QUERY, frames)
