"""Row-wise functions, operators and casts: one entry each, for its types and for its values."""

from tpuapps.db.functions import casts, formats, like_pandas, logic  # noqa: F401
from tpuapps.db.functions.binding import call, cast, common_type, literal
from tpuapps.db.functions.evaluation import Evaluator, can_fail, folded
from tpuapps.db.functions.host import needs_rows, on_host
from tpuapps.db.functions.numeric import arithmetic, bits, draws, rounding  # noqa: F401
from tpuapps.db.functions.registry import SQL_NAMES
from tpuapps.db.functions.strings import lists, patterns, similarity, templates, text  # noqa: F401
from tpuapps.db.functions.times import dates, moments  # noqa: F401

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
