"""Scalars, containers and other objects that pass into and out of a `ta.jit` function keep their meaning."""

import array
import collections
import functools
import time
import types

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp

ONE = np.ones(1)


@pytest.mark.parametrize("place", [np.asarray, tnp.asarray])
@pytest.mark.parametrize("branches", [False, True])
def test_a_time_that_is_passed_back_in_stays_a_number(backend, place, branches):
    @ta.jit
    def step(u, t, dt):
        t += dt
        return (u if branches and u[0] < 0 else u * t), t, u.sum(), len(u)

    u, t, times = place(np.ones(2, np.float32)), 0.0, []
    for _ in range(3):
        u, t, total, length = step(u, t, 0.5)
        times.append(t)
    kept = total
    total += 1
    assert (times, type(t), type(length)) == ([0.5, 1.0, 1.5], float, int)
    assert (u.dtype, u[0], kept) == (np.float32, 0.75, 1)


def test_a_returned_time_is_not_built_in(backend):
    stamp = ta.jit(lambda x: (x, time.perf_counter_ns()))
    assert stamp(ONE)[1] < stamp(ONE)[1]


def test_dicts_keep_their_order_and_kind(backend):
    joined = ta.jit(lambda fields: {"z": tnp.concatenate([*fields.values()]), "a": 0})
    for fields in ({"v": ONE, "u": 2 * ONE}, {"u": 2 * ONE, "v": ONE}):
        result = joined(fields)
        assert [*result] == ["z", "a"] and result["z"].tolist() == [x[0] for x in fields.values()]
    rates, scaled = collections.defaultdict(float), ta.jit(lambda x, rates: x * rates["decay"])
    assert scaled(ONE, rates) == 0
    rates["decay"] = 3
    assert scaled(ONE, rates) == 3


def test_changes_in_classes_and_rarer_containers_are_seen(backend):
    class Settings:
        dt = 1

    entries, user, packed = {"k": 1}, collections.UserDict(k=1), array.array("d", [1])
    proxy, values, masked = types.MappingProxyType(entries), entries.values(), np.ma.array([1, -1, 1])
    reads = (
        *(lambda x, s: x * s.dt, lambda x, _: x * user["k"], lambda x, _: x * packed[0]),
        *(lambda x, _: x * proxy["k"], lambda x, _: x * sum(values), lambda x, _: x * masked.sum()),
    )
    functions = [*map(ta.jit, reads)]
    assert [f(ONE, Settings) for f in functions] == [1] * 6
    Settings.dt = entries["k"] = user["k"] = packed[0] = 2
    masked[1] = np.ma.masked
    assert [f(ONE, Settings) for f in functions] == [2] * 6


def test_an_iterator_moves_on_in_a_loop(backend):
    numbers = iter(range(9))
    total = ta.jit(lambda x: x * sum(n for _, n in zip(range(2), numbers, strict=False)))
    assert [total(ONE), total(ONE)] == [1, 5]


def test_an_argument_is_read_before_a_write_through_another_name(backend):
    field = np.zeros(1)

    @ta.jit
    def before(x):
        doubled = 2 * x
        field[0] += 5
        return doubled

    assert [before(field), before(field), field] == [0, 10, 10]


@pytest.mark.parametrize("size", [8, None])
def test_a_cache_keeps_no_traced_array(backend, size):
    grid = functools.lru_cache(size)(lambda n: tnp.arange(n) + 2.0)
    assert [ta.jit(lambda x: x + grid(1))(ONE), ta.jit(lambda x: x * grid(1))(ONE), grid(1)] == [3, 2, 2]


def test_an_except_clause_gets_the_error_of_a_check(backend):
    @ta.jit
    def inverse(a):
        a *= 2
        try:
            return tnp.linalg.inv(a)
        except tnp.linalg.LinAlgError:
            return a + 7

    assert [inverse(np.array([[x]])) for x in (0.25, 0.0)] == [2, 7]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_keeps_its_product(backend):
    square, a = ta.jit(lambda a: a * a), np.array([[1, 2], [3, 4]])
    np.testing.assert_array_equal([square(a), square(np.matrix(a))], [a * a, a @ a])


def test_labels_of_a_captured_series_count(backend):
    offset = pd.Series([1.0, 2.0], ["a", "b"])
    shifted = ta.jit(lambda x: x - offset)
    assert not shifted(offset).any()
    with pytest.raises(ValueError, match="position"):
        shifted(offset[::-1])


def test_an_exponent_that_is_masked_out_may_be_negative(backend):
    assert ta.jit(lambda n: (2 ** n[n >= 0]).sum())(np.array([3, -1, 0])) == 9


def test_a_long_selection_is_summed_to_its_last_element():
    def statistics(x):
        chosen = x[x[:, 0] > -1]
        return chosen.mean(0), chosen.var(), chosen.size

    x = np.random.default_rng(0).normal(size=(4103, 2))
    with ta.config(backend="numpy"):
        for ours, expected in zip(ta.jit(statistics)(x), statistics(x), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-12)


def test_a_loop_or_branch_does_not_share_a_numpy_argument(backend):
    x = np.zeros(4096)
    results = ta.while_loop(lambda u: u[0] > 0, lambda u: u, x), ta.cond(True, lambda u: u, lambda u: u, x)
    x += 1
    assert not any(result.any() for result in results)


def test_a_view_that_is_returned_from_numpy_stays_a_view(backend):
    def corner(x):
        return x[::-1, 1:].T if x[0, 0] == 0 else x

    expected, x = np.arange(6.0).reshape(2, 3), tnp.arange(6.0).reshape(2, 3)
    parts = corner(expected), ta.jit(corner)(x)
    for part, whole in zip(parts, (expected, x), strict=True):
        part[0] += 10
        whole[0, 2] = -1
    np.testing.assert_array_equal(
        np.hstack([np.asarray(x), np.asarray(parts[1])]), np.hstack([expected, parts[0]])
    )


def test_an_index_array_without_axes_gives_a_copy(backend):
    x = tnp.zeros((2, 2))
    x[tnp.array(0)].fill(1)
    x[tnp.arange(2)[1]].fill(2)
    assert x.tolist() == [[0, 0], [2, 2]]
