"""Plan the cells that score another cell's weights on a task that it was not trained on."""

from dataclasses import replace
from functools import cache
from typing import Any

from adjepa_bench.errors import UsageError
from adjepa_bench.models.config import redact_paths
from adjepa_bench.runner.plan import PlannedCell
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.inspection import EnvMetadata, inspect_environment, pin_task

_SHARED_PROPERTIES = {
    "observation_space": "observation space",
    "action_space": "action space",
    "factor_names": "controllable factors",
    "periods": "factor periods",
}


def add_eval_cells(cells: list[PlannedCell], eval_tasks: list[Task]) -> list[list[PlannedCell]]:
    """Return each of `cells`, followed by a cell for each of `eval_tasks` other than its own task.

    Raises:
        UsageError: An evaluation task differs from a training task in its spaces or factors.
    """
    eval_tasks = list(map(pin_task, eval_tasks))
    tasks = {id(task): task for task in [*(planned.cell.task for planned in cells), *eval_tasks]}
    inspect_once = cache(lambda task_key: inspect_environment(tasks[task_key]))
    identities: dict[tuple[int, int], dict[str, Any]] = {}  # by evaluation task and seed
    groups = []
    for planned in cells:
        cell, group = planned.cell, [planned]
        for task in eval_tasks:
            training, evaluation = inspect_once(id(cell.task)), inspect_once(id(task))
            _check_compatible(cell.task, training, task, evaluation)
            is_own_task = task.id == cell.task.id and _has_same_settings(training, evaluation)
            is_default_oracle = cell.model.name == "oracle" and not planned.requested
            if is_own_task or (is_default_oracle and not evaluation.has_counterfactuals):
                continue
            eval_cell = replace(cell, eval_task=task)
            if (key := (id(task), cell.seed)) not in identities:
                identities[key] = {
                    "eval_task": task.id,
                    "eval_task_version": task.version,
                    "eval_task_options": redact_paths(evaluation.options),
                    "eval_data_fingerprint": eval_cell.make_eval_dataset(evaluation).fingerprint,
                }
            identity = cell.identity | identities[key]
            group.append(replace(planned, cell=replace(eval_cell, identity=identity)))
        groups.append(group)
    return groups


def _has_same_settings(training: EnvMetadata, evaluation: EnvMetadata) -> bool:
    """Return whether both have the same evaluation episodes, which no policy or dataset affects."""
    return training.options == evaluation.options | training.training_options


def _check_compatible(
    task: Task, training: EnvMetadata, eval_task: Task, evaluation: EnvMetadata
) -> None:
    for name, description in _SHARED_PROPERTIES.items():
        if (actual := getattr(evaluation, name)) != (expected := getattr(training, name)):
            raise UsageError(
                f"eval_task {eval_task.id} must have the {description} of {task.id}: "
                f"{expected}, not {actual}"
            )
