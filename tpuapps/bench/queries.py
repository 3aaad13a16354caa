"""A suite of SQL queries beside DuckDB: on stored tables, on files, and under accelerators' plans."""

import dataclasses
import functools
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import tpuapps as ta
from tpuapps import db
from tpuapps.bench import harness, ssb, tpch
from tpuapps.bench.answers import Answer
from tpuapps.bench.harness import Case, Peer, Reference, Row, Timing
from tpuapps.bench.jobs.tables import connect_duckdb
from tpuapps.runtime import settings

PERSISTED, FILES = "persisted", "files"
PLANS = ("gpu-h100", "tpu-v5e")
MODES = (PERSISTED, FILES, *PLANS)


@dataclasses.dataclass(frozen=True)
class Suite:
    """A table is a DataFrame, a Parquet file or a folder of those."""

    title: str
    queries: Mapping[str, str]
    tables: Mapping[str, Path | pd.DataFrame]

    @staticmethod
    def tpch(folder: Path) -> "Suite":
        tables = tpch.tables_in(folder)
        scale = tpch.scale_of(tables)
        queries = {str(number): text for number, text in tpch.queries(scale).items()}
        return Suite(f"TPC-H at scale {scale:g}", queries, tables)

    @staticmethod
    def ssb(scale: float) -> "Suite":
        queries = {name: query.sql for name, query in ssb.QUERIES.items()}
        return Suite(f"The Star Schema Benchmark at scale {scale:g}", queries, ssb.generate(scale))

    def only(self, names: Sequence[str]) -> "Suite":
        if unknown := [name for name in names if name not in self.queries]:
            raise ValueError(f"There is no query {unknown[0]!r}. Choose from {', '.join(self.queries)}.")
        return dataclasses.replace(self, queries={name: self.queries[name] for name in names})

    def persisted(self) -> dict[str, Any]:
        return {name: db.lazy(table).persist() for name, table in self.tables.items()}

    def in_duckdb(self, *, is_stored: bool) -> Any:
        """A connection that has the tables as its own, or as views."""
        connection = connect_duckdb()
        for name, table in self.tables.items():
            if isinstance(table, Path):
                relation = connection.read_parquet(str(table / "*.parquet" if table.is_dir() else table))
            else:
                relation = connection.from_df(table)
            (relation.create if is_stored else relation.create_view)(name)
        return connection


@dataclasses.dataclass(frozen=True)
class Measured:
    """One query in one of `MODES`. The figures from `host_seconds` on are those of a warm call.

    `text_seconds` goes on functions of text with many distinct values, and is no part of `host_seconds`.
    """

    mode: str
    ours: Row
    duckdb: Row | None = None
    host_seconds: float = 0.0
    text_seconds: float = 0.0
    fetches: int = 0
    bytes_to_device: int = 0


def measure(suite: Suite, modes: Sequence[str], timing: Timing) -> Iterator[Measured]:
    """Under a plan, the programs run on this machine's device, so only the host's part means much."""
    stored = functools.cache(lambda: (suite.persisted(), suite.in_duckdb(is_stored=True)))
    answers: dict[str, Answer] = {}
    for mode in modes:
        tables, connection = (suite.tables, suite.in_duckdb(is_stored=False)) if mode == FILES else stored()
        config = {"plan_for": mode, "strict": settings().backend != "numpy"} if mode in PLANS else {}
        for name, text in suite.queries.items():
            if name not in answers:
                answers[name] = Answer.of(connection, text)
            peer = Peer("DuckDB", functools.partial(_with_duckdb, connection, text))
            reference = Reference("DuckDB", answers[name].verify)
            case = Case(
                name, functools.partial(db.sql, text, tables), [peer], config=config, reference=reference
            )
            try:
                yield _measured(mode, case, timing)
            except Exception as error:  # noqa: BLE001 (not a fallback: whatever goes wrong is the report)
                traceback.print_exc()
                note = f"{type(error).__name__}: {harness.one_line(error)}"
                yield Measured(mode, Row(name, "tpuapps", status="failed", note=note))


def _with_duckdb(connection: Any, text: str) -> Callable[[], Any]:
    return lambda: connection.execute(text).df()


def _text_seconds(profile: ta.Profile) -> float:
    return sum(step.host_seconds for step in profile.steps if step.operation == "db.text")


def _measured(mode: str, case: Case, timing: Timing) -> Measured:
    profiles: list[ta.Profile] = []

    def profiled() -> Any:
        with ta.profile() as profile:
            profiles.append(profile)
            return case.run()

    timed = dataclasses.replace(case, run=profiled) if mode in PLANS else case
    ours, results, profile = harness.time_ours(timed, timing)
    warm = profiles[1:] or [profile]
    return Measured(
        mode,
        harness.verified(ours, case, results),
        harness.time_peer(case, case.peers[0], ours, timing)[0],
        statistics.median(one.host_seconds - _text_seconds(one) for one in warm),
        statistics.median(map(_text_seconds, warm)),
        profile.fetches,
        profile.bytes_to_device,
    )
