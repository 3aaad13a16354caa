"""Convert texts to the booleans, numbers or dates that they show.

A *reading* is one way to understand a column: numbers with a decimal comma, say, or dates with the day first.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.storage.options import Options

# Null only among numbers, dates or booleans, where they cannot be meant as text.
_WORDS = ("na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "(null)", "nil", "none", "missing")
PLACEHOLDERS = (
    *("", "-", "--", "\u2013", "\u2014", "?", ".", "..", "\\N", "NaN", "-NaN", "NaT", "<NA>", "#NA"),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#N/A", "1.#IND", "-1.#IND", "1.#QNAN"),
    *(spell(word) for word in _WORDS for spell in (str.lower, str.upper, str.title)),
)
_SPACES = " \t\r\n\0\xa0\u202f"
CURRENCIES = "$€£¥₹"
_PROBE = 16
WHOLE = pa.decimal128(38, 0)
TIMES = (pa.date32(), pa.timestamp("us"), pa.timestamp("ns"))
ZONED = (pa.timestamp("us", "UTC"), pa.timestamp("ns", "UTC"))
NUMBERS = (pa.int64(), WHOLE, pa.float64())


def _number_pattern(point: str, grouping: str) -> re.Pattern[str]:
    groups = "|".join(rf"(?:[{mark}][0-9]{{3}})+" for mark in (grouping, " ", "'"))
    digits = rf"(?:0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:{groups}))(?:[{point}][0-9]*)?|[0-9]*[{point}][0-9]+"
    amount = rf"(?:[{CURRENCIES}] ?)?(?:{digits})(?:[eE][-+]?[0-9]+)?(?: ?[{CURRENCIES}])?"
    negative = rf"\({amount}\)|{amount}-|[{CURRENCIES}] ?-(?:{digits})"
    return re.compile(rf"^(?:[-+]?{amount}|{negative}|[-+]?(?i:inf|infinity))$")


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_ENDINGS = ("uary", "ruary", "ch", "il", "", "e", "y", "ust", "t|tember", "ober", "ember", "ember")
_YEAR, _MONTH, _DAY = r"(?P<year>\d{4})", r"(?P<month>\d\d?)", r"(?P<day>\d\d?)"
_NAMED = rf"(?P<month>{'|'.join(map('{}(?:{})?'.format, _MONTHS, _ENDINGS))})\.?"
_TIME = r"(?:,?[ T](?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?) ?(?P<half>[ap]m)?)?"
_YEAR_FIRST = rf"{_YEAR}(?:[-/]|\.(?=\d\d\.\d\d)){_MONTH}[-/.]{_DAY}{_TIME}"  # 2024.1.10 is a version
_DATES = {
    "dates": [_YEAR_FIRST, rf"{_DAY}[ -]{_NAMED}[ -]{_YEAR}{_TIME}", rf"{_NAMED} {_DAY},? {_YEAR}{_TIME}"],
    "zoned": [rf"{_YEAR_FIRST}(?P<zone>Z|UTC|[-+]\d\d(:?\d\d)?)"],
    "day first": [rf"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}{_TIME}"],
    "month first": [rf"{_MONTH}[-/.]{_DAY}[-/.]{_YEAR}{_TIME}"],
}
_EITHER_ORDER = r"^(?:(0?[1-9]|[12]\d|3[01])[-/.](0?[1-9]|1[0-2])|(0?[1-9]|1[0-2])[-/.](1[3-9]|2\d|3[01]))"
_EITHER_ORDER += r"[-/.]\d{4}(?:,?[ T]\d\d?:[\d:.]+ ?(?i:[ap]m)?)?$"


def is_number(text: str, points: str = ".,") -> bool:
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip(_SPACES)
    return any(_PATTERNS[point].match(text) for point in points)


def _bytes(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The letters of all the texts, and where each text begins and the last one ends."""
    offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)
    letters = np.frombuffer(texts.buffers()[2] or b"", np.uint8, offsets[-1])
    return (letters[offsets[0] :], offsets - offsets[0]) if offsets[0] else (letters, offsets)


def cast(texts: pa.Array, types: Iterable[pa.DataType]) -> pa.Array | None:
    for type in types:
        try:
            texts[:_PROBE].cast(type)  # a cast goes on after a failure, and slowly
            return texts.cast(type)
        except pa.ArrowInvalid:
            continue
    return None


def _plain_numbers(texts: pa.Array) -> pa.Array | None:
    """Numbers as programs write them. Arrow alone would also take +49, 007 and 0x1F."""
    letters, offsets = _bytes(texts)
    if not len(letters):
        return None
    first = letters.take(starts := offsets[:-1].astype(np.intp), mode="clip")
    if (lowest := first.min()) < ord("-") or first.max() > ord("9"):
        return None
    if lowest == ord("-"):
        starts += first == lowest
        first = letters.take(starts, mode="clip")
    second = starts.take(zeros := np.flatnonzero(first == ord("0"))) + 1
    if ((letters.take(second, mode="clip") != ord(".")) & (second < offsets[1:].take(zeros))).any():
        return None
    if letters.max() > ord("9"):
        return None if marks(texts, "nN") else cast(texts, [pa.float64()])  # -nan
    return cast(texts, [pa.float64() if (letters == ord(".")).any() else pa.int64()])


def _numbers(point: str, texts: pa.Array) -> pa.Array | None:
    if not marks(texts, ".,") - {point}:
        plain = _plain_numbers(pc.replace_substring(texts, ",", ".") if marks(texts, ",") else texts)
        if plain is not None:
            return plain
    if _bytes(texts)[0].max(initial=0) > 127:
        texts = pc.replace_substring(pc.utf8_normalize(texts, "NFKC"), "\u2212", "-")
    if not pc.all(pc.match_substring_regex(texts, _PATTERNS[point].pattern)).as_py():
        return None
    texts = pc.replace_substring_regex(texts, r"^\((.*)\)$|^(.*)-$", r"-\1\2")
    texts = pc.replace_substring_regex(texts, rf"^\+|[{CURRENCIES} '{',' if point == '.' else '.'}]", "")
    texts = pc.replace_substring(texts, ",", ".")
    is_whole = pc.all(pc.match_substring_regex(texts, "^-?[0-9]{1,38}$")).as_py()
    return cast(texts, NUMBERS if is_whole else [pa.float64()])


def _as_iso(reading: str, text: str) -> str | None:
    matches = (re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII) for pattern in _DATES[reading])
    if (match := next(filter(None, matches), None)) is None:
        return None
    month = _MONTHS.index(match["month"][:3].lower()) + 1 if match["month"].isalpha() else int(match["month"])
    date = f"{match['year']}-{month:02}-{int(match['day']):02}"
    if match["hour"] is None:
        return date
    if match["half"] and int(match["hour"]) > 12:
        return None
    hour = int(match["hour"]) % 12 + 12 * (match["half"].lower() == "pm") if match["half"] else match["hour"]
    return f"{date} {int(hour):02}{match['rest']}{match.groupdict().get('zone', '').replace('UTC', 'Z')}"


def _dates(reading: str, texts: pa.Array) -> pa.Array | None:
    types = _ISO.get(reading, TIMES)
    if reading in _ISO and (plain := cast(texts, types)) is not None:
        return plain
    coded = texts.dictionary_encode()
    spelled = [_as_iso(reading, text) or "?" for text in coded.dictionary.to_pylist()]
    dates = cast(pa.array(spelled, pa.string()), types)
    return None if dates is None else dates.take(coded.indices)


def _booleans(texts: pa.Array) -> pa.Array | None:
    lower = pc.ascii_lower(texts)
    is_true = pc.equal(lower, "true")
    return is_true if pc.all(pc.or_(is_true, pc.equal(lower, "false"))).as_py() else None


def _either_order(texts: pa.Array) -> pa.Array | None:
    return texts if pc.all(pc.match_substring_regex(texts, _EITHER_ORDER)).as_py() else None


# For each reading, a quick test of one value, and the conversion of them all.
_READINGS: dict[str, tuple[Callable[[str], object], Callable[[pa.Array], pa.Array | None]]] = {
    **{point: (partial(is_number, points=point), partial(_numbers, point)) for point in ".,"},
    "booleans": (lambda text: text.lower() in ("true", "false"), _booleans),
    **{name: (partial(_as_iso, name), partial(_dates, name)) for name in _DATES},
    "either order": (re.compile(_EITHER_ORDER).match, _either_order),
}
# Dates as programs write them, which Arrow converts at once. JSON has no others.
_ISO = {"dates": TIMES, "zoned": ZONED, "ISO": TIMES, "ISO, zoned": ZONED}


def readings_for(options: Options) -> list[str]:
    contrary = {".": ",", ",": ".", True: "month first", False: "day first", None: None}
    return [name for name in _READINGS if name not in (contrary[options.decimal], contrary[options.dayfirst])]


def read(texts: pa.Array, readings: Collection[str], nulls: Collection[str]) -> dict[str, pa.Array]:
    """The values under each of the readings that fits all the texts."""
    if not readings or texts.null_count == len(texts):
        return dict.fromkeys(readings, pa.nulls(len(texts)))
    if "." in readings and (plain := _plain_numbers(texts)) is not None:
        others = [name for name in readings if name == ","]
        is_whole = plain.type == pa.int64()
        return {".": plain} | (dict.fromkeys(others, plain) if is_whole else read(texts, others, nulls))
    is_iso = _ISO.keys() >= {*readings} and pc.min(pc.binary_length(texts)).as_py() >= len("2024-01-31")
    found = {name: cast(texts, _ISO[name]) for name in readings if is_iso}
    if _READINGS.keys() >= {*readings} and all(one is None for one in found.values()):
        # The first values rule most readings out, and often all of them, before the rest is touched.
        probe = _trimmed(texts[: 64 * _PROBE], nulls).drop_null()[:_PROBE].to_pylist()
        likely = [name for name in readings if all(map(_READINGS[name][0], probe))]
        if likely and (texts := _trimmed(texts, nulls)).null_count == len(texts):
            return dict.fromkeys(readings, pa.nulls(len(texts)))
        found = {name: _READINGS[name][1](texts) for name in likely}
    return {name: values for name, values in found.items() if values is not None}


def _trimmed(texts: pa.Array, nulls: Collection[str]) -> pa.Array:
    texts = pc.utf8_trim(texts, _SPACES)
    return pc.if_else(pc.is_in(texts, pa.array(["", *nulls])), None, texts)


def marks(texts: pa.Array, wanted: str) -> set[str]:
    """Those of the `wanted` characters that occur."""
    letters = _bytes(texts)[0]
    low, high = letters.min(initial=255), letters.max(initial=0)
    possible = [mark for mark in wanted if low <= mark.encode()[-1] <= high]
    text = letters.tobytes() if possible else b""
    return {mark for mark in possible if mark.encode()[-1] in text and mark.encode() in text}


def folder_values(texts: pa.Array) -> pa.Array:
    """The values of `name=value` folders. 1.1 and 1.10 stay apart. DuckDB has written null as NULL."""
    present = pc.if_else(pc.equal(texts, "NULL"), None, texts)
    found = (convert(present) for convert in (_plain_numbers, _booleans, partial(cast, types=TIMES + ZONED)))
    return next((one for one in found if one is not None and one.type != pa.float64()), texts)
