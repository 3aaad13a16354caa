"""Smith-Waterman scores, and protein search from FASTA files."""

import dataclasses
import functools
import math
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tpuapps import bio
from tpuapps.bench.harness import Case, Peer, Reference
from tpuapps.bench.jobs import portion, proteins
from tpuapps.bench.jobs.proteins import GAP_EXTEND, GAP_OPEN, local_score
from tpuapps.bench.limits import MinimumWork
from tpuapps.runtime import cores

# The search promises to find this share of the hits whose E-value is at most STRONG.
RECALL, STRONG = 0.98, 1e-10
_CHECKED_PAIRS = 200
# How far masks and the adjustment to a pair's composition may move a plain score.
_ADJUSTED_SHARE, _ADJUSTED_POINTS = 0.15, 12
# Karlin and Altschul's parameters for BLOSUM62 with these gap costs, as BLAST prints them.
_LAMBDA, _K = 0.267, 0.041

Pair = tuple[str, str]


def scoring_input(count: int, longest: int, targets: int) -> tuple[list[str], list[str]]:
    """Queries over the range of lengths that CUDASW++ uses, each with a relative in the proteome."""
    random = np.random.default_rng(0)
    database, ancestors, families = proteins.proteome(random, targets)
    queries = [
        (ancestors[random.choice(families)] + proteins.random_protein(random, length))[:length]
        for length in (np.linspace(144**0.5, longest**0.5, count) ** 2).astype(int)
    ]
    return queries, database


def biopython(queries: Sequence[str], targets: Sequence[str]) -> Peer:
    def prepare() -> Callable[[], Any]:
        from Bio.Align import PairwiseAligner, substitution_matrices

        gaps = {"open_gap_score": -GAP_OPEN, "extend_gap_score": -GAP_EXTEND}
        local = PairwiseAligner(
            mode="local", substitution_matrix=substitution_matrices.load("BLOSUM62"), **gaps
        )
        return lambda: [[local.score(query, target) for target in targets] for query in queries]

    return Peer("Biopython", prepare, ("Bio",), is_slow=True)


def smith_waterman(queries: Sequence[str], database: Sequence[str], share: float = 1.0) -> Case:
    """A share is the first few sequences of the database."""
    targets = list(database[: portion(len(database), share)])
    score = functools.cache(local_score)

    def with_pyopal() -> Callable[[], Any]:
        import pyopal

        def run() -> Any:
            encoded = pyopal.Database(targets)
            options: dict[str, Any] = {"gap_open": GAP_OPEN, "gap_extend": GAP_EXTEND, "threads": cores()}
            align = functools.partial(pyopal.align, algorithm="sw", ordered=True, **options)
            return [[hit.score for hit in align(query, encoded, "BLOSUM62")] for query in queries]

        return run

    def verify(ours: np.ndarray) -> None:
        """Each query's best score is the likeliest to have overflowed a narrow lane."""
        assert ours.shape == (len(queries), len(targets)), f"the scores have shape {ours.shape}"
        drawn = np.random.default_rng(1).integers(len(targets), size=(len(queries), 3))
        for query, row, columns in zip(queries, ours, drawn, strict=True):
            chosen = [row.argmax(), *columns]
            np.testing.assert_array_equal(row[chosen], [score(query, targets[n]) for n in chosen])

    letters = sum(map(len, targets))
    cells = sum(map(len, queries)) * letters
    return Case(
        f"Smith-Waterman scores, {len(queries):,} × {len(targets):,} proteins, {cells / 1e9:.3g} G cells",
        functools.partial(bio.scores, queries, targets),
        [Peer("pyopal", with_pyopal, ("pyopal",)), biopython(queries, targets)],
        np.testing.assert_array_equal,
        # A cell takes an addition, three subtractions and five maxima, and most scores fit in a byte.
        work=MinimumWork(products=cells * 9 / 2, itemsize=1),
        reference=Reference(f"a plain Smith-Waterman on {4 * len(queries)} pairs", verify),
        share=letters / sum(map(len, database)),
    )


def search_input(count: int, targets: int) -> tuple[dict[str, str], dict[str, str], list[Pair]]:
    """Queries, of which two in three hold a domain from the proteome; the proteome; and the related pairs."""
    random = np.random.default_rng(0)
    database, ancestors, families = proteins.proteome(random, targets)
    queries, related = {}, []
    for number, family in enumerate(random.choice(families, count)):
        domain = proteins.relative(random, ancestors[family])
        if number % 3 == 2:
            domain = proteins.random_protein(random, len(domain))
        else:
            related += [(f"q{number}", f"t{member}") for member in np.flatnonzero(families == family)]
        before, after = (proteins.random_protein(random, size) for size in random.integers(160, size=2))
        queries[f"q{number}"] = before + domain + after
    return queries, {f"t{number}": protein for number, protein in enumerate(database)}, related


def call(*command: Any) -> str:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with status {done.returncode}: {done.stderr}")
    return done.stdout


def program(name: str, run: Callable[[], Any], *helpers: str) -> Peer:
    """A peer that is a command."""
    missing = [command for command in (name, *helpers) if not shutil.which(command)]
    return Peer(name, lambda: run, absent=f"{missing[0]} is not on the PATH" if missing else "")


def as_hits(text: str) -> pd.DataFrame:
    rows = [line.split("\t") for line in text.splitlines()]
    return pd.DataFrame(
        [(row[0], row[1], float(row[10])) for row in rows], columns=["qseqid", "sseqid", "evalue"]
    )


def blastp(queries: Path, database: Path) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as folder:
        call("makeblastdb", "-in", database, "-dbtype", "prot", "-out", f"{folder}/db")
        options = f"-outfmt 6 -evalue 1e-3 -num_threads {cores()} -mt_mode 1".split()
        return as_hits(call("blastp", "-query", queries, "-db", f"{folder}/db", *options))


def pairs(hits: pd.DataFrame, evalue: float) -> set[Pair]:
    """Self-hits aside. Some programs shorten UniProt's names to the accession, so all are shortened."""
    hits = hits[(hits["evalue"] <= evalue) & (hits["qseqid"] != hits["sseqid"])]
    names = [name.split("|")[1] if "|" in name else name for name in hits["qseqid"]]
    return set(zip(names, hits["sseqid"], strict=True))


def recall(found: pd.DataFrame, wanted: pd.DataFrame) -> float:
    strong = pairs(wanted, STRONG)
    assert strong, "there is no strong hit to compare with"
    return len(strong & pairs(found, np.inf)) / len(strong)


def check_recall(ours: pd.DataFrame, theirs: pd.DataFrame) -> None:
    share = recall(ours, theirs)
    assert share >= RECALL, f"only {share:.1%} of the peer's strong hits were found"


def search_files(queries: Path, database: Path) -> Case:
    asked, searched = bio.read(queries).lengths, bio.read(database).lengths
    return Case(
        f"Protein search, {len(asked):,} queries in {len(searched):,} proteins",
        lambda: bio.search(queries, database, columns="std score qseq sseq nident"),
        [program("blastp", functools.partial(blastp, queries, database), "makeblastdb")],
        check_recall,
        # A prefilter by windows: one addition of bytes for every cell. Seeds pass over most cells.
        work=MinimumWork(products=int(asked.sum()) * int(searched.sum()) / 2, itemsize=1),
    )


def search(
    all_queries: Mapping[str, str], database: Mapping[str, str], related: Sequence[Pair], share: float = 1.0
) -> Case:
    """A share is the first few queries."""
    queries = dict(list(all_queries.items())[: portion(len(all_queries), share)])
    folder = Path(tempfile.mkdtemp(prefix="tpuapps-bench-"))
    for name, records in (("queries.fa", queries), ("database.fa", database)):
        (folder / name).write_text("".join(f">{title}\n{text}\n" for title, text in records.items()))
    case = search_files(folder / "queries.fa", folder / "database.fa")
    weakref.finalize(case.run, shutil.rmtree, folder, ignore_errors=True)
    letters, score = sum(map(len, database.values())), functools.cache(local_score)

    def verify(hits: pd.DataFrame) -> None:
        for hit in hits.itertuples():
            shown = hit.qseq.replace("-", ""), hit.sseq.replace("-", ""), hit.nident
            assert shown == (
                queries[hit.qseqid][hit.qstart - 1 : hit.qend],
                database[hit.sseqid][hit.sstart - 1 : hit.send],
                sum(map(str.__eq__, hit.qseq, hit.sseq)),
            ), f"this row does not describe its sequences: {hit}"
        found = hits.groupby(["qseqid", "sseqid"], sort=False)["score"].max().to_dict()
        sought = _spread([pair for pair in related if pair[0] in queries], _CHECKED_PAIRS)
        scores = {
            (query, target): score(queries[query], database[target])
            for query, target in {*sought, *_spread(list(found), _CHECKED_PAIRS // 4)}
        }
        wrong = {
            pair: (found[pair], best)
            for pair, best in scores.items()
            if abs(found.get(pair, best) - best) > _ADJUSTED_SHARE * best + _ADJUSTED_POINTS
        }
        assert not wrong, f"these hits have the first score, far from the plain second: {wrong}"
        strong = [
            pair in found
            for pair in sought
            if _K * len(queries[pair[0]]) * letters * math.exp(-_LAMBDA * scores[pair]) <= STRONG
        ]
        assert np.mean(strong) >= RECALL, f"only {sum(strong)} of {len(strong)} close relatives were found"

    return dataclasses.replace(
        case,
        reference=Reference("a plain Smith-Waterman on a sample of hits and known relatives", verify),
        share=sum(map(len, queries.values())) / sum(map(len, all_queries.values())),
    )


def _spread(items: list[Pair], count: int) -> list[Pair]:
    return items[:: max(len(items) // count, 1)]
