"""From a logical plan to fused tensor programs, and their runs."""
