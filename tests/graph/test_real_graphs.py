"""OpenFlights' routes and the SIMD² graphs, as compiled programs, against SciPy and NetworkX."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.sparse import csgraph

from tests.graph.graphs import as_dense, assert_same_partition, assert_shortest_path_trees
from tpuapps import graph

networkx = pytest.importorskip("networkx")


@pytest.fixture(scope="module")
def routes(data):
    """One row for each airline's route, with its great-circle length."""
    folder, options = (
        data / "tables" / "openflights",
        {"header": None, "na_values": ["\\N"], "keep_default_na": False},
    )
    airports = pd.read_csv(folder / "airports.dat.gz", **options).dropna(subset=4).set_index(4)[[6, 7]]
    table = pd.read_csv(folder / "routes.dat.gz", usecols=[2, 4], **options).set_axis(
        ["source", "target"], axis=1
    )
    table = table[table.isin(airports.index).all(axis=1)]
    (north, east), (to_north, to_east) = (np.radians(airports.loc[table[end]].to_numpy()).T for end in table)
    cosine = np.sin(north) * np.sin(to_north) + np.cos(north) * np.cos(to_north) * np.cos(east - to_east)
    return table.assign(weight=6371 * np.arccos(np.minimum(cosine, 1)))


@pytest.fixture(scope="module")
def network(routes):
    return networkx.from_pandas_edgelist(routes, edge_attr="weight", create_using=networkx.MultiDiGraph)


def read_simd2(data, name, nodes):
    edges = np.loadtxt(data / "papers" / "simd2" / name, skiprows=1)
    weights = edges[:, 2] if edges.shape[1] > 2 else np.ones(len(edges))
    return scipy.sparse.csr_array((weights, tuple(edges[:, :2].T.astype(np.int32))), shape=(nodes, nodes))


def test_airline_routes(framework, routes, network):
    distances, previous = graph.shortest_path(routes, indices=["JFK", "GKA"], return_predecessors=True)
    for start in distances.index:
        expected = networkx.single_source_dijkstra_path_length(network, start)
        assert distances.loc[start][lambda km: km < np.inf].to_dict() == pytest.approx(expected)
    assert previous.loc["JFK", "LHR"] == "JFK"
    hops = graph.bfs(routes, "JFK")
    assert hops[hops >= 0].to_dict() == networkx.single_source_shortest_path_length(network, "JFK")


@pytest.mark.exhaustive
def test_airline_network(framework, routes, network):
    expected = networkx.pagerank(network, weight=None, tol=1e-14, max_iter=500)
    assert graph.pagerank(routes, unweighted=True).to_dict() == pytest.approx(expected, abs=1e-9)
    _, labels = graph.connected_components(routes, connection="strong")
    parts = {
        node: n for n, part in enumerate(networkx.strongly_connected_components(network)) for node in part
    }
    assert_same_partition(labels, labels.index.map(parts))
    lightest = networkx.minimum_spanning_tree(networkx.from_pandas_edgelist(routes, edge_attr="weight"))
    assert graph.minimum_spanning_tree(routes).weight.sum() == pytest.approx(lightest.size("weight"))


@pytest.mark.parametrize("name", ["parsed_rmat_1024.txt", "1024_LD.txt"])
def test_all_shortest_paths(framework, data, name):
    matrix = read_simd2(data, name, 1024)
    np.testing.assert_allclose(
        graph.shortest_path(matrix, strategy="matmul"), csgraph.shortest_path(matrix), rtol=1e-13
    )


def test_predecessors_of_a_dense_search(framework, data):
    matrix = read_simd2(data, "parsed_rmat_1024.txt", 1024)
    result = graph.shortest_path(matrix, indices=[0, 5], return_predecessors=True, strategy="matmul")
    assert_shortest_path_trees(as_dense(matrix), [0, 5], *result)


def test_longest_and_least_reliable_paths(framework, data):
    starts = np.arange(0, 4096, 300)
    matrix = read_simd2(data, "DAG_rmat_4096.txt", 4096)
    expected = -csgraph.johnson(-matrix, indices=starts)
    np.testing.assert_allclose(graph.closure(matrix, "max-plus", indices=starts), expected, atol=1e-11)
    matrix = read_simd2(data, "minrp_rmat_4096.txt.gz", 4096)
    logarithms = scipy.sparse.csr_array(
        (np.log(matrix.data), matrix.indices, matrix.indptr), shape=matrix.shape
    )
    expected = np.exp(csgraph.bellman_ford(logarithms, indices=0))
    np.testing.assert_allclose(graph.closure(matrix, "min-mul", indices=0), expected, rtol=1e-11)


def test_spanning_tree(framework, data):
    matrix = read_simd2(data, "mst_rmat_1024.txt.gz", 1024)
    assert (graph.minimum_spanning_tree(matrix) != csgraph.minimum_spanning_tree(matrix)).nnz == 0
