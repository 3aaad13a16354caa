"""Splitting text into lists, and taking a list or a text apart by position."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns.types import BIGINT, BOOLEAN, TEXT, Type
from tpuapps.db.functions.binding import call, cast, is_text, literal, takes
from tpuapps.db.functions.host import to_flags
from tpuapps.db.functions.registry import Typed, host_function
from tpuapps.db.functions.strings.patterns import MOST_GROUPS, has_group, with_options
from tpuapps.db.functions.strings.text import FAR, MARK, matches, scalar, sliced
from tpuapps.db.logical.expressions import Call, Expression

_TEXTS = Type("other", other=pa.large_list(pa.large_string()))


def _item_type(value: Expression) -> Type | None:
    arrow = value.type.other
    is_list = arrow is not None and (pa.types.is_list(arrow) or pa.types.is_large_list(arrow))
    return Type.from_arrow(arrow.value_type) if arrow is not None and is_list else None


def _split_rule(text: Expression, separator: Expression) -> Typed:
    if not is_text(separator) and text.type == TEXT:
        # A null separator splits nothing, like one that is longer than the text.
        separator = call("coalesce", separator, call("||", text, literal(" ")))
    return takes(TEXT, TEXT, gives=_TEXTS)(text, separator)


@host_function("string_split str_split string_to_array split", _split_rule)
def _split(call: Call, texts: pa.Array, separator: str) -> pa.Array:
    if separator:
        return pc.split_pattern(texts, separator)
    return pa.array([text if text is None else list(text) for text in texts.to_pylist()], _TEXTS.other)


@host_function(
    "string_split_regex str_split_regex regexp_split_to_array",
    takes(TEXT, TEXT, TEXT, gives=_TEXTS, defaults=[""]),
)
def _split_at_matches(call: Call, texts: pa.Array, pattern: str, options: str) -> pa.Array:
    expression = with_options(pattern, options)
    if matches(pa.array([""]), expression).true_count or any(one in pattern for one in (r"\b", r"\B")):
        raise ValueError(f"cannot split at {pattern!r}, which may match no character. Use + in place of *.")
    if re.search(r"(?<![\[\\])\^|\\A", pattern):  # Arrow would match it again after each cut.
        raise ValueError(f"cannot split at {pattern!r}, which has an anchor. Use REGEXP_REPLACE first.")
    return pc.split_pattern_regex(texts, expression)


@host_function("regexp_extract_all", takes(TEXT, TEXT, BIGINT, TEXT, gives=_TEXTS, defaults=[0, ""]))
def _all_matches(call: Call, texts: pa.Array, pattern: str, group: int, options: str) -> pa.Array:
    """Arrow has no such kernel, so each match is marked, and the text is split at the marks."""
    expression = with_options(pattern, options)
    if not 0 <= group <= MOST_GROUPS or not has_group(expression, group):
        raise ValueError(f"regexp_extract_all cannot give the group {group} of {pattern!r}.")
    marked = pc.replace_substring_regex(texts, expression, f"{MARK}\\{group}{MARK}").to_pylist()
    found = [None if text is None else text.split(MARK)[1::2] for text in marked]
    # DuckDB has null for a group that takes no part in a match, and Arrow cannot tell that from an empty one.
    if matches(pa.array([""]), expression).true_count or any("" in parts for parts in found if parts):
        raise ValueError(
            f"regexp_extract_all cannot give the empty matches of {pattern!r}. Use + for * or ?."
        )
    return pa.array(found, _TEXTS.other)


def _extract_rule(values: Expression, place: Expression) -> Typed:
    if place.type.kind not in ("integer", "null"):
        return None
    if values.type == TEXT:
        return call("substring", values, place, literal(1))
    item = _item_type(values)
    return ([values, cast(place, BIGINT)], item) if item else None


@host_function("list_extract list_element array_extract", _extract_rule)
def _extract(call: Call, lists: pa.Array, place: int) -> pa.Array:
    """Places count from 1, or from −1 at the end."""
    offsets = lists.offsets.to_numpy().astype(np.int64)
    starts, stops = offsets[:-1], offsets[1:]
    at = starts + min(place, FAR) - 1 if place > 0 else stops + max(place, -FAR)
    return lists.values.take(pa.array(at, mask=(at < starts) | (at >= stops) | to_flags(lists.is_null())))


@host_function("split_part", takes(TEXT, TEXT, BIGINT, gives=TEXT))
def _split_part(call: Call, texts: pa.Array, separator: str, place: int) -> pa.Array:
    found = _extract(call, _split(call, texts, separator), place).fill_null("")
    return pc.if_else(to_flags(texts.is_valid()), found, None)


@host_function("array_slice", takes(TEXT, BIGINT, BIGINT, gives=TEXT))
def _slice(call: Call, texts: pa.Array, first: int, last: int) -> pa.Array:
    """Both ends are included."""
    return sliced(texts, first - (first > 0), FAR if last == -1 else last + (last < 0))


def _length_rule(value: Expression) -> Typed:
    return ([value], BIGINT) if _item_type(value) else takes(TEXT, gives=BIGINT)(value)


@host_function("length len char_length character_length array_length", _length_rule)
def _length(call: Call, values: pa.Array) -> pa.Array:
    return (pc.utf8_length if call.arguments[0].type == TEXT else pc.list_value_length)(values)


def _with_text(gives: Type, lists: Expression, text: Expression) -> Typed:
    return ([lists, cast(text, TEXT)], gives) if _item_type(lists) == TEXT and text.type == TEXT else None


@host_function("list_contains array_contains list_has", lambda lists, text: _with_text(BOOLEAN, lists, text))
def _list_contains(call: Call, lists: pa.Array, text: str) -> pa.Array:
    found = np.concatenate([[0], np.cumsum(to_flags(pc.equal(lists.values, scalar(text))))])
    return pa.array(np.diff(found[lists.offsets.to_numpy()]) > 0, mask=to_flags(lists.is_null()))


@host_function("array_to_string", lambda lists, text: _with_text(TEXT, lists, text))
def _list_as_text(call: Call, lists: pa.Array, separator: str) -> pa.Array:
    """Nulls are passed over."""

    def joined(items: list[str | None]) -> str | None:
        known = [item for item in items if item is not None]
        return separator.join(known) if known or not items else None

    return pa.array([None if items is None else joined(items) for items in lists.to_pylist()], pa.string())
