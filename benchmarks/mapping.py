"""Read mapping beside minimap2, from files to a SAM file, on simulated reads whose origin is known.

TPUAPPS_GENOME names the FASTA file of E. coli K-12, which Debian has in ragout-examples.
"""

import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks._reads import family, is_misplaced, simulate
from tpuapps import bio
from tpuapps.bench.harness import Case, Figure
from tpuapps.bench.jobs.sequences import call, program
from tpuapps.runtime import cores

_PACKAGED = "/usr/share/doc/ragout/examples/E.Coli/references/MG1655-K12.fasta.gz"
GENOME = Path(os.environ.get("TPUAPPS_GENOME", _PACKAGED))
SHORT: dict[str, Any] = {"substituted": 0.01, "gapped": 0.001}
LONG: dict[str, Any] = {"length": 8000, "substituted": 0.03, "gapped": 0.05}
# Copies, their length, the share of changed letters, and the letters between them.
REPEATS = {
    "30 dispersed copies of 1 kb": (30, 1000, 0.01, 300),
    "2,000 dispersed copies of 300": (2000, 300, 0.02, 100),
    "100 tandem copies of 171": (100, 171, 0.02, 0),
    "300 tandem copies of 12": (300, 12, 0.02, 0),
}


def placements(sam: Path) -> pd.DataFrame:
    """The primary records, with the columns of `map_reads`."""
    with sam.open() as file:
        records = (line.split("\t", 6)[1:6] for line in file if line[0] != "@")
        flags, _, starts, mapq, cigars = map(
            pd.Series, zip(*(r for r in records if int(r[0]) < 256), strict=True)
        )
    distinct = cigars.drop_duplicates().set_axis(cigars.drop_duplicates())
    spans = distinct.str.findall(r"(\d+)[MD=X]").map(lambda sizes: sum(map(int, sizes)))
    flags, starts = flags.astype(int), starts.astype(int) - 1
    columns = {"mapped": flags & 4 == 0, "start": starts, "end": starts + cigars.map(spans), "cigar": cigars}
    return pd.DataFrame(columns | {"strand": np.where(flags & 16, "-", "+"), "mapq": mapq.astype(int)})


class Run:
    """Simulated reads in a folder, and both programs' answers."""

    def __init__(self, folder: Path, genome: str, count: int, **options: Any) -> None:
        self.folder, self.genome, self.count, self.options = folder, genome, count, options
        self.is_long = "length" in options

    @functools.cached_property
    def truth(self) -> pd.DataFrame:
        truth = simulate(np.random.default_rng(0), self.genome, self.count, **self.options)
        mates = len(truth) // self.count
        reads = (f"@r{n // mates}\n{text}\n+\n{'I' * len(text)}\n" for n, text in enumerate(truth["letters"]))
        (self.folder / "reads.fq").write_text("".join(reads))
        (self.folder / "genome.fa").write_text(f">genome\n{self.genome}\n")
        return truth

    def files(self) -> tuple[Path, Path]:
        assert len(self.truth)
        return self.folder / "reads.fq", self.folder / "genome.fa"

    def ours(self) -> Path:
        reads, reference = map(bio.read, self.files())
        bio.write_sam(bio.map_reads(reads, reference), reads, reference, self.folder / "ours.sam")
        return self.folder / "ours.sam"

    def theirs(self) -> Path:
        preset, sam = "map-ont" if self.is_long else "sr", self.folder / "theirs.sam"
        call("minimap2", "-ax", preset, "-t", cores(), "-o", sam, *self.files()[::-1])
        return sam

    def tally(self, sam: Path) -> tuple[int, int, int]:
        """The reads that are misplaced or unmapped, those at MAPQ 30 or more, and those that are both."""
        table = placements(sam)
        is_wrong = is_misplaced(table, self.truth, 100 if self.is_long else 5) | ~table["mapped"]
        return is_wrong.sum(), (table["mapq"] >= 30).sum(), is_wrong[table["mapq"] >= 30].sum()

    def check(self, ours: Path, theirs: Path) -> None:
        (wrong, sure, both), (limit, *_) = self.tally(ours), self.tally(theirs)
        assert wrong <= 1.2 * limit + 2, f"{wrong} reads are misplaced, and by minimap2 {limit}"
        assert both <= sure / 1000, f"{both} of {sure} confident reads are misplaced"

    def describe(self) -> str:
        ours, theirs = self.tally(self.ours()), self.tally(self.theirs())
        text = "{:,} misplaced, {:,} at MAPQ >= 30, {:,} both"
        return f"of {len(self.truth):,} reads, {text.format(*ours)}; minimap2 {text.format(*theirs)}"


def cases() -> Iterator[Case | Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder, has_peer = Path(name), not program("minimap2", str).absent
        if not GENOME.exists():
            yield Figure("Mapping to E. coli", lambda: f"skipped: {GENOME} is absent; set TPUAPPS_GENOME")
        else:
            genome = bio.read(GENOME)[0].sequence
            for label, run in {
                "20,000 reads": Run(folder, genome, 20_000, **SHORT),
                "200,000 reads": Run(folder, genome, 200_000, **SHORT),
                "50,000 pairs": Run(folder, genome, 50_000, insert=(400, 50), **SHORT),
                "1,000 long reads": Run(folder, genome, 1000, **LONG),
            }.items():
                case = Case(
                    f"Mapping {label} to E. coli", run.ours, [program("minimap2", run.theirs)], run.check
                )
                if has_peer:
                    yield Figure(f"{case.name}: placements", run.describe)
                yield case.against({"minimap2": 0.5 if label.endswith("0 reads") else None})
        for label, repeat in REPEATS.items() if has_peer else ():
            genome = family(np.random.default_rng(1), *repeat)
            yield Figure(f"Placements, {label}", Run(folder, genome, 4000, **SHORT).describe)
            yield Figure(
                f"Placements, {label}, pairs", Run(folder, genome, 1000, insert=(400, 50), **SHORT).describe
            )
