"""Functions of text, as Arrow's kernels. Positions count characters from 1."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns.types import BIGINT, BOOLEAN, TEXT, Type
from tpuapps.db.functions.binding import call, cast, literal, takes
from tpuapps.db.functions.host import to_flags
from tpuapps.db.functions.registry import Typed, host_function, macro
from tpuapps.db.logical.expressions import Call, Expression

MOST_CHARACTERS = 1 << 24
_FAR = 1 << 40  # beyond any text, and far from overflow in Arrow
_FEWEST_SCANNED_TEXTS = 1 << 12
_BYTES_PER_SCAN = 1 << 18
_MOST_JOINED_PARTS = 64
_LIKE = takes(TEXT, TEXT, TEXT, gives=BOOLEAN, defaults=[""])


def scalar(text: str) -> pa.Scalar:
    return pa.scalar(text, pa.large_string())


def joined(*texts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(
        *(scalar(one) if isinstance(one, str) else one for one in (*texts, ""))
    )


def _quoted(character: str) -> str:
    return character if character.isalnum() or not character.isascii() else f"\\x{ord(character):02x}"


def _stretches(pattern: str, escape: str) -> list[list[str | None]]:
    """The characters between the pattern's % signs, with None for each _."""
    if len(escape) > 1:
        raise ValueError(f"the ESCAPE of LIKE must be one character, not {escape!r}.")
    stretches: list[list[str | None]] = [[]]
    characters = iter(pattern)
    for character in characters:
        if character == escape:
            if (escaped := next(characters, None)) is None:
                raise ValueError(f"the LIKE pattern {pattern!r} ends with its escape character.")
            stretches[-1].append(escaped)
        elif character == "%":
            stretches.append([])
        else:
            stretches[-1].append(None if character == "_" else character)
    return stretches


def _matches(texts: pa.Array, pattern: str) -> pa.Array:
    try:
        return pc.match_substring_regex(texts, pattern)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None


def _contains(texts: pa.Array, part: str) -> pa.Array:
    """Arrow steps through each text. NumPy compares all their bytes at once, three times as fast."""
    wanted = part.encode()
    if len(wanted) < 3 or len(texts) < _FEWEST_SCANNED_TEXTS:
        return pc.match_substring(texts, part)
    texts = texts.cast(pa.large_string())
    starts = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset : texts.offset + len(texts) + 1]
    data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
    counts = np.bincount(data[starts[0] :][: 1 << 14], minlength=256)
    rarest = sorted(range(len(wanted)), key=lambda place: counts[wanted[place]])
    found, stop = np.zeros(len(texts), bool), starts[-1] - len(wanted) + 1
    for first in range(starts[0], stop, _BYTES_PER_SCAN):
        block = data[first:]
        size = min(_BYTES_PER_SCAN, stop - first)
        fits = functools.reduce(operator.iand, (block[at : at + size] == wanted[at] for at in rarest[:3]))
        places = np.flatnonzero(fits)
        for at in rarest[3:]:
            places = places[block[places + at] == wanted[at]]
        rows = np.searchsorted(starts, places + first, "right") - 1
        found[rows[places + first + len(wanted) <= starts[rows + 1]]] = True
    return pa.array(found, mask=to_flags(texts.is_null()) if texts.null_count else None)


@host_function("like", _LIKE)
def _like(call: Call, texts: pa.Array, pattern: str, escape: str) -> pa.Array:
    stretches = _stretches(pattern, escape)
    words = ["".join(stretch) for stretch in stretches if None not in stretch]  # type: ignore[arg-type]
    match words if len(words) == len(stretches) else []:
        case [whole]:
            return pc.equal(texts, scalar(whole))
        case [start, ""]:
            return pc.starts_with(texts, start)
        case ["", end]:
            return pc.ends_with(texts, end)
        case ["", part, ""]:
            return _contains(texts, part)
    body = ".*".join("".join("." if one is None else _quoted(one) for one in own) for own in stretches)
    expression = "(?s)" + f"^{body}$".removeprefix("^.*").removesuffix(".*$")
    word = max(words, key=len, default="")
    if len(word) < 3 or len(texts) < _FEWEST_SCANNED_TEXTS:
        return _matches(texts, expression)
    # The regular expression is slow, so it sees only the texts that have the longest word.
    has_word = _contains(texts, word)
    chosen = has_word.fill_null(False)
    return pc.replace_with_mask(has_word, chosen, _matches(texts.filter(chosen), expression))


@macro("ilike")
def _ilike(text: Expression, pattern: Expression, *escape: Expression) -> Typed:
    return call("like", *(call("lower", one) for one in (text, pattern, *escape)))


def _simple(
    name: str,
    kernel: Callable[..., pa.Array],
    *others: Type,
    gives: Type = TEXT,
    defaults: Sequence[object] = (),
    of_row: Callable[..., object] | None = None,
) -> None:
    rule = takes(TEXT, *others, gives=gives, defaults=defaults)
    host_function(name, rule, of_row=of_row)(lambda call, *arguments: kernel(*arguments))


def _sliced(texts: pa.Array, start: int, stop: int) -> pa.Array:
    """As Python slices."""
    return pc.utf8_slice_codeunits(texts, *(max(-_FAR, min(end, _FAR)) for end in (start, stop)))


def _substring(texts: pa.Array, start: int, length: int) -> pa.Array:
    """A negative start counts from the end, and a negative length takes the characters before the start."""
    first = start - 1 if start >= 0 else start
    first, stop = sorted((first, first + length))
    if start >= 0:
        return _sliced(texts, max(first, 0), max(stop, 0))
    return _sliced(texts, first, stop if stop < 0 else _FAR)


def _check_length(lengths: pa.Array) -> None:
    """Nested calls could otherwise double a text until it fills the memory."""
    if (longest := pc.max(lengths).as_py() or 0) > MOST_CHARACTERS:
        raise ValueError(f"a text would have {longest:,} characters, and the limit is {MOST_CHARACTERS:,}.")


def _replace(texts: pa.Array, old: str, new: str) -> pa.Array:
    if len(new) > len(old) > 0:
        _check_length(
            pc.add(pc.utf8_length(texts), pc.multiply(pc.count_substring(texts, old), len(new) - len(old)))
        )
    return pc.replace_substring(texts, old, new) if old else texts


def _repeat(texts: pa.Array, count: int) -> pa.Array:
    _check_length(pc.multiply(pc.utf8_length(texts), min(count, MOST_CHARACTERS + 1)))
    return pc.binary_repeat(texts, max(min(count, MOST_CHARACTERS), 0))


def _position(texts: pa.Array, part: str) -> pa.Array:
    if not part:
        return pc.add(pc.multiply(pc.binary_length(texts), 0), 1)
    before = pc.list_element(pc.split_pattern(texts, part, max_splits=1), 0)
    return pc.if_else(pc.match_substring(texts, part), pc.add(pc.utf8_length(before), 1), 0)


def _split_part(texts: pa.Array, separator: str, place: int) -> pa.Array:
    if not separator:
        return _substring(texts, place, 1 if place else 0)
    lists = pc.split_pattern(texts, separator)
    starts, stops = (
        lists.offsets.to_numpy()[:-1].astype(np.int64),
        lists.offsets.to_numpy()[1:].astype(np.int64),
    )
    at = starts + min(place, _FAR) - 1 if place > 0 else stops + max(place, -_FAR)
    found = lists.values.take(pa.array(at, mask=(at < starts) | (at >= stops))).fill_null("")
    return pc.if_else(to_flags(texts.is_valid()), found, None)


_simple("length", pc.utf8_length, gives=BIGINT)
_simple("lower", pc.utf8_lower)
_simple("upper", pc.utf8_upper)
_simple("reverse", pc.utf8_reverse)
_simple("trim", pc.utf8_trim, TEXT, defaults=[" "])
_simple("ltrim", pc.utf8_ltrim, TEXT, defaults=[" "])
_simple("rtrim", pc.utf8_rtrim, TEXT, defaults=[" "])
_simple("starts_with", pc.starts_with, TEXT, gives=BOOLEAN, of_row=str.startswith)
_simple("ends_with", pc.ends_with, TEXT, gives=BOOLEAN, of_row=str.endswith)
_simple("contains", _contains, TEXT, gives=BOOLEAN, of_row=operator.contains)
_simple("regexp_matches", _matches, TEXT, gives=BOOLEAN)
_simple("strpos", _position, TEXT, gives=BIGINT, of_row=lambda text, part: text.find(part) + 1)
_simple("substring", _substring, BIGINT, BIGINT, defaults=[_FAR])
_simple("left", lambda texts, count: _sliced(texts, 0, count), BIGINT)
_simple("right", lambda texts, count: _sliced(texts, -count, _FAR if count else 0), BIGINT)
_simple("replace", _replace, TEXT, TEXT)
_simple("repeat", _repeat, BIGINT)
_simple("split_part", _split_part, TEXT, BIGINT)


def _join_rule(first: Expression, *others: Expression) -> Typed:
    parts = [cast(one, TEXT) for one in (first, *others)]
    # A chain of || is one call, and so one pass of the host.
    nested = [one.arguments if isinstance(one, Call) and one.function == "||" else [one] for one in parts]
    return parts if sum(map(len, nested)) > _MOST_JOINED_PARTS else [
        one for own in nested for one in own
    ], TEXT


@host_function("||", _join_rule, arrays=None)
def _join_text(call: Call, *texts: pa.Array) -> pa.Array:
    """The operator ||, which gives null if any part is null."""
    _check_length(functools.reduce(pc.add, map(pc.binary_length, texts)))
    return joined(*texts)


@macro("concat")
def _concat(first: Expression, *others: Expression) -> Typed:
    return call("||", *(call("coalesce", cast(one, TEXT), literal("")) for one in (first, *others)))
