"""`tpuapps devices`"""

import argparse
import platform
from collections import Counter

import tpuapps as ta
from tpuapps.runtime import format_bytes, settings
from tpuapps.runtime.devices import current_device
from tpuapps.runtime.report.tables import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The device that work would go to is marked with *."
    parser.add_argument(
        "--check",
        action="store_true",
        help="run every strategy against an outside reference, and print a report",
    )
    parser.add_argument(
        "--calibrate", action="store_true", help="measure the device's rates, and keep them for the planner"
    )


def run(arguments: argparse.Namespace) -> int:
    chosen = current_device()
    rows = [
        (
            "*" if device == chosen else "",
            device.label,
            device.name,
            device.backend,
            format_bytes(device.memory) if device.memory else "unknown",
        )
        for device in ta.devices()
    ]
    print(format_table(("", "device", "name", "backend", "memory"), rows))
    if arguments.calibrate:
        from tpuapps.runtime.planning.calibration import calibrate

        print(flush=True)
        print(calibrate())
    return _check(chosen) if arguments.check else 0


def _check(device: ta.Device) -> int:
    from tpuapps.bench import harness, selfcheck

    versions = ", ".join(f"{name} {version}" for name, version in harness.versions().items())
    print(f"\ntpuapps {ta.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(f"{versions}\n{settings()}\n")
    counts: Counter[str] = Counter()
    with ta.config(backend=device.backend, strict=device.backend != "numpy", precision="highest"):
        for outcome in selfcheck.check_all():
            counts[outcome.status] += 1
            detail = outcome.detail or f"{outcome.seconds:.2f} s"
            print(f"{outcome.status:7}{outcome.operation:28}{outcome.strategy:12}{detail}", flush=True)
    print(
        f"\n{counts['ok']} agree, {counts['FAILED']} failed, {counts['n/a']} do not apply on {device.label}."
    )
    return 1 if counts["FAILED"] else 0
