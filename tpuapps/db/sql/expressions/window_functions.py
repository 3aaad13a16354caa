"""SQL's ranking and value functions, and the frames of windows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlglot import exp

from tpuapps.db.columns.types import BIGINT, DATE, DOUBLE, HUGEINT, NULL
from tpuapps.db.functions import call, cast, literal
from tpuapps.db.functions.binding import unified
from tpuapps.db.logical.expressions import Call, Expression, Literal
from tpuapps.db.logical.measures import Frame, SortKey, WindowFunction
from tpuapps.db.sql.expressions.aggregate_functions import Entry, is_known
from tpuapps.db.sql.expressions.scalars import Binder
from tpuapps.db.sql.scope import check_clauses

WINDOW_FUNCTIONS: dict[str, Callable[..., Expression]] = {}
_PARTITION = Frame(None, None)
_NULL, _ZERO, _ONE = literal(None), literal(0), literal(1)


@dataclass(frozen=True)
class Over:
    """One call of a window function. `order` is the call's own, and `keys` are the window's."""

    name: str
    windowed: Callable[[WindowFunction], Expression]
    frame: Frame
    order: tuple[SortKey, ...]
    keys: tuple[SortKey, ...]
    ignores_nulls: bool

    def function(self, name: str, value: Expression | None = None, **options: Any) -> Expression:
        if self.ignores_nulls and value is not None:
            options.setdefault("where", is_known(value))
        return self.windowed(WindowFunction(name, value, self.frame, order=self.order, **options))

    @property
    def unframed(self) -> Over:
        """Rankings and offsets heed the frame only if they have an order of their own."""
        if self.order and self.frame.exclude:
            raise ValueError(f"{self.name.upper()} with ORDER BY cannot have EXCLUDE in its frame.")
        return self if self.order else replace(self, frame=_PARTITION)

    @property
    def count(self) -> Expression:
        return self.windowed(WindowFunction("count", None, self.unframed.frame))


def window_function(names: str) -> Callable[[Entry], Entry]:
    """Add `entry(over, *arguments)` under each of these names."""

    def add(entry: Entry) -> Entry:
        WINDOW_FUNCTIONS.update(dict.fromkeys(names.split(), entry))
        return entry

    return add


def _checked(value: Expression, is_wrong: Expression, message: str) -> Expression:
    if is_wrong == literal(True):
        raise ValueError(message)
    if isinstance(is_wrong, Literal):
        return value
    return call("case", is_wrong, Call("error", (), value.type, message), value)


def _share(part: Expression, whole: Expression) -> Expression:
    return call("case", call("gt", whole, _ZERO), call("truediv", part, whole), literal(0.0))


window_function("row_number rank")(lambda over: over.unframed.function(over.name))
window_function("cume_dist")(lambda over: _share(over.unframed.function("last_rank"), over.count))
window_function("first_value first")(lambda over, value: over.function("first_value", value))
window_function("last_value last")(lambda over, value: over.function("last_value", value))
window_function("nth_value")(lambda over, value, n: over.function("nth_value", value, other=cast(n, BIGINT)))


@window_function("dense_rank rank_dense")
def _dense_rank(over: Over) -> Expression:
    if over.order:
        raise ValueError("DENSE_RANK takes no ORDER BY of its own. Put it in OVER (...).")
    return over.unframed.function("dense_rank")


@window_function("percent_rank")
def _percent_rank(over: Over) -> Expression:
    return _share(call("sub", over.unframed.function("rank"), _ONE), call("sub", over.count, _ONE))


@window_function("ntile")
def _ntile(over: Over, tiles: Expression) -> Expression:
    """The first tiles have one row more than the others."""
    tiles, count = cast(tiles, BIGINT), call("greatest", over.count, _ONE)
    tiles = _checked(tiles, call("le", tiles, _ZERO), "the argument of NTILE must be greater than zero.")
    tiles = call("case", call("gt", tiles, count), count, tiles)
    row = call("sub", call("least", over.unframed.function("row_number"), count), _ONE)
    rows, longer = call("floordiv", count, tiles), call("mod", count, tiles)
    early, late = (
        call("floordiv", row, call("add", rows, _ONE)),
        call("floordiv", call("sub", row, longer), rows),
    )
    tile = call("add", call("case", call("lt", early, longer), early, late), _ONE)
    return call("case", call("gt", over.count, _ZERO), tile, _NULL)


@window_function("lag lead")
def _lead(over: Over, value: Expression, steps: Expression = _ONE, default: Expression = _NULL) -> Expression:
    over, steps = over.unframed, cast(steps, BIGINT)
    steps = call("neg", steps) if over.name == "lag" else steps
    found = over.function("lead", value, other=steps)
    if default.type == NULL:
        return found
    where = is_known(value) if over.ignores_nulls else None
    is_there = is_known(over.function("lead", literal(True), other=steps, where=where))
    is_settled = call("or", is_there, call("is_null", steps), call("eq", steps, _ZERO))
    return call("case", is_settled, found, default if value.type == NULL else cast(default, value.type))


@window_function("fill")
def _fill(over: Over, value: Expression) -> Expression:
    """A null lies on the line through the nearest value on each side, or else the nearest two on one."""
    keys = over.order or over.keys
    if len(keys) != 1:
        raise ValueError("FILL needs an ORDER BY of one expression.")
    key = keys[0].expression
    if not all(one.type.is_number or one.type.kind in ("date", "timestamp", "time") for one in (value, key)):
        raise TypeError(f"FILL needs numbers or times, not {value.type} in an order of {key.type}.")
    x, y = (cast(one, DOUBLE) if one.type.is_number else Call("cast", (one,), DOUBLE) for one in (key, value))
    x = call("mul", x, literal(0.5))  # halves have differences that cannot overflow
    scale = literal(10.0**value.type.scale)
    y = call("round", call("mul", y, scale)) if value.type.scale else y
    over, where = replace(over, frame=_PARTITION), call("and", is_known(value), call("isfinite", x))

    def ends(of: Expression) -> list[Expression]:
        near = {
            n: over.function("lead", of, other=cast(literal(n), BIGINT), where=where) for n in (-2, -1, 1, 2)
        }
        return [call("case", call("is_null", near[side]), near[-2 * side], near[side]) for side in (-1, 1)]

    (x0, x1), (y0, y1) = ends(x), ends(y)
    share = call("truediv", call("sub", x, x0), call("nullif", call("sub", x1, x0), _ZERO))
    line = call("add", call("mul", y0, call("sub", _ONE, share)), call("mul", y1, share))
    if value.type.kind != "float":
        # DuckDB cuts the digits off between two values, and rounds the distance beyond them.
        least = call("least", y0, y1)
        beyond = call("add", least, cast(call("sub", line, least), HUGEINT))
        line = call("case", call("between", share, _ZERO, _ONE), call("trunc", line), beyond)
    line = call("truediv", call("coalesce", line, y0, y1), scale)
    filled = cast(line, value.type) if value.type.is_number else Call("cast", (line,), value.type)
    return call("coalesce", value, call("case", call("isfinite", x), filled, _NULL))


def frame_of(binder: Binder, spec: exp.WindowSpec | None, order: Sequence[SortKey]) -> Frame:
    if spec is None:
        return Frame()
    check_clauses(spec, "kind", "start", "start_side", "end", "end_side", "exclude")
    unit, exclude = str(spec.args["kind"]).upper(), spec.text("exclude").lower().replace("no others", "")
    ends: list[Any] = []
    for key in ("start", "end"):
        given, side = spec.args.get(key) or "CURRENT ROW", str(spec.args.get(f"{key}_side")).upper()
        if not isinstance(given, str):
            offset = binder.bind(given)
            ends.append(_bound(offset, side, order) if unit == "RANGE" else _steps(offset, side, unit))
        elif given.upper() == "UNBOUNDED" and side != ("PRECEDING" if key == "start" else "FOLLOWING"):
            raise ValueError(f"a frame cannot {key} at UNBOUNDED {side}.")
        else:
            ends.append(None if given.upper() == "UNBOUNDED" else 0)
    bounds = [end for end in ends if isinstance(end, Expression)]
    if unit != "RANGE" or not bounds:
        return Frame(ends[0], ends[1], unit != "ROWS", None, exclude)
    own, *bounds = unified([_measurable(order[0].expression), *bounds])
    start, end = (bounds.pop(0) if isinstance(end, Expression) else end for end in ends)
    return Frame(start, end, True, own, exclude)


def _not_negative(offset: Expression) -> Expression:
    is_negative = call("lt", offset, _ZERO if offset.type.is_number else Literal(0, offset.type))
    return _checked(offset, is_negative, "the offset of a window's frame cannot be negative.")


def _steps(offset: Expression, side: str, unit: str) -> int | Expression:
    steps = _not_negative(cast(offset, BIGINT))
    if unit == "ROWS":
        steps = _checked(steps, call("is_null", steps), "the offset of a ROWS frame cannot be null.")
    steps = call("coalesce", call("neg", steps) if side == "PRECEDING" else steps, _ZERO)
    return steps.value if isinstance(steps, Literal) else steps


def _measurable(key: Expression) -> Expression:
    """A type in which an offset neither overflows nor wraps round midnight."""
    if key.type.kind == "time":
        return call("add", Literal(0, DATE), key)
    return cast(key, HUGEINT) if key.type.kind in ("integer", "null") else key


def _bound(offset: Expression, side: str, order: Sequence[SortKey]) -> Expression:
    if len(order) != 1:
        raise ValueError("a RANGE frame with an offset needs an ORDER BY of one expression.")
    key = _measurable(order[0].expression)
    if key.type.kind in ("text", "other", "boolean"):
        raise TypeError(f"a RANGE frame with an offset needs an order of numbers or times, not {key.type}.")
    if offset.type.kind == "text":
        offset = cast(offset, key.type) if key.type.is_number else call("interval", offset)
    # A mixed interval must stay as it was written, or its months could not be added.
    checked = _not_negative(offset) if offset.type != NULL else offset
    offset = offset if offset.type.kind == "interval" and offset.type.precision else checked
    return call("sub" if (side == "PRECEDING") != order[0].descending else "add", key, offset)
