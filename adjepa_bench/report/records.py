"""Results as flat rows, for CSV files and for pandas."""

import csv
import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adjepa_bench.errors import UsageError
from adjepa_bench.report.curves import Sweep, measure_robustness
from adjepa_bench.report.escaping import escape_spreadsheet
from adjepa_bench.report.groups import Estimate, SeedGroup, TaskGroup
from adjepa_bench.report.settings import list_changed_settings
from adjepa_bench.results.schema import Result, read_results
from adjepa_bench.results.score_specs import SCORE_SPECS
from adjepa_bench.results.verdicts import get_verdict
from adjepa_bench.utils.text import escape_control_characters
from distractor_envs.checks import import_extra

if TYPE_CHECKING:
    import pandas

Record = dict[str, Any]

# Every CSV file of `report` begins with these columns.
IDENTITY_COLUMNS = (
    *("model", "variant", "is_control", "task", "eval_task", "budget", "batches"),
    *("protocol_version", "task_version", "model_source", "precision"),
)


def to_dataframe(results: Result | Iterable[Result] | str | Path) -> pandas.DataFrame:
    """Return a table with one row for each result. Nothing is averaged.

    The columns are the cell's identity, its settings, `seed`, every score, the name of its verdict,
    and its sizes and times.
    A setting has a column, such as `task.n_distractors` or `model.latent_dim`, if any result
    changes it or if a task's id sets it. The other results have their default value there.

    Args:
        results: Results, as `run` returns them, or a path to read them from.

    Returns:
        The table. A score that does not apply is NaN.

    Raises:
        UsageError: `results` is not one of those, or a result file is invalid.
        gymnasium.error.DependencyNotInstalled: The `pandas` extra is not installed.
    """
    pandas_module = import_extra("pandas", "pandas")
    if isinstance(results, str | Path):
        results = read_results(results)
    is_collection = isinstance(results, Iterable) and not isinstance(results, Result)
    items: list[Any] = [*results] if is_collection else [results]
    if invalid := [item for item in items if not isinstance(item, Result)]:
        raise UsageError(f"results must be Results or a path, not {type(invalid[0]).__name__}")
    scores = list_stored_scores(items)
    records = make_cell_records(items, scores)
    columns = list(records[0]) if records else [*IDENTITY_COLUMNS, "seed"]
    return pandas_module.DataFrame(records, columns=columns).astype(dict.fromkeys(scores, float))


def list_stored_scores(results: list[Result]) -> list[str]:
    """Return the names of the scores that any of `results` lists, in the score table's order."""
    names = dict.fromkeys(name for result in results for name in result.scores)
    return list(dict.fromkeys([*(name for name in SCORE_SPECS if name in names), *names]))


def make_cell_records(results: list[Result], scores: list[str]) -> list[Record]:
    """Return a record for each result. All have the same keys."""
    settings = _list_setting_columns(results)
    return [
        _describe_cell(SeedGroup([result], result.model), settings)
        | {"seed": result.seed}
        | {score: result.scores.get(score) for score in scores}
        | {
            "verdict": get_verdict(result).name,
            "collapsed": result.training.collapsed,
            "parameters": result.parameters,
            "latent_size": result.latent_size,
            "train_seconds": result.seconds.train,
            "score_seconds": result.seconds.score,
            "weights_sha256": result.weights_sha256,
        }
        for result in results
    ]


def make_mean_records(
    task_groups: list[TaskGroup], sweeps: list[Sweep], scores: list[str], curve_scores: list[str]
) -> list[Record]:
    """Return a record for each model on each task, with means over seeds.

    The area and half point of each of `curve_scores` are repeated on all rows of their curve.
    """
    curve_records: dict[SeedGroup, Record] = {}
    for sweep in reversed(sweeps):  # A group's first sweep takes precedence.
        for curve in sweep.curves:
            record: Record = {}
            for score in curve_scores:
                if item := measure_robustness(sweep, curve, score):
                    record |= {
                        "curve": sweep.setting,
                        "curve_from": item.start,
                        "curve_to": item.end,
                    }
                    record |= _describe_estimate(f"{score}_area", item.area)
                    record[f"{score}_halves_at"] = item.half_point
            curve_records |= {group: record for _, group in curve.points if record}
    settings = _list_setting_columns([r for group in task_groups for r in group.results])
    records = []
    for task_group in task_groups:
        for label, group in task_group.groups.items():
            record = _describe_cell(group, settings) | {"label": label, "seeds": len(group.results)}
            for score in scores:
                record |= _describe_estimate(score, group.estimate_score(score))
            records.append(record | curve_records.get(group, {}))
    return records


def format_csv(records: list[Record]) -> str:
    """Return `records` as CSV, in which no text is a spreadsheet formula."""

    def format_cell(value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return escape_spreadsheet(escape_control_characters(text))

    columns = list(dict.fromkeys(name for record in records for name in record))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(format_cell, columns))
    writer.writerows([format_cell(record.get(name)) for name in columns] for record in records)
    return text.getvalue()


def _list_setting_columns(results: list[Result]) -> list[str]:
    columns = {name for result in results for name in list_changed_settings(result)}
    return sorted(
        columns - set(IDENTITY_COLUMNS), key=lambda name: (not name.startswith("task."), name)
    )


def _describe_cell(group: SeedGroup, setting_columns: list[str]) -> Record:
    result = group.first
    values = (
        *(result.model, result.variant, group.is_control, result.task, result.eval_task),
        *(result.budget, group.settings["batches"], result.protocol_version, result.task_version),
        *(result.model_source, result.training_precision),
    )
    settings = {name: group.settings.get(name) for name in setting_columns}
    return dict(zip(IDENTITY_COLUMNS, values, strict=True)) | settings


def _describe_estimate(name: str, estimate: Estimate | None) -> Record:
    low, high = (estimate and estimate.interval) or (None, None)
    return {name: estimate and estimate.mean, f"{name}_low": low, f"{name}_high": high}
