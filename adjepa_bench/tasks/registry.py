"""Discover the built-in tasks, and find a task by its id, `module:Id` or `file.py:Id`."""

import importlib
import pkgutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from adjepa_bench.errors import UsageError, make_unknown_name_error
from adjepa_bench.tasks import families
from adjepa_bench.tasks.base import Task, is_image, load_registration
from adjepa_bench.tasks.families import dmc, synthetic
from adjepa_bench.utils.imports import split_reference


def _discover_families() -> list[ModuleType]:
    """Import every module of `families`, and sort them by when their ids were registered."""
    found = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    return sorted(modules, key=lambda module: list(gym.registry).index(module.TASKS[0].id))


_FAMILIES = _discover_families()

DEFAULT_TASK = "FourRooms-Distract-n30-v0"
TASKS: dict[str, Task] = {
    task.id: replace(task, family=family.__name__) for family in _FAMILIES for task in family.TASKS
}
SUITES = {
    "core": (
        "FourRooms-Distract-n30-v0",
        "FourRooms-Correlated-n30-v0",
        "Synthetic-Nonlinear-dw16-v0",
        "DMC-ReacherEasy-Occluded-v0",
        "DMC-CheetahRun-Occluded-v0",
        "Freeway-RAM-fs4-v0",
    ),
    "hard": (
        "FourRooms-Confounded-n30-v0",
        "DMC-CheetahRun-Camera-v0",
        "DMC-CupCatch-Decoy-v0",  # Too little of walker's motion is predictable from frames.
        "DMC-FingerSpin-Combined-v0",
        "DMC-CartpoleSwingup-Correlated-v0",
        "Boxing-RAM-fs4-v0",
    ),
    **{family.SUITE: tuple(task.id for task in family.TASKS) for family in _FAMILIES},
}


def list_tasks(suite: str | None = None) -> list[str]:
    """List the ids of the built-in tasks.

    Args:
        suite: A suite's name, or None for all tasks.

    Returns:
        The ids, in a fixed order.

    Raises:
        UsageError: `suite` is unknown.
    """
    if suite is not None and suite not in SUITES:
        raise make_unknown_name_error("suite", suite, SUITES)
    return list(TASKS if suite is None else SUITES[suite])


def get_task(name: str | Task, **env_kwargs: Any) -> Task:
    """Find a task.

    Args:
        name: A registered id, `module:Id`, `file.py:Id`, or a task.
        **env_kwargs: Further arguments of `gym.make`.

    Returns:
        The task, with `env_kwargs` added to any that it already has.

    Raises:
        UsageError: The id is unknown, or a user's environment cannot be imported or created.
    """
    if not isinstance(name, str | Task):
        raise UsageError(f"a task must be an id, module:Id, file.py:Id or a Task, not {name!r}")
    task = name if isinstance(name, Task) else TASKS.get(name) or _find_user_task(name)
    if env_kwargs:
        env_kwargs = {key: str(v) if isinstance(v, Path) else v for key, v in env_kwargs.items()}
        task = replace(task, env_kwargs=task.env_kwargs | env_kwargs, source=None, trajectory=None)
    is_unchanged = isinstance(name, Task) and not env_kwargs
    return task if task.is_builtin or is_unchanged else _choose_budgets(task)


def _find_user_task(reference: str) -> Task:
    module_path, env_id = split_reference(reference)
    if module_path:
        load_registration(module_path, env_id)
    elif env_id not in gym.registry:
        raise make_unknown_name_error("task", env_id, TASKS, "`adjepa-bench list` shows the tasks.")
    if env_id in TASKS:
        return TASKS[env_id]
    if module_path:
        return Task(env_id, synthetic.BUDGETS, module_path=module_path)
    return Task(env_id, synthetic.BUDGETS, env_spec=gym.spec(env_id))


def _choose_budgets(task: Task) -> Task:
    """Give a user's task the DMC budgets if it has images, and otherwise the synthetic ones."""
    try:
        with closing(task.make_env("test")) as env:
            pixels = is_image(env.observation_space)
    except Exception as error:
        raise UsageError(f"cannot make {task.id}: {type(error).__name__}: {error}") from error
    if pixels == task.pixels:
        return task
    return replace(task, budgets=(dmc if pixels else synthetic).BUDGETS, pixels=pixels)
