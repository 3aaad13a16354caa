"""Running a script in a fresh Python, for what depends on a process's state."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]


def command(script, *, without=()):
    """`without` names packages that the script is to find uninstalled."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({list(without)!r}))\n"
    return [sys.executable, "-c", hide + textwrap.dedent(script)]


def environment(**variables):
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


def run_python(script, *, without=(), **variables):
    done = subprocess.run(
        command(script, without=without),
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done
