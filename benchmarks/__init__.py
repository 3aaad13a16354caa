"""Comparisons with peers. Each module has `cases()`, which yields `Case` and `Figure` objects."""
