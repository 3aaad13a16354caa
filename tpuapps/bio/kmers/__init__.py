"""Counting k-mers, and distances from the counts."""
