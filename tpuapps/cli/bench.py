"""`tpuapps bench`"""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path

import tpuapps as ta
from tpuapps.bench import harness, headline, queries, reproduction, tpch
from tpuapps.bench.report import HeadlineReport, PapersReport, QueriesReport, Report
from tpuapps.bench.suites import PAPERS
from tpuapps.runtime import settings
from tpuapps.runtime.devices import current_device
from tpuapps.runtime.planning.measured_rates import cache_folder

_QUERY_SUITES = ("tpch", "ssb")
_SUITES = ("headline", *_QUERY_SUITES, *PAPERS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"headline, tpch, ssb, or any of the papers' {', '.join(PAPERS)} (default: all the papers')",
    )
    parser.add_argument("--size", choices=["small", "default", "paper"], default="default")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="only headline jobs or applications whose name holds this"
    )
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="a folder with the papers' own files, or TPC-H's tables"
    )
    parser.add_argument("--scale", type=float, help="the scale factor of tpch or ssb (default: 1)")
    parser.add_argument("--queries", nargs="+", metavar="N", help="only these queries of tpch or ssb")
    parser.add_argument(
        "--modes",
        nargs="+",
        choices=queries.MODES,
        help="how to run the queries (default: all four for tpch, or files under a memory limit; "
        "persisted for ssb)",
    )
    parser.add_argument("--target", choices=["tpu-v5e"], help="add the TPU compiler's estimates")
    parser.add_argument("--repeats", type=int, default=3, help="warm runs, of which the median is reported")
    parser.add_argument(
        "--watts", type=float, help="rated power, for an estimate of energy where no counter is"
    )
    parser.add_argument(
        "--allow-host", action="store_true", help="let the planner choose pandas, SciPy or Numba"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="write report.md, .json and .html here"
    )


def run(arguments: argparse.Namespace) -> int:
    if unknown := [name for name in arguments.suites if name not in _SUITES]:
        raise ValueError(f"There is no suite {unknown[0]!r}. Choose from {', '.join(_SUITES)}.")
    if arguments.data is not None and not arguments.data.is_dir():
        raise ValueError(f"--data names {arguments.data}, which is not a folder.")
    if arguments.repeats < 1:
        raise ValueError(f"--repeats must be at least 1, not {arguments.repeats}.")
    if arguments.output is not None:
        arguments.output.mkdir(parents=True, exist_ok=True)  # fail now, not after the run
    if set(arguments.suites) & set(_QUERY_SUITES):
        return _run_queries(arguments)
    if arguments.scale is not None or arguments.queries or arguments.modes:
        raise ValueError("--scale, --queries and --modes are for the suites tpch and ssb.")
    return _run_headline(arguments) if "headline" in arguments.suites else _run_papers(arguments)


def _query_suite(arguments: argparse.Namespace, scratch: Path) -> queries.Suite:
    name = arguments.suites[0]
    if len(set(arguments.suites)) > 1 or arguments.size != "default" or arguments.only or arguments.target:
        raise ValueError(
            "tpch and ssb take no other suite, and no --size, --only or --target. "
            "Choose with --scale, --queries and --modes."
        )
    scale = 1.0 if arguments.scale is None else arguments.scale
    if not 0.001 <= scale < math.inf:
        raise ValueError(f"--scale must be at least 0.001, not {scale:g}.")
    if name == "ssb":
        if arguments.data or queries.FILES in (arguments.modes or ()):
            raise ValueError("ssb makes its tables in memory, so it takes no --data and no mode files.")
        return queries.Suite.ssb(scale)
    if arguments.data and arguments.scale is not None:
        raise ValueError("The tables under --data have a scale of their own. Leave out --scale.")
    return queries.Suite.tpch(arguments.data or tpch.generate(scale, cache_folder() or scratch))


def _run_queries(arguments: argparse.Namespace) -> int:
    limit = settings().memory_limit
    usual = [queries.PERSISTED] if "ssb" in arguments.suites else [queries.FILES] if limit else queries.MODES
    modes, timing = list(dict.fromkeys(arguments.modes or usual)), harness.Timing(arguments.repeats)
    results = []
    with tempfile.TemporaryDirectory() as scratch, ta.config(backend=current_device().backend):
        suite = _query_suite(arguments, Path(scratch))
        try:
            for result in queries.measure(suite.only(arguments.queries or [*suite.queries]), modes, timing):
                row = result.ours
                words = filter(None, [row.status, harness.format_seconds(row.seconds), row.note])
                print(f"{result.mode}: Q{row.case}: {', '.join(words)}", file=sys.stderr)
                results.append(result)
        finally:  # after Ctrl-C too
            if results:
                report = QueriesReport(harness.hardware(), harness.versions(), suite.title, limit, results)
                _deliver(report, arguments.output)
    return 1 if any(result.ours.status != "ok" for result in results) else 0


def _run_headline(arguments: argparse.Namespace) -> int:
    if len(set(arguments.suites)) > 1 or arguments.size == "paper" or arguments.data or arguments.target:
        raise ValueError(
            "headline takes no other suite, and no --size paper, --data or --target. "
            "Run the papers' suites in a command of their own."
        )
    started = time.monotonic()
    jobs = headline.jobs(arguments.size, arguments.only)
    report = HeadlineReport(harness.hardware(), harness.versions(), arguments.size)
    timing = harness.Timing(arguments.repeats, arguments.watts, started + headline.SECONDS)

    def save(running: str) -> None:
        report.running, report.seconds = running, time.monotonic() - started
        if arguments.output is not None:
            report.write(arguments.output)

    try:
        with ta.config(backend=current_device().backend, progress=False):
            for row in headline.Run(timing, save).rows(jobs):
                report.rows.append(row)
                words = filter(None, [row.status, harness.format_seconds(row.seconds), row.note])
                print(f"{row.case}: {row.contender}: {', '.join(words)}", file=sys.stderr)
                save(report.running)
        save("")
    finally:  # after Ctrl-C too
        print(report.markdown(), end="")
    return 1 if report.failures() else 0


def _run_papers(arguments: argparse.Namespace) -> int:
    options = reproduction.Options(
        arguments.size, arguments.data, arguments.target, arguments.only, arguments.repeats, arguments.watts
    )
    backend = current_device().backend
    strict = settings().strict or (backend != "numpy" and not arguments.allow_host)
    results = []
    with ta.config(backend=backend, strict=strict):
        try:
            for suite in dict.fromkeys(arguments.suites or PAPERS):
                for result in reproduction.run_suite(suite, options):
                    outcome = f"{result.status} {result.note}".strip()
                    print(f"{suite}: {result.application}: {outcome}", file=sys.stderr)
                    results.append(result)
        finally:  # after Ctrl-C too, since a run can take hours
            if results:
                _deliver(PapersReport(harness.hardware(), options, results), arguments.output)
    if not results:
        raise ValueError(
            f"No application's file name holds {arguments.only!r}. Leave out --only to run them all."
        )
    return 1 if any(result.status in ("wrong", "failed") for result in results) else 0


def _deliver(report: Report, folder: Path | None) -> None:
    if folder is None:
        print(report.markdown(), end="")
    else:
        report.write(folder)
