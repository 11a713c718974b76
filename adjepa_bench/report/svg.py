"""Pixel coordinates for the pages' plots, which the templates draw as SVG.

Matplotlib's output changes between its versions, which would make committed pages stale.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from adjepa_bench.leaderboard.standings import Row
from adjepa_bench.report.charts import COLORS, CONTROL_COLOR

LABEL_RADIUS = 7
_DOT_RADIUS = 3
_LABEL_GRID_STEP = 2


@dataclass(frozen=True)
class Frame:
    """A plot's size in pixels, and the values at the edges of its axes."""

    width: int
    height: int
    x_limits: tuple[float, float]
    y_limits: tuple[float, float]
    bottom_margin: int = 38
    left = 44
    top = 8

    @property
    def right(self) -> int:
        return self.width - 14

    @property
    def bottom(self) -> int:
        return self.height - self.bottom_margin

    def get_x(self, value: float) -> float:
        return _to_pixel(value, self.x_limits, self.left, self.right)

    def get_y(self, value: float) -> float:
        return _to_pixel(value, self.y_limits, self.bottom, self.top)

    def format_points(self, points: Iterable[tuple[float, float]]) -> str:
        """Return the `points` attribute of a polyline or polygon."""
        return " ".join(f"{self.get_x(x):g},{self.get_y(y):g}" for x, y in points)

    def format_band(self, band: list[tuple[float, float, float]]) -> str:
        """Return the `points` attribute of the polygon around (x, low, high) triples."""
        lows, highs = [(x, low) for x, low, _ in band], [(x, high) for x, _, high in band]
        return self.format_points(lows + highs[::-1])

    def list_y_ticks(self) -> list[tuple[float, str]]:
        """Return up to six round values within the limits, each with its label."""
        low, high = self.y_limits
        unit = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(unit * n for n in (1, 2, 2.5, 5, 10) if (high - low) / (unit * n) <= 5)
        indices = range(math.ceil(low / step), math.floor(high / step) + 1)
        return [(index * step, f"{index * step:.3g}") for index in indices]


SCATTER_FRAME = Frame(400, 300, (-0.1, 1.1), (-0.1, 1.1))


@dataclass(frozen=True)
class Point:
    """A row of a scatter plot, in pixels. A line joins it to its label."""

    row: Row
    label: str
    color: str
    x: float
    y: float
    label_x: float
    label_y: float


def compute_points(rows: list[Row], x_score: str, y_score: str) -> list[Point]:
    """Return a point for each row with both scores, with labels that do not overlap.

    Labels and colors depend only on the index of the row.
    """
    frame = SCATTER_FRAME
    dots = {
        index: (frame.get_x(x), frame.get_y(y))
        for index, row in enumerate(rows)
        if (x := row.scores[x_score]) is not None and (y := row.scores[y_score]) is not None
    }
    # The centers that a label may still have, [2, N].
    free = np.mgrid[
        frame.left + LABEL_RADIUS : frame.right - LABEL_RADIUS : _LABEL_GRID_STEP,
        frame.top : frame.bottom - LABEL_RADIUS : _LABEL_GRID_STEP,
    ].reshape(2, -1)
    for dot in set(dots.values()):
        free = _exclude_circle(free, dot, _DOT_RADIUS)
    points = []
    for index, (x, y) in dots.items():
        distances = _compute_squared_distances(free, (x, y))
        center = tuple(free[:, distances.argmin()].tolist()) if distances.size else (x, y)
        free = _exclude_circle(free, center, LABEL_RADIUS)
        color = CONTROL_COLOR if rows[index].standing == "control" else COLORS[index % len(COLORS)]
        label = chr(ord("a") + index % 26) + "'" * (index // 26)
        points.append(Point(rows[index], label, color, x, y, *center))
    return points


def _exclude_circle(grid: np.ndarray, center: tuple[float, ...], radius: int) -> np.ndarray:
    """Return the columns of `grid` [2, N] at which a label would not touch the circle."""
    is_free = _compute_squared_distances(grid, center) > (LABEL_RADIUS + radius + 1) ** 2
    return grid.compress(is_free, axis=1)


def _compute_squared_distances(grid: np.ndarray, center: tuple[float, ...]) -> np.ndarray:
    """[2, N] pixels -> [N]. Counting in whole tenths gives the same result on every platform."""
    offsets = 10 * grid - np.rint(10 * np.array(center)).astype(int)[:, None]
    return np.square(offsets).sum(0) / 100


def _to_pixel(value: float, limits: tuple[float, float], start: int, end: int) -> float:
    """Map `value`, clipped to `limits`, onto the pixels from `start` to `end`."""
    fraction = (min(max(value, limits[0]), limits[1]) - limits[0]) / (limits[1] - limits[0])
    return round(start + fraction * (end - start), 1)
