"""`db.file`: a path, with the options that say how to read it."""

from __future__ import annotations

import os
from typing import Any

from tpuapps.storage.tables import Source, open_table


def file(path: str | os.PathLike[str], /, **options: Any) -> Source:
    """A table for `db.sql` or `db.lazy`, read with the options of `tpuapps sql` when a query needs it.

    `path` is a file, a folder or a glob. The options are `sep`, `quote`, `escape`, `encoding`, `decimal`,
    `dayfirst`, `header`, `names`, `na_values`, `text`, `totals`, `units` and `sheet`.

    >>> import pathlib, tempfile
    >>> from tpuapps import db
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "sales.csv")
    ...     _ = path.write_text("item;price\\ntea;2,5\\njam;4\\nTotal;6,5\\n")
    ...     db.sql("SELECT SUM(price) AS total FROM sales", sales=db.file(path, totals="drop")).total.item()
    6.5
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"db.file: expected a path, not {type(path).__name__}.")
    try:
        return open_table(path, like_pandas=False, **options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"db.file: {error}") from None
