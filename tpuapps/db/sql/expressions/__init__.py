"""Binding expressions: scalars, subqueries, aggregates and window functions."""
