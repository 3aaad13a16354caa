"""`tpuapps devices`"""

import argparse

import tpuapps as ta
from tpuapps.runtime import format_bytes
from tpuapps.runtime.devices import current_device
from tpuapps.runtime.tables import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The device that work would go to is marked with *."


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
    return 0
