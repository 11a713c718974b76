"""The tables of a report, in a form that renders as text, LaTeX or HTML."""

from dataclasses import dataclass, field

from adjepa_bench.report.curves import Curve, Robustness, Sweep, measure_robustness
from adjepa_bench.report.formatting import format_score, format_score_heading, format_text_table
from adjepa_bench.report.groups import Estimate, SeedGroup, TaskGroup
from adjepa_bench.report.settings import format_name, format_value, make_key

_MAX_VALUE_COLUMNS = 8


@dataclass(frozen=True)
class TableRow:
    label: str
    is_control: bool
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """A table with a row for each model. Its text has no control character, but is not escaped."""

    title: str
    headings: list[str]  # of the cells
    rows: list[TableRow]
    notes: list[str] = field(default_factory=list)

    @property
    def has_intervals(self) -> bool:
        return any("±" in cell for row in self.rows for cell in row.cells)

    def format_text(self) -> str:
        rows = [["model", *self.headings], *([row.label, *row.cells] for row in self.rows)]
        return "\n".join([self.title, format_text_table(rows), *self.notes])


def format_estimate(estimate: Estimate | None) -> str:
    """Return the mean, followed by half the width of its interval if it has one."""
    if estimate is None or estimate.interval is None:
        return format_score(estimate.mean if estimate else None)
    half_width = (estimate.interval[1] - estimate.interval[0]) / 2
    return f"{format_score(estimate.mean)} ± {format_score(half_width)}"


def format_seed_counts(groups: list[SeedGroup]) -> str:
    """Return the number of seeds of each of `groups`, or the range of those numbers."""
    counts = [len(group.results) for group in groups]
    return " to ".join(map(str, sorted({min(counts), max(counts)})))


def list_notes(task_group: TaskGroup) -> list[str]:
    """Return the warnings that belong below a task's table."""
    notes = [
        f"{label} collapsed: its separation is below the task's threshold."
        for label, group in task_group.groups.items()
        if any(result.training.collapsed for result in group.results)
    ]
    if any(r.scoring and r.scoring.effect_horizons == [1] for r in task_group.results):
        notes.append("effect is effect_1 only: the environment has no multi-step counterfactuals.")
    return notes


def make_task_table(task_group: TaskGroup, scores: list[str]) -> Table:
    """Return the means of those of `scores` that apply to the task."""
    groups = task_group.groups
    estimates = {score: [g.estimate_score(score) for g in groups.values()] for score in scores}
    estimates = {score: column for score, column in estimates.items() if any(column)}
    rows = [
        TableRow(
            label,
            group.is_control,
            [str(len(group.results)), *(format_estimate(c[index]) for c in estimates.values())],
        )
        for index, (label, group) in enumerate(groups.items())
    ]
    headings = ["seeds", *map(format_score_heading, estimates)]
    rows.sort(key=lambda row: row.is_control)
    return Table(task_group.title, headings, rows, list_notes(task_group))


def make_sweep_table(sweep: Sweep, score: str) -> Table:
    """Return `score` at each value of the setting, and for a distractor its area and half point."""
    name, values, notes = format_name(sweep.setting), sweep.values, []
    if (count := len(values)) > _MAX_VALUE_COLUMNS:
        last = _MAX_VALUE_COLUMNS - 1
        values = [values[index * (count - 1) // last] for index in range(_MAX_VALUE_COLUMNS)]
        notes.append(f"{len(values)} of the {count} values are shown.")
    robustness = [measure_robustness(sweep, curve, score) for curve in sweep.curves]
    headings = ["seeds", *map(format_value, values)]
    rows = [_make_curve_row(curve, values, score) for curve in sweep.curves]
    if any(robustness):
        ranges = {(item.start, item.end) for item in robustness if item}
        has_one_range = ranges == {(sweep.values[0], sweep.values[-1])}
        headings += ["area", "halves at"] + ["range"] * (not has_one_range)
        for row, item in zip(rows, robustness, strict=True):
            row.cells.extend(_format_robustness(item)[: 3 - has_one_range])
    title = f"{format_score_heading(score)} against {name}: {sweep.task}, {sweep.budget}"
    return Table(title, headings, rows, notes)


def _make_curve_row(curve: Curve, values: list[object], score: str) -> TableRow:
    groups = [group for _, group in curve.points]
    by_key = {make_key(value): group for value, group in curve.points}
    columns = [groups[0] if curve.is_constant else by_key.get(make_key(value)) for value in values]
    cells = [format_estimate(group.estimate_score(score) if group else None) for group in columns]
    return TableRow(curve.label, curve.is_control, [format_seed_counts(groups), *cells])


def _format_robustness(robustness: Robustness | None) -> list[str]:
    if robustness is None:
        return ["-"] * 3
    start, end = format_value(robustness.start), format_value(robustness.end)
    if robustness.half_point is not None:
        half_point = format_value(float(f"{robustness.half_point:.2g}"))
    else:
        half_point = f"> {end}" if robustness.stays_above_half else "-"
    return [format_estimate(robustness.area), half_point, f"{start} to {end}"]
