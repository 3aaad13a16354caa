"""Resident values, and the order in which transfers and programs start."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.runtime.executors.test_executors import out_of_memory
from tests.runtime.toy import SQUARES
from tpuapps import core
from tpuapps.core import activity
from tpuapps.runtime import Residents, programs
from tpuapps.runtime.tiling import resident

ROW_BYTES, PIECE_BYTES = 800, 1000


@dataclass
class Table:
    rows: np.ndarray = field(default_factory=lambda: np.arange(1000).reshape(10, 100))
    residents: Residents = field(default_factory=Residents)


TOTAL = ta.Operation("test.resident_total")


@TOTAL.register
class Rowwise(ta.Strategy):
    name = "rowwise"
    kernel = staticmethod(lambda row: tnp.sum(row))

    def cost(self, table, target):
        return 1.0

    def split(self, table, budget):
        tiles = [ta.Tile(table.rows, (rows,)) for rows in ta.spans(len(table.rows), 1)]
        return [
            ta.Piece([table.residents.keep("rows", tile)], nbytes=PIECE_BYTES, fetched=lambda total: total)
            for tile in tiles
        ]

    def combine(self, table, outputs):
        return sum(int(total) for _, total in outputs)


@pytest.fixture(autouse=True)
def empty_device():
    resident.release_all()


def rows_sent(table, **options):
    with ta.config(**options), ta.profile() as profile:
        assert TOTAL(table) == table.rows.sum()
    return profile.bytes_to_device / ROW_BYTES


@pytest.mark.parametrize("uses_one_core", [False, True])
def test_a_value_goes_up_once_and_dies_with_its_owner(backend, uses_one_core, monkeypatch):
    monkeypatch.setattr(Rowwise, "uses_one_core", uses_one_core)
    table = Table()
    assert [rows_sent(table), rows_sent(table)] == [10, 0]
    assert resident.resident_bytes() == table.rows.nbytes
    del table
    gc.collect()
    assert resident.resident_bytes() == 0


def test_what_fits_beside_the_running_pieces_stays(backend, monkeypatch):
    held, run = [], programs.Call.run
    monkeypatch.setattr(
        programs.Call, "run", lambda *args: held.append(resident.resident_bytes()) or run(*args)
    )
    table, limit = Table(), 2 * PIECE_BYTES + 4 * ROW_BYTES
    sent = [rows_sent(table, memory_limit=limit) for _ in range(3)]
    assert sent == [10, 5, 5]
    assert max(held) == 5 * ROW_BYTES  # with the running piece's own row


def test_other_work_evicts_the_least_recently_used(backend):
    old, recent = Table(), Table()
    rows_sent(recent), rows_sent(old), rows_sent(recent)
    with ta.config(memory_limit=10 * ROW_BYTES + 128):
        SQUARES(np.arange(8), strategy="elementwise")
    assert [rows_sent(recent), rows_sent(old)] == [0, 10]


@pytest.mark.parametrize("work", ["operation", "jit", "single call", "upload"])
def test_a_device_that_runs_out_is_cleared_first(backend, work, monkeypatch):
    table, x = Table(), tnp.arange(8)
    rows_sent(table)

    def crowded(function):
        def call(*args, **kwargs):
            if resident.resident_bytes():
                raise out_of_memory(backend)
            return function(*args, **kwargs)

        return call

    for name in ("launch", "upload"):
        monkeypatch.setattr(activity, name, crowded(getattr(activity, name)))
    calls = {
        "operation": lambda: SQUARES(np.arange(8), strategy="elementwise"),
        "jit": lambda: ta.jit(lambda x: x @ x)(x),
        "single call": lambda: (x * x).sum(),
        "upload": lambda: tnp.asarray(140),
    }
    with ta.profile() as profile:
        assert int(calls[work]()) == 140
    assert not any("out of memory" in step.reason for step in profile.steps)


def test_threads_share_one_upload(backend):
    table = Table()
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: rows_sent(table, backend=backend), range(8))) == 10


def test_a_copy_starts_empty(backend):
    table = Table()
    rows_sent(table)
    assert [rows_sent(pickle.loads(pickle.dumps(table))), rows_sent(copy.deepcopy(table))] == [10, 10]


def test_tiles_of_another_shape_are_other_values(backend):
    owner, device, values = Residents(), ta.devices()[0], np.arange(4)
    tiles = [
        ta.Tile(values, (slice(stop),), (size,), fill)
        for stop, size, fill in [(2, 3, 0), (3, 3, 0), (2, 3, 9)]
    ]
    assert [owner.keep("x", tile).on(device).tolist() for tile in tiles] == [[0, 1, 0], [0, 1, 2], [0, 1, 9]]


@pytest.mark.parametrize("uses_one_core", [False, True])
def test_neighbours_share_an_input_until_the_last_has_it(backend, uses_one_core, monkeypatch):
    def split(self, table, budget):
        tiles = [ta.Tile(table.rows, (rows,)) for rows in ta.spans(10, 1)]
        return [ta.Piece([tile], nbytes=PIECE_BYTES) for tile in tiles for _ in range(3)]

    placed, to_device = [], core.to_device

    def remembered(value, device):
        placed.append(weakref.ref(array := to_device(value, device)))
        return array

    def combine(self, table, outputs):
        return max(sum(ref() is not None for ref in list(placed)) for _ in outputs)

    monkeypatch.setattr(core, "to_device", remembered)
    for name, value in {"split": split, "combine": combine, "uses_one_core": uses_one_core}.items():
        monkeypatch.setattr(Rowwise, name, value)
    with ta.config(memory_limit=2 * PIECE_BYTES), ta.profile() as profile:
        assert TOTAL(Table()) <= 2
    assert (profile.launches, profile.bytes_to_device, resident.resident_bytes()) == (30, 10 * ROW_BYTES, 0)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (2 * PIECE_BYTES, "up run back  up run back wait read  up run back wait read  wait read"),
        (PIECE_BYTES, "up run back wait read  up run back wait read  up run back wait read"),
    ],
)
def test_the_next_piece_goes_up_before_the_host_waits(backend, limit, expected, monkeypatch):
    events = []

    def watch(owner, name, event):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(event) or function(*args))

    kind = type(ta.backends.load(backend))
    watch(kind, "put", "up"), watch(kind, "wait", "wait"), watch(kind, "get", "read")
    watch(programs.Call, "run", "run"), watch(core.dispatch, "start_fetching", "back")
    with ta.config(memory_limit=limit):
        TOTAL(Table(np.ones((3, 100))))
    assert events == expected.split()


def test_jax_is_asked_to_start_the_copy(monkeypatch):
    pytest.importorskip("jax")
    started = []
    with ta.config(backend="jax"):
        monkeypatch.setattr(
            type(tnp.ones(1).raw), "copy_to_host_async", lambda raw: started.append(raw.shape)
        )
        TOTAL(Table())
    assert started == [()] * 10
