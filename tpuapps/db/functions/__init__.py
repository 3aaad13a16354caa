"""Row-wise functions, operators and casts: one entry each, for its types and for its values."""

from tpuapps.db.functions import (  # noqa: F401
    arithmetic,
    bits,
    casts,
    dates,
    draws,
    formats,
    like_pandas,
    lists,
    logic,
    moments,
    patterns,
    rounding,
    similarity,
    templates,
    text,
)
from tpuapps.db.functions.binding import call, cast, common_type, literal
from tpuapps.db.functions.evaluation import Evaluator, can_fail, folded
from tpuapps.db.functions.host import needs_rows, on_host
from tpuapps.db.functions.registry import SQL_NAMES

__all__ = [
    "SQL_NAMES",
    "Evaluator",
    "call",
    "can_fail",
    "cast",
    "common_type",
    "folded",
    "literal",
    "needs_rows",
    "on_host",
]
