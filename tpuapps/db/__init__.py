"""Joins and aggregations on pandas tables, as tensor programs."""

from tpuapps.db.acceleration import accelerate
from tpuapps.db.files import file
from tpuapps.db.grouping import GroupBy, groupby
from tpuapps.db.merging import merge
from tpuapps.db.lazy import LazyFrame, lazy
from tpuapps.db.sql import sql
from tpuapps.db.summaries import crosstab, pivot_table, value_counts

__all__ = [
    "GroupBy",
    "LazyFrame",
    "accelerate",
    "crosstab",
    "file",
    "groupby",
    "lazy",
    "merge",
    "pivot_table",
    "sql",
    "value_counts",
]
