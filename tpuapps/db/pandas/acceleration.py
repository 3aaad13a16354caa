"""The switch that lets unchanged pandas code use tpuapps."""

from __future__ import annotations

import contextlib
from typing import Any

from pandas.api.types import is_integer

from tpuapps.db.pandas import adapter  # noqa: F401 (registers the hooks)
from tpuapps.db.pandas.routing import Route, routed_everywhere

_extension = contextlib.ExitStack()


def accelerate(min_rows: int | None = None) -> contextlib.AbstractContextManager[None]:
    """Within the block, pandas' own merges, group-bys, sorts and the like use tpuapps.

    By default the planner weighs each call against pandas. With `min_rows`, every supported call on at
    least so many rows runs as a tensor program. The switch holds for all threads, results are ordinary
    pandas objects, and leaving the block restores pandas exactly.

    >>> import pandas as pd
    >>> sales = pd.DataFrame({"shop": ["b", "a", "b"], "items": [1, 2, 4]})
    >>> with accelerate():
    ...     sales.groupby("shop")["items"].sum().to_dict()
    {'a': 2, 'b': 5}
    """
    if min_rows is not None and not (is_integer(min_rows) and min_rows >= 0):
        raise ValueError(
            f"db.accelerate: min_rows must be None or a whole number from 0 up, not {min_rows!r}."
        )
    return routed_everywhere(Route(min_rows=min_rows))


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext tpuapps` accelerates pandas until `%unload_ext tpuapps`."""
    _extension.close()
    _extension.enter_context(accelerate())


def unload_ipython_extension(shell: Any) -> None:
    _extension.close()
