"""The logical plan that `db.sql` and `db.lazy` both make, and the rules that rewrite it."""
