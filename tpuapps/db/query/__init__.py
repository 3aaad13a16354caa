"""One logical plan behind `db.lazy` and `db.sql`.

`lazy` and `sql` build a `plan`; `optimizer` prunes it and pushes filters down; `execution` runs it.
"""
