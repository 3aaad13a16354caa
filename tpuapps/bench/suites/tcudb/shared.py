"""What the queries share: their tables, and DuckDB as the baseline."""

import pandas as pd

from tpuapps import db
from tpuapps.bench.workloads import Baseline, Inputs, Workload


def table(inputs: Inputs, name: str, rows: int, **bounds: int) -> pd.DataFrame:
    """The authors' file of this name, or else random integers below each column's bound."""
    if path := inputs.file(name):
        return pd.read_csv(path, sep="|", header=None, names=list(bounds), usecols=range(len(bounds)))
    return pd.DataFrame({column: inputs.random.integers(0, bound, rows) for column, bound in bounds.items()})


def in_any_order(result: pd.DataFrame) -> pd.DataFrame:
    numbered = result.set_axis(range(result.shape[1]), axis=1)
    return numbered.sort_values(list(numbered.columns))


def with_duckdb(text: str, tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    import duckdb

    cursor = duckdb.default_connection()
    for name, frame in tables.items():
        cursor.register(name, frame)
    result = cursor.sql(text).df()
    for name in tables:
        cursor.unregister(name)
    return result


def query(name: str, text: str, products: float = 0, **tables: pd.DataFrame) -> Workload:
    baseline = Baseline("DuckDB", with_duckdb, ("duckdb", "sqlglot"))
    return Workload(
        name, (text, tables), db.sql, baseline, products=products, tolerance=1e-12, answer=in_any_order
    )
