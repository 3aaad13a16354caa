"""A protein search and alignment scores against a FASTA file.

"native" is what "auto" chooses at this size. It is named so that the tiny warm-up loads the same kernels.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks._files import new_path
from benchmarks.streaming import Job
from tpuapps import bio

LIMIT = 8 << 20
LETTERS = np.frombuffer(b"AAARRNNDDCQQEEEGGGHIILLLLKKMFFPPSSSTTWYVVV", np.uint8)
QUERIES = [np.random.default_rng(seed).choice(LETTERS, 300).tobytes().decode() for seed in range(8)]


def proteins(count: int) -> tuple[dict[str, str]]:
    """Seeded random proteins of 100 to 700 letters. One in a thousand is a relative of a query."""
    random = np.random.default_rng(100)
    lengths = random.integers(100, 700, count)
    ends = np.cumsum(lengths).tolist()
    text = LETTERS[random.integers(len(LETTERS), size=ends[-1], dtype=np.uint8)].tobytes().decode()
    sequences = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    for turn, index in enumerate(range(0, count, 1000)):
        query = np.frombuffer(QUERIES[turn % len(QUERIES)].encode(), np.uint8)
        relative = np.where(random.random(len(query)) < 0.5, query, random.choice(LETTERS, len(query)))
        sequences[index] = relative.tobytes().decode()
    return ({f"protein{index}": sequence for index, sequence in enumerate(sequences)},)


def saved(sequences: dict[str, str]) -> Path:
    with (path := new_path(".faa")).open("w") as file:
        for name, sequence in sequences.items():
            lines = (sequence[start : start + 60] for start in range(0, len(sequence), 60))
            print(f">{name}", *lines, sep="\n", file=file)
    return path


def search(database: Any, out: Any) -> pd.DataFrame:
    return bio.search(QUERIES, database, strategy="native")


def scores(database: Any, out: Any) -> np.ndarray:
    return bio.scores(QUERIES[:2], database, strategy="native")


JOBS = [
    Job(
        "search, 8 queries in 88 MB of FASTA",
        search,
        proteins,
        saved,
        210_000,
        pd.testing.assert_frame_equal,
        LIMIT,
        is_native=True,
    ),
    Job(
        "scores, 2 queries against 88 MB of FASTA",
        scores,
        proteins,
        saved,
        210_000,
        np.testing.assert_array_equal,
        LIMIT,
        is_native=True,
    ),
]
