"""Select where a task's training and validation episodes come from."""

import os
from dataclasses import replace
from pathlib import Path

from adjepa_bench.data.formats import resolve_dataset_path
from adjepa_bench.data.offline import scan_dataset
from adjepa_bench.errors import UsageError
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.inspection import check_policy, inspect_environment
from adjepa_bench.tasks.policies import POLICIES
from adjepa_bench.utils.imports import split_reference


def select_training_data(
    task: Task, policy: str | None = None, dataset: str | Path | None = None
) -> Task:
    """Return `task` with another source of training and validation episodes.

    The choice enters the result's `task_options` and data fingerprint. The decoder, test and goal
    episodes always come from the uniform policy.

    Args:
        task: The task, with all of its environment's arguments already set.
        policy: A built-in policy's name, `module:Class` or `file.py:Class`.
        dataset: A `.npz` file, or a Minari dataset's directory or id. It replaces the training
            episodes only; the validation episodes still come from the simulator.

    Returns:
        `task` itself if `policy` and `dataset` are both None.

    Raises:
        UsageError: Both are given, or the one that is given is invalid for `task`.
    """
    if policy is not None and dataset is not None:
        raise UsageError("policy and dataset both select the training data. Give only one")
    if dataset is not None:
        return _select_dataset(task, dataset)
    if policy is None:
        return task
    if not isinstance(policy, str):
        raise UsageError(f"policy must be a name, module:Class or file.py:Class, not {policy!r}")
    module_path, name = split_reference(policy)
    policy = f"{module_path}:{name}" if module_path else policy
    task = _replace_policy(task, policy)
    check_policy(task)
    return task


def _replace_policy(task: Task, policy: str) -> Task:
    return replace(task, policy=None if policy == task.standard_policy else policy, dataset=None)


def _select_dataset(task: Task, name: str | Path) -> Task:
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"dataset must be a path or a Minari id, not {type(name).__name__}")
    path, task = resolve_dataset_path(name), _replace_policy(task, task.standard_policy)
    dataset, about = scan_dataset(path, inspect_environment(task))
    # Validation selects the checkpoint, so an export is validated under its own policy.
    if about.get("task") == task.id and about.get("policy") in tuple(POLICIES):
        task = _replace_policy(task, about["policy"])
    return replace(task, dataset=dataset)
