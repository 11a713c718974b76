"""Draw one figure for each study."""

import io
from statistics import fmean

from matplotlib.figure import Figure

from adjepa_bench.report.formatting import format_score_heading
from adjepa_bench.studies.labels import format_measure, format_task
from adjepa_bench.studies.verdicts import ClaimResult, SweepPoint

_VALUE_COLOR, _RULE_COLOR, _FLOOR_COLOR = "#d55e00", "#cfe6f5", "#555555"


def draw_claims(results: list[ClaimResult]) -> bytes:
    """Return a PNG with a row for each claim: the range that its rule allows, and each seed."""
    figure = Figure(figsize=(9, 1 + 0.42 * len(results)), layout="constrained")
    axes = figure.add_subplot()
    values = [value for result in results for value in result.values]
    left, right = min([0, *values]) - 0.15, max([1, *values]) + 0.15
    for row, result in enumerate(results):
        low, high = max(result.claim.low, left), min(result.claim.high, right)
        axes.barh(row, high - low, 0.7, low, color=_RULE_COLOR, label="counts as reproduced")
        rows = [row] * len(result.values)
        axes.plot(result.values, rows, "o", color=_VALUE_COLOR, alpha=0.7, label="ours, each seed")
        if result.floor is not None:
            axes.plot(result.floor, row, "x", color=_FLOOR_COLOR, label="the action alone")
    labels = [f"{format_task(r.claim.measure.arm)}\n{format_measure(r.claim)}" for r in results]
    axes.set_yticks(range(len(results)), labels, fontsize=8)
    axes.set(xlim=(left, right), ylim=(len(results) - 0.5, -0.5))
    handles, names = axes.get_legend_handles_labels()
    handles_by_name = dict(zip(names, handles, strict=True))
    figure.legend(handles_by_name.values(), handles_by_name, loc="outside upper right", ncols=3)
    return _encode_png(figure)


def draw_sweep(points: list[SweepPoint]) -> bytes:
    """Return a PNG with a panel for each recorded score against the latent size."""
    scores = [s for s in points[0].values_by_score if any(p.values_by_score[s] for p in points)]
    sizes = sorted({point.latent_size for point in points})
    figure = Figure(figsize=(11, 3), layout="constrained")
    panels = figure.subplots(1, len(scores), sharey=True, squeeze=False)[0]
    for axes, score in zip(panels, scores, strict=True):
        for task in dict.fromkeys(format_task(point.arm) for point in points):
            line = [p for p in points if format_task(p.arm) == task and p.values_by_score[score]]
            means = [fmean(point.values_by_score[score]) for point in line]
            axes.plot([point.latent_size for point in line], means, "o-", label=task)
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, map(str, sizes))
        axes.set(title=format_score_heading(score), xlabel="latent size")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return _encode_png(figure)


def _encode_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=90)
    return image.getvalue()
