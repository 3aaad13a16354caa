"""The lazy frame."""

from __future__ import annotations

import pandas as pd

from tpuapps.db.columns import frames, sources
from tpuapps.storage.tables import Source, open_table


class LazyFrame:
    """A DataFrame or a file, as a table for `db.sql`."""

    def __init__(self, origin: pd.DataFrame | Source | sources.Table) -> None:
        self._origin = origin

    def persist(self, strategy: str = "auto") -> LazyFrame:
        """Keep the encoded columns on the device."""
        return LazyFrame(sources.persisted(self._source(strategy)))

    def _source(self, strategy: str) -> sources.Source:
        origin = self._origin
        if isinstance(origin, sources.Table):
            return origin
        if isinstance(origin, Source) and origin.format in ("Parquet", "Arrow"):
            return sources.File.of(origin.name, open_table(origin.origin))
        frame = origin.frame() if isinstance(origin, Source) else origin
        return frames.source_of(frame, "frame")
