"""`format` and `printf`: values written into a template."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from tpuapps.db.columns.types import DOUBLE, TEXT
from tpuapps.db.errors import UnsupportedQueryError
from tpuapps.db.functions.binding import cast
from tpuapps.db.functions.registry import Typed, host_function
from tpuapps.db.logical.expressions import Call, Expression

# A template's pieces: plain text, or an argument's number, if it is given, with Python's specification.
Piece = str | tuple[int | None, str]
_BRACES = re.compile(r"\{(\d*)(?::((?:[^{}]?[<>^])?[-+ ]?\d{0,3},?(?:(?:\.\d\d?)?[feE]|[dsxXb])?))?\}")
_PERCENT = re.compile(r"%(?:([1-9]\d*)\$)?([-+ 0,]*)(\d{0,3})((?:\.\d\d?)?[feE]|[dis])")


def _refused(field: str) -> UnsupportedQueryError:
    return UnsupportedQueryError(f"the format {field} is not supported. Use a width with d, s, f or e.")


@functools.lru_cache(maxsize=64)
def _braces(template: str) -> list[Piece]:
    def piece(text: str) -> Piece:
        if text in ("{{", "}}") or text[0] not in "{}":
            return text[0] if text[0] in "{}" else text
        if not (field := _BRACES.fullmatch(text)):
            raise _refused(text)
        return int(field[1]) if field[1] else None, field[2] or ""

    return list(map(piece, re.findall(r"\{\{|\}\}|\{[^}]*\}?|\}|[^{}]+", template)))


@functools.lru_cache(maxsize=64)
def _percents(template: str) -> list[Piece]:
    def piece(text: str) -> Piece:
        if text == "%%" or text[0] != "%":
            return text.replace("%%", "%")
        if not (field := _PERCENT.fullmatch(text)):
            raise _refused(text)
        number, flags, width, kind = field.groups()
        side = "=" if "0" in flags and kind != "s" else "<" if "-" in flags else ">"
        sign = "+" if "+" in flags else " " * (" " in flags)
        form = f"{'0' * (side == '=')}{side}{sign}{width}{',' * (',' in flags)}{kind.replace('i', 'd')}"
        return int(number) - 1 if number else None, form

    return list(map(piece, re.findall(r"%%|%[^a-zA-Z]*[a-zA-Z]?|[^%]+", template)))


def _filled(pieces: Sequence[Piece], values: Sequence[Any]) -> str:
    texts, following = [], 0
    for piece in pieces:
        if not isinstance(piece, str):
            number, form = following if piece[0] is None else piece[0], piece[1]
            if number >= len(values):
                raise ValueError(f"the format has more fields than the {len(values)} values that it got.")
            value = values[number]
            value = (
                Decimal(value) if isinstance(value, int) and form.endswith("f") else value
            )  # all its digits
            try:
                piece, following = format(value, form), number + 1
            except ValueError:
                raise ValueError(f"the format {form!r} cannot write {values[number]!r}. CAST it.") from None
        texts.append(piece)
    return "".join(texts)


def _rule(template: Expression, *values: Expression) -> Typed:
    types = [
        {"integer": one.type, "decimal": DOUBLE, "float": DOUBLE}.get(one.type.kind, TEXT) for one in values
    ]
    return ([template, *map(cast, values, types)], TEXT) if template.type == TEXT else None


def _write(pieces_of: Callable[[str], list[Piece]], call: Call, *arrays: pa.Array) -> pa.Array:
    columns = [array.to_pylist() for array in arrays]
    for place, argument in enumerate(call.arguments):
        if argument.type.kind == "integer":  # A HUGEINT comes as a decimal.
            columns[place] = [one if one is None else int(one) for one in columns[place]]
    rows = zip(*columns, strict=True)
    return pa.array(
        [None if None in row else _filled(pieces_of(row[0]), row[1:]) for row in rows], pa.string()
    )


host_function("format", _rule, arrays=None)(functools.partial(_write, _braces))
host_function("printf", _rule, arrays=None)(functools.partial(_write, _percents))
