"""`knn` against all the distances, and `kmeans` against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.linalg.matrices import random_matrix
from tpuapps import linalg

LAYOUTS = {
    "near the origin": lambda x: x,
    "far from the origin": lambda x: x + 1e9,
    "two far clusters": lambda x: x + 1e9 * (np.arange(len(x)) % 2)[:, None],
    "many equal points": lambda x: np.round(x / 2),
    "beside an outlier": lambda x: np.where(np.arange(len(x))[:, None] % 50 == 3, -1e300, x),
    "all sizes": lambda x: x * 10.0 ** (np.arange(len(x)) % 7 * 90 - 270)[:, None],
    "tiny": lambda x: x * 1e-100,
    "huge": lambda x: x * 1e100,
}


def check_knn(points, queries, k, result):
    distances, indices = map(np.asarray, result)
    everything = np.hypot.reduce(np.asarray(queries, float)[:, None] - points, axis=2, initial=0)
    tolerance = 20 * np.finfo(distances.dtype).eps
    np.testing.assert_allclose(distances, np.sort(everything)[:, :k], rtol=tolerance)
    np.testing.assert_allclose(distances, np.take_along_axis(everything, indices, axis=1), rtol=tolerance)
    assert indices.dtype == np.int64
    assert np.all(np.diff(np.sort(indices)) > 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", LAYOUTS)
def test_knn_is_exact(backend, layout):
    both = LAYOUTS[layout](random_matrix((1520, 6)))
    check_knn(both[:1500], both[1500:], 3, linalg.knn(both[:1500], both[1500:], 3, strategy="matmul"))


def test_knn_in_float32_on_a_tpu_plan(backend):
    both = (random_matrix((700, 20)) + 1000).astype(np.float32)
    with ta.config(plan_for="tpu-v5e"):
        result = linalg.knn(both[:650], both[600:], 5)
    assert result.distances.dtype == np.float32
    check_knn(both[:650], both[600:], 5, result)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("strategy", ["matmul", "host"])
@given(
    st.integers(1, 400),
    st.integers(1, 5),
    st.floats(0, 1),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from([None, "20kB"]),
)
def test_knn_at_any_size(strategy, count, dimensions, share, layout, limit):
    both = LAYOUTS[layout](random_matrix((count + 3, dimensions)))
    k = max(1, min(round(share * count), 40))
    with ta.config(memory_limit=limit):
        check_knn(both[3:], both[:3], k, linalg.knn(both[3:], both[:3], k, strategy=strategy))


@pytest.mark.usefixtures("eager")
def test_knn_of_a_query_far_from_all_points():
    points = random_matrix((300, 2), np.float32)
    queries = np.array([[1e4, 0], [0, -1e30], [0, 0]], np.float32)
    check_knn(points, queries, 2, linalg.knn(points, queries, 2, strategy="matmul"))


@pytest.mark.usefixtures("eager")
def test_knn_streams_from_disk(tmp_path):
    points = np.lib.format.open_memmap(tmp_path / "points.npy", "w+", np.float64, (900, 4))
    points[:] = random_matrix((900, 4))
    out = np.empty((20, 2)), np.empty((20, 2), np.int64)
    with ta.config(memory_limit="100kB"), ta.profile() as profile:
        linalg.knn(points, points[:20] + 0.1, 2, out=out)
    assert profile.steps[0].batches > 1
    check_knn(points, points[:20] + 0.1, 2, out)


@pytest.mark.usefixtures("eager")
def test_knn_takes_frames_device_arrays_and_traces():
    points = np.random.default_rng(0).integers(0, 50, (203, 3))
    check_knn(
        points, points[:5], 2, linalg.knn(pd.DataFrame(points).astype({0: "Int64"}), points[:5].tolist(), 2)
    )
    on_device = linalg.knn(tnp.asarray(points), points[:5], 2)
    assert isinstance(on_device.indices, ta.Array)
    check_knn(points, points[:5], 2, on_device)
    check_knn(points, points[:5], 2, ta.jit(lambda x: linalg.knn(x, x[:5], 2))(points))
    assert linalg.knn(points, points[:0], 2).distances.shape == (0, 2)


def blobs(count=600, clusters=5, dimensions=3):
    truth = np.arange(count) % clusters
    return random_matrix((count, dimensions)) + 30 * random_matrix((clusters, dimensions), seed=1)[
        truth
    ], truth


def assert_same_partition(labels, truth):
    assert len({*zip(labels, truth, strict=True)}) == len({*labels}) == len({*truth})


@pytest.mark.exhaustive
def test_kmeans_follows_scikit_learn(backend, target):
    cluster = pytest.importorskip("sklearn.cluster")
    points = random_matrix((500, 3))
    expected = cluster.KMeans(6, init=points[:6], n_init=1, tol=0).fit(points)
    with ta.config(strict=backend != "numpy"):
        result = linalg.kmeans(points + 1e6, 6, init=points[:6] + 1e6, tol=0)
    np.testing.assert_array_equal(result.labels, expected.labels_)
    np.testing.assert_allclose(result.centers - 1e6, expected.cluster_centers_, atol=1e-8)
    assert result.inertia == pytest.approx(expected.inertia_)


@pytest.mark.parametrize(("size", "shift"), [(1, 1e4), (1e-30, 0), (1e35, 0)])
def test_kmeans_finds_each_points_centre_without_a_gather(size, shift):
    points = ((random_matrix((300, 5)) + shift) * size).astype(np.float32)
    found = {}
    for plan in ("cpu", "tpu-v5e"):
        with ta.config(backend="numpy", plan_for=plan):
            found[plan] = linalg.kmeans(points, 7, init=points[:7], max_iter=3, strategy="matmul")
    np.testing.assert_array_equal(found["tpu-v5e"].labels, found["cpu"].labels)
    np.testing.assert_allclose(
        found["tpu-v5e"].centers, found["cpu"].centers, rtol=0, atol=1e-6 * np.abs(points).max()
    )


def test_long_rows_with_a_remainder(backend):
    points = random_matrix((500, 37))
    check_knn(points, points[:9] + 0.1, 4, linalg.knn(points, points[:9] + 0.1, 4, strategy="matmul"))
    clusters = linalg.kmeans(points, 21, init=points[:21], max_iter=2, strategy="matmul")
    squares = cdist(points, clusters.centers, "sqeuclidean")
    np.testing.assert_array_equal(clusters.labels, squares.argmin(axis=1))
    np.testing.assert_allclose(clusters.inertia, squares.min(axis=1).sum(), rtol=1e-12)


@pytest.mark.parametrize("plan", ["cpu", "tpu-v5e"])
@pytest.mark.parametrize("layout", ["many equal points", "all sizes"])
def test_knn_of_rows_so_long_that_groups_shrink(layout, plan):
    both = LAYOUTS[layout](random_matrix((105, 700)))
    both = both if layout == "all sizes" and plan == "cpu" else np.clip(both, -1e30, 1e30).astype(np.float32)
    with ta.config(backend="numpy", plan_for=plan):
        check_knn(both[:103], both[101:], 3, linalg.knn(both[:103], both[101:], 3, strategy="matmul"))


def test_kmeans_of_overlapping_clusters_keeps_every_digit():
    """In many dimensions no point is near its centre, so the products alone decide."""
    points = (random_matrix((400, 40)) + 3).astype(np.float32)
    centers = points[:40].reshape(5, 8, -1).mean(axis=1)
    with ta.config(backend="numpy"):
        result = linalg.kmeans(points, 5, init=centers, max_iter=1)
        settled = linalg.kmeans(points, 5, init=centers, tol=0)
    labels = cdist(points, centers).argmin(axis=1)
    means = [points[labels == label].mean(axis=0, dtype=float) for label in range(5)]
    np.testing.assert_allclose(result.centers, means, rtol=2e-7, atol=5e-7)
    squares = cdist(points, result.centers, "sqeuclidean")
    assert result.inertia == pytest.approx(squares.min(axis=1).sum(), rel=1e-6)
    assert settled.iterations < 100


def test_kmeans_stops_when_only_the_sums_of_wide_clusters_round():
    points = LAYOUTS["all sizes"](random_matrix((203, 300)))
    with ta.config(backend="numpy"):
        result = linalg.kmeans(points, 7, init=points[:35].reshape(7, 5, -1).mean(axis=1), max_iter=20, tol=0)
    assert result.iterations < 10


def test_kmeans_sums_of_a_few_repeated_values_do_not_drift():
    points = np.random.default_rng(0).choice(np.float32([0.1, 0.8]), (8000, 32))
    points[::2, 0] += 1.8
    means = np.array([points[first::2].mean(axis=0, dtype=float) for first in (0, 1)])
    with ta.config(backend="numpy"):
        result = linalg.kmeans(points, 2, init=means + 0.01, max_iter=1)
    np.testing.assert_allclose(result.centers, means, rtol=0, atol=1e-6)


def test_kmeans_finds_separate_blobs(backend):
    points, truth = blobs()
    with ta.config(strict=backend != "numpy"):
        result = linalg.kmeans(points.astype(np.float32), 5)
    assert result.centers.dtype == np.float32
    assert_same_partition(result.labels, truth)


@pytest.mark.usefixtures("eager")
def test_kmeans_tells_apart_near_blobs_beside_far_ones():
    points, truth = blobs()
    assert_same_partition(linalg.kmeans(points + 1e12 * (truth % 2)[:, None], 5, n_init=2).labels, truth)


@pytest.mark.usefixtures("eager")
def test_kmeans_in_batches_gives_the_same():
    points = random_matrix((9000, 2))
    whole = linalg.kmeans(points, 3, max_iter=2)
    with ta.config(memory_limit="200kB"), ta.profile() as profile:
        batched = linalg.kmeans(points, 3, max_iter=2)
    assert profile.steps[1].batches > 10
    assert whole.iterations == batched.iterations == 2
    np.testing.assert_array_equal(batched.labels, whole.labels)
    np.testing.assert_array_equal(whole.labels, cdist(points, whole.centers).argmin(axis=1))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("cores", [1, 2, 3])
def test_kmeans_gives_each_core_one_padded_piece(monkeypatch, cores):
    monkeypatch.setattr("tpuapps.linalg.points.clustering.cores", lambda: cores)
    points = random_matrix((6500, 600)) + 1e6
    with ta.profile() as profile:
        result = linalg.kmeans(points, 3, init=points[:3], max_iter=1)
    assert profile.steps[0].batches == 2 * cores
    first_labels = cdist(points, points[:3]).argmin(axis=1)
    means = [points[first_labels == label].mean(axis=0) for label in range(3)]
    np.testing.assert_allclose(result.centers, means, rtol=1e-13)
    squares = cdist(points, result.centers, "sqeuclidean")
    np.testing.assert_array_equal(result.labels, squares.argmin(axis=1))
    assert result.inertia == pytest.approx(squares.min(axis=1).sum())


@pytest.mark.usefixtures("eager")
def test_kmeans_refills_empty_clusters_and_survives_equal_points():
    points, truth = blobs(clusters=3)
    assert_same_partition(linalg.kmeans(points, 3, init=[[0, 0, 0], [1e6, 0, 0], [2e6, 0, 0]]).labels, truth)
    result = linalg.kmeans(np.ones((5, 2)), 3)
    assert result.inertia == 0
    np.testing.assert_array_equal(result.centers, np.ones((3, 2)))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.knn(np.eye(3), np.eye(3), 4), ValueError, "k is 4, but must be between 1 and 3"),
        (lambda: linalg.knn(np.eye(3), np.eye(3), 1.5), TypeError, "integer"),
        (lambda: linalg.knn(np.eye(3), np.eye(2)), ValueError, "3 dimensions, but queries have 2"),
        (lambda: linalg.knn(np.eye(3), np.ones(3)), ValueError, r"reshape\(1, -1\)"),
        (lambda: linalg.knn([[0], [np.nan]], [[1]], strategy="matmul"), ValueError, "NaNs"),
        (lambda: linalg.knn([[0], [np.inf]], [[1]], strategy="matmul"), ValueError, "NaNs"),
        (lambda: linalg.knn([[0], [1]], [[np.inf]], strategy="host"), ValueError, "NaNs"),
        (lambda: linalg.kmeans([[0], [1], [np.nan]], 2), ValueError, "NaNs"),
        (lambda: linalg.kmeans(np.eye(3), 0), ValueError, "k is 0"),
        (lambda: linalg.kmeans(np.eye(3), 2, init=np.eye(3)), ValueError, r"shape \(2, 3\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("place", [np.asarray, tnp.asarray])
@pytest.mark.parametrize("fill", [np.float32(1e25), np.float32(-3e38), np.float64(1.7e308)])
def test_a_fill_value_hides_no_other_distance(fill, place):
    points = random_matrix((300, 2), fill.dtype)
    points[150:] += 100
    points[:3, 0] = fill
    queries = points[2:8] + np.float32(0.25)
    result = linalg.knn(place(points), queries, 4)
    assert result.distances.dtype == fill.dtype
    check_knn(points, queries, 4, result)

    expected = sum(147 * points[3:150].var(axis=0)) + sum(150 * points[150:].var(axis=0))
    # From the second start, the fill values first join an ordinary centre, and their sum overflows.
    for init in (points[[0, 3, 150]], points[[3, 4, 150]], "k-means++"):
        centers, labels, inertia, iterations = linalg.kmeans(place(points), 3, init=init, tol=0)
        assert iterations < 40
        assert centers.dtype == fill.dtype
        assert_same_partition(np.asarray(labels), np.repeat([0, 1, 2], [3, 147, 150]))
        assert inertia == pytest.approx(expected + 3 * points[:3, 1].var(), rel=1e-5)


@pytest.mark.usefixtures("eager")
def test_distances_beyond_the_range_of_the_dtype():
    points = np.full((20, 6), 1e308) * np.where(np.arange(20) < 2, 1, -1)[:, None]
    distances, indices = linalg.knn(points, points[:1], 4, strategy="matmul")
    assert distances.tolist() == [[0, 0, np.inf, np.inf]]
    assert len({*indices[0]} & {*range(20)}) == 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_kmeans_of_points_whose_squares_leave_float32(backend, size):
    points, truth = blobs()
    with ta.config(strict=backend != "numpy"):
        result = linalg.kmeans((points * size).astype(np.float32), 5)
    assert_same_partition(result.labels, truth)
    expected = sum(120 * points[truth == label].var(axis=0).sum() for label in range(5))
    assert result.inertia / size**2 == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("odd", [1e-300, 1e300])
def test_the_tree_takes_coordinates_of_any_size(odd):
    points = random_matrix((200, 3))
    points[5, 1] = odd
    check_knn(points, points[:7], 3, linalg.knn(points, points[:7], 3, strategy="host"))


@pytest.mark.usefixtures("eager")
def test_kmeans_goes_on_while_moves_in_the_last_bits_matter():
    near = np.round(np.random.default_rng(0).random((200, 3), np.float32) * 16) / 16
    far = near + np.float32(1e6)  # exact, since float32 has steps of 1/16 there
    expected, result = (linalg.kmeans(points, 3, init=points[:3], tol=0) for points in (near, far))
    assert result.iterations > 2
    assert result.inertia < 1.1 * expected.inertia
