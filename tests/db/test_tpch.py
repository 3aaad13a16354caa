"""TPC-H at scale 0.01 against DuckDB. Each query is quick on NumPy, and a few are on a framework too."""

import functools

import pytest

import tpuapps as ta
from tests.compiling import compiled_for
from tests.conftest import BACKENDS
from tpuapps import db
from tpuapps.bench import tpch
from tpuapps.bench.answers import Answer
from tpuapps.bench.queries import Suite

pytest.importorskip("duckdb")
pytestmark = pytest.mark.skipif(tpch.generator() is None, reason="tpchgen-cli is not installed")

NUMBERS = [str(number) for number in tpch.QUERIES]
SMALL_LIMIT = "1MB"  # half of lineitem's file


def cases(*every, **quick):
    """The listed queries, and in the exhaustive tests all of them on `every` backend. Each compiles."""
    return pytest.mark.parametrize(
        ("on", "number"),
        [
            pytest.param(name, number, marks=() if int(number) in numbers else pytest.mark.exhaustive)
            for name, numbers in quick.items()
            for number in NUMBERS
            if name in BACKENDS and (name in every or int(number) in numbers)
        ],
        indirect=["on"],
    )


@pytest.fixture
def on(request):
    pytest.importorskip(request.param)
    with ta.config(backend=request.param, strict=request.param != "numpy"):
        yield


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return Suite.tpch(tpch.generate(0.01, tmp_path_factory.mktemp("tpch")))


@pytest.fixture(scope="module")
def persisted(suite):
    return suite.persisted()


@pytest.fixture(scope="module")
def checked(suite):
    """Runs a query, compares its answer, and gives its profile."""
    answer = functools.cache(functools.partial(Answer.of, suite.in_duckdb(is_stored=False)))

    def run(text, tables):
        with ta.profile() as profile:
            result = db.sql(text, tables)
        answer(text).verify(result)
        return profile

    return run


@cases(numpy=tpch.QUERIES, jax=[1], tensorflow=[6])
def test_from_files(on, number, suite, checked):
    checked(suite.queries[number], suite.tables)


@cases("jax", "tensorflow", numpy=tpch.QUERIES, jax=[9, 13, 22], tensorflow=[4])
def test_a_warm_query_on_persisted_tables_leaves_them_on_the_device(on, number, suite, persisted, checked):
    checked(suite.queries[number], persisted)
    warm = checked(suite.queries[number], persisted)
    assert 1 <= warm.fetches <= 4
    assert not any(step.compiled for step in warm.steps)
    # A flag for each order's comment is the largest table of a text predicate.
    assert warm.bytes_to_device < 2 * 15_000


@cases(numpy=tpch.QUERIES, jax=[3, 14])
def test_on_the_plan_of_a_tpu(on, number, suite, persisted, checked):
    with ta.config(plan_for="tpu-v5e"):
        checked(suite.queries[number], persisted)


@pytest.mark.parametrize("on", [name for name in BACKENDS if name == "jax"], indirect=True)
@pytest.mark.parametrize("number", ["1", "3", "21"])
def test_compiles_for_an_h100(gpu_compiler_present, on, number, suite, persisted, checked):
    with compiled_for("gpu-h100") as reports:
        checked(suite.queries[number], persisted)
    assert reports


@cases("numpy", numpy=[1, 4, 13, 15, 18], jax=[6])
def test_under_a_small_memory_limit(on, number, suite, checked):
    with ta.config(memory_limit=SMALL_LIMIT):
        checked(suite.queries[number], suite.tables)


@pytest.mark.parametrize("on", [name for name in BACKENDS if name == "jax"], indirect=True)
@pytest.mark.parametrize(
    ("number", "changes"),
    [
        ("1", {"'90'": "'75'"}),
        ("6", {"1994": "1995", "0.06": "0.04", "24": "25"}),
        ("12", {"'MAIL', 'SHIP'": "'RAIL', 'TRUCK'", "1994": "1996"}),
        ("14", {"1995-09": "1996-03", "PROMO": "SMALL"}),
    ],
)
def test_a_changed_literal_compiles_nothing(on, number, changes, suite, persisted, checked):
    text = suite.queries[number]
    checked(text, persisted)
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    profile = checked(text, persisted)
    assert profile.launches and not any(step.compiled for step in profile.steps)
