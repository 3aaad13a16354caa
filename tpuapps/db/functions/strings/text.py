"""Functions of text, as Arrow's kernels. Positions count characters from 1."""

from __future__ import annotations

import functools
import hashlib
import operator
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns.types import BIGINT, BOOLEAN, INTEGER, TEXT, Type
from tpuapps.db.functions.binding import call, cast, literal, takes
from tpuapps.db.functions.host import to_flags
from tpuapps.db.functions.registry import Typed, host_function, macro
from tpuapps.db.logical.expressions import Call, Expression

MOST_CHARACTERS = 1 << 24
FAR = 1 << 40  # beyond any text, and far from overflow in Arrow
MARK = "\U0010ffff"  # which Unicode sets aside for a program's own use
_FEWEST_SCANNED_TEXTS = 1 << 12
_BYTES_PER_SCAN = 1 << 18
_MOST_JOINED_PARTS = 64
_SPACES = " \u00a0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_LIKE = takes(TEXT, TEXT, TEXT, gives=BOOLEAN, defaults=[""])


def scalar(text: str) -> pa.Scalar:
    return pa.scalar(text, pa.large_string())


def joined(*texts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(
        *(scalar(one) if isinstance(one, str) else one for one in (*texts, ""))
    )


def quoted(character: str) -> str:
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


def matches(texts: pa.Array, pattern: str) -> pa.Array:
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
    body = ".*".join("".join("." if one is None else quoted(one) for one in own) for own in stretches)
    expression = "(?s)" + f"^{body}$".removeprefix("^.*").removesuffix(".*$")
    word = max(words, key=len, default="")
    if len(word) < 3 or len(texts) < _FEWEST_SCANNED_TEXTS:
        return matches(texts, expression)
    # The regular expression is slow, so it sees only the texts that have the longest word.
    has_word = _contains(texts, word)
    chosen = has_word.fill_null(False)
    return pc.replace_with_mask(has_word, chosen, matches(texts.filter(chosen), expression))


@macro("ilike")
def _ilike(text: Expression, pattern: Expression, *escape: Expression) -> Typed:
    return call("like", *(call("lower", one) for one in (text, pattern, *escape)))


def of_texts(
    name: str,
    kernel: Callable[..., pa.Array],
    *others: Type,
    gives: Type = TEXT,
    defaults: Sequence[object] = (),
    of_row: Callable[..., object] | None = None,
) -> None:
    """Add an Arrow kernel of texts and constants."""
    rule = takes(TEXT, *others, gives=gives, defaults=defaults)
    host_function(name, rule, of_row=of_row)(lambda call, *arguments: kernel(*arguments))


def of_each_text(
    name: str, of_row: Callable[..., object], *others: Type, gives: Type = TEXT, needs: str | None = None
) -> None:
    """Add a function of Python's values. Its None is an error that says what it `needs`."""

    def kernel(call: Call, *arrays: pa.Array) -> pa.Array:
        rows = zip(*(array.to_pylist() for array in arrays), strict=True)
        return pa.array([None if None in row else of_row(*row) for row in rows], gives.to_arrow())

    def failure(call: Call, example: str) -> str:
        return f"{call.function} needs {needs}, and fails on {example}."

    host_function(name, takes(TEXT, *others, gives=gives), arrays=None, failure=failure if needs else None)(
        kernel
    )


def sliced(texts: pa.Array, start: int, stop: int) -> pa.Array:
    """As Python slices."""
    return pc.utf8_slice_codeunits(texts, *(max(-FAR, min(end, FAR)) for end in (start, stop)))


def _substring(texts: pa.Array, start: int, length: int) -> pa.Array:
    """A negative start counts from the end, and a negative length takes the characters before the start."""
    first = start - 1 if start >= 0 else start
    first, stop = sorted((first, first + length))
    if start >= 0:
        return sliced(texts, max(first, 0), max(stop, 0))
    return sliced(texts, first, stop if stop < 0 else FAR)


def check_length(lengths: pa.Array) -> None:
    """Nested calls could otherwise double a text until it fills the memory."""
    if (longest := pc.max(lengths).as_py() or 0) > MOST_CHARACTERS:
        raise ValueError(f"a text would have {longest:,} characters, and the limit is {MOST_CHARACTERS:,}.")


def _replace(texts: pa.Array, old: str, new: str) -> pa.Array:
    if len(new) > len(old) > 0:
        check_length(
            pc.add(pc.utf8_length(texts), pc.multiply(pc.count_substring(texts, old), len(new) - len(old)))
        )
    return pc.replace_substring(texts, old, new) if old else texts


def _repeat(texts: pa.Array, count: int) -> pa.Array:
    check_length(pc.multiply(pc.utf8_length(texts), min(count, MOST_CHARACTERS + 1)))
    return pc.binary_repeat(texts, max(min(count, MOST_CHARACTERS), 0))


def _position(texts: pa.Array, part: str) -> pa.Array:
    if not part:
        return pc.add(pc.multiply(pc.binary_length(texts), 0), 1)
    before = pc.list_element(pc.split_pattern(texts, part, max_splits=1), 0)
    return pc.if_else(pc.match_substring(texts, part), pc.add(pc.utf8_length(before), 1), 0)


def _padded(side: int, text: str, length: int, filling: str) -> str | None:
    check_length(pa.array([length]))
    missing = length - len(text)
    if missing <= 0:
        return text[: max(length, 0)]
    return "".join([(filling * missing)[:missing], text][::side]) if filling else None


def _reversed(texts: pa.Array) -> pa.Array:
    """Each letter keeps its accents, and each emoji its parts."""
    if not matches(texts, r"[\pM\x{200d}\x{1f1e6}-\x{1f3ff}]|\r\n").true_count:
        return pc.utf8_reverse(texts)
    cluster = r"(?s)\r\n|[\x{1f1e6}-\x{1f1ff}]{2}|.(?:\x{200d}\p{So}|[\pM\x{200d}\x{1f3fb}-\x{1f3ff}])*"
    marked = pc.replace_substring_regex(texts, cluster, f"\\0{MARK}").to_pylist()
    return pa.array([text and "".join(text.split(MARK)[::-1]) for text in marked], texts.type)


def _translate(text: str, old: str, new: str) -> str:
    return text.translate({ord(old[place]): new[place : place + 1] for place in reversed(range(len(old)))})


def _strip_accents(texts: pa.Array) -> pa.Array:
    apart = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFD"), r"\pM", "")
    return pa.array([text and unicodedata.normalize("NFC", text) for text in apart.to_pylist()], texts.type)


def _url_decode(text: str) -> str | None:
    decoded = urllib.parse.unquote(text, errors="surrogateescape")
    return None if re.search("[\udc80-\udcff]", decoded) else decoded


def _digest(name: str, text: str) -> str:
    return hashlib.new(name, text.encode(), usedforsecurity=False).hexdigest()


of_texts("strlen", pc.binary_length, gives=BIGINT)
of_texts("bit_length", lambda texts: pc.multiply(pc.binary_length(texts), 8), gives=BIGINT)
of_texts("lower lcase", pc.utf8_lower)
of_texts("upper ucase", pc.utf8_upper)
of_texts("reverse", _reversed)
of_texts("trim", pc.utf8_trim, TEXT, defaults=[_SPACES])
of_texts("ltrim", pc.utf8_ltrim, TEXT, defaults=[_SPACES])
of_texts("rtrim", pc.utf8_rtrim, TEXT, defaults=[_SPACES])
of_texts("starts_with prefix", pc.starts_with, TEXT, gives=BOOLEAN, of_row=str.startswith)
of_texts("ends_with suffix", pc.ends_with, TEXT, gives=BOOLEAN, of_row=str.endswith)
of_texts("contains", _contains, TEXT, gives=BOOLEAN, of_row=operator.contains)
of_texts("strpos instr", _position, TEXT, gives=BIGINT, of_row=lambda text, part: text.find(part) + 1)
of_texts("substring substr", _substring, BIGINT, BIGINT, defaults=[FAR])
of_texts("left", lambda texts, count: sliced(texts, 0, count), BIGINT)
of_texts("right", lambda texts, count: sliced(texts, -count, FAR if count else 0), BIGINT)
of_texts("replace", _replace, TEXT, TEXT)
of_texts("repeat", _repeat, BIGINT)
of_texts("strip_accents", _strip_accents)
of_each_text("nfc_normalize", functools.partial(unicodedata.normalize, "NFC"))
of_each_text("lpad", functools.partial(_padded, 1), BIGINT, TEXT, needs="a filling that is not empty")
of_each_text("rpad", functools.partial(_padded, -1), BIGINT, TEXT, needs="a filling that is not empty")
of_each_text("translate", _translate, TEXT, TEXT)
of_each_text("ascii", lambda text: ord(text[:1] or "\0"), gives=INTEGER)
of_each_text("unicode ord", lambda text: ord(text[0]) if text else -1, gives=INTEGER)
of_each_text("url_encode", functools.partial(urllib.parse.quote, safe=""))
of_each_text("url_decode", _url_decode, needs="escapes that spell UTF-8")
for _name in ("md5", "sha1", "sha256"):
    of_each_text(_name, functools.partial(_digest, _name))


@host_function(
    "chr", takes(INTEGER, gives=TEXT), failure=lambda call, example: f"no character has the number {example}."
)
def _chr(call: Call, numbers: pa.Array) -> pa.Array:
    def character(number: int | None) -> str | None:
        return None if number is None or not 0 <= number < 0x110000 or number >> 11 == 0x1B else chr(number)

    return pa.array(list(map(character, numbers.to_pylist())), pa.string())


@macro("overlay")
def _overlay(text: Expression, new: Expression, start: Expression, count: Expression | None = None) -> Typed:
    before = call("substring", text, literal(1), call("greatest", call("sub", start, literal(1)), literal(0)))
    length = call("length", new)
    length = call("case", call("lt", count, literal(0)), length, count) if count else length
    return call("||", before, new, call("substring", text, call("add", start, length)))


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
    check_length(functools.reduce(pc.add, map(pc.binary_length, texts)))
    return joined(*texts)


@macro("concat")
def _concat(first: Expression, *others: Expression) -> Typed:
    return call("||", *(call("coalesce", cast(one, TEXT), literal("")) for one in (first, *others)))


@macro("concat_ws")
def _concat_with(separator: Expression, first: Expression, *others: Expression) -> Typed:
    """Each part that is not null follows a separator, and the first separator is cut off."""
    parts = call("concat", *(call("||", separator, one) for one in (first, *others)))
    return call("substring", parts, call("add", call("length", cast(separator, TEXT)), literal(1)))
