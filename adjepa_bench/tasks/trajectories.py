"""Summarize recorded arrays in a few numbers that can be compared within a tolerance."""

import numpy as np

from adjepa_bench.tasks.episodes import Arrays

Trajectory = dict[str, list[float]]

DEFAULT_TOLERANCE = 1e-4
IMAGE_TOLERANCE = 2e-2  # Resizing and rendering can differ by one intensity level.
_PROJECTION_COUNT = 6


def summarize_arrays(arrays: Arrays) -> Trajectory:
    """Return fixed random projections of each array.

    Random projections preserve relative distances, so two summaries differ by about the same
    fraction as their arrays do. Unlike a hash, they tolerate rounding differences.
    """
    summary = {}
    for name, values in arrays.items():
        matrix = np.reshape(values, (int(np.prod(np.shape(values)[:2])), -1))
        rng = np.random.RandomState(0)  # Its stream is the same in every NumPy release.
        row_weights, column_weights = (
            rng.uniform(-1, 1, (_PROJECTION_COUNT, size)) for size in matrix.shape
        )
        projections = np.einsum("pr,rc->pc", row_weights, matrix) * column_weights
        summary[name] = [float(f"{value:.7g}") for value in projections.sum(axis=1)]
    return summary


def find_changed_arrays(
    actual: Trajectory, expected: Trajectory, tolerances: dict[str, float]
) -> list[str]:
    """Return the names of the arrays of `expected` that `actual` lacks or does not match.

    Args:
        actual: A result of `summarize_arrays`.
        expected: The reference summary.
        tolerances: Relative tolerances by the last `/`-separated part of a name. The default is
            `DEFAULT_TOLERANCE`.
    """

    def is_equal(name: str) -> bool:
        tolerance = tolerances.get(name.rpartition("/")[2], DEFAULT_TOLERANCE)
        distance = np.linalg.norm(np.subtract(actual[name], expected[name]))
        return bool(distance <= tolerance * np.linalg.norm(expected[name]))

    return [name for name in expected if name not in actual or not is_equal(name)]
