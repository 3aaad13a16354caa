"""Reading numbers and times from text and writing them as text, in DuckDB's forms."""

from __future__ import annotations

import decimal
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns.types import BOOLEAN, INTERVAL, MONTHS, TEXT, TIMESTAMP, Type
from tpuapps.db.errors import UnsupportedQueryError
from tpuapps.db.functions.binding import TICKS_PER_SECOND, call, cast, literal, takes
from tpuapps.db.functions.host import to_flags
from tpuapps.db.functions.registry import Typed, host_function, macro
from tpuapps.db.functions.strings.text import joined, scalar
from tpuapps.db.functions.times import calendar, intervals, strptime
from tpuapps.db.functions.times.dates import as_time
from tpuapps.db.logical.expressions import Call, Expression, Literal

_MANTISSA = r"[-+]?(\d+\.?\d*|\.\d+)"
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:\.(?P<fraction>\d{0,9})\d*)?)?"
_OFFSET = r" ?(?:Z|UTC|(?P<sign>[-+])(?P<hours>\d\d)(?::?(?P<minutes>\d\d))?|(?P<zone>[A-Z]\w[\w/+-]*))?"
_DATE = r"(?P<year>\d{4,6})[-/](?P<month>\d\d?)[-/](?P<day>\d\d?)"
_WORDS = pa.array(["false", "f", "no", "n", "0", "true", "t", "yes", "y", "1"], pa.large_string())


def _only(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, f"(?i)^(?:{pattern})$"), texts, None)


def _each(convert: Callable[[Any], Any], values: pa.Array, arrow: pa.DataType) -> pa.Array:
    """For the forms that Arrow has no kernel for."""
    coded = pc.dictionary_encode(values)
    return pa.array(list(map(convert, coded.dictionary.to_pylist())), arrow).take(coded.indices)


def _plain(text: str) -> str:
    return str(int(text, 0)) if text[:2].lower() in ("0x", "0b") else format(decimal.Decimal(text), "f")


def _read_exact(texts: pa.Array, type_: Type) -> pa.Array:
    other_forms = rf"{_MANTISSA}e[-+]?\d{{1,3}}" + (
        r"|0x[0-9a-f]{1,32}|0b[01]{1,128}" if type_.kind == "integer" else ""
    )
    if (unusual := _only(texts, other_forms)).null_count < len(texts):
        texts = pc.coalesce(_each(_plain, unusual, pa.large_string()), texts)
    scale, (low, high) = type_.scale, type_.limits
    # One more digit than the scale settles the rounding.
    texts = pc.replace_substring_regex(_only(texts, _MANTISSA), rf"(\.\d{{{scale + 1}}})\d+", r"\1")
    texts = _only(texts, rf"[-+]?0*\d{{0,{len(str(high)) - scale}}}(\.\d*)?")
    wide = pc.round(texts.cast(pa.decimal256(76, scale + 1)), scale, "half_towards_infinity")
    low, high = (pa.scalar(decimal.Decimal(f"{limit}e-{scale}"), wide.type) for limit in (low, high))
    return pc.if_else(pc.and_(pc.greater_equal(wide, low), pc.less_equal(wide, high)), wide, None)


def _read_number(texts: pa.Array, type_: Type) -> pa.Array:
    if type_.is_exact_number and to_flags(pc.ascii_is_decimal(texts)).all():
        digits = len(str(type_.limits[1])) - type_.scale - 1
        if pc.max(pc.binary_length(texts)).as_py() <= digits:
            return texts
    texts = pc.ascii_trim_whitespace(texts)
    if pc.match_substring(texts, "_").true_count:
        texts = pc.replace_substring(
            pc.if_else(pc.match_substring_regex(texts, r"(^|\D)_|_(\D|$)"), None, texts), "_", ""
        )
    if type_.is_exact_number:
        return _read_exact(texts, type_)
    return pc.ascii_ltrim(_only(texts, rf"{_MANTISSA}(e[-+]?\d+)?|[-+]?(inf|infinity|nan)"), "+")


def _read_time(texts: pa.Array, type_: Type) -> pa.Array:
    """Only year-first text is read, since 01/02/2024 has two meanings."""
    if type_.kind == "date":
        try:
            return texts.cast(pa.date32())
        except pa.ArrowInvalid:
            pass  # Some text is not in the strict form.
    clock, gap = _CLOCK + _OFFSET, "(?: +|T)"
    pattern = f"(?:{_DATE}{gap})?{clock}" if type_.kind == "time" else f"{_DATE}(?:{gap}{clock})?"
    found = pc.extract_regex(texts, rf"^\s*{pattern}\s*$")

    def field(name: str) -> np.ndarray:
        digits = pc.struct_field(found, name).fill_null("")
        digits = pc.ascii_rpad(digits, 9, "0") if name == "fraction" else pc.ascii_lpad(digits, 1, "0")
        return digits.cast(pa.int64()).to_numpy()

    hour, minute, second = map(field, ("hour", "minute", "second"))
    seconds = (hour * 60 + minute) * 60 + second
    is_valid = (
        to_flags(found.is_valid()) & (minute < 60) & (second < 60) & (seconds <= calendar.SECONDS_PER_DAY)
    )
    zones = pc.struct_field(found, "zone").fill_null("")
    named = {name: to_flags(pc.equal(zones, name)) for name in pc.unique(zones).to_pylist() if name}
    for name in [name for name in named if not calendar.zone_named(name)]:
        is_valid &= ~named.pop(name)
    if type_.kind != "time":
        month, day = field("month"), field("day")
        months = ((field("year") - 1970) * 12 + month - 1).view("M8[M]")
        days = months.astype("M8[D]") + (day - 1)
        is_valid &= (month >= 1) & (month <= 12) & (days.astype("M8[M]") == months)
        if type_.kind == "date":
            return pa.array(days.view(np.int64).astype(np.int32), mask=~is_valid)
        seconds += days.view(np.int64) * calendar.SECONDS_PER_DAY
    if type_.zone:
        sign = np.where(to_flags(pc.equal(pc.struct_field(found, "sign"), "-")), -1, 1)
        seconds -= sign * (field("hours") * 60 + field("minutes")) * 60
        for name, rows in named.items():
            seconds[rows & is_valid] = calendar.from_clocks(seconds[rows & is_valid], name)
    per_second = TICKS_PER_SECOND[type_.unit]
    is_valid &= abs(seconds) < type_.limits[1] // per_second
    return pa.array(seconds * per_second + field("fraction") // (10**9 // per_second), mask=~is_valid)


def _read_interval(texts: pa.Array, type_: Type, *, is_try: bool) -> pa.Array:
    def read(text: str) -> int | None:
        if (found := intervals.parsed(text)) is None:
            return None
        own, other = found if type_ == MONTHS else found[::-1]
        if other and is_try:  # A null would say that the text is no interval.
            raise UnsupportedQueryError(
                f"TRY_CAST of a column to intervals such as {text!r} is not supported."
            )
        return None if other else own

    numbers = _each(read, texts, pa.int64())
    return numbers if type_ == MONTHS else numbers.view(INTERVAL.to_arrow())


def _cannot_read(call: Call, example: str) -> str:
    is_time = call.type.kind in ("date", "timestamp")
    step = (
        "Write YYYY-MM-DD HH:MM:SS, or use STRPTIME." if is_time else "Use TRY_CAST to make such values null."
    )
    return f"cannot read the text {example} as {call.type}. {step}"


@host_function("from_text", failure=_cannot_read)
def _from_text(call: Call, texts: pa.Array) -> pa.Array:
    type_ = call.type
    if type_ == BOOLEAN:
        return pc.greater_equal(pc.index_in(pc.ascii_lower(texts), _WORDS), len(_WORDS) // 2)
    if type_.is_number:
        return _read_number(texts, type_)
    if type_.kind in ("interval", "months"):
        return _read_interval(texts, type_, is_try=call.option == "try")
    return _read_time(texts, type_)


def _text(values: Any) -> pa.Array:
    return (
        pa.array(values).cast(pa.large_string())
        if isinstance(values, np.ndarray)
        else values.cast(pa.large_string())
    )


def _padded(values: Any, width: int) -> pa.Array:
    return pc.ascii_lpad(_text(values), width, "0")


def _write_decimal(values: pa.Array, type_: Type) -> pa.Array:
    digits = _text(
        pa.Array.from_buffers(pa.decimal128(38, 0), len(values), values.buffers(), offset=values.offset)
    )
    if not type_.scale:
        return digits
    sign = pc.if_else(pc.starts_with(digits, "-"), scalar("-"), scalar(""))
    digits = _padded(pc.ascii_ltrim(digits, "-"), type_.scale + (type_.precision > type_.scale))
    whole, fraction = (
        pc.utf8_slice_codeunits(digits, *ends) for ends in ((0, -type_.scale), (-type_.scale, 99))
    )
    return joined(sign, whole, ".", fraction)


def _without_last_zeros(texts: pa.Array) -> pa.Array:
    return pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")


def _counted(numbers: np.ndarray, unit: str) -> pa.Array:
    texts = joined(_text(numbers), pc.if_else(abs(numbers) == 1, scalar(f" {unit} "), scalar(f" {unit}s ")))
    return pc.if_else(numbers != 0, texts, scalar(""))


def _write_interval(months: np.ndarray, ticks: np.ndarray) -> pa.Array:
    days, rest = np.divmod(abs(ticks), intervals.MICROSECONDS_IN["day"])
    clock = _without_last_zeros(_text(pa.array(rest).view(pa.time64("us"))))
    clock = joined(pc.if_else(ticks < 0, scalar("-"), scalar("")), clock)
    clock = pc.if_else((rest != 0) | ((months == 0) & (days == 0)), clock, scalar(""))
    counts = abs(months) // 12 * np.sign(months), np.fmod(months, 12), days * np.sign(ticks)
    return pc.ascii_rtrim(joined(*map(_counted, counts, ("year", "month", "day")), clock), " ")


def _to_text_rule(value: Expression) -> Typed:
    if value.type == BOOLEAN:
        return call("case", value, literal("true"), call("not", value), literal("false"))
    if value.type.kind in ("interval", "months"):
        months, ticks = intervals.parts(value)
        return [months or Literal(0, MONTHS), cast(ticks or Literal(0, INTERVAL), INTERVAL)], TEXT
    return [value], TEXT


@host_function("to_text", _to_text_rule, arrays=None)
def _to_text(call: Call, values: pa.Array, ticks: pa.Array | None = None) -> pa.Array:
    """An interval comes as its months and its ticks."""
    type_ = call.arguments[0].type
    if ticks is not None:
        texts = _write_interval(*(one.cast(pa.int64()).fill_null(0).to_numpy() for one in (values, ticks)))
        return pc.if_else(pc.and_(values.is_valid(), ticks.is_valid()), texts, None)
    if type_.kind == "decimal":
        return _write_decimal(values, type_)
    if type_.kind == "float":
        # A FLOAT keeps its own shortest digits, laid out as those of a DOUBLE.
        doubles = (values if type_.bits == 64 else _text(values).cast(pa.float64())).fill_null(0)
        return pa.array(doubles.to_numpy().astype(str), mask=to_flags(values.is_null()))
    if type_.kind not in ("timestamp", "time"):
        return values
    texts = _text(_on_clocks(values) if type_.zone else values)
    texts = texts if type_.unit == "s" else _without_last_zeros(texts)
    return joined(texts, _offset(values)) if type_.zone else texts


def _seconds_ahead(times: pa.Array) -> np.ndarray:
    seconds = times.view(pa.int64()).fill_null(0).to_numpy() // TICKS_PER_SECOND[times.type.unit]
    return calendar.offsets_at(seconds, times.type.tz or "UTC").astype(np.int64)


def _on_clocks(times: pa.Array) -> pa.Array:
    ahead = _seconds_ahead(times) * TICKS_PER_SECOND[times.type.unit]
    return pc.add(times.view(pa.int64()), ahead).view(pa.timestamp(times.type.unit))


def _offset(times: pa.Array) -> pa.Array:
    seconds = _seconds_ahead(times)
    hours, minutes = np.divmod(abs(seconds) // 60, 60)
    rest = pc.if_else(minutes > 0, joined(":", _padded(minutes, 2)), scalar(""))
    return joined(pc.if_else(seconds < 0, scalar("-"), scalar("+")), _padded(hours, 2), rest)


def _formatted(times: pa.Array, code: str) -> pa.Array | str:
    if code[0] != "%" or code == "%%":
        return code.replace("%%", "%")
    if code in ("%z", "%Z"):
        return _offset(times) if code == "%z" else times.type.tz or ""
    clock = _on_clocks(times) if times.type.tz else times
    if (
        abs(times.view(pa.int64()).fill_null(0).to_numpy()) // TICKS_PER_SECOND[times.type.unit] > 9e11
    ).any():
        raise ValueError("strftime cannot write a time that is over 28,000 years away. Filter out such rows.")
    seconds = pc.floor_temporal(clock, unit="second")
    if digits := {"%g": 3, "%f": 6, "%n": 9}.get(code):
        nanoseconds = pc.subtract(clock, seconds).cast(pa.duration("ns")).view(pa.int64())
        return _padded(pc.divide(nanoseconds, 10 ** (9 - digits)), digits)
    if code[-1] not in "aAbBcdDeFGhHIjmMpRSTuUVwWxXyY":
        raise ValueError(f"strftime does not know {code}. Write %% for a percent sign.")
    form = {"c": "%Y-%m-%d %H:%M:%S", "x": "%Y-%m-%d", "X": "%H:%M:%S"}.get(code[-1], "%" + code[-1])
    texts = _text(pc.strftime(seconds.cast(pa.timestamp("s")), form))
    return pc.replace_substring_regex(texts, r"^0+(\d)", r"\1") if code[1] == "-" else texts


def _strftime_rule(time: Expression, form: Expression) -> Typed:
    if form.type.kind in ("date", "timestamp"):
        time, form = form, time
    time = as_time(time)
    if time.type.kind not in ("date", "timestamp") or form.type.kind not in ("text", "null"):
        return None
    return [time if time.type.kind == "timestamp" else cast(time, TIMESTAMP), cast(form, TEXT)], TEXT


@host_function("strftime", _strftime_rule)
def _strftime(call: Call, times: pa.Array, form: str) -> pa.Array:
    coded = pc.dictionary_encode(times)
    parts = [_formatted(coded.dictionary, code) for code in re.findall(r"(?s)%-?.?|[^%]+", form)]
    return joined(pa.repeat(scalar(""), len(coded.dictionary)), *parts).take(coded.indices)


def _strptime_rule(text: Expression, form: Expression, option: str | None = None) -> Typed:
    is_zoned = isinstance(form, Literal) and "%z" in str(form.value)
    return takes(TEXT, TEXT, gives=replace(TIMESTAMP, zone="UTC" if is_zoned else None))(text, form)


@host_function(
    "strptime",
    _strptime_rule,
    failure=lambda call, example: f"the text {example} does not match the format {call.arguments[1]}.",
)
def _strptime(call: Call, texts: pa.Array, form: str) -> pa.Array:
    return _each(strptime.reader(form), texts, call.type.to_arrow())


macro("try_strptime")(lambda text, form: call("strptime", text, form, option="try"))
