"""Search of prepared databases beside blastp, blastx and DIAMOND, all with their default statistics.

The data are Debian's mmseqs2-examples and ragout-examples. TPUAPPS_BIO_DATA may name a folder that has their
DB.fasta and MG1655.fasta instead.
"""

import functools
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import tpuapps as ta
from benchmarks._shared import DATA
from tpuapps import bio
from tpuapps.bench.harness import Figure
from tpuapps.bench.jobs.sequences import as_hits, call, recall
from tpuapps.runtime import cores

QUERIES = DATA / "sequences/proteins/mmseqs2_QUERY.fasta"
# blastp's time grows with the queries, so of more than these it is given only the first.
MOST_FOR_BLASTP = 500


def packaged(package: str, name: str) -> Path:
    folders = filter(None, [os.environ.get("TPUAPPS_BIO_DATA"), *Path("/usr/share/doc").glob(f"{package}*")])
    for path in (path for folder in folders for path in Path(folder).rglob(name)):
        return path
    raise FileNotFoundError(f"{name} is absent. Install Debian's {package}-examples.")


def timed(function: Any, *args: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - started, result


class Prepared:
    """The 20,000 proteins, as each program stores them."""

    def __init__(self) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.proteins = bio.read(packaged("mmseqs2", "DB.fasta*"))
        self.path = self.written("db", ((record.id, record.sequence) for record in self.proteins))
        call("makeblastdb", "-in", self.path, "-dbtype", "prot")
        call("diamond", "makedb", "--in", self.path, "-d", self.path)
        bio.Database(self.proteins).save(f"{self.path}.tdb")
        # Numba compiles each kernel once for an installation. Only a score past 16 bits needs the last one.
        self.ours(self.queries(3))
        bio.search("W" * 3100, "W" * 3100, exhaustive=True, mask=False, composition=False, strategy="native")

    def written(self, name: str, records: Iterable[tuple[str, str]]) -> Path:
        path = Path(self.folder.name, f"{name}.fa")
        path.write_text("".join(f">{title}\n{letters}\n" for title, letters in records))
        return path

    def queries(self, count: int) -> Path:
        """The 500 queries that come with the proteins, and then some of the proteins themselves."""
        records = [*bio.read(QUERIES), *self.proteins[::13]][:count]
        return self.written(str(count), ((f"q{n}", record.sequence) for n, record in enumerate(records)))

    def ours(self, queries: Path) -> pd.DataFrame:
        with ta.config(progress=False):
            return bio.search(queries, f"{self.path}.tdb")

    @functools.cache  # noqa: B019 (there is one, for the whole run)
    def blast(self, program: str, queries: Path) -> tuple[float, pd.DataFrame]:
        options = f"-outfmt 6 -evalue 1e-3 -num_threads {cores()} -mt_mode 1".split()
        return timed(lambda: as_hits(call(program, "-query", queries, "-db", self.path, *options)))

    def diamond(self, queries: Path) -> pd.DataFrame:
        options = f"--very-sensitive -k 500 --quiet -p {cores()}".split()
        return as_hits(call("diamond", "blastp", "-q", queries, "-d", f"{self.path}.dmnd", *options))


prepared = functools.cache(Prepared)


def proteins(count: int) -> str:
    data = prepared()
    queries, sample = data.queries(count), data.queries(min(count, MOST_FOR_BLASTP))
    (ours, hits), (diamond, theirs) = timed(data.ours, queries), timed(data.diamond, queries)
    blastp, wanted = data.blast("blastp", sample)
    blastp *= bio.read(queries).lengths.sum() / bio.read(sample).lengths.sum()
    return (
        f"{ours:.2f} s; {diamond / ours:.2f}× DIAMOND (goal 1×), {blastp / ours:.1f}× blastp (goal 3×"
        f"{f'; scaled up from {MOST_FOR_BLASTP} queries' if queries != sample else ''}); of blastp's pairs "
        f"at E <= 1e-10 {recall(hits, wanted):.1%} (goal 98%), DIAMOND {recall(theirs, wanted):.1%}; "
        f"of DIAMOND's {recall(hits, theirs):.1%}"
    )


def reversed_queries() -> str:
    data = prepared()
    queries = data.written("reversed", ((r.id, r.sequence[::-1]) for r in bio.read(QUERIES)[:100]))
    return (
        f"{len(data.ours(queries).drop_duplicates(['qseqid', 'sseqid']))} pairs at E < 1e-3 (goal 5 at most)"
    )


def translated() -> str:
    data, genome = prepared(), bio.read(packaged("ragout", "MG1655*.fasta*"))[0].sequence
    starts = np.random.default_rng(0).integers(len(genome) - 150, size=1000)
    reads = data.written("reads", ((f"r{n}", genome[at : at + 150]) for n, at in enumerate(starts)))
    (ours, hits), (blastx, wanted) = timed(data.ours, reads), data.blast("blastx", reads)
    return (
        f"{ours:.2f} s; {blastx / ours:.1f}× blastx (goal 3×); "
        f"{recall(hits, wanted):.1%} of its pairs at E <= 1e-10 (goal 95%)"
    )


def cases() -> Iterator[Figure]:
    for count in (100, 500, 2000):
        yield Figure(f"Search, {count:,} proteins against 20,000", functools.partial(proteins, count))
    yield Figure("Search, 100 reversed proteins", reversed_queries)
    yield Figure("Search, 1,000 translated reads of E. coli", translated)
