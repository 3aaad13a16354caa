"""The benchmark harness and workloads. Only this package imports peers such as DuckDB."""
