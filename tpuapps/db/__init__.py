"""Joins and aggregations on pandas tables, as tensor programs."""

from tpuapps.db.files import file
from tpuapps.db.lazy import LazyFrame, lazy
from tpuapps.db.pandas.acceleration import accelerate
from tpuapps.db.pandas.grouping import GroupBy, groupby
from tpuapps.db.pandas.merging import merge
from tpuapps.db.pandas.summaries import crosstab, pivot_table, value_counts
from tpuapps.db.sql import sql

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
