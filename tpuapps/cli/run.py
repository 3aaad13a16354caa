"""`tpuapps run script.py`"""

import argparse
import contextlib
import os
import runpy
import sys
import traceback

import tpuapps as ta
from tpuapps import db


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Options of tpuapps go before the script. Everything after it is the script's own."
    parser.add_argument(
        "--min-rows",
        type=int,
        metavar="N",
        help="run every supported call on N rows or more as a tensor program (default: the planner chooses)",
    )
    parser.add_argument("--profile", action="store_true", help="afterwards, print what ran where and why")
    parser.add_argument("script", help="a Python file")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def run(arguments: argparse.Namespace) -> int:
    with open(arguments.script, "rb"):  # an unreadable script is bad input, unlike an error inside it
        pass
    with contextlib.ExitStack() as stack:
        stack.enter_context(db.accelerate(arguments.min_rows))
        if arguments.profile:
            profile = stack.enter_context(ta.profile())
            stack.callback(print, profile, file=sys.stderr)
        return _run_as_main(arguments.script, arguments.arguments)


def _run_as_main(script: str, arguments: list[str]) -> int:
    """Run a file as `python` would: with its arguments, its folder on the path and its own traceback."""
    saved = sys.argv, sys.path[:]
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    path = os.path.abspath(script)
    try:
        runpy.run_path(path, run_name="__main__")
    except Exception as error:  # noqa: BLE001 (the script's own error is shown in full)
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    finally:
        sys.argv, sys.path[:] = saved
    return 0
