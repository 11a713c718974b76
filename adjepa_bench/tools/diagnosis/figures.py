"""The parts of a page: sections, which hold charts, images and animations."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from matplotlib.ticker import MaxNLocator
from PIL import Image

from adjepa_bench.report.formatting import format_score

# The plot area, in the units of a chart's 240 x 200 SVG.
LEFT, RIGHT, TOP, BOTTOM = 54, 230, 8, 164
_MARGIN = 0.04  # of an axis's range
_MAX_FRAME_SIZE = 256  # pixels


@dataclass(frozen=True)
class Series:
    """Points [N], drawn in the CSS class `color`. The legend omits a series without a label."""

    x: Any
    y: Any
    kind: Literal["points", "line", "dashed"] = "line"
    color: str = "predicted"
    label: str = ""


@dataclass(frozen=True)
class Chart:
    """Series in SVG coordinates. Build it with `make_chart`."""

    title: str
    note: str
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    paths: list[tuple[Series, str]]
    step_width: float  # of one unit of x, by which an animation moves the cursor


@dataclass(frozen=True)
class Panel:
    """A PNG of `frame_count` frames, stacked vertically."""

    caption: str
    uri: str
    width: int
    height: int  # of one frame
    frame_count: int


@dataclass(frozen=True)
class Figure:
    """Panels above charts. With several frames it is an animation, whose charts have x = step."""

    title: str = ""
    panels: list[Panel] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    frame_count: int = 1

    @property
    def legend(self) -> list[Series]:
        series = (series for chart in self.charts for series, _ in chart.paths if series.label)
        return list({each.label: each for each in series}.values())


@dataclass(frozen=True)
class Section:
    """Figures and the text that says how to read them."""

    description: str
    figures: list[Figure]


def make_chart(
    title: str,
    series: Sequence[Series],
    x_label: str,
    y_label: str,
    note: str = "",
    y_values: Sequence[float] = (),
) -> Chart:
    """Return a chart whose axes span every point of `series`, and `y_values`."""
    x_values = np.concatenate([np.ravel(each.x) for each in series])
    is_integer = x_values.dtype.kind == "i"
    x_axis = _Axis(x_values, LEFT, RIGHT, is_integer)
    y_axis = _Axis(np.concatenate([y_values, *(np.ravel(each.y) for each in series)]), BOTTOM, TOP)
    paths = []
    for each in series:
        pairs = zip(x_axis.project(each.x), y_axis.project(each.y), strict=True)
        points = [f"{x:.1f} {y:.1f}" for x, y in pairs]
        # A segment of no length is drawn as its round cap.
        is_scatter = each.kind == "points"
        path = "h0M".join(dict.fromkeys(points)) if is_scatter else "L".join(points)
        paths.append((each, f"M{path}h0"))
    ticks = x_axis.list_ticks(), y_axis.list_ticks()
    return Chart(title, note, x_label, y_label, *ticks, paths, x_axis.scale)


def make_identity_chart(
    title: str, series: Sequence[Series], x_label: str, y_label: str, note: str = ""
) -> Chart:
    """Return a chart with equal axes and the line y = x."""
    values = np.concatenate([np.ravel(axis) for each in series for axis in (each.x, each.y)])
    limits = [float(values.min()), float(values.max())]
    diagonal = Series(limits, limits, "dashed", "reference")
    return make_chart(title, [diagonal, *series], x_label, y_label, note)


class _Axis:
    """A linear map from the range of `values` to the coordinates from `start` to `end`."""

    def __init__(self, values: np.ndarray, start: int, end: int, is_integer: bool = False):
        low, high = float(values.min()), float(values.max())
        margin = 0 if is_integer else _MARGIN * (high - low)
        if high - low <= 1e-6 * max(abs(low), abs(high)):
            margin = max(abs(low) / 10, 1)
        self._low, self._high = low - margin, high + margin
        self._start, self._is_integer = start, is_integer
        self.scale = (end - start) / (self._high - self._low)

    def project(self, values: Any) -> np.ndarray:
        return self._start + self.scale * (np.asarray(values, float) - self._low)

    def list_ticks(self) -> list[tuple[float, str]]:
        steps = [1, 2, 4, 5, 10] if self._is_integer else [1, 2, 5, 10]
        locator = MaxNLocator(6, steps=steps, integer=self._is_integer)
        return [
            (round(float(self.project(value)), 1), f"{value:z.5g}")
            for value in locator.tick_values(self._low, self._high)
            if self._low <= value <= self._high
        ]


def make_panel(caption: str, frames: Sequence[np.ndarray]) -> Panel:
    """Encode uint8 `frames`, each [H, W] or [H, W, C]. Of stacked channels it shows the first."""
    images = []
    for frame in map(np.atleast_3d, frames):
        image = Image.fromarray(frame[..., :3] if frame.shape[2] % 3 == 0 else frame[..., 0])
        image.thumbnail((_MAX_FRAME_SIZE, _MAX_FRAME_SIZE))
        images.append(np.asarray(image))
    file = io.BytesIO()
    Image.fromarray(np.concatenate(images)).save(file, "PNG")
    uri = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    height, width = images[0].shape[:2]
    return Panel(caption, uri, width, height, len(images))


def format_score_or_missing(value: object) -> str:
    """Return a float as the tables print it, and anything else as n/a."""
    return format_score(value) if isinstance(value, float) else "n/a"
