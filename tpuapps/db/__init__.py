"""Joins and aggregations on pandas tables, as tensor programs."""

from tpuapps.db.acceleration import accelerate
from tpuapps.db.grouping import GroupBy, groupby
from tpuapps.db.merging import merge
from tpuapps.db.summaries import crosstab, pivot_table, value_counts

__all__ = ["GroupBy", "accelerate", "crosstab", "groupby", "merge", "pivot_table", "value_counts"]
