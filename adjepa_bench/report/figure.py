"""Draw a report's figure: curves along a setting, or else bars for each task."""

import io
import math
import textwrap
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from adjepa_bench.errors import UsageError
from adjepa_bench.report.charts import (
    COLORS,
    CONTROL_COLOR,
    X_LIMITS,
    Chart,
    Line,
    Style,
    assign_styles,
    compute_limits,
)
from adjepa_bench.report.formatting import format_score_heading
from adjepa_bench.report.groups import TaskGroup, list_labels

MAX_PANEL_COUNT = 24
MAX_MODEL_COUNT = 60
_COLUMN_COUNT = 4
_PANEL_INCHES = (3.0, 2.0)
_TITLE_WIDTH, _LABEL_WIDTH, _AXIS_WIDTH = 46, 40, 42  # in characters
_LINE_INCHES = 0.15  # of a line of text
_MAX_PIXEL_COUNT = 5e6  # A larger figure has fewer than 300 dots per inch.
_RC_PARAMETERS: Any = {
    "text.parse_math": False,  # A name may contain `$`.
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titley": 1.0,  # Finding a title's position automatically measures every tick.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.frameon": False,
    "legend.handlelength": 2.6,
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "svg.hashsalt": "adjepa-bench",
}


def draw_charts(charts: list[Chart], file_format: str, creator: str) -> bytes:
    """Return an image with a panel for each chart, and one legend.

    Args:
        charts: At least one.
        file_format: png, pdf or svg.
        creator: For the file's metadata.

    Raises:
        UsageError: There are too many panels or models.
    """
    styles = assign_styles(charts)
    _check_size(len(charts), len(styles))
    titles = [f"{_wrap(chart.title, _TITLE_WIDTH)}\n{chart.subtitle}" for chart in charts]
    with mpl.rc_context(mpl.rcParamsDefault), mpl.rc_context(_RC_PARAMETERS):
        figure, panels = _make_panels(titles, _PANEL_INCHES, (0.7, 0.75))
        for axes, chart in zip(panels, charts, strict=True):
            # Many overlapping bands would hide the lines.
            with_bands = sum(not line.is_control for line in chart.lines) <= len(COLORS)
            for line in chart.lines:
                _draw_line(axes, line, styles[line.label], with_bands)
            axes.set_xticks(*zip(*chart.choose_ticks(_AXIS_WIDTH), strict=True))
            axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
            axes.set(xlim=X_LIMITS, ylim=chart.limits)
            axes.grid(axis="y")
        handles = [Line2D([], [], **_get_line_properties(style)) for style in styles.values()]
        figure.legend(
            handles,
            [_wrap(label, _LABEL_WIDTH) for label in styles],
            loc="upper left",
            bbox_to_anchor=(1.02, 1),
            bbox_transform=panels[: _count_columns(len(panels))][-1].transAxes,
            ncols=math.ceil(len(styles) / 20),
        )
        return _encode_figure(figure, file_format, creator)


def draw_bars(
    task_groups: list[TaskGroup], scores: list[str], file_format: str, creator: str
) -> bytes:
    """Return an image with a panel for each task and score, and a bar for each model.

    The other arguments and the errors are those of `draw_charts`.
    """
    contents = [
        (task, score, {label: group.estimate_score(score) for label, group in task.groups.items()})
        for score in scores
        for task in task_groups
    ]
    contents = [content for content in contents if any(content[2].values())]
    labels = list(is_control := list_labels(task_groups))
    if not contents:
        raise UsageError(f"no model has {', '.join(scores)} on all of its seeds")
    _check_size(len(contents), len(labels))
    tick_labels = [_wrap(label, _LABEL_WIDTH) for label in labels]
    row_inches = 0.03 + _LINE_INCHES * max(text.count("\n") + 1 for text in tick_labels)
    titles = [f"{_wrap(task.task, 34)}\n{task.budget}" for task, *_ in contents]
    with mpl.rc_context(mpl.rcParamsDefault), mpl.rc_context(_RC_PARAMETERS):
        figure, panels = _make_panels(titles, (2.2, row_inches * len(labels)), (0.3, 0.6))
        for index, (axes, (_, score, estimates)) in enumerate(zip(panels, contents, strict=True)):
            bars = [
                (row, estimate, is_control[label])
                for row, label in enumerate(labels)
                if (estimate := estimates.get(label))
            ]
            rows, means = [row for row, *_ in bars], [estimate.mean for _, estimate, _ in bars]
            colors = [CONTROL_COLOR if control else COLORS[0] for *_, control in bars]
            axes.hlines(rows, 0, means, colors, linewidth=8, alpha=0.45)
            axes.scatter(means, rows, 64, colors, marker="|")  # A score of 0 has no bar.
            if intervals := [(row, *e.interval) for row, e, _ in bars if e.interval]:
                axes.hlines(*zip(*intervals, strict=True), "black", linewidth=0.9)
            is_first_column = index % _count_columns(len(panels)) == 0
            axes.set_yticks(*((range(len(labels)), tick_labels) if is_first_column else ([],)))
            limits = compute_limits(score, [(estimate, control) for _, estimate, control in bars])
            axes.set(xlabel=format_score_heading(score), xlim=limits)
            axes.set(ylim=(len(labels) - 0.5, -0.5))
            axes.grid(axis="x")
        return _encode_figure(figure, file_format, creator)


def _check_size(panel_count: int, model_count: int) -> None:
    if panel_count > MAX_PANEL_COUNT or model_count > MAX_MODEL_COUNT:
        raise UsageError(
            f"a figure holds at most {MAX_PANEL_COUNT} panels and {MAX_MODEL_COUNT} models, not "
            f"{panel_count} and {model_count}. Name fewer directories or scores, or another "
            "--setting, or use --format html"
        )


def _wrap(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=4, placeholder="…")


def _count_columns(panel_count: int) -> int:
    return math.ceil(panel_count / math.ceil(panel_count / _COLUMN_COUNT))


def _make_panels(
    titles: list[str], panel_inches: tuple[float, float], gap_inches: tuple[float, float]
) -> tuple[Figure, list[Any]]:
    """Lay out panels of a fixed size. Matplotlib's layout engines take several times as long."""
    column_count = _count_columns(len(titles))
    row_count = math.ceil(len(titles) / column_count)
    title_inches = _LINE_INCHES * max(title.count("\n") + 1 for title in titles)
    (width, height), (x_gap, y_gap) = panel_inches, (gap_inches[0], gap_inches[1] + title_inches)
    size = (column_count * (width + x_gap) - x_gap, row_count * (height + y_gap) - y_gap)
    figure = Figure(size)
    grid = figure.add_gridspec(
        row_count,
        column_count,
        left=0,
        right=1,
        bottom=0,
        top=1,
        wspace=x_gap / width,
        hspace=y_gap / height,
    )
    return figure, [figure.add_subplot(grid[i], title=title) for i, title in enumerate(titles)]


def _get_line_properties(style: Style) -> dict[str, Any]:
    return {
        "color": style.color,
        "marker": style.marker,
        "markersize": 4,
        "linestyle": (0, style.dashes) if style.dashes else "-",
        "linewidth": 1.0 if style.dashes else 1.4,
        "zorder": 2 if style.dashes else 3,
    }


def _draw_line(axes: Any, line: Line, style: Style, with_bands: bool) -> None:
    properties = _get_line_properties(style)
    for segment in line.list_segments():
        axes.plot(*zip(*segment, strict=True), **properties | {"marker": ""})
    if markers := line.list_markers():
        axes.plot(*zip(*markers, strict=True), **properties | {"linestyle": ""})
    for band in line.list_bands():
        if with_bands and len(band) > 1:
            axes.fill_between(*zip(*band, strict=True), color=style.color, alpha=0.15, linewidth=0)
        else:
            xs = [value for x, _, _ in band for value in (x, x, math.nan)]
            ys = [value for _, low, high in band for value in (low, high, math.nan)]
            axes.plot(xs, ys, color=style.color, linewidth=0.8)


def _encode_figure(figure: Figure, file_format: str, creator: str) -> bytes:
    metadata: dict[str, dict[str, str | None]] = {
        "png": {"Software": creator},
        "pdf": {"Creator": creator, "CreationDate": None},
        "svg": {"Creator": creator, "Date": None},
    }
    dpi = max(min(300, math.sqrt(_MAX_PIXEL_COUNT / math.prod(figure.get_size_inches()))), 100)
    figure.set_dpi(dpi)  # Text is then measured once, for the bounding box and for the image.
    image = io.BytesIO()
    bounding_box = figure.get_tightbbox().padded(0.08)
    figure.savefig(
        image, format=file_format, dpi=dpi, bbox_inches=bounding_box, metadata=metadata[file_format]
    )
    return image.getvalue()
