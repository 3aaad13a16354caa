"""`tpuapps demo`"""

import argparse
import sys

import numpy as np

import tpuapps as ta
from tpuapps.bench import harness
from tpuapps.bench.jobs.demo import JOBS
from tpuapps.runtime.devices import current_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Install duckdb and biopython to see more speed-ups."


def run(arguments: argparse.Namespace) -> int:
    device = current_device()
    print(f"tpuapps {ta.__version__} on {device.label} ({device.name}), with {device.backend}")
    for make_case, reference in JOBS:
        case = make_case(np.random.default_rng(0))
        print(f"\n{case.name}", flush=True)
        try:
            with ta.config(backend=device.backend, strict=device.backend != "numpy"):
                ours, *peers = harness.run_case(case, repeats=3)
        except AssertionError as difference:
            print(f"tpuapps demo: wrong answer, please report it: {difference}", file=sys.stderr)
            return 1
        timed = [peer for peer in peers if peer.ratio is not None]
        references = dict.fromkeys([reference, *(peer.contender for peer in timed)])
        print(f"  strategy  {ours.note}")
        print(f"  time      {harness.format_seconds(ours.seconds)}", end=" ")
        print(f"(first call, with compilation: {harness.format_seconds(ours.first_call)})")
        print(f"  answer    matches {' and '.join(references)}")
        for peer in timed:
            print(f"  speed-up  {peer.ratio:.1f}× {peer.contender} ({harness.format_seconds(peer.seconds)})")
    return 0
