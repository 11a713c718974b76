"""Lay out a sweep as a chart, which Matplotlib or the pages' SVG template then draws."""

import math
import textwrap
from dataclasses import dataclass
from itertools import pairwise

from adjepa_bench.report.curves import Sweep
from adjepa_bench.report.formatting import format_score_heading
from adjepa_bench.report.groups import Estimate
from adjepa_bench.report.settings import format_name, format_value, make_key
from adjepa_bench.report.summary import format_seed_counts
from adjepa_bench.results.score_specs import get_score_spec

Point = tuple[float, float]

# Okabe and Ito's colors, which remain distinct under color blindness, and one violet.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fbf")
CONTROL_COLOR = "#808080"
X_LIMITS = (-0.03, 1.03)
_MARKERS = "os^DvP<X>"
_CONTROL_DASHES = ((5, 2), (1, 1.5), (5, 1.5, 1, 1.5), (2.5, 2.5), (9, 2), (3, 1, 1, 1, 1, 1))
_SEGMENT_RADIUS = 0.07
_MIN_CONTROL_SCORE = -1.0  # A control's R² can be thousands below 0.


@dataclass(frozen=True)
class Style:
    color: str
    marker: str  # a Matplotlib marker, or empty
    dashes: tuple[float, ...] = ()  # in line widths


@dataclass(frozen=True)
class Line:
    """One model's estimates, at positions from 0 to 1 along the x axis."""

    label: str
    is_control: bool
    positions: list[float]
    estimates: list[Estimate]
    is_connected: bool  # false for categories, and for a single point
    is_constant: bool = False  # It spans the axis.

    def list_points(self) -> list[Point]:
        return [(x, e.mean) for x, e in zip(self.positions, self.estimates, strict=True)]

    def list_markers(self) -> list[Point]:
        return [] if self.is_control or self.is_constant else self.list_points()

    def list_segments(self) -> list[list[Point]]:
        """Return the polylines. A control has no markers, so a separate point is a short line."""
        if self.is_connected:
            return [self.list_points()]
        points = self.list_points() if self.is_control else []
        return [[(x - _SEGMENT_RADIUS, y), (x + _SEGMENT_RADIUS, y)] for x, y in points]

    def list_bands(self) -> list[list[tuple[float, float, float]]]:
        """Return each run of connected points that have intervals, as (position, low, high)."""
        bands: list[list[tuple[float, float, float]]] = [[]]
        for position, estimate in zip(self.positions, self.estimates, strict=True):
            if estimate.interval:
                bands[-1].append((position, *estimate.interval))
            if not estimate.interval or not self.is_connected:
                bands.append([])
        return [band for band in bands if band]


@dataclass(frozen=True)
class Chart:
    title: str
    subtitle: str
    x_label: str
    y_label: str
    ticks: list[tuple[float, str]]  # the position and label of every value
    limits: tuple[float, float]  # of the y axis
    lines: list[Line]
    is_categorical: bool

    def choose_ticks(self, character_count: int) -> list[tuple[float, str]]:
        """Return the ticks whose labels fit on an axis that is `character_count` wide."""
        ticks, chosen = self.ticks, list[tuple[float, str]]()
        if self.is_categorical:
            width = max(character_count // len(ticks) - 2, 8)
            ticks = [(x, textwrap.fill(s, width, max_lines=3, placeholder="…")) for x, s in ticks]

        def get_radius(label: str) -> float:
            return (max(map(len, label.split("\n"))) + 1) / character_count / 2

        for x, label in [ticks[0], ticks[-1], *ticks[1:-1]]:
            if all(abs(x - p) >= get_radius(label) + get_radius(s) for p, s in chosen):
                chosen.append((x, label))
        return sorted(chosen)


def make_chart(sweep: Sweep, score: str) -> Chart | None:
    """Return the chart of `score` along `sweep`, or None if no model has that score."""
    positions, is_logarithmic = _compute_positions(sweep)
    position_by_key = dict(zip(map(make_key, sweep.values), positions, strict=True))
    lines = []
    models = [curve for curve in sweep.curves if not curve.is_control]
    # The models' points in one category stand side by side.
    spacing = 0 if sweep.is_numeric else min(0.6 / len(positions) / max(len(models), 1), 0.05)
    for index, curve in enumerate(sweep.curves):
        points = [(v, e) for v, group in curve.points if (e := group.estimate_score(score))]
        estimates = [estimate for _, estimate in points]
        if curve.is_constant and points:
            lines.append(Line(curve.label, curve.is_control, [0, 1], estimates * 2, True, True))
        elif points:
            offset = 0 if curve.is_control else (index - (len(models) - 1) / 2) * spacing
            xs = [position_by_key[make_key(value)] + offset for value, _ in points]
            is_connected = sweep.is_numeric and len(points) > 1
            lines.append(Line(curve.label, curve.is_control, xs, estimates, is_connected))
    if not lines:
        return None
    groups = [group for curve in sweep.curves for _, group in curve.points]
    seeds = format_seed_counts([group for group in groups if not group.is_control] or groups)
    return Chart(
        title=sweep.task,
        subtitle=f"{sweep.budget}, {'1 seed' if seeds == '1' else f'{seeds} seeds, 95% interval'}",
        x_label=format_name(sweep.setting) + " (log scale)" * is_logarithmic,
        y_label=format_score_heading(score),
        ticks=list(zip(positions, map(format_value, sweep.values), strict=True)),
        limits=compute_limits(score, [(e, x.is_control) for x in lines for e in x.estimates]),
        lines=lines,
        is_categorical=not sweep.is_numeric,
    )


def compute_limits(score: str, estimates: list[tuple[Estimate, bool]]) -> tuple[float, float]:
    """Return axis limits that include 0, a perfect score and each mean.

    Args:
        score: The score's name.
        estimates: Each with whether it is a control's, which may then lie below the limits.
    """
    spec = get_score_spec(score)
    means = [max(e.mean, _MIN_CONTROL_SCORE) if control else e.mean for e, control in estimates]
    low, high = min(0, *means), max(1 if spec and spec.range[1] == 1 else 0, *means)
    margin = 0.04 * (high - low or 1)
    return low - margin, high + margin


def assign_styles(charts: list[Chart]) -> dict[str, Style]:
    """Return a style for each label, so that a model looks the same in all of `charts`."""
    is_control = {line.label: line.is_control for chart in charts for line in chart.lines}
    models = [label for label in is_control if not is_control[label]]
    controls = [label for label in is_control if is_control[label]]
    marked = {line.label for chart in charts for line in chart.lines if line.list_markers()}
    return {
        label: Style(COLORS[i % len(COLORS)], _MARKERS[i % len(_MARKERS)] * (label in marked))
        for i, label in enumerate(models)
    } | {
        label: Style(CONTROL_COLOR, "", _CONTROL_DASHES[index % len(_CONTROL_DASHES)])
        for index, label in enumerate(controls)
    }


def _compute_positions(sweep: Sweep) -> tuple[list[float], bool]:
    """Return each value's position from 0 to 1, and whether the scale is logarithmic."""

    def normalize(values: list[float]) -> list[float]:
        return [(value - values[0]) / (values[-1] - values[0]) for value in values]

    def get_min_gap(positions: list[float]) -> float:
        return min(b - a for a, b in pairwise(positions))

    if not sweep.is_numeric:
        return [(index + 0.5) / len(sweep.values) for index in range(len(sweep.values))], False
    linear = normalize(sweep.values)
    # A distractor's axis stays linear, so that the area under its curve is the one reported.
    if sweep.is_distractor or sweep.values[0] <= 0:
        return linear, False
    logarithmic = normalize(list(map(math.log, sweep.values)))
    is_logarithmic = get_min_gap(logarithmic) > 1.4 * get_min_gap(linear)
    return logarithmic if is_logarithmic else linear, is_logarithmic
