"""Plot each result beside the controls. This module does not import torch."""

import io
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import joblib

from adjepa_bench.results.schema import CURVE_FILE, Result
from adjepa_bench.results.score_specs import HEADLINE, is_lower_better
from adjepa_bench.runner.curves import parse_curve
from adjepa_bench.utils.files import write_atomic
from adjepa_bench.utils.text import escape_control_characters

PLOT_FILE = "scores.png"
_MODEL_COLOR, _ORACLE_COLOR = "#d95f02", "#1b9e77"
_MIN_BAR_HEIGHT = -0.25  # Scores have no lower bound, so bars are clipped here.
_MAX_LABEL_LENGTH = 40
_PLOTS_PER_PROCESS = 8  # Fewer do not repay the time that a process takes to start.


def save_score_plots(results: list[tuple[Result, Path]], controls: list[Result]) -> list[str]:
    """Write `PLOT_FILE` into each result's directory that lacks it.

    Args:
        results: Results with their directories.
        controls: The controls of any task and seed.

    Returns:
        A message for each plot that failed.
    """
    controls_by_data = defaultdict(list)
    for control in controls:
        controls_by_data[_get_data_key(control)].append(control)
    calls = [
        joblib.delayed(_try_saving_plot)(
            result, controls_by_data[_get_data_key(result)], directory.absolute()
        )
        for result, directory in results
        if not (directory / PLOT_FILE).exists()
    ]
    process_count = max(min(len(calls) // _PLOTS_PER_PROCESS, joblib.cpu_count()), 1)
    return list(filter(None, joblib.Parallel(process_count, idle_worker_timeout=1)(calls)))


def _get_data_key(result: Result) -> tuple[tuple[str, ...], int]:
    return result.task_key, result.seed


def _try_saving_plot(result: Result, controls: list[Result], directory: Path) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            write_atomic(directory / PLOT_FILE, _render_plot(result, controls, directory))
    except Exception as error:
        return f"cannot write {directory / PLOT_FILE}: {type(error).__name__}: {error}"
    return None


def _render_plot(result: Result, controls: list[Result], directory: Path) -> bytes:
    from matplotlib.figure import Figure  # Importing it takes longer than a finished sweep does.

    has_curve = (directory / CURVE_FILE).exists()
    figure = Figure(figsize=(8, 7 if has_curve else 4), layout="constrained")
    _draw_scores(figure.add_subplot(1 + has_curve, 1, 1), [result, *controls])
    if has_curve:
        _draw_curve(figure.add_subplot(2, 1, 2), directory / CURVE_FILE)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def _draw_scores(axes: Any, results: list[Result]) -> None:
    """Draw a group of bars for each score: the first result, then the controls in gray."""
    width, bars = 0.8 / len(results), {}
    for index, result in enumerate(results):
        gray = str(0.9 - 0.6 * index / len(results))
        color = _MODEL_COLOR if index == 0 else _ORACLE_COLOR if result.model == "oracle" else gray
        values = [result.scores.get(name) for name in HEADLINE]
        positions = [column + (index + 0.5) * width - 0.4 for column in range(len(HEADLINE))]
        heights = [max(value or 0, _MIN_BAR_HEIGHT) for value in values]
        bars[result.label] = axes.bar(positions, heights, width, color=color)
        labels = ["n/a" if value is None else f"{value:z.2f}" for value in values]
        axes.bar_label(bars[result.label], labels, fontsize=6, rotation=90, padding=2)
    tick_labels = [name + " ↓" * is_lower_better(name) for name in HEADLINE]
    axes.set_xticks(range(len(HEADLINE)), tick_labels, fontsize=8)
    tasks = " → ".join(filter(None, [results[0].task, results[0].eval_task]))
    title = f"{tasks}, {results[0].budget} budget, seed {results[0].seed}"
    axes.set_title(escape_control_characters(title), parse_math=False, fontsize=10)
    axes.margins(y=0.15)
    _add_legend(axes, bars)


def _draw_curve(axes: Any, path: Path) -> None:
    points = parse_curve(path.read_text("utf-8"))
    lines = {}
    for name in dict.fromkeys(name for point in points for name in point if name != "step"):
        pairs = [(point["step"], point[name]) for point in points if name in point]
        (lines[name],) = axes.plot(*zip(*pairs, strict=True))
    axes.set_xlabel("training step")
    axes.set_yscale("symlog", linthresh=1e-3)
    _add_legend(axes, lines)


def _add_legend(axes: Any, handles: dict[str, Any]) -> None:
    """Add a legend whose labels are literal text, even if they contain `$`."""
    labels = [escape_control_characters(label) for label in handles]
    labels = [s if len(s) <= _MAX_LABEL_LENGTH else s[:_MAX_LABEL_LENGTH] + "…" for s in labels]
    legend = axes.legend(
        handles.values(), labels, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5)
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
