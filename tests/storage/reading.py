"""Read a table in every way that a query may, and insist on one outcome."""

import contextlib
import pickle
import warnings
from unittest import mock

import pyarrow as pa

import tpuapps as ta
from tpuapps.storage import files, text
from tpuapps.storage.csv import chunks
from tpuapps.storage.tables import open_table


@contextlib.contextmanager
def small_chunks(nbytes):
    """Make a short file go through the code that cuts a long one."""
    with (
        mock.patch.object(files, "SMALL_FILE_BYTES", 0),
        mock.patch.object(text, "BLOCK_BYTES", nbytes),
        mock.patch.object(chunks, "CHUNK_BYTES", nbytes),
    ):
        yield


def as_on_workers(path, nbytes, **options):
    """Each part goes through pickle, which leaves behind all that the first pass kept."""
    with ta.config(memory_limit=max(nbytes, 1024)):
        source = open_table(path, **options)
        parts = pickle.loads(pickle.dumps(source.parts(source.schema.names, [], nbytes)))
        tables = [table for part in parts for table in part.read()]
    assert sum(part.rows for part in parts) == source.rows
    return pa.concat_tables(tables or [source.schema.empty_table()])


def outcome(read):
    """The table, or the words of the error."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return read()
    except ValueError as error:
        return str(error)


def read(path, *, chunk=64, **options):
    """The table, which must be the same whole and in parts. So must an error."""
    whole = outcome(lambda: open_table(path, **options).table())
    with small_chunks(chunk):
        in_parts = outcome(lambda: as_on_workers(path, 4 * chunk, **options))
    if isinstance(whole, str):
        assert isinstance(in_parts, str), whole
        raise ValueError(whole)
    assert not isinstance(in_parts, str), in_parts
    assert in_parts.schema == whole.schema
    assert repr(in_parts.to_pydict()) == repr(whole.to_pydict())  # NaN is not equal to itself
    return whole


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
