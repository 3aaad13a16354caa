import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuapps as ta
from tpuapps.bench import selfcheck
from tpuapps.bench.references import REFERENCES
from tpuapps.bio.mapping.bands import EXTEND, FREE, BandProblem, Bands, Costs
from tpuapps.bio.mapping.chaining import CHAIN, Matches
from tpuapps.bio.sequences.database import encode

seeded = settings(max_examples=12, deadline=None, derandomize=True)


def check(operation, problem):
    pytest.importorskip("numba")
    expected = REFERENCES[operation.name].answer(problem)
    with ta.config(backend="numpy"):
        for strategy in operation.strategies:
            selfcheck.assert_same(operation.run(problem, strategy), expected)


@seeded
@given(
    st.integers(0, 1000),
    st.builds(Costs, st.integers(1, 4), st.integers(-5, 0), st.integers(0, 6), st.integers(0, 4)),
)
def test_bands_with_free_and_fixed_ends(seed, costs):
    rng, count = np.random.default_rng(seed), 20
    queries, targets = (
        encode(["".join(rng.choice(list("AACN"), size)) for size in rng.integers(9, 16, count)], "test").spans
        for _ in range(2)
    )
    widths = rng.choice([1, 8], count)
    firsts, lasts = np.where(rng.random((2, count)) < 0.5, FREE, rng.integers(widths, size=(2, count)))
    check(
        EXTEND, BandProblem(Bands(queries, targets, rng.integers(-6, 3, count), widths, firsts, lasts), costs)
    )


@seeded
@given(st.integers(0, 1000), st.lists(st.integers(1, 40), min_size=1, max_size=4))
def test_chains(seed, sizes):
    rng, count = np.random.default_rng(seed), sum(sizes)
    starts, lengths = np.cumsum(rng.integers(0, 60, count)), rng.integers(1, 60, count)
    table = np.stack([starts + rng.integers(0, 12, count) ** 2, starts, lengths, 16 * lengths], axis=1)
    check(CHAIN, Matches(table.astype(np.int32), np.array(sizes), 56, 8))
