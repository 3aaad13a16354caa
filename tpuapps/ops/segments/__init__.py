"""Sums, counts and extremes by segment."""
