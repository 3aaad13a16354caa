"""The headline jobs on real input: a GPU's plan gives the right answer, and all its programs compile."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from tests.bio.helpers import needs, reference_scores
from tests.bio.search.blast import PLAIN, blast, check_against_blast, written
from tests.bio.search.test_search import PROTEIN
from tests.compiling import compiled_for
from tests.db.query.helpers import assert_like_duckdb
from tests.physics.helpers import assert_close
from tests.physics.models.test_hotspot import rodinia
from tpuapps import bio, db, physics

pytestmark = [
    pytest.mark.parametrize("card", ["gpu-h100", "gpu-t4"]),
    pytest.mark.usefixtures("gpu_compiler_present", "framework"),
]
PROTEOME = "sequences/proteins/938293.PRJEB85.HG003687.faa"


@pytest.fixture(scope="module")
def tables(data):
    wanted = {"flights": ["tailnum", "origin", "distance"], "planes": ["tailnum", "manufacturer", "seats"]}
    folder = data / "tables/nycflights13"
    return {name: pd.read_csv(folder / f"{name}.csv.gz", usecols=wanted[name]) for name in wanted}


def test_a_join_with_a_sum(tables, card):
    query = """SELECT origin, manufacturer, SUM(distance * seats) FROM flights JOIN planes USING (tailnum)
               GROUP BY origin, manufacturer"""
    with compiled_for(card):
        assert_like_duckdb(query, tables)


def test_a_join_as_a_product(tables, card):
    query = """SELECT a.origin, b.origin, SUM(a.distance * b.distance) FROM f a JOIN f b USING (tailnum)
               GROUP BY ALL"""
    with compiled_for(card):
        assert_like_duckdb(query, {"f": tables["flights"].head(20_000)}, ["matmul"])


def test_a_merge_and_then_a_sum(tables, card):
    with compiled_for(card) as reports:
        rows = db.merge(tables["flights"], tables["planes"], on="tailnum")
        ours = db.groupby(rows, "manufacturer")["distance"].sum()
    rows = tables["flights"].merge(tables["planes"], on="tailnum")
    pd.testing.assert_series_equal(ours, rows.groupby("manufacturer")["distance"].sum())
    assert len(reports) >= 2


def test_smith_waterman_scores(data, card):
    queries = bio.read(data / "sequences/proteins/cudasw_allqueries.fasta")[:3]
    targets = bio.read(data / "sequences/proteins/opal/db/uniprot_sprot15.fasta")
    with compiled_for(card):
        ours = bio.scores(queries, targets)
    letters = ([record.sequence for record in side] for side in (queries, targets))
    np.testing.assert_array_equal(ours, reference_scores(*letters, "local", **PROTEIN))


@needs("blastp")
def test_a_protein_search(data, tmp_path, card):
    proteome = bio.read(data / PROTEOME)
    short = proteome[proteome.lengths < 256]
    queries, database = written(short[:8], tmp_path / "q.faa"), written(short[:120], tmp_path / "db.faa")
    with compiled_for(card) as reports:
        ours = bio.search(queries, database, 1e-9, columns="std score", **PLAIN)
    check_against_blast(ours, blast(tmp_path, "blastp", queries, database, "-comp_based_stats", "0"))
    assert len(reports) >= 2  # the prefilter and the alignments


def test_hotspot(data, card):
    files = (data / "grids/hotspot" / f"{name}_512.gz" for name in ("temp", "power"))
    temp, power = (physics.read_grid(file, shape=(512, 512)).astype(np.float32) for file in files)
    with compiled_for(card):
        ours = physics.hotspot(temp, power, steps=40, ambient=80)
    assert_close(ours, rodinia(temp, power, 40).astype(np.float32), roundings=60)


def leapfrog(velocity, source, samples, dx, dt):
    """Each field in turn, by differences of order 8. It holds until the wave reaches an edge."""
    weights = np.array([-1 / 560, 8 / 315, -1 / 5, 8 / 5, -205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560])
    before = now = np.zeros(velocity.shape)
    for sample in samples:
        yield now
        force = sum(ndimage.correlate1d(now, weights, axis, mode="constant") for axis in (0, 1))
        force[source] += sample
        before, now = now, 2 * now - before + (velocity * dt / dx) ** 2 * force


def test_a_marmousi_shot(data, card):
    model = physics.read_grid(data / "grids/marmousi/vp_marmousi_bi", shape=(1601, 401), raw="<f4")
    velocity, wavelet, line = 1000 * model[700:900, :200], physics.ricker(20), np.arange(80, 120)
    geometry = {"sources": [(750, 600)], "receivers": [(7.5 * x, 525) for x in line]}
    with compiled_for(card):
        shot = physics.wave(velocity, dx=7.5, duration=0.22, dt=0.0008, wavelet=wavelet, **geometry)
    fields = leapfrog(velocity, (100, 80), wavelet(shot.times), 7.5, 0.0008)
    theirs = np.array([field[line, 70] for field in fields])
    assert np.linalg.norm(shot.traces - theirs) < 1e-3 * np.linalg.norm(theirs)
