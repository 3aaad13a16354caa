"""Row-wise functions, operators and casts: one entry each, for its types and for its values."""

from tpuapps.db.functions import arithmetic, casts, dates, formats, like_pandas, logic, rounding, text  # noqa: F401
from tpuapps.db.functions.binding import call, cast, common_type, literal
from tpuapps.db.functions.evaluation import Evaluator, can_fail, folded
from tpuapps.db.functions.host import needs_rows, on_host

__all__ = [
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
