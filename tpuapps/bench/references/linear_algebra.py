"""Decompositions by LAPACK, and the textbook forms of the iterative methods, all computed in float64."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import cluster, linalg
from scipy.spatial.distance import cdist

from tpuapps.bench.references.known import Known, noise, widened

_NO_TROUBLE = dict.fromkeys(("failed", "ill_conditioned", "unrefined"), False)


def _for_each(parts: Callable[..., dict[str, Any]], *variants: Callable[[Any], Any]) -> Known:
    """`parts` gives the named results for one matrix of a stack."""

    def answer(problem: Any) -> dict[str, np.ndarray]:
        items = [parts(*map(widened, matrices)) for matrices in zip(*problem.arrays, strict=True)]
        stacks = {name: np.array([item[name] for item in items]) for name in items[0]}
        dtype = problem.arrays[0].dtype
        return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in stacks.items()}

    return Known(answer, *variants)


def _in_float64(problem: Any) -> Any:
    return replace(problem, arrays=tuple(widened(stack) / 3 for stack in problem.arrays))


def _large(problem: Any) -> Any:
    """Large enough to be factored in blocks, with products between them."""
    root = noise("f8", 160, 160)
    return replace(problem, arrays=((root @ root.T / 160 + np.eye(160)).astype(np.float32)[None],))


def _invariants(a: np.ndarray) -> dict[str, Any]:
    traces = [np.trace(np.linalg.matrix_power(a, power)) for power in (1, 2, 3)]
    return {"primary": traces, "principal": np.poly(a)[1:] * [-1, 1, -1]}


def _kmeans(problem: Any) -> tuple[Any, ...]:
    """Lloyd's iteration, until it moves no centre. The operation gives the root of the inertia."""
    points, centers, iterations = widened(problem.points), widened(problem.centers), 0
    while iterations < problem.most_iterations:
        before, iterations = centers, iterations + 1
        centers, _ = cluster.vq.kmeans2(points, before, iter=1, minit="matrix")
        if np.array_equal(centers, before):
            break
    labels, distances = cluster.vq.vq(points, centers)
    return centers.astype(problem.centers.dtype), labels, linalg.norm(distances), iterations


def _seeds(problem: Any) -> np.ndarray:
    """Greedy k-means++."""
    squares, chosen = cdist(problem.sample, problem.sample, "sqeuclidean"), list[int]()
    for draws in problem.draws:
        nearest = squares[chosen].min(axis=0, initial=np.inf)
        totals = np.cumsum(nearest if chosen else np.ones(len(squares)))
        candidates = np.searchsorted(totals, draws * totals[-1], "right")
        chosen.append(min(candidates, key=lambda row: np.minimum(squares[row], nearest).sum()))
    return problem.sample[chosen]


def _neighbours(problem: Any) -> tuple[np.ndarray, np.ndarray]:
    distances = cdist(problem.queries, problem.points)
    return np.sort(distances)[:, : problem.k].astype(problem.dtype), np.argsort(distances)[:, : problem.k]


def _crowded(problem: Any) -> Any:
    """Two tight clusters, in which a rounded product cannot tell one neighbour from the next."""
    points = (np.sign(noise("f8", 520, 1)) + 0.01 * noise("f8", 520, 32)).astype(np.float32)
    return replace(problem, points=points[:512], queries=points[512:])


def _alternating(update: Callable[..., tuple[np.ndarray, np.ndarray]]) -> Known:
    """`update(tensor, others, core, factor)` gives a new core and factor for the first of three modes."""

    def answer(problem: Any) -> list[np.ndarray]:
        tensor, factors = widened(problem.tensor) * problem.scale, [*map(widened, problem.factors)]
        core = widened(problem.core_tensor)
        for mode in [0, 1, 2] * problem.sweeps_left:
            others = factors[:mode] + factors[mode + 1 :]
            core, factors[mode] = update(np.moveaxis(tensor, mode, 0), others, core, factors[mode])
        return [part.astype(problem.core_tensor.dtype) for part in (core, *factors)]

    return Known(answer)


def _least_squares(tensor: np.ndarray, others: Any, weights: np.ndarray, last: np.ndarray) -> tuple[Any, Any]:
    """Damped toward the last factor, by as much as the operation is in float32."""
    damping = np.sqrt(16 * len(weights) * np.finfo(np.float32).eps)
    design = np.vstack([linalg.khatri_rao(*others), damping * np.eye(len(weights))])
    factor = linalg.lstsq(design, np.hstack([tensor.reshape(len(tensor), -1), damping * last * weights]).T)[
        0
    ].T
    weights = linalg.norm(factor, axis=0)
    return weights, factor / weights


def _leading_basis(tensor: np.ndarray, others: Any, _: np.ndarray, last: np.ndarray) -> tuple[Any, Any]:
    """Each vector's largest entry is positive. The core has this mode last, as the last update needs."""
    rank = last.shape[1]
    projected = np.einsum("ijk,jb,kc->ibc", tensor, *others)
    basis = linalg.svd(projected.reshape(len(tensor), -1))[0][:, :rank]
    basis *= np.sign(basis[np.abs(basis).argmax(axis=0), range(rank)])
    return np.einsum("ibc,ia->bca", projected, basis), basis


REFERENCES = {
    "linalg.cholesky": _for_each(lambda a: {"factor": linalg.cholesky(a), "failed": False}, _large),
    "linalg.cp": _alternating(_least_squares),
    "linalg.eigh": _for_each(lambda a: {"values": linalg.eigvalsh(a)}, _in_float64),
    "linalg.inv": _for_each(lambda a: {"solution": linalg.inv(a), **_NO_TROUBLE}),
    "linalg.invariants": _for_each(_invariants, _in_float64),
    "linalg.kmeans": Known(_kmeans),
    "linalg.kmeans_seeds": Known(_seeds),
    "linalg.knn": Known(_neighbours, _crowded),
    "linalg.lu": _for_each(lambda a: dict(zip("plu", linalg.lu(a), strict=True)), _large),
    "linalg.principal_axes": _for_each(lambda a: {"values": linalg.eigvalsh(a)}, _in_float64),
    "linalg.qr": _for_each(
        lambda a: dict(zip("qrp", linalg.qr(a, mode="economic", pivoting=True), strict=True))
    ),
    "linalg.solve": _for_each(lambda a, b: {"solution": linalg.solve(a, b), **_NO_TROUBLE}),
    "linalg.svd": _for_each(lambda a: {"values": linalg.svdvals(a)}),
    "linalg.tucker": _alternating(_leading_basis),
}
