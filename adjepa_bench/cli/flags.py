"""Parse repeated flags, and the `--model.*` and `--task.*` flags, which depend on their subject."""

import ast
import dataclasses
import functools
import inspect
import json
import typing
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import chain
from types import UnionType
from typing import Annotated, Any

import tyro

from adjepa_bench.errors import UsageError, make_unknown_name_error
from adjepa_bench.runner.grid import SCOPES, Grid
from adjepa_bench.utils.text import escape_control_characters

ScopedFlags = Annotated[tuple[str, ...], tyro.conf.Suppress]  # the flags of all of `SCOPES`

_MODEL_PREFIX = "--model."
_LIST_FLAGS = (
    "--model",
    "--task",
    "--eval-task",
    "--suite",
    "--seed",
    "--device",
    "--log",
    "--score",
)


def _group_by_flag(arguments: Sequence[str]) -> list[list[str]]:
    """Split `arguments` before each long flag."""
    groups: list[list[str]] = []
    for argument in arguments:
        if argument.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(argument)
    return groups


def _split_group(group: list[str]) -> tuple[str, list[str]]:
    """Return the flag and the values of `--flag a b` or `--flag=a b`."""
    flag, separator, value = group[0].partition("=")
    return flag, [value] * bool(separator) + group[1:]


def merge_list_flags(arguments: list[str]) -> list[str]:
    """Rewrite `--seed 0 --seed 1` as `--seed 0 1`, since tyro would keep only the last."""
    groups: dict[object, list[str]] = {}
    for index, group in enumerate(_group_by_flag(arguments)):
        flag, values = _split_group(group)
        if (flag := flag.replace("_", "-")) in _LIST_FLAGS:
            groups.setdefault(flag, [flag]).extend(values)
        else:
            groups[index] = group
    return list(chain(*groups.values()))


def _get_scope(group: list[str]) -> str | None:
    scope, separator, _ = _split_group(group)[0].partition(".")
    scope = scope.replace("-", "_")
    return scope[2:] if separator and scope[:2] == "__" and scope[2:] in SCOPES else None


def split_scoped_flags(arguments: list[str]) -> tuple[list[str], tuple[str, ...]]:
    """Return the command's own arguments, and the `--SCOPE.*` flags with their values."""
    groups = _group_by_flag(arguments)
    own = chain(*(group for group in groups if not _get_scope(group)))
    return list(own), tuple(chain(*filter(_get_scope, groups)))


def _select_groups(flags: Sequence[str], scope: str) -> list[list[str]]:
    return [group for group in _group_by_flag(flags) if _get_scope(group) == scope]


def parse_model_flags(models: Sequence[Any], flags: Sequence[str]) -> dict[str, Any]:
    """Return the `Config` values that `flags` set, for a command that takes no grid."""
    check_scopes(flags, "model")
    return get_only_point(parse_model_grid(models, flags))


def check_scopes(flags: Sequence[str], *scopes: str) -> None:
    """Raise `UsageError` if one of `flags` is in none of `scopes`."""
    for group in _group_by_flag(flags):
        if _get_scope(group) not in scopes:
            raise UsageError(f"{_split_group(group)[0]} is not a flag of this command")


def get_only_point(grid: Grid) -> dict[str, Any]:
    """Return the point of a grid that has one. Raise `UsageError` for a larger grid."""
    for name, values in grid.axes.items():
        if len(values) > 1:
            raise UsageError(f"{name} has {len(values)} values, but only `run` takes a grid")
    return next(iter(grid))


def parse_model_grid(models: Sequence[Any], flags: Sequence[str]) -> Grid:
    """Return the grid of `Config` values that the `--model.*` flags set.

    Each argument of a flag is one value, unless its field holds a list: that takes all of them as
    one value. Repeating a flag adds values.

    Raises:
        UsageError: A model other than a control does not have a flag.
    """
    if not (groups := _select_groups(flags, "model")):
        return Grid()
    from adjepa_bench.models.config import build_config
    from adjepa_bench.models.registry import find_model
    from adjepa_bench.protocol import CONTROLS

    references = [find_model(model) for model in models]
    references = [r for r in references if r.name not in CONTROLS] or references
    defaults = {reference.name: build_config(reference.load(), {}) for reference in references}
    if any(group[0] == f"{_MODEL_PREFIX}help" for group in groups):
        _parse_config(defaults, {"help": ["--help"]})
    axes: dict[str, list[Any]] = {}  # the arguments of each value, by the field's dotted path
    for group in groups if defaults else ():
        flag, values = _split_group(group)
        fields = {_find_field(name, default, flag) for name, default in defaults.items()}
        if len(fields) > 1 and len(values) > 1:
            raise UsageError(f"{flag} is a list in only some of the models. Run them separately")
        path, is_list = max(fields)
        is_one_value = is_list or len(values) <= 1
        axes.setdefault(path, []).extend([group] if is_one_value else [[flag, v] for v in values])
    return Grid(axes, functools.partial(_parse_config, defaults))


def _find_field(model_name: str, config: Any, flag: str) -> tuple[str, bool]:
    """Return the dotted path of the field that `flag` sets, and whether it holds a list."""
    path: list[str] = []
    annotation = type(config)
    for part in flag.removeprefix(_MODEL_PREFIX).replace("-", "_").split("."):
        if not dataclasses.is_dataclass(config):  # tyro reports the flag if it is invalid.
            return ".".join([*path, flag]), True
        names = [field.name for field in dataclasses.fields(config)]
        if (name := part if part in names else part.removeprefix("no_")) not in names:
            known = (f"--{'.'.join(['model', *path, n])}".replace("_", "-") for n in names)
            raise make_unknown_name_error(f"flag of {model_name}", flag, known)
        annotation, config = typing.get_type_hints(type(config))[name], getattr(config, name)
        path.append(name)
    return ".".join(path), _is_list_type(annotation) or isinstance(
        config, list | tuple | set | dict
    )


def _is_list_type(annotation: Any) -> bool:
    if isinstance(annotation, typing.TypeAliasType):
        return _is_list_type(annotation.__value__)
    origin = typing.get_origin(annotation) or annotation
    if origin in (UnionType, Annotated):
        return any(map(_is_list_type, typing.get_args(annotation)))
    is_collection = isinstance(origin, type) and issubclass(origin, Collection)
    return is_collection and not issubclass(origin, str | bytes)


def _parse_config(defaults: dict[str, Any], arguments: dict[str, list[str]]) -> dict[str, Any]:
    """Return the top-level fields that `arguments` set, which every model's `Config` accepts."""
    from adjepa_bench.models.config import serialize_config

    field_names = {path.partition(".")[0] for path in arguments}
    values: dict[str, Any] = {}
    for model_name, default in defaults.items():
        holder = dataclasses.make_dataclass("Flags", [("model", type(default))])
        parsed = tyro.cli(
            holder,
            default=holder(default),
            args=list(chain(*arguments.values())),
            prog=f"adjepa-bench run --model {model_name}",
        )
        values |= {k: v for k, v in serialize_config(parsed.model).items() if k in field_names}
    return values


def parse_task_grid(flags: Sequence[str], scope: str = "task") -> Grid:
    """Return the grid of environment arguments that the flags of `scope` set.

    Each argument is one value: JSON, a Python literal, or else a string. A flag with no argument
    is true, or false if its name starts with `no-`.
    """
    axes: dict[str, list[Any]] = {}
    for flag, texts in map(_split_group, _select_groups(flags, scope)):
        name, values = flag.partition(".")[2].replace("-", "_"), list(map(_parse_value, texts))
        if not texts:
            name, values = name.removeprefix("no_"), [not name.startswith("no_")]
        axes.setdefault(name, []).extend(values)
    return Grid(axes)


def _parse_value(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Python warns about text such as "1in".
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                value = parse(text)
                json.dumps(value, allow_nan=False)  # A result could not store any other value.
                return value
    return text


def format_task_help(tasks: Any, suites: Any, prefix: str = "--task.") -> str:
    """Return the settings of each task as flags, with their types, defaults and descriptions."""
    from adjepa_bench.runner.plan import resolve_tasks
    from adjepa_bench.runner.task_settings import list_task_settings

    lines = []
    for task in resolve_tasks(tasks, suites):
        lines.append(f"Settings of {task.id}:")
        for name, setting in list_task_settings(task).items():
            has_default = setting.default is not inspect.Parameter.empty
            notes = [setting.type_name, f"(default: {setting.default!r})" * has_default]
            lines.append(" ".join(filter(None, [f"  {prefix}{name.replace('_', '-')}", *notes])))
            lines += [f"      {setting.description}"] * bool(setting.description)
    return "\n".join(map(escape_control_characters, lines))
