"""Means and confidence intervals over seeds."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from statistics import fmean

import numpy as np

Interval = tuple[float, float]

CONFIDENCE_LEVEL = 0.95
_RESAMPLE_COUNT = 5000


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean, or None if any value is None: the mean of the rest is not comparable."""
    values = list(values)
    numbers = [value for value in values if value is not None]
    return fmean(numbers) if numbers and len(numbers) == len(values) else None


def compute_student_interval(values: Sequence[float]) -> Interval | None:
    """Return Student's 95% interval for the mean of `values`, or None for fewer than two.

    Paired differences use this and not a bootstrap: three share a sign with probability 1/4.
    """
    if (count := len(values)) < 2:
        return None
    mean = fmean(values)
    variance = math.fsum((value - mean) * (value - mean) for value in values) / (count - 1)
    half_width = _get_student_quantile(count - 1) * math.sqrt(variance / count)
    return mean - half_width, mean + half_width


@cache
def _get_student_quantile(degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit  # It is slow to import, and one seed does not need it.

    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2))


def compute_bootstrap_interval(values_by_task: Sequence[Sequence[float]]) -> Interval | None:
    """Return the 95% percentile bootstrap interval of the mean over tasks of the mean over seeds.

    Args:
        values_by_task: For each task, one value per seed. Seeds are resampled within each task.

    Returns:
        The lower and upper bound, or None if any task has fewer than two seeds.
    """
    if min(map(len, values_by_task)) < 2:
        return None
    # NumPy never changes this stream, so committed pages stay valid.
    rng = np.random.RandomState(0)
    task_means = [
        rng.choice(values, (_RESAMPLE_COUNT, len(values))).mean(axis=1) for values in values_by_task
    ]
    quantiles = [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2]
    low, high = np.quantile(np.mean(task_means, axis=0), quantiles)
    return float(low), float(high)
