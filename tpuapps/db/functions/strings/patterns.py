"""Regular expressions, which are RE2's in Arrow as in DuckDB, and the patterns of GLOB."""

from __future__ import annotations

import re

import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns.types import BIGINT, BOOLEAN, TEXT
from tpuapps.db.functions.strings.text import check_length, matches, of_each_text, of_texts, quoted, scalar

MOST_GROUPS = 9  # that a replacement can name


def with_options(pattern: str, options: str, known: str = "cilsmnp") -> str:
    if unknown := set(options) - {*known, " "}:
        raise ValueError(
            f"{min(unknown)!r} is not an option of this regular expression. Choose from {known!r}."
        )
    if "l" in options:
        pattern = "".join(map(quoted, pattern))
    matches(pa.array([""]), pattern)  # Inside parentheses, some mistakes would pass.
    # Of two opposite options, the later one holds.
    flags = "i" * (options.rfind("i") > options.rfind("c"))
    flags += "s" * (options.rfind("s") > max(map(options.rfind, "mnp")))
    return f"(?{flags}:{pattern})"


def has_group(pattern: str, group: int) -> bool:
    try:
        pc.replace_substring_regex(pa.array([""]), pattern, f"\\{group}")
    except pa.ArrowInvalid:
        return False
    return True


def _extract(texts: pa.Array, pattern: str, group: int, options: str) -> pa.Array:
    if not 0 <= group <= MOST_GROUPS:
        raise ValueError(f"the group of regexp_extract must be from 0 to {MOST_GROUPS}, not {group}.")
    pattern = with_options(pattern, options)
    wanted = f"\\{group or 1}" if has_group(pattern, group) else ""
    whole = rf"\A(?s:.*?){pattern if group else f'({pattern})'}(?s:.*)"
    return pc.if_else(matches(texts, pattern), pc.replace_substring_regex(texts, whole, wanted), scalar(""))


def _replace(texts: pa.Array, pattern: str, new: str, options: str) -> pa.Array:
    pattern = with_options(pattern, options, "cilsmnpg")
    escaped = re.findall(r"(?s)\\(.?)", new)
    groups = [int(one) for one in escaped if one.isdigit()]
    if len(groups) + escaped.count("\\") < len(escaped) or not has_group(pattern, max(groups, default=0)):
        raise ValueError(f"in the replacement {new!r}, each \\ must precede a group's number or another \\.")
    lengths = pc.binary_length(texts)
    check_length(pc.add(pc.multiply(lengths, len(groups)), pc.multiply(lengths, len(new) * ("g" in options))))
    if "g" not in options:
        # Arrow's own `max_replacements` matches twice, the second time without the text around the match.
        if max(groups, default=0) > MOST_GROUPS - 2:
            raise ValueError("regexp_replace can name the groups 8 and 9 only with the option 'g'.")
        pattern = rf"\A((?s:.*?))({pattern})"
        new = r"\1" + re.sub(
            r"\\(.)", lambda one: f"\\{int(one[1]) + 2}" if one[1].isdigit() else one[0], new
        )
    return pc.replace_substring_regex(texts, pattern, new)


def _glob(texts: pa.Array, pattern: str) -> pa.Array:
    def translated(part: re.Match[str]) -> str:
        if members := part["members"]:
            ranges = re.findall(r"(?s)\\?(.)(?:-(.))?", members)
            listed = "".join(quoted(low) + (high and f"-{quoted(high)}") for low, high in ranges)
            return f"[{'^' * bool(part['outside'])}{listed}]"
        # An open bracket, or a backslash at the end, matches nothing.
        return {"*": ".*", "?": ".", "[": r"\z.", "\\": r"\z."}.get(part[0]) or quoted(part[0][-1])

    body = re.sub(r"(?s)\[(?P<outside>!?+)(?P<members>\]?(?:\\.|[^]\\])*+)\]|\\.|.", translated, pattern)
    return matches(texts, rf"(?s)\A{body}\z")


of_texts(
    "regexp_matches",
    lambda texts, pattern, options: matches(texts, with_options(pattern, options)),
    TEXT,
    TEXT,
    gives=BOOLEAN,
    defaults=[""],
)
of_texts(
    "regexp_full_match",
    lambda texts, pattern, options: matches(texts, rf"\A{with_options(pattern, options)}\z"),
    TEXT,
    TEXT,
    gives=BOOLEAN,
    defaults=[""],
)
of_texts("regexp_extract", _extract, TEXT, BIGINT, TEXT, defaults=[0, ""])
of_texts("regexp_replace", _replace, TEXT, TEXT, TEXT, defaults=[""])
of_each_text("regexp_escape", lambda text: re.sub(r"[^\w\x80-\U0010ffff]", r"\\\g<0>", text))
of_texts("_glob", _glob, TEXT, gives=BOOLEAN)
