"""Checking answers, and the papers' measures of error."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage

Metric = Callable[[np.ndarray, np.ndarray], float]


def parts(answer: Any) -> list[np.ndarray]:
    """An answer as a list of arrays."""
    if isinstance(answer, pd.DataFrame):
        answer = [column.to_numpy() for _, column in answer.items()]
    if isinstance(answer, tuple | list):
        return [array for part in answer for array in parts(part)]
    return [np.asarray(answer)]


def check(ours: Any, theirs: Any, tolerance: float) -> None:
    """Raise AssertionError unless floats agree to `tolerance` of their scale, and all else exactly."""
    actual, expected = parts(ours), parts(theirs)
    if [part.shape for part in actual] != [part.shape for part in expected]:
        raise AssertionError(
            f"shapes {[part.shape for part in actual]} are not {[part.shape for part in expected]}"
        )
    for got, wanted in zip(actual, expected, strict=True):
        if got.dtype.kind in "fc" and wanted.dtype.kind in "fc":
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, wanted)


def _relative(error: float, scale: float) -> float:
    return float(error / scale) if scale else float(error)


def _rmse_percent(result: np.ndarray, reference: np.ndarray) -> float:
    return 100 * _relative(np.sqrt(np.mean((result - reference) ** 2)), np.abs(reference).mean())


def _error_rate(result: np.ndarray, reference: np.ndarray) -> float:
    return 100 * _relative(np.abs(result - reference).mean(), np.abs(reference).mean())


def _largest(result: np.ndarray, reference: np.ndarray) -> float:
    return _relative(np.abs(result - reference).max(), np.abs(reference).max())


def _dissimilarity(result: np.ndarray, reference: np.ndarray) -> float:
    """1 − SSIM, over windows 7 wide."""
    span = np.ptp(reference) or 1.0
    x, y = (np.atleast_1d(values - reference.min()) / span for values in (result, reference))
    mean_x, mean_y, xx, yy, xy = (ndimage.uniform_filter(values, 7) for values in (x, y, x * x, y * y, x * y))
    brightness = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    structure = (2 * (xy - mean_x * mean_y) + 0.03**2) / (xx + yy - mean_x**2 - mean_y**2 + 0.03**2)
    return max(float(1 - np.mean(brightness * structure)), 0.0)


# The papers divide by the reference's mean. The mean magnitude is the same for their positive results,
# and stays meaningful for signed ones.
METRICS: dict[str, Metric] = {
    "RMSE %": _rmse_percent,
    "error rate %": _error_rate,
    "1 − SSIM": _dissimilarity,
    "relative error": _largest,
}


def measure(metric: str, ours: Any, theirs: Any) -> float:
    """The worst value of a metric over the numeric parts of an answer. Matching infinities count as exact."""
    worst = 0.0
    for got, wanted in zip(parts(ours), parts(theirs), strict=True):
        if wanted.dtype.kind in "biuf" and wanted.size:
            skipped = ~np.isfinite(wanted) & (got == wanted)
            result, reference = (np.where(skipped, 0, part).astype(np.float64) for part in (got, wanted))
            worst = float(np.maximum(worst, METRICS[metric](result, reference)))
    return worst
