"""The training curve: its file, and its points on their way from a worker to the sweep.

A point travels as the stage of a progress report, which every kind of worker already forwards.
"""

import csv
import io
import json
from collections.abc import Callable

from adjepa_bench.utils.progress import ProgressCallback

Point = dict[str, float]  # `step`, and the logged values by name
PointCallback = Callable[[int, Point], None]  # the point's index in the curve, and the point

POINT_STAGE_PREFIX = "curve point "


def format_curve(curve: list[Point]) -> str:
    """Return the text of the curve file, which is empty if there is no point."""
    if not curve:
        return ""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for point in curve for name in point)))
    writer.writeheader()
    writer.writerows(curve)
    return text.getvalue()


def parse_curve(text: str) -> list[Point]:
    """Return the points of a curve file."""
    rows = csv.DictReader(io.StringIO(text))
    return [{name: float(value) for name, value in row.items() if value} for row in rows]


def report_point(report: ProgressCallback, index: int, point: Point) -> None:
    """Send a point to the `receive_points` at the other end of `report`."""
    report(POINT_STAGE_PREFIX + json.dumps([index, point], default=float), 0, 1)


def receive_points(report: ProgressCallback, on_point: PointCallback) -> ProgressCallback:
    """Return a callback that passes points to `on_point`, and all other progress to `report`."""

    def receive(stage: str, done: int, total: int) -> None:
        if stage.startswith(POINT_STAGE_PREFIX):
            on_point(*json.loads(stage.removeprefix(POINT_STAGE_PREFIX)))
        else:
            report(stage, done, total)

    return receive
