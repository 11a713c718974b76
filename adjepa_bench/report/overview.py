"""The overview that precedes a budget's boards: heat maps, retention and curves."""

from dataclasses import dataclass
from statistics import fmean

from adjepa_bench.leaderboard.standings import BENCHMARK_SUITES, Board, Row
from adjepa_bench.protocol import LEADERBOARD_SEEDS
from adjepa_bench.report.charts import Chart, make_chart
from adjepa_bench.report.curves import MIN_REFERENCE_SCORE, find_sweeps
from adjepa_bench.report.groups import SeedGroup
from adjepa_bench.report.heat_maps import Cell, Column, HeatMap, make_heat_maps
from adjepa_bench.report.settings import get_registered_settings
from adjepa_bench.report.summary import Table, make_sweep_table
from adjepa_bench.results.statistics import compute_bootstrap_interval
from adjepa_bench.tasks.registry import SUITES, TASKS


@dataclass(frozen=True)
class Overview:
    scores: list[HeatMap]
    retention: list[HeatMap]
    curves: list[tuple[Chart, Table]]


def build_overview(boards: list[Board], anchor_prefix: str) -> Overview:
    """Summarize `overall` on the boards of one budget and protocol.

    Args:
        boards: From `build_boards`.
        anchor_prefix: Precedes a board's scope and score in its id on the page.
    """
    by_scope = {board.scope: board for board in boards if board.score == "overall"}
    is_control = {row.name: row.standing == "control" for b in by_scope.values() for row in b.rows}
    first_scopes = [scope for suite in BENCHMARK_SUITES for scope in (suite, *SUITES[suite])]
    scopes = [scope for scope in dict.fromkeys([*first_scopes, *by_scope]) if scope in by_scope]
    score_columns, retention_columns = [], []
    for board in map(by_scope.__getitem__, scopes):
        heading, anchor = board.scope.removesuffix("-v0"), f"{anchor_prefix}-{board.scope}-overall"
        cells = {
            row.name: Cell(row.value, not row.values_by_seed)
            for row in board.rows
            if row.task_count == len(board.tasks)  # A mean over fewer tasks is not comparable.
        }
        score_columns.append(Column(heading, cells, anchor, board.is_suite))
        if not board.is_suite and (clean := by_scope.get(find_clean_task(board.scope) or "")):
            retention_columns.append(Column(heading, _compute_retention(board, clean), anchor))
    groups = [_make_group(row) for b in by_scope.values() if not b.is_suite for row in b.rows]
    order = {name: index for index, name in enumerate(is_control)}
    curves = [
        (chart, make_sweep_table(sweep, "overall"))
        for sweep in find_sweeps(sorted(groups, key=lambda group: order[group.name]))
        if (chart := make_chart(sweep, "overall"))
    ]
    return Overview(
        make_heat_maps(score_columns, is_control),
        make_heat_maps(retention_columns, is_control),
        curves,
    )


def find_clean_task(task_id: str) -> str | None:
    """Return the built-in id of a task without its distractors, unless it has none."""

    def get_clean_settings(other_id: str) -> dict[str, object]:
        settings = get_registered_settings(other_id) | (TASKS[other_id].clean_kwargs or {})
        return {name: value for name, value in settings.items() if value is not None}

    task, settings = TASKS[task_id], get_clean_settings(task_id)
    for other in TASKS.values():
        if other.id != task_id and other.family == task.family and other.clean_kwargs:
            other_settings = get_registered_settings(other.id)
            is_clean = other_settings == get_clean_settings(other.id)
            if is_clean and all(settings.get(k) == v for k, v in other_settings.items()):
                return other.id
    return None


def _compute_retention(board: Board, clean_board: Board) -> dict[str, Cell]:
    """Return each model's `overall` divided by its `overall` when clean, on the same seeds."""

    def get_values(row: Row) -> dict[int, float]:
        return {r.seed: value for r in row.results if (value := r.scores["overall"]) is not None}

    clean_values = {row.name: get_values(row) for row in clean_board.rows}
    cells = {}
    for row in board.rows:
        values, clean = get_values(row), clean_values.get(row.name, {})
        seeds = values.keys() & clean.keys()
        if seeds and (reference := fmean(clean[seed] for seed in seeds)) > MIN_REFERENCE_SCORE:
            ratio = fmean(values[seed] for seed in seeds) / reference
            cells[row.name] = Cell(ratio, len(seeds) < len(LEADERBOARD_SEEDS))
    return cells


def _make_group(row: Row) -> SeedGroup:
    """Return a task board's row, with the same interval. Its name already has its settings."""
    results = [result.model_copy(update={"config_changes": {}}) for result in row.results]
    return SeedGroup(results, row.name, interval_function=lambda v: compute_bootstrap_interval([v]))
