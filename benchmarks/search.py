"""Protein search beside BLAST+ and MMseqs2. All start from files."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

import tpuapps as ta
from benchmarks._shared import DATA, tpu_estimate
from tpuapps import bio
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.jobs.sequences import as_hits, call, check_recall, pairs, program, recall, search_files
from tpuapps.bio.search.regions import PREFILTER, problem_of

PROTEOME = DATA / "sequences/proteins/938293.PRJEB85.HG003687.faa"
QUERIES = {"500 queries": DATA / "sequences/proteins/mmseqs2_QUERY.fasta", "proteome": PROTEOME}
THREADS = str(os.cpu_count())
# The tensor programs search every so-manieth query.
THINNING = 20


def mmseqs(queries: Path) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as folder:
        call(
            "mmseqs",
            "easy-search",
            queries,
            PROTEOME,
            f"{folder}/hits",
            f"{folder}/work",
            "--threads",
            THREADS,
        )
        return as_hits(Path(folder, "hits").read_text())


def search_cases(name: str, queries: Path) -> Iterator[Case | Figure]:
    answers: dict[str, pd.DataFrame] = {}

    def kept(contender: str, function: Callable[[], pd.DataFrame]) -> Callable[[], pd.DataFrame]:
        def run() -> pd.DataFrame:
            answers[contender] = function()
            return answers[contender]

        return run

    case = search_files(queries, PROTEOME).against({"blastp": 1}, name=f"Search, {name}, auto")
    peers = [
        dataclasses.replace(peer, prepare=functools.partial(kept, peer.name, peer.prepare()))
        for peer in (*case.peers, program("mmseqs", functools.partial(mmseqs, queries)))
    ]
    yield dataclasses.replace(case, run=kept("tpuapps", case.run), peers=peers)

    def recalls() -> str:
        exhaustive = bio.search(queries, PROTEOME, 1e-10, exhaustive=True)
        shares = ", ".join(
            f"{contender} {recall(hits, exhaustive):.1%}" for contender, hits in answers.items()
        )
        count = len(pairs(exhaustive, 1e-10))
        return f"of {count:,} exhaustive hits at E <= 1e-10: {shares}"

    if answers:  # the case was not left out
        yield Figure(f"Search, {name}, auto: recall", recalls)

    run = functools.partial(bio.search, bio.read(queries)[::THINNING], PROTEOME)
    peer = Peer("exhaustive", lambda: functools.partial(tensor_only, run, exhaustive=True), goal=2)
    yield Case(
        f"Search, {name} (1 in {THINNING}), tensor programs", run, [peer], check_recall, {"strict": True}
    )


def held_out_recall() -> str:
    """Swiss-Prot entries, which played no part in choosing the threshold, as queries and as the database."""
    entries = bio.read(DATA / "sequences/proteins/opal/db/uniprot_sprot196.fasta")
    others = [*bio.read(DATA / "sequences/proteins/cudasw_allqueries.fasta"), *entries]
    searches = {"among themselves": (others, others), "against the proteome": (others, PROTEOME)}
    searches["searched by the 500 queries"] = QUERIES["500 queries"], others
    shares = []
    for name, sides in searches.items():
        wanted = bio.search(*sides, 1e-10, exhaustive=True)
        shares.append(f"{name} {recall(bio.search(*sides), wanted):.1%} of {len(pairs(wanted, 1e-10)):,}")
    return f"{len(others)} Swiss-Prot entries, hits at E <= 1e-10: {'; '.join(shares)}"


def tensor_only(run: Callable[..., Any], **options: Any) -> Any:
    with ta.config(strict=True, progress=False):
        return run(**options)


def prefilter_estimate() -> Figure:
    """The first stage alone, on one full piece."""
    problem = problem_of(["MKVL" * 36] * 256, ["HEAG" * 8184], 99)
    return tpu_estimate("Prefilter of 1.2 G cells", PREFILTER, problem)


def cases() -> Iterator[Case | Figure]:
    for name, queries in QUERIES.items():
        yield from search_cases(name, queries)
    yield Figure("Search: recall on data that the prefilter was not tuned on", held_out_recall)
    yield prefilter_estimate()
