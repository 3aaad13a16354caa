"""`tpuapps sql`"""

import argparse
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import tpuapps as ta
from tpuapps import db
from tpuapps.cli.table_formats import BINARY_FORMATS, WRITERS
from tpuapps.core.optional import require
from tpuapps.db.sql import result_of
from tpuapps.outputs import check_output, format_suffix, open_output
from tpuapps.storage.files import reading
from tpuapps.storage.text import line_blocks

_ENDINGS = {".pq": "parquet", ".jsonl": "json", ".ndjson": "json", ".feather": "arrow", ".ipc": "arrow"}
_ENDINGS |= {f".{name}": name for name in WRITERS}
_OTHER_FORMATS = (".xls", ".ods", ".html")
_MAX_QUERY_LINE = 1 << 24
_READING_OPTIONS = {
    "sep": "the separator; \\t is a tab",
    "quote": "the character around values, or none",
    "escape": "the character before a quote inside quotes, where quotes are not doubled",
    "encoding": "such as cp1251 or shift_jis",
    "decimal": "the decimal mark, . or ,",
    "dayfirst": "yes if 01/02/2024 is the 1st of February, no if it is the 2nd of January",
    "header": "the number of the line that holds the column names, or none",
    "names": "the column names of a file without a header, separated by commas",
    "na_values": "the only spellings of null beside the empty field, separated by commas",
    "text": "the columns that stay text as written, separated by commas",
    "totals": "drop or keep a last row that is labelled Total",
    "units": "drop or keep the row below the header",
    "sheet": "the name of a workbook's sheet",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        'example: tpuapps sql "SELECT origin, COUNT(*) FROM flights GROUP BY 1" flights=flights.csv.gz'
    )
    parser.add_argument("query", help="a SELECT query in DuckDB's dialect, or @FILE to read it from a file")
    tables = parser.add_argument(
        "tables",
        nargs="+",
        default=[],
        metavar="NAME=PATH",
        help="a file, folder or glob, or - for standard input; a bare PATH is named after its file",
    )
    tables.required = False  # with nargs="*", tables could not follow an option
    parser.add_argument("-o", "--output", help="write the result here, and not to standard output")
    parser.add_argument(
        "--format", choices=list(WRITERS), help="default: the output's extension, or else csv"
    )
    parser.add_argument(
        "--param",
        action="append",
        default=[],
        metavar="VALUE",
        help="the value of the next ?, or NAME=VALUE for $NAME",
    )
    parser.add_argument("--strategy", default="auto", help="auto, matmul, blocked, gather, sort or host")
    parser.add_argument("--explain", action="store_true", help="print the plan, and do not run it")
    reading = parser.add_argument_group(
        "reading text and workbooks",
        "These are detected unless given. Write TABLE=VALUE to set one for a single table.",
    )
    for name, text in _READING_OPTIONS.items():
        reading.add_argument(
            f"--{name.replace('_', '-')}", action="append", default=[], metavar="VALUE", help=text
        )


def run(arguments: argparse.Namespace) -> int:
    arguments.output = None if arguments.output == "-" else arguments.output
    query = _query_text(arguments.query)
    paths = _table_paths(arguments.tables)
    inputs = [*paths.values(), arguments.query[1:] if arguments.query.startswith("@") else None]
    check_output(arguments.output, inputs)
    output_format = _output_format(arguments)
    tables = {name: db.file(path, **_reading_options(arguments, name, paths)) for name, path in paths.items()}
    options: dict[str, Any] = {"params": _parameters(query, arguments.param), "strategy": arguments.strategy}
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"tpuapps sql: {message}", file=sys.stderr)  # type: ignore[assignment]
        if arguments.explain:
            print(ta.explain(db.sql, query, tables, **options))
            return 0
        result = result_of(query, tables, **options, is_exact=True)
    with open_output(arguments.output, "wb" if output_format in BINARY_FORMATS else "w") as output:
        WRITERS[output_format](result, output)
    return 0


def _query_text(argument: str) -> str:
    if argument.startswith("@"):
        with reading(argument[1:]):
            return "\n".join(lines for _, lines in line_blocks(argument[1:], _MAX_QUERY_LINE))
    if any(map(os.path.exists, (argument, argument.partition("=")[2]))) and len(argument.split()) == 1:
        raise ValueError(
            f"{argument} names a file, where the query should be. Give the query first and then the tables, "
            "or write @FILE to read the query from a file."
        )
    return argument


def _table_paths(arguments: list[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for argument in arguments:
        name, is_named, path = argument.partition("=")
        if not is_named or os.path.exists(argument):
            name, path = Path(argument).name.partition(".")[0], argument
        if not name or not path:
            raise ValueError(f"cannot read {argument!r} as a table. Write NAME=PATH.")
        if name.lower() in map(str.lower, paths):
            raise ValueError(f"two tables are called {name!r}. Give them different names, as NAME=PATH.")
        paths[name] = Path("/dev/stdin" if path == "-" else path).expanduser()
    return paths


def _reading_options(arguments: argparse.Namespace, table: str, tables: dict[str, Path]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for option in _READING_OPTIONS:
        given = [text.partition("=") for text in getattr(arguments, option)]
        for name, is_named, _ in given:
            if (
                is_named
                and name.isidentifier()
                and name not in tables
                and option not in ("names", "na_values", "text", "sheet")
            ):
                raise ValueError(
                    f"--{option} names the table {name!r}, but the tables are {', '.join(tables)}."
                )
        for_all = ["".join(parts) for parts in given if not (parts[1] and parts[0] in tables)]
        for value in for_all + [value for name, is_named, value in given if is_named and name == table]:
            options[option] = value
    return options


def _parameters(query: str, given: list[str]) -> list[Any] | dict[str, Any]:
    def value(text: str) -> Any:
        if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", text):
            return float(text) if "." in text else int(text)
        return text

    pairs = [text.partition("=") for text in given]
    if pairs and all(is_named and f"${name}" in query for name, is_named, _ in pairs):
        return {name: value(text) for name, _, text in pairs}
    return [value(text) for text in given]


def _output_format(arguments: argparse.Namespace) -> str:
    output: str | None = arguments.output
    if output is None:
        if arguments.format in BINARY_FORMATS:
            raise ValueError(f"{arguments.format} cannot go to standard output. Give -o FILE.")
        return arguments.format or "csv"
    chosen = arguments.format or _ENDINGS.get(format_suffix(output))
    if chosen is None and format_suffix(output) in _OTHER_FORMATS:
        note = f"{output} will hold CSV, despite its name. The formats are {', '.join(WRITERS)}."
        print(f"tpuapps sql: {note}", file=sys.stderr)
    if chosen == "xlsx":
        require("openpyxl", "Writing a workbook")  # before the query runs
    return chosen or "csv"
