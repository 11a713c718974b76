"""List the keyword arguments of a task's environment, and apply a grid of them."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from docstring_parser import ParseError
from docstring_parser.google import GoogleParser, Section, SectionType
from gymnasium.envs.registration import load_env_creator

from adjepa_bench.errors import UsageError, make_unknown_name_error
from adjepa_bench.runner.grid import Grid
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.identity import describe_value
from adjepa_bench.tasks.inspection import report_environment_errors
from adjepa_bench.tasks.registry import get_task

# A built-in task's goal, splits and spaces depend on these, so only its id selects them.
_SELECTED_BY_ID = ("task", "regime", "game")

_DOCSTRING_PARSER = GoogleParser()
_DOCSTRING_PARSER.add_section(Section("Keyword Args", "param", SectionType.MULTIPLE))


@dataclass(frozen=True)
class TaskSetting:
    """A keyword argument of an environment."""

    type_name: str  # empty if unknown
    default: Any  # under the task's id; `inspect.Parameter.empty` if unknown
    description: str


def list_task_settings(task: Task) -> dict[str, TaskSetting]:
    """Return the settings in the environment's signature, docstring and registration, by name."""
    parameters = {
        name: parameter
        for name, parameter in _get_signature(task).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    try:
        docstring = _DOCSTRING_PARSER.parse(_load_creator(task).__doc__)
        documented = {p.arg_name: p for p in docstring.params if p.args[0] == "param"}
    except ParseError:  # A user's docstring may have another style.
        documented = {}
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    defaults |= task.get_registration().kwargs
    hidden = {"render_mode", *(_SELECTED_BY_ID if task.is_builtin else ())}
    settings = {}
    for name in (name for name in {**documented, **defaults} if name not in hidden):
        entry, annotation = documented.get(name), getattr(parameters.get(name), "annotation", None)
        if annotation in (None, inspect.Parameter.empty):
            annotation = (entry and entry.type_name) or ""
        settings[name] = TaskSetting(
            annotation if isinstance(annotation, str) else inspect.formatannotation(annotation),
            defaults.get(name, inspect.Parameter.empty),
            " ".join(((entry and entry.description) or "").split()),
        )
    return settings


def _load_creator(task: Task) -> Any:
    creator = task.get_registration().entry_point
    return load_env_creator(creator) if isinstance(creator, str) else creator


def _get_signature(task: Task) -> inspect.Signature:
    with report_environment_errors(task):
        creator = _load_creator(task)
        # A `DynamicsEnv` passes its arguments on to that class.
        return inspect.signature(getattr(creator, "dynamics_class", creator))


def apply_task_grid(tasks: list[Task], grid: Grid) -> list[Task]:
    """Return each of `tasks` at each distinct point of `grid`.

    Raises:
        UsageError: One of `tasks` does not have a setting of `grid`.
    """
    if not grid.axes:
        return tasks
    variants = {}
    for index, task in enumerate(tasks):
        for variant in _iterate_variants(task, grid):
            variants[index, repr(describe_value(variant.env_kwargs))] = variant
    return list(variants.values())


def _iterate_variants(task: Task, grid: Grid) -> Iterator[Task]:
    settings = list_task_settings(task)
    parameters = _get_signature(task).parameters.values()
    takes_any_name = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    for name in grid.axes:
        if task.is_builtin and name in _SELECTED_BY_ID and name in task.get_registration().kwargs:
            raise UsageError(f"{name} is part of the id {task.id}. Choose another id to change it")
        if name not in settings and not takes_any_name:
            raise make_unknown_name_error(f"setting of {task.id}", name, settings)
    for point in grid:
        yield get_task(task, **{k: _normalize_value(v, settings.get(k)) for k, v in point.items()})


def _normalize_value(value: Any, setting: TaskSetting | None) -> Any:
    """Give equal numbers one form, since 1 and 1.0 would otherwise be two cells."""
    value = value.item() if isinstance(value, np.generic) else value
    if setting is None or type(value) is not int or abs(value) > 2**53:
        return value
    is_float = isinstance(setting.default, float) or setting.type_name in ("float", "float | None")
    return float(value) if is_float else value
