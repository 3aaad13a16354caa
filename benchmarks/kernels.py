"""Counts for the fused kernels, from the code that they are lowered to. Nothing here is a timing."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import _lowered
from tpuapps import db
from tpuapps.bench.harness import Figure
from tpuapps.bench.jobs import tables
from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.align.pair_scores import SCORES
from tpuapps.bio.scoring.scheme import resolve_scoring
from tpuapps.bio.sequences.alphabets import Spans
from tpuapps.bio.sequences.database import encode

LETTERS = 831  # in each sequence, which then fills its strips


def alignment_problem(crossed: bool, letters: str = "HEAGAWGHEE") -> Pairs:
    encoded = encode([letters], "benchmark")
    sequences = Spans(
        np.resize(encoded.spans.letters(0), LETTERS), np.zeros(1024, int), np.full(1024, LETTERS)
    )
    scoring = resolve_scoring("benchmark", [encoded])
    return Pairs(sequences[:8] if crossed else sequences, sequences, scoring, crossed=crossed)


def alignment_on_a_tpu(pairs: Pairs) -> str:
    (program,) = _lowered.programs(SCORES, pairs, "tpu-v5e")
    kernel = _lowered.mosaic(program)
    cells = kernel.loop["arith.maxsi"] // 6  # which is how many a cell takes in local mode
    traffic = _lowered.main_memory_bytes(program) / pairs.cells
    return (
        f"{kernel.loop.total() / cells:.1f} vector operations and {traffic:.3f} bytes of main memory a cell; "
        f"{kernel.vmem_bytes / 2**20:.1f} MiB of VMEM"
    )


def alignment_on_a_gpu(pairs: Pairs) -> str:
    (program,) = _lowered.programs(SCORES, pairs, "gpu-h100")
    kernel = _lowered.cubin(program, "alignment")
    # A trip loads a score for each cell, from a table that stays in cache, and a word of letters.
    cells = kernel.loop["LDG.E"] - 1
    edge = sum(
        2 * count for name, count in kernel.loop.items() if name[:3] in ("LDG", "STG") and "16" in name
    )
    return (
        f"{kernel.loop.total() / cells:.1f} instructions and {(edge + 1) / cells:.3f} bytes of main memory "
        f"a cell; {kernel.registers} registers, {kernel.spilled_bytes} bytes spilled"
    )


def query_on_a_tpu(query: str, make: Callable[[], dict[str, Any]]) -> str:
    frames = make()
    programs, rows = _lowered.planned("tpu-v5e", db.sql, query, frames), sum(map(len, frames.values()))
    counts, calls = _lowered.indexed(programs), _lowered.kernels(programs)
    text = ", ".join(f"{counts[name]} {name}s" for name in ("scatter", "gather", "sort", "kernel"))
    if not calls:
        return text
    kernels = list(map(_lowered.mosaic, calls))
    operations = sum(kernel.steps * kernel.loop.total() for kernel in kernels) / rows
    traffic = sum(map(_lowered.main_memory_bytes, calls)) / rows
    vmem = max(kernel.most_vmem_bytes for kernel in kernels)
    return (
        f"{text}; in the kernels {operations:.1f} operations on whole registers and {traffic:.0f} bytes "
        f"of main memory a row; at most {vmem / 2**20:.0f} MiB of VMEM"
    )


def _grouped(groups: int) -> dict[str, Any]:
    table = tables.keyed_values(1 << 22)
    return {"t": table.assign(key=np.random.default_rng(0).integers(groups, size=len(table)))}


def cases() -> Iterator[Figure]:
    problems = {
        "all against all": alignment_problem(True),
        "pairwise DNA": alignment_problem(False, "ACGT"),
        "pairwise proteins": alignment_problem(False),
    }
    for name, pairs in problems.items():
        yield Figure(f"alignment, {name}, v5e", functools.partial(alignment_on_a_tpu, pairs))
        yield Figure(f"alignment, {name}, H100", functools.partial(alignment_on_a_gpu, pairs))
    for floats, name in ((False, "int64"), (True, "float64")):
        joined = functools.partial(tables.join_tables, 1_000_000, 1024, floats)
        yield Figure(
            f"join + sum, 1M × 1M rows, {name}, v5e", functools.partial(query_on_a_tpu, tables.QUERY, joined)
        )
        for groups in (1 << 10, 1 << 20):
            query = f"SELECT key, SUM({name}) FROM t GROUP BY key"
            counted = functools.partial(query_on_a_tpu, query, functools.partial(_grouped, groups))
            yield Figure(f"group-by, 4M rows, {groups:,} groups, {name}, v5e", counted)
