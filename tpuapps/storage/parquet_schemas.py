"""One schema for a folder of Parquet files. A column of nothing but None is saved without a type."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from tpuapps.core.optional import require


def open_parquet(file: str | os.PathLike[str]) -> Any:
    arrow = require("pyarrow")
    try:
        return require("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
    except arrow.ArrowInvalid as error:
        raise ValueError(f"{os.path.basename(file)} is damaged, or is not Parquet ({error})") from error


def schema_of(file: str | os.PathLike[str]) -> Any:
    with open_parquet(file) as opened:
        return opened.schema_arrow


def untyped_columns(schema: Any) -> set[str]:
    return {field.name for field in schema if str(field.type) == "null"}


def fits(schema: Any, shared: Any) -> bool:
    untyped = untyped_columns(schema)
    return schema.names == shared.names and all(
        field.name in untyped or field.type == other.type for field, other in zip(schema, shared, strict=True)
    )


def completed(schema: Any, files: Iterable[str | os.PathLike[str]]) -> Any:
    """`schema`, with each untyped column as the first of `files` that gives it a type has it."""
    for file in files:
        if not (untyped := untyped_columns(schema)):
            break
        other = schema_of(file)
        supplied = untyped - untyped_columns(other)
        for field in other:
            if field.name in supplied:
                schema = schema.set(schema.names.index(field.name), field.with_nullable(True))
                schema = _with_pandas_dtype(schema, field.name, other)
    return schema


def schema_options(folder: os.PathLike[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """For `pd.read_parquet`, which casts to the first file's types: to no type, it fails or drops values."""
    finding = {name: options[name] for name in ("ignore_prefixes", "partitioning") if name in options}
    found = require("pyarrow.parquet").ParquetDataset(folder, **finding)
    if not untyped_columns(found.schema):
        return {}
    return {"schema": completed(found.schema, found.files), "partitioning": found.partitioning}


def _with_pandas_dtype(schema: Any, name: str, source: Any) -> Any:
    """Only pandas' own note tells Int64 from int64, which would pass through float64 beside a null."""
    notes, given = schema.pandas_metadata, (source.pandas_metadata or {}).get("columns", [])
    if notes is None:
        return schema
    wanted = {column["field_name"]: column for column in given if column.get("field_name") == name}
    notes["columns"] = [wanted.get(column.get("field_name"), column) for column in notes["columns"]]
    return schema.with_metadata({**schema.metadata, b"pandas": json.dumps(notes)})
