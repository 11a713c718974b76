"""Tables of one number for each model and task, which the pages shade by value."""

from dataclasses import dataclass
from itertools import batched

from adjepa_bench.report.groups import TaskGroup, list_labels

_MAX_COLUMN_COUNT = 14  # Two suites with their means, on a page of 1400 pixels.


@dataclass(frozen=True)
class Cell:
    value: float
    is_provisional: bool = False


@dataclass(frozen=True)
class Column:
    heading: str
    cells: dict[str, Cell]  # by model
    anchor: str = ""  # the id of the column's own table
    is_suite: bool = False


@dataclass(frozen=True)
class HeatMap:
    columns: list[Column]
    is_control_by_model: dict[str, bool]  # in the order of the rows


def make_heat_maps(columns: list[Column], is_control_by_model: dict[str, bool]) -> list[HeatMap]:
    """Split the columns that have a value among maps that each fit the page. Controls are last."""
    columns = [column for column in columns if column.cells]
    models = sorted(is_control_by_model.items(), key=lambda item: item[1])
    return [
        HeatMap([*part], {m: control for m, control in models if any(m in c.cells for c in part)})
        for part in batched(columns, _MAX_COLUMN_COUNT, strict=False)
    ]


def make_score_maps(task_groups: list[TaskGroup], score: str) -> list[HeatMap]:
    """Return the mean of `score` for each model and task of a report."""
    has_one_budget = len({task.budget for task in task_groups}) == 1
    columns = [
        Column(
            task.task if has_one_budget else task.title,
            {k: Cell(e.mean) for k, g in task.groups.items() if (e := g.estimate_score(score))},
            anchor=f"task-{index}",
        )
        for index, task in enumerate(task_groups, start=1)
    ]
    return make_heat_maps(columns, list_labels(task_groups))
