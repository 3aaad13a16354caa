"""List the public interface: python -m scripts.public_api > tests/public_api.txt

It holds each package's exports, the commands' flags, and whatever else the manual or a notebook shows. A line
that has been released may gain optional arguments, and may change in no other way.
"""

import argparse
import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tpuapps import cli
from tpuapps.bench.selfcheck import library_operations

MODULES = (
    *("tpuapps", "tpuapps.db", "tpuapps.bio", "tpuapps.physics", "tpuapps.linalg", "tpuapps.graph"),
    *("tpuapps.ops", "tpuapps.storage", "tpuapps.random", "tpuapps.numpy", "tpuapps.numpy.linalg"),
    "tpuapps.numpy.fft",
)
# Users get these from public calls, and never name them.
RETURNED = {
    "PlanStep": "tpuapps.runtime.planning.plans",
    "ProfileStep": "tpuapps.runtime.report.profiling",
    "Energy": "tpuapps.runtime.report.energy",
    "LazySeries": "tpuapps.db.lazy.series",
    "LazyGroupBy": "tpuapps.db.lazy.grouping",
}
# The manual says that these classes have NumPy's and pandas' methods, and does not list them all.
MODELS = {
    "Array": np.ndarray,
    "StoredArray": np.ndarray,
    "GroupBy": pd.api.typing.DataFrameGroupBy,
    "LazyGroupBy": pd.api.typing.DataFrameGroupBy,
    "LazyFrame": pd.DataFrame,
    "LazySeries": pd.Series,
}
# What the manual shows as syntax: indexing, iteration, calling and conversion. Operators have other tests.
_PROTOCOLS = ("__getitem__", "__setitem__", "__iter__", "__len__", "__call__", "__array__")
# The operations whose strategies the manual names, beside those that have an exported function's name.
NAMED_OPERATIONS = {"ops.segment_extreme", "physics.filter"}
ROOT = Path(__file__).parents[1]


@functools.cache
def _shown() -> str:
    """The code in the manual and the notebooks."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    spans = (re.findall(r"```.*?```|`[^`]+`", page.read_text("utf-8"), re.DOTALL) for page in pages)
    notebooks = (path.read_text("utf-8") for path in (ROOT / "notebooks").glob("*.ipynb"))
    return "\n".join([*map("\n".join, spans), *notebooks])


def exports() -> Iterator[tuple[str, Any]]:
    for name in MODULES:
        module = importlib.import_module(name)
        yield from ((f"{name}.{export}", getattr(module, export)) for export in sorted(module.__all__))


def is_ours(value: Any) -> bool:
    return (inspect.isclass(value) or inspect.isroutine(value)) and value.__module__.startswith("tpuapps")


def members(kind: type) -> dict[str, Any]:
    """The attributes of one of our classes that the manual or the class's docstring shows."""
    found: dict[str, Any] = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        found |= vars(base)
    fields = getattr(kind, "_fields", None) or getattr(kind, "__dataclass_fields__", ())
    found |= dict.fromkeys(fields)
    named = r"(?:[`.]|def |^ +)(\w+)\b(?=[`(]| =)|\.(\w+)"
    shown = {"".join(name) for name in re.findall(named, f"{_shown()} {kind.__doc__}", re.MULTILINE)}
    shown.update(dir(MODELS.get(kind.__name__)))
    if not kind.__module__.startswith(("tpuapps.runtime", "tpuapps.backends")):
        shown.update(fields)  # a domain's records are their fields
    return {
        name: value
        for name, value in sorted(found.items())
        if (name in shown and not name.startswith("_")) or name in _PROTOCOLS
    }


def is_constructed(kind: type) -> bool:
    """Whether the manual makes one of these. Users only receive the others."""
    return not issubclass(kind, Exception) and bool(re.search(rf"\b{kind.__name__}\(", _shown()))


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_literal, value))
    return type(value) in (type(None), bool, int, float, str)


def signature(function: Any) -> str:
    """Without annotations, and with only such defaults as print alike in every version of Python."""

    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        keeps_default = parameter.default is parameter.empty or _is_literal(parameter.default)
        return parameter.replace(
            annotation=parameter.empty, default=parameter.default if keeps_default else ...
        )

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([*map(bare, parameters)])).replace("=Ellipsis", "=...")


def _describe(name: str, value: Any) -> Iterator[str]:
    if inspect.isclass(value) and is_ours(value):
        if issubclass(value, Exception):
            yield f"{name} raised as {', '.join(base.__name__ for base in value.__bases__)}"
            return
        yield name + (signature(value) if is_constructed(value) else "")
        for member, attribute in members(value).items():
            is_method = inspect.isfunction(getattr(attribute, "__func__", attribute))
            yield f"{name}.{member}{signature(getattr(value, member)) if is_method else ''}"
    else:
        yield name + (signature(value) if inspect.isfunction(value) else "")


def _flags(command: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _flags(f"{command} {name}", subparser)
        elif action.dest != "help":
            choices = "" if action.choices is None else f" {{{','.join(map(str, action.choices))}}}"
            yield f"$ {command} {' | '.join(action.option_strings) or action.dest.upper()}{choices}"


def lines() -> Iterator[str]:
    for name, value in exports():
        yield from _describe(name, value)
    for name, module in RETURNED.items():
        yield from list(_describe(name, getattr(importlib.import_module(module), name)))[1:]
    exported = {name.removeprefix("tpuapps.") for name, _ in exports()}
    for name, operation in library_operations().items():
        if name in exported | NAMED_OPERATIONS:
            yield from (f'{name}: strategy="{strategy}"' for strategy in sorted(operation.strategies))
    for command in cli._COMMANDS:
        yield from _flags("tpuapps", cli._parser([command]))


if __name__ == "__main__":
    print(*dict.fromkeys(lines()), sep="\n")
