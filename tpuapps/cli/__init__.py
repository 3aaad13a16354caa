"""The `tpuapps` command. Each module is one command, with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import tpuapps
from tpuapps.core.optional import require
from tpuapps.runtime import DeviceError, UnsupportedError, config

__all__ = ["main"]

_COMMANDS = {
    "demo": "run a join, an alignment and a heat simulation, and check each",
    "devices": "list the devices that tpuapps can use",
    "run": "run a Python script with pandas accelerated",
    "sql": "run a SQL query on CSV and Parquet files",
    "align": "align sequences exactly",
    "search": "search a sequence database, with BLAST's tabular output",
    "makedb": "store sequences with their masks and indexes, for search and map",
    "map": "map reads to a reference, with SAM output",
    "simulate": "run a physics simulation",
    "bench": "run the headline jobs, TPC-H or the papers' benchmarks, and write a report",
}
_SETTINGS = ("backend", "device", "memory_limit")
_BAD_INPUT = (
    ValueError,
    TypeError,
    KeyError,
    OSError,
    ImportError,
    MemoryError,
    DeviceError,
    UnsupportedError,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="tpuapps", description=tpuapps.__doc__)
    parser.add_argument("--version", action="version", version=f"tpuapps {tpuapps.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # only the chosen command pays for its imports
            importlib.import_module(f"tpuapps.cli.{name}").add_arguments(command)
            runtime = command.add_argument_group("runtime")
            runtime.add_argument("--backend", help="jax, tensorflow or numpy (default: automatic)")
            runtime.add_argument(
                "--device", help="cpu, gpu, tpu, all, or several with commas (default: the best present)"
            )
            runtime.add_argument(
                "--memory-limit", metavar="SIZE", help="such as 2GB; larger work runs in batches"
            )
            runtime.add_argument(
                "--cluster", metavar="ADDRESS", help="a Dask scheduler whose workers do the work"
            )
    return parser


def _connect(address: str | None) -> contextlib.AbstractContextManager[Any]:
    if address is None:
        return contextlib.nullcontext()
    distributed = require("distributed", "--cluster")
    try:
        return distributed.Client(address, set_as_default=False)
    except OSError as error:
        raise DeviceError(
            f"No Dask scheduler answers at {address}. Start one with `dask scheduler`."
        ) from error


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    text = error.args[0] if isinstance(error, KeyError) and error.args else error
    return " ".join(str(text).split()) or type(error).__name__


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status: 2 for bad input, 130 after Ctrl-C."""
    argv = sys.argv[1:] if argv is None else list(argv)
    arguments, unknown = _parser(argv).parse_known_args(argv)
    if unknown:  # argparse would point to the list of commands, and not to this command's options
        _Parser(prog=f"tpuapps {arguments.command}").error(f"unrecognized arguments: {' '.join(unknown)}")
    options = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    try:
        with _connect(arguments.cluster) as client, config(**options, cluster=client):
            status = importlib.import_module(f"tpuapps.cli.{arguments.command}").run(arguments)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except _BAD_INPUT as error:
        print(f"tpuapps {arguments.command}: {_one_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
