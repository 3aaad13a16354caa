"""Whole processes: short scripts and commands, compilations in a second one, and memory over many calls."""

import functools
import os
import re
import statistics
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks._files import new_path
from tpuapps.bench.harness import Figure, format_seconds
from tpuapps.runtime import settings

GOAL_SECONDS = 2
SCRIPTS = {
    "group-by": "import pandas as pd; from tpuapps import db; "
    "db.groupby(pd.read_csv('t.csv'), 'k')['v'].sum()",
    "lazy join": "from tpuapps import db; "
    "db.lazy('t.csv').merge(db.lazy('t.csv'), on='k').groupby('k').agg(n=('v_x', 'sum')).collect()",
    "alignment": "from tpuapps import bio; bio.align('HEAGAWGHEE', 'PAWHEAE')",
    "heat": "import numpy as np; from tpuapps import physics; "
    "physics.heat(np.eye(64), diffusivity=1, dx=1, steps=100, boundary='neumann')",
    "paths and neighbours": "import numpy as np; from tpuapps import graph, linalg; "
    "graph.shortest_path(np.eye(50, k=1)); linalg.knn(np.eye(50), np.eye(50), 3)",
}
COMMANDS = (
    ("sql", "SELECT k, SUM(v) FROM t GROUP BY k", "t=t.csv"),
    ("align", "few.faa", "few.faa"),
    ("search", "few.faa", "few.faa"),
    ("map", "reads.fa", "genome.fa"),
    ("simulate", "heat", "grid.npy", "--steps", "100", "-o", "out.npy"),
    ("run", "script.py"),
)
EVERY_STRATEGY = """
    import jax, tpuapps as ta
    from tpuapps.bench import selfcheck
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    with ta.config(backend="jax", strict=True):
        for operation in selfcheck.library_operations().values():
            assert "FAILED" not in [outcome.status for outcome in selfcheck.check(operation)]
        ta.jit(lambda x: x + 1)(1.0)
    print(sum(name.endswith("backend_compile_duration") for name in events))
"""
CHANGING_SHAPES = """
    import gc, numpy as np, pandas as pd, psutil, tpuapps as ta
    from tpuapps import bio, db, ops, physics
    ta.configure(strict=True)
    grid, double = np.random.default_rng(0).random((8000, 64)), ta.jit(lambda x: x * 2)
    frame = pd.DataFrame({{"k": np.arange(8000) % 7, "v": 1}})
    for call, n in enumerate(1000 + np.random.default_rng(0).permutation({settling} + 1000), 1):
        {calls}
        if call in ({settling}, {settling} + 1000):
            gc.collect()
            print(psutil.Process().memory_info().rss >> 20)
"""
LIBRARY_CALLS = (
    'db.groupby(frame[:n], "k")["v"].sum(), ops.matmul(grid[:n], grid[:64]), physics.laplace(grid[:n]), '
    'bio.scores("MKV" * 9, "W" * (n // 10))'
)


@functools.cache
def _small_files() -> os.PathLike[str]:
    random = np.random.default_rng(0)
    (folder := new_path("")).mkdir()
    genome = "".join(random.choice(list("ACGT"), 2000))
    sequences = {
        "few.faa": ["".join(random.choice(list("ACDEFGHIKLMNPQRSTVWY"), 150)) for _ in range(4)],
        "reads.fa": [genome[start : start + 100] for start in range(0, 1000, 100)],
        "genome.fa": [genome],
    }
    for name, records in sequences.items():
        (folder / name).write_text("".join(f">s{n}\n{record}\n" for n, record in enumerate(records)))
    (folder / "t.csv").write_text("k,v\n" + "".join(f"{n % 100},{n}\n" for n in range(1000)))
    (folder / "script.py").write_text("import pandas as pd; pd.read_csv('t.csv').groupby('k')['v'].sum()")
    np.save(folder / "grid.npy", random.random((64, 64)))
    return folder


def _python(arguments: Sequence[str], **variables: str) -> subprocess.CompletedProcess[str]:
    options = {"cwd": _small_files(), "env": {**os.environ, **variables}}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, **options)


def _short_process(*arguments: str) -> str:
    imports = _python(["-X", "importtime", *arguments]).stderr
    frameworks = re.findall(r"\| +(jax|tensorflow)$", imports, re.MULTILINE)
    times = []
    for _ in range(3):
        started = time.perf_counter()
        _python(arguments)
        times.append(time.perf_counter() - started)
    seconds = statistics.median(times)
    verdict = "met" if seconds <= GOAL_SECONDS and not frameworks else "MISSED"
    return f"{format_seconds(seconds)}, loads {' and '.join(frameworks) or 'no framework'}: {verdict}"


def _second_process() -> str:
    cache = str(new_path(""))
    first, second = (
        int(_python(["-c", textwrap.dedent(EVERY_STRATEGY)], TPUAPPS_CACHE_DIR=cache).stdout)
        for _ in range(2)
    )
    return f"the first compiles {first} programs and the second {second}: {'MISSED' if second else 'met'}"


def _changing_shapes(calls: str, settling: int) -> str:
    variables = {"TPUAPPS_BACKEND": settings().backend, "TPUAPPS_CACHE_DIR": ""}
    script = textwrap.dedent(CHANGING_SHAPES).format(calls=calls, settling=settling)
    before, after = _python(["-c", script], **variables).stdout.split()
    return f"{before} MiB after {settling:,} rounds, each with new shapes; {after} MiB after 1,000 more"


def cases() -> Iterator[Figure]:
    for name, script in SCRIPTS.items():
        yield Figure(f"small script: {name}", functools.partial(_short_process, "-c", script))
    for command in COMMANDS:
        yield Figure(
            f"small command: {command[0]}", functools.partial(_short_process, "-m", "tpuapps", *command)
        )
    yield Figure("two processes that each run every strategy on JAX", _second_process)
    yield Figure("memory of four library calls", functools.partial(_changing_shapes, LIBRARY_CALLS, 500))
    # Each shape is a new program. The first thousands also go into JAX's own caches.
    yield Figure("memory of a ta.jit function", functools.partial(_changing_shapes, "double(grid[:n])", 5000))
