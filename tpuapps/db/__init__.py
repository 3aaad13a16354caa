"""Joins and aggregations on pandas tables, as tensor programs."""
