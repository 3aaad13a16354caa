"""Queries on files whose partitions are read by two worker processes on the loopback address."""

import os
import signal

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests import processes
from tests.db.query.helpers import assert_same_rows, in_duckdb
from tpuapps import db
from tpuapps.db.physical import streaming
from tpuapps.storage import files, parts, text
from tpuapps.storage.csv import chunks

distributed = pytest.importorskip("distributed")
pytest.importorskip("pyarrow")
ROW = np.arange(4000)
FACTS = pd.DataFrame({"k": ROW**2 // 999 % 7, "code": np.where(ROW == 3500, "x", ROW % 3), "v": ROW})
NAMES = pd.DataFrame({"k": [0, 1, 1, 2], "name": ["a", "b", "c", "a"], "w": [1, 2, 3, 4]})


@pytest.fixture(scope="module")
def client():
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(
            host="127.0.0.1",
            n_workers=2,
            threads_per_worker=1,
            env={"PYTHONPATH": str(processes.ROOT)},
            **options,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Files whose rows this process cannot read, though the workers can."""
    FACTS.to_parquet(tmp_path / "t.parquet", row_group_size=500)
    FACTS.to_csv(tmp_path / "t.csv", index=False)

    def refuse(*arguments, **options):
        raise AssertionError("the caller read rows")

    monkeypatch.setattr(files, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(text, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(parts.Part, "read", refuse)
    return tmp_path


def on_cluster(client, call):
    with ta.config(cluster=client, backend="numpy", memory_limit="100kB"), ta.profile() as profile:
        result = call()
    (step,) = [step for step in profile.steps if step.strategy == "partitions"]
    assert step.device == "cluster" and step.batches > 2
    return result


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*is read as text")
@pytest.mark.parametrize("file", ["t.parquet", "t.csv"])
def test_workers_read_their_own_partitions(client, folder, file):
    query = """SELECT name, code, SUM(v * w), MAX(v) FROM t JOIN names USING (k)
               WHERE v > (SELECT MAX(w) FROM names) GROUP BY ALL"""
    result = on_cluster(client, lambda: db.sql(query, t=folder / file, names=NAMES, strategy="matmul"))
    assert_same_rows(result, in_duckdb(query, {"t": FACTS, "names": NAMES})[1], ordered=False)
    if file == "t.csv":
        return  # pandas reads a text file in one piece

    def chain(t):
        return t.query("v > 5").groupby(["k", "code"], sort=False).v.agg(["mean", "size"])

    pd.testing.assert_frame_equal(on_cluster(client, chain(db.lazy(folder / file)).collect), chain(FACTS))
    with pytest.raises(AssertionError, match="the caller read rows"):
        chain(db.lazy(folder / file)).collect()


def test_a_killed_worker_does_not_change_the_answer(client, folder, monkeypatch):
    victims = [next(iter(client.run(os.getpid).values()))]
    map_partitions = streaming.map_partitions

    def killing_after_the_first(*arguments):
        for result in map_partitions(*arguments):
            if victims:
                os.kill(victims.pop(), signal.SIGKILL)
            yield result

    monkeypatch.setattr(streaming, "map_partitions", killing_after_the_first)
    result = on_cluster(client, db.lazy(folder / "t.parquet").groupby("k").v.sum().collect)
    pd.testing.assert_series_equal(result, FACTS.groupby("k").v.sum())
    assert not victims
