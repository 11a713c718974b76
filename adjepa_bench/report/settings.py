"""The settings of a result, under the names of `run`'s flags: `task.strength`, `model.ema`."""

import dataclasses
import inspect
import json
import re
from functools import cache
from typing import Any

import gymnasium as gym

from adjepa_bench.results.schema import Result, split_budget_name
from adjepa_bench.results.versions import get_task_version
from adjepa_bench.runner.task_settings import list_task_settings
from adjepa_bench.tasks.registry import TASKS
from adjepa_bench.utils.text import escape_control_characters
from distractor_envs.regimes import RegimeOptions

Settings = dict[str, Any]

# A larger value of each is a stronger distractor.
DISTRACTOR_SETTINGS = (
    *("n_distractors", "strength", "n_occluders"),
    *("nuisance_dim", "nuisance_noise", "nuisance_speed"),
)
HASH_LENGTH = 6
_TRAINING_OPTION_PREFIXES = ("policy", "dataset")


def flatten_settings(values: Settings, prefix: str) -> Settings:
    """Return `values` with `prefix` before each name, and nested names joined by dots."""
    flat: Settings = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flatten_settings(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def make_key(value: Any) -> Any:
    """Return a hashable form of a JSON value, in which 1 equals 1.0 but not true."""
    return value if value is None or is_number(value) else json.dumps(value, sort_keys=True)


def format_value(value: Any) -> str:
    """Return a setting's value as display text, with a hash abbreviated."""
    if value is None:
        return "default"
    if isinstance(value, str) and re.fullmatch("[0-9a-f]{16,}", value):
        return value[:HASH_LENGTH]
    return escape_control_characters(str(value).removesuffix(".0" * is_number(value)))


def format_name(setting: str) -> str:
    """Return a setting's name as display text, without its prefix."""
    scope, _, name = escape_control_characters(setting).partition(".")
    return f"{name} at evaluation" if scope == "eval" else name or scope


def format_changes(settings: Settings) -> str:
    """Return `settings` as " (name=value, ...)", or an empty string if there are none."""
    pairs = [f"{format_name(name)}={format_value(value)}" for name, value in settings.items()]
    return f" ({', '.join(pairs)})" if pairs else ""


def get_task_stem(task_id: str) -> str:
    """Return a built-in id without its numbers, such as `FourRooms-Distract`."""
    return re.sub(r"-[a-z]+\d+", "", task_id) if task_id in TASKS else task_id


def get_registered_settings(task_id: str) -> Settings:
    """Return the arguments that a built-in id sets, or none for any other id."""
    return gym.spec(task_id).kwargs if task_id in TASKS else {}


@cache
def get_default_settings(task_id: str) -> Settings:
    """Return the settings of a built-in task when none is changed, or none for any other task."""
    if task_id not in TASKS:
        return {}
    task, registered = TASKS[task_id], get_registered_settings(task_id)
    defaults = dataclasses.asdict(RegimeOptions()) if "regime" in registered else {}
    defaults |= {
        name: setting.default
        for name, setting in list_task_settings(task).items()
        if setting.default is not inspect.Parameter.empty
    }
    return defaults | registered | task.standard_options | {"policy": task.standard_policy}


def get_batch_count(result: Result) -> int | None:
    """Return the number of batches that the budget allows, or None if that is not known."""
    name, batch_count = split_budget_name(result.budget)
    task = TASKS.get(result.task)
    return batch_count or (task.get_budget(name).batches if task else None)


def get_data_settings(result: Result) -> Settings:
    """Return all that determines a result's data and scoring, except the seed.

    Defaults are included, since a result records only the changes. The names that begin with
    `eval` describe the task of scoring, which by default is that of training.
    """
    task_settings = get_default_settings(result.task) | result.task_options
    if "dataset_sha256" in task_settings:
        task_settings["policy"] = None  # No policy of the harness collected it.
    eval_settings, eval_version = task_settings, get_task_version(result)
    if result.eval_task:
        eval_settings = get_default_settings(result.eval_task) | result.eval_task_options
        eval_version = result.eval_task_version or 1
    eval_settings = {
        name: value
        for name, value in eval_settings.items()
        if not name.startswith(_TRAINING_OPTION_PREFIXES)
    }
    return {
        "protocol": result.protocol_version,
        "budget": split_budget_name(result.budget)[0],
        "batches": get_batch_count(result),
        "task": get_task_stem(result.task),
        "task_version": get_task_version(result),
        **flatten_settings(task_settings, "task."),
        "eval": get_task_stem(result.eval_task or result.task),
        "eval_version": eval_version,
        **flatten_settings(eval_settings, "eval."),
    }


def list_changed_settings(result: Result) -> list[str]:
    """Return `batches`, the settings that `result` changes, and the numbers that its ids set."""
    names = ["batches", *flatten_settings(result.config_changes, "model.")]
    tasks = [("task.", result.task, result.task_options)]
    tasks += [("eval.", result.eval_task, result.eval_task_options)] if result.eval_task else []
    for prefix, task_id, options in tasks:
        numbers = {name: v for name, v in get_registered_settings(task_id).items() if is_number(v)}
        names += flatten_settings(numbers | options, prefix)
    return names


def format_task(name: str, options: Settings) -> str:
    """Return a task's name, followed by `options`, as display text."""
    return escape_control_characters(name) + format_changes(flatten_settings(options, "task."))
