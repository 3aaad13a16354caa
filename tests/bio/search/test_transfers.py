"""What a search sends to the device and fetches from it."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.bio.helpers import AMINO_ACIDS, mutated, random_sequence, reference_scores
from tests.processes import run_python
from tpuapps import bio, core
from tpuapps.bio.search import prefilter
from tpuapps.bio.search.compaction import first_true
from tpuapps.bio.search.regions import PREFILTER, problem_of
from tpuapps.bio.sequences import partitions
from tpuapps.runtime import programs
from tpuapps.runtime.tiling import resident

RANDOM = np.random.default_rng(11)
TARGETS = [random_sequence(RANDOM, 200, AMINO_ACIDS) for _ in range(128)]  # 8 blocks each
QUERIES = [mutated(RANDOM, target[50:110], 0.1, AMINO_ACIDS) for target in TARGETS[::4]]
TEXT_BYTES = 4 * (257 * 32 + 256)


@pytest.fixture(params=["conv", "gather"])
def strategy(request, monkeypatch):
    """The grid of 32 rows × 1,024 blocks is cut into 2 × 4 pieces."""
    for kind in (prefilter.Convolution, prefilter.Gather):
        monkeypatch.setattr(kind, "most_rows", 16)
        monkeypatch.setattr(kind, "most_blocks", 256)
    resident.release_all()
    return request.param


def searched(database, strategy, **options):
    """The hits, and the prefilter's steps."""
    with ta.profile() as profile:
        hits = bio.search(QUERIES, database, strategy=strategy, **options)
    return hits, [step for step in profile.steps if step.operation == "bio.search.prefilter"]


def passing(enough, strategy):
    return PREFILTER.run(problem_of(QUERIES, TARGETS, enough), strategy).regions


@pytest.mark.exhaustive
def test_queries_go_up_once_and_a_database_stays(framework, strategy):
    database = bio.Database(TARGETS)
    (first, (cold,)), (second, (warm,)) = searched(database, strategy), searched(database, strategy)
    pd.testing.assert_frame_equal(first, second)
    assert len(first) >= len(QUERIES)
    letters = {"conv": 9 * 16, "gather": 33 * 16}[strategy]
    assert 0 < warm.bytes_to_device - len(QUERIES) * (letters + 4 + 64) <= 32 * 32  # the table
    assert cold.bytes_to_device - warm.bytes_to_device == resident.resident_bytes() == TEXT_BYTES
    assert (warm.launches, warm.fetches, warm.bytes_to_host) == (8, 8, 8 * (4 + 64 * 4))
    del database
    gc.collect()
    assert resident.resident_bytes() == 0


def test_a_database_in_parts_stays_too_and_a_file_does_not(framework, strategy, tmp_path, monkeypatch):
    path = tmp_path / "targets.fa"
    path.write_text("".join(f">{number}\n{target}\n" for number, target in enumerate(TARGETS)))
    chunks = list(partitions.read_chunks(path))
    monkeypatch.setattr(partitions, "groups", lambda *_: iter([chunks, chunks]))
    database = bio.Database(path)
    searched(path, strategy)
    gc.collect()
    assert resident.resident_bytes() == 0
    (first, cold), (second, warm) = searched(database, strategy), searched(database, strategy)
    pd.testing.assert_frame_equal(first, second)
    cold, warm = (sum(step.bytes_to_device for step in steps) for steps in (cold, warm))
    assert cold - warm == resident.resident_bytes() > TEXT_BYTES


@pytest.mark.exhaustive
def test_one_database_serves_other_scorings_limits_threads_and_copies(framework, strategy):
    database = bio.Database(TARGETS)

    def check(options):
        limit, scoring = options
        with ta.config(backend=framework, memory_limit=limit):
            found = searched(database, strategy, **scoring)[0]
            pd.testing.assert_frame_equal(found, searched(TARGETS, strategy, **scoring)[0])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, [(None, {}), (None, {"matrix": "PAM30"}), ("400kB", {}), (None, {})]))
    database = pickle.loads(pickle.dumps(database))
    check((None, {}))


@pytest.mark.exhaustive
def test_a_forked_child_searches_its_parent_s_database(framework):
    script = """
        import multiprocessing
        import tpuapps as ta
        from tpuapps import bio
        database = bio.Database(["GGMKTAYIAKQRQLSFVKGG", "PPPPWWPP"])
        def score(_):
            return bio.search("MKTAYIAKQRQISFVK", database, strategy="gather").values.tolist()
        def in_child(_):
            with ta.config(backend="numpy"):
                return score(0)
        expected = score(0)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(len(expected), pool.map_async(in_child, [0]).get(120) == [expected], score(0) == expected)
    """
    assert run_python(script, TPUAPPS_BACKEND=framework).stdout == "1 True True\n"


@pytest.mark.parametrize(("enough", "overflows"), [(40, False), (12, True)])
def test_survivors_beyond_the_room_are_not_lost(backend, strategy, enough, overflows, monkeypatch):
    with ta.profile() as profile:
        regions = passing(enough, strategy)
    monkeypatch.setattr(prefilter, "_CELLS_PER_SURVIVOR", 1)
    with ta.config(backend="numpy"):
        np.testing.assert_array_equal(regions, passing(enough, strategy))
    assert (profile.bytes_to_host > 16 * 256) == overflows


@pytest.mark.exhaustive
@pytest.mark.parametrize("error", [-1e-3, 1e-3])
def test_an_inexact_convolution_keeps_the_same_pairs(backend, error, monkeypatch):
    expected = passing(25, "gather")
    conv = core.conv
    monkeypatch.setattr(core, "conv", lambda *args, **options: conv(*args, **options) + error)
    monkeypatch.setattr(programs, "cache", programs.BoundedCache(8))
    np.testing.assert_array_equal(passing(25, "conv"), expected)


@pytest.mark.parametrize("size", [1, 32, 33, 1025, 40_000])
def test_first_true_is_flatnonzero(backend, size):
    listed = ta.jit(lambda mask: first_true(mask, 200))
    for share in (0, 0.004, 0.3, 1):
        mask = np.random.default_rng(size).random(size) < share
        expected = np.flatnonzero(mask)[:200]
        np.testing.assert_array_equal(listed(mask)[: len(expected)], expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("card", ["gpu-t4", "gpu-h100"])
def test_each_card_s_narrow_float_keeps_the_same_pairs(backend, card):
    expected = passing(25, "gather")
    with ta.config(plan_for=card):
        np.testing.assert_array_equal(passing(25, "conv"), expected)


@pytest.mark.parametrize("plan_for", ["cpu", "gpu-h100"])
def test_scores_send_a_database_once(framework, plan_for):
    resident.release_all()
    database, sent = bio.Database(TARGETS), []
    for queries in (QUERIES[:2], QUERIES[2:4]):
        with ta.config(plan_for=plan_for), ta.profile() as profile:
            scores = bio.scores(queries, database, strategy="gather")
        np.testing.assert_array_equal(
            scores, reference_scores(queries, TARGETS, "local", matrix="", gap_open=12, gap_extend=1)
        )
        sent.append(profile.bytes_to_device)
    assert sent[0] - sent[1] == resident.resident_bytes() > sum(map(len, TARGETS))
