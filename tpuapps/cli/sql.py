"""`tpuapps sql`"""

import argparse
import json
import math
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.io.common import get_handle

import tpuapps as ta
from tpuapps.core.optional import require
from tpuapps.db.query.sql import sql
from tpuapps.storage.table_files import TableFile

_FORMATS = ("csv", "tsv", "json", "table", "parquet")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".feather", ".arrow", ".pq", ".jsonl", ".ndjson", ".html")
_JSON_ROWS = 10_000
_READING_OPTIONS = {
    "sep": "the separator; \\t is a tab",
    "encoding": "such as cp1251 or shift_jis",
    "decimal": "the decimal mark, . or ,",
    "dayfirst": "yes if 01/02/2024 is the 1st of February, no if it is the 2nd of January",
    "header": "the number of the line that holds the column names",
    "names": "the column names of a file without a header, separated by commas",
    "na_values": "the only spellings of null beside the empty field, separated by commas",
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
        help="a table; a bare PATH is named after its file",
    )
    tables.required = False  # with nargs="*", tables could not follow an option
    parser.add_argument("-o", "--output", type=Path, help="write the result here, and not to standard output")
    parser.add_argument("--format", choices=_FORMATS, help="default: the output's extension, or else csv")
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
        "reading CSV", "These are detected unless given. Write TABLE=VALUE to set one for a single table."
    )
    for name, text in _READING_OPTIONS.items():
        reading.add_argument(
            f"--{name.replace('_', '-')}", action="append", default=[], metavar="VALUE", help=text
        )


def run(arguments: argparse.Namespace) -> int:
    query = _query_text(arguments.query)
    paths = _table_paths(arguments.tables)
    output_format = _output_format(arguments, paths)
    tables = {
        name: TableFile(path, _reading_options(arguments, name, paths), tidy=True)
        for name, path in paths.items()
    }
    options = {"params": _parameters(query, arguments.param), "strategy": arguments.strategy}
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"tpuapps sql: {message}", file=sys.stderr)  # type: ignore[assignment]
        if arguments.explain:
            print(ta.explain(sql, query, tables, **options))
            return 0
        result = sql(query, tables, **options)
    _write(result, arguments.output, output_format)
    return 0


def _query_text(argument: str) -> str:
    if argument.startswith("@"):
        return Path(argument[1:]).read_text(encoding="utf-8-sig")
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
        paths[name] = Path(path).expanduser()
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
                and option not in ("names", "na_values")
            ):
                raise ValueError(
                    f"--{option} names the table {name!r}, but the tables are {', '.join(tables)}."
                )
        for_all = ["".join(parts) for parts in given if not (parts[1] and parts[0] in tables)]
        for value in for_all + [value for name, is_named, value in given if is_named and name == table]:
            options |= _as_pandas_option(option, value)
    return options


def _as_pandas_option(option: str, value: str) -> dict[str, Any]:
    match option:
        case "sep":
            return {"sep": "\t" if value in ("\\t", "tab") else value}
        case "names":
            return {"names": [name.strip() for name in value.split(",")]}
        case "na_values":
            return {"na_values": ["", *value.split(",")], "keep_default_na": False}
        case "header":
            if not value.isdecimal() or int(value) < 1:
                raise ValueError(f"--header needs a line number from 1, not {value!r}.")
            return {"skiprows": int(value) - 1, "header": 0}
        case "dayfirst":
            if value not in ("yes", "no"):
                raise ValueError(f"--dayfirst needs yes or no, not {value!r}.")
            return {"dayfirst": value == "yes"}
    return {option: value}


def _parameters(query: str, given: list[str]) -> list[Any] | dict[str, Any]:
    def value(text: str) -> Any:
        if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", text):
            return float(text) if "." in text else int(text)
        return text

    pairs = [text.partition("=") for text in given]
    if pairs and all(is_named and f"${name}" in query for name, is_named, _ in pairs):
        return {name: value(text) for name, _, text in pairs}
    return [value(text) for text in given]


def _output_format(arguments: argparse.Namespace, tables: dict[str, Path]) -> str:
    """Mistakes in the output are found before the query runs."""
    output: Path | None = arguments.output
    if output is None:
        if arguments.format == "parquet":
            raise ValueError("Parquet cannot go to standard output. Give -o FILE.")
        return arguments.format or "csv"
    if not output.parent.is_dir() or output.is_dir():
        raise ValueError(f"cannot write {output}: give a file in a folder that exists.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in tables.values()):
        raise ValueError(f"{output} is one of the query's tables. Write the result to another file.")
    extensions = [suffix[1:].lower() for suffix in reversed(output.suffixes)]
    chosen = arguments.format or next((name for name in extensions if name in _FORMATS), None)
    if chosen is None and output.suffix.lower() in _OTHER_FORMATS:
        print(
            f"tpuapps sql: {output} will hold CSV, despite its name. The formats are {', '.join(_FORMATS)}.",
            file=sys.stderr,
        )
    return chosen or "csv"


def _write(result: pd.DataFrame, output: Path | None, output_format: str) -> None:
    if output is None:
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(encoding="utf-8")
        _write_to(result, sys.stdout, output_format)
    elif output.exists() and not output.is_file():
        _write_to(result, output, output_format)
    else:
        # A failure halfway must not destroy an earlier result. The ending decides the compression.
        output = output.resolve()
        unfinished = output.with_name(f".{os.getpid()}.{output.name}")
        try:
            _write_to(result, unfinished, output_format)
            unfinished.replace(output)
        finally:
            unfinished.unlink(missing_ok=True)


def _write_to(result: pd.DataFrame, target: Any, output_format: str) -> None:
    if output_format == "parquet":
        require("pyarrow")
        result.to_parquet(target, index=False)
    elif output_format == "json":
        _write_json(result, target)
    elif output_format == "table":
        text = result.to_string(index=False) if len(result) else "  ".join(result.columns)
        write = (
            target.write if target is sys.stdout else lambda text: target.write_text(text, encoding="utf-8")
        )
        write(text + "\n")
    else:
        result.to_csv(target, index=False, sep="\t" if output_format == "tsv" else ",", lineterminator="\n")


def _write_json(result: pd.DataFrame, target: Any) -> None:
    """pandas writes at most 15 decimals, so floats are put back with all their digits."""
    floats = [name for name, dtype in result.dtypes.items() if dtype == "float64"]
    with get_handle(target, "w", encoding="utf-8", compression="infer") as output:
        for start in range(0, len(result), _JSON_ROWS):
            part = result.iloc[start : start + _JSON_ROWS]
            records = json.loads(part.to_json(orient="records", date_format="iso", double_precision=15))
            for name in floats:
                for record, value in zip(records, part[name].tolist(), strict=True):
                    record[name] = value if math.isfinite(value) else None
            for record in records:
                output.handle.write(json.dumps(record, ensure_ascii=False, separators=(",", ":")) + "\n")
