"""Run pandas' own tests of the accelerated methods under `db.accelerate(min_rows=0)`.

    python scripts/pandas_suite.py [--backend numpy] [--sample 0.1] [test files, relative to pandas/tests]

Tests that fail are run again on plain pandas. The exit status is 1 if any of them passes there, or if less
than half of the calls to the supported methods ran as tensor programs. It needs pytest and Hypothesis.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pandas as pd
import pytest

import tpuapps as ta
from tpuapps import db
from tpuapps.db.pandas import routing

Job = Findings = dict[str, Any]

TESTS = Path(pd.__file__).parent / "tests"
_CHOICES = ("sort_values", "nlargest", "drop_duplicates", "duplicated")
FILES = [
    *("reshape/merge", "groupby", "window/test_groupby.py", "series/methods/test_isin.py"),
    *(f"{kind}/methods/test_{name}.py" for kind in ("frame", "series") for name in _CHOICES),
]
LISTED = {
    *(f"db.{name}" for name in ("merge", "merge_asof", "value_counts", "isin", "nsmallest", *_CHOICES)),
    *(f"db.groupby.{name}" for name in vars(db.GroupBy)),
}
REQUIRED_SHARE = 0.5


class Recorder:
    """A pytest plugin that picks tests, accelerates them, and notes failures and where each call ran."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.outcomes = {}
        self.tensor_calls = Counter()
        self.host_calls = Counter()
        self.reasons = Counter()

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if not self.job["numba"]:
            items[:] = [item for item in items if "numba" not in item.nodeid]
        if self.job["only"] is not None:
            items[:] = [item for item in items if item.nodeid in self.job["only"]]
        else:
            items[:] = [
                item for item in items if zlib.crc32(item.nodeid.encode()) < self.job["sample"] * 2**32
            ]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with contextlib.ExitStack() as stack:
            if self.job["accelerate"]:
                stack.enter_context(ta.config(backend=self.job["backend"], plan_for=self.job["plan_for"]))
                stack.enter_context(routing.observed(self.count))
                stack.enter_context(db.accelerate(min_rows=0))
            return (yield)

    def count(self, step: routing.Request | routing.Refusal) -> None:
        if step.operation not in LISTED:
            return
        if isinstance(step, routing.Refusal):
            self.host_calls[step.operation] += 1
            self.reasons[step.reason] += 1
        else:
            self.tensor_calls[step.operation] += 1

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.outcomes.get(report.nodeid) != "failed" and (report.when == "call" or not report.passed):
            self.outcomes[report.nodeid] = report.outcome

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.outcomes[report.nodeid] = "failed"


def run_job(path: Path) -> None:
    """Run pytest as the job file says, and replace the file with the findings."""
    job = json.loads(path.read_text())
    recorder = Recorder(job)
    options = ["-q", "-p", "no:cacheprovider", "--tb=short", "--disable-warnings", "-c", os.devnull]
    status = pytest.main([*options, "--rootdir", str(TESTS), *job["files"]], plugins=[recorder])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(status)
    path.write_text(json.dumps({name: value for name, value in vars(recorder).items() if name != "job"}))


def in_new_process(**job: Any) -> Findings:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "job.json"
        path.write_text(json.dumps(job))
        subprocess.run(
            [sys.executable, os.path.abspath(__file__), "--job", str(path)], cwd=folder, check=True
        )
        return json.loads(path.read_text())


def failures(findings: Findings) -> set[str]:
    return {test for test, outcome in findings["outcomes"].items() if outcome == "failed"}


def report(findings: Findings, new_failures: set[str], backend: str) -> float:
    tensor, host = Counter(findings["tensor_calls"]), Counter(findings["host_calls"])
    print(f"\n{'call':<26}{'tensor':>8}{'pandas':>8}")
    for operation in sorted(tensor | host):
        print(f"{operation:<26}{tensor[operation]:>8}{host[operation]:>8}")
    print("\nThe most common reasons for pandas:")
    for reason, calls in Counter(findings["reasons"]).most_common(10):
        print(f"{calls:>8}  {reason}")
    calls = tensor.total() + host.total()
    share = tensor.total() / max(calls, 1)
    print(f"\npandas {pd.__version__}, {backend} backend: {dict(Counter(findings['outcomes'].values()))}")
    print(f"{tensor.total():,} of {calls:,} calls ({share:.1%}) ran as tensor programs.")
    print(f"{len(new_failures)} tests newly fail.", *sorted(new_failures), sep="\n")
    return share


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", default=FILES)
    parser.add_argument(
        "--backend", default="numpy", help="runs the kernels (default: numpy, which compiles nothing)"
    )
    parser.add_argument("--plan-for", help="such as tpu-v5e")
    parser.add_argument(
        "--sample", type=float, default=1.0, help="run this share of the tests, always the same"
    )
    parser.add_argument(
        "--numba", action="store_true", help="also run the slow tests of pandas' Numba engine"
    )
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        run_job(arguments.job)
        return 0

    job = {name: getattr(arguments, name) for name in ("backend", "plan_for", "sample", "numba")}
    files = [str(TESTS / name) for name in arguments.files]
    findings = in_new_process(**job, files=files, accelerate=True, only=None)
    new_failures = failures(findings)
    if new_failures:
        print("\nThe failed tests again, on plain pandas:", flush=True)
        files = sorted({str(TESTS / test.partition("::")[0]) for test in new_failures})
        new_failures -= failures(
            in_new_process(**job, files=files, accelerate=False, only=sorted(new_failures))
        )
    share = report(findings, new_failures, arguments.backend)
    return int(bool(new_failures) or share < REQUIRED_SHARE)


if __name__ == "__main__":
    sys.exit(main())
