"""Database search: a prefilter, then exact alignment of what passes it."""
