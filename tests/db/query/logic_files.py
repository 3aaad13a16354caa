"""Read the files of sqllogictest, in SQLite's format and with DuckDB's loops."""

import re
from typing import NamedTuple

MOST_TURNS = 3
_SIGNED = ["tinyint", "smallint", "integer", "bigint", "hugeint"]
_UNSIGNED = [f"u{name}" for name in _SIGNED]
_NUMERIC = [*_SIGNED, *_UNSIGNED, "float", "double"]
_TYPE_LISTS = {
    "<signed>": _SIGNED,
    "<unsigned>": _UNSIGNED,
    "<integral>": _SIGNED + _UNSIGNED,
    "<numeric>": _NUMERIC,
    "<alltypes>": [*_NUMERIC, "bool", "interval", "varchar"],
}


class Record(NamedTuple):
    line: int
    header: list[str]  # such as ["query", "II", "rowsort"] or ["statement", "ok"]
    sql: str
    expected: list[str]


def records(text):
    """The statements and queries of a file. A loop takes only its first, middle and last turn."""
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if not line.startswith("#")]
    return _records(iter(lines))


def _records(lines):
    is_skipped = False
    for number, line in lines:
        match line.split():
            case ["mode", "skip" | "unskip" as mode, *_]:
                is_skipped = mode == "skip"
            case ["loop" | "foreach" as kind, name, *values]:
                body = list(_loop_body(lines))
                for value in [] if is_skipped else _turns(kind, values):
                    yield from _records((at, _filled(one, name, value)) for at, one in body)
            case ["statement" | "query", *_] as header:
                body = "\n".join(iter(lambda: next(lines, (0, ""))[1].rstrip(), ""))
                sql, _, expected = body.partition("\n----")
                if not is_skipped:
                    yield Record(number, header, sql, expected.splitlines()[1:])


def _loop_body(lines):
    depth = 1
    for number, line in lines:
        depth += bool(re.match(r"(concurrent)?(loop|foreach) ", line)) - line.startswith("endloop")
        if not depth:
            return
        yield number, line


def _turns(kind, words):
    if kind == "loop":
        values = range(int(words[0]), int(words[1])) if all(map(str.isdigit, words)) else []
    else:
        values = [value for word in words for value in _TYPE_LISTS.get(word, [word])]
    return values if len(values) <= MOST_TURNS else [values[0], values[len(values) // 2], values[-1]]


def _filled(line, names, values):
    parts = str(values).split(",") if "," in names else [str(values)]
    for name, value in zip(names.split(","), parts, strict=False):
        line = line.replace(f"${{{name}}}", value).replace(f"{{{name}}}", value)
    return line
