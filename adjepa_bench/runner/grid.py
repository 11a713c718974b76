"""Grids of settings, and the limit on the number of cells in a sweep."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any

from adjepa_bench.errors import UsageError

MAX_CELL_COUNT = 10_000  # in one sweep, not counting the controls that are added by default
SCOPES = ("model", "task", "eval_task")  # the prefixes of a setting's name


@dataclass(frozen=True)
class Grid:
    """Iterates over every combination of its values. A grid with no axis has one, empty point.

    Attributes:
        axes: The values of each setting.
        convert: Is applied to each point on iteration, so a grid that is refused costs nothing.
    """

    axes: dict[str, list[Any]] = field(default_factory=dict)
    convert: Callable[[dict[str, Any]], dict[str, Any]] = dict

    @property
    def point_count(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for values in product(*self.axes.values()):
            yield self.convert(dict(zip(self.axes, values, strict=True)))


def check_cell_count(cell_count: int) -> None:
    """Raise `UsageError` if `cell_count` is above `MAX_CELL_COUNT`."""
    if cell_count > MAX_CELL_COUNT:
        raise UsageError(
            f"models x tasks x settings x seeds exceeds the limit of {MAX_CELL_COUNT} cells in one "
            "sweep. Split it into several runs"
        )


def as_list(value: Any) -> list[Any]:
    """Return None, one value or an iterable of at most `MAX_CELL_COUNT` values as a list."""
    if value is None:
        return []
    if not _is_collection(value):
        return [value]
    values = list(islice(value, MAX_CELL_COUNT + 1))
    check_cell_count(len(values))
    return values


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def make_grids(grid: Any, config: dict[str, Any]) -> dict[str, Grid]:
    """Return a grid for each of `SCOPES`, from the arguments `grid` and `config` of `run`.

    Raises:
        UsageError: A name has no scope, a setting has no list of values, or both arguments set it.
    """
    if grid is not None and not isinstance(grid, Mapping):
        raise UsageError(
            "grid must be a dict of lists, such as {'task.n_distractors': [0, 30]}, not a "
            f"{type(grid).__name__}"
        )
    axes: dict[str, dict[str, list[Any]]] = {scope: {} for scope in SCOPES}
    axes["model"] = {name: [value] for name, value in config.items()}
    for key, values in (grid or {}).items():
        scope, _, name = str(key).partition(".")
        if scope not in SCOPES or not name:
            forms = " or ".join(f"{scope}.NAME" for scope in SCOPES)
            raise UsageError(f"a key of grid must be {forms}, not {key!r}")
        if name in axes[scope]:
            raise UsageError(f"{name} is set by both config and grid")
        axes[scope][name] = as_list(values) if _is_collection(values) else []
        if not axes[scope][name]:
            raise UsageError(f"grid[{key!r}] must be a list of at least one value")
    return {scope: Grid(axes[scope]) for scope in SCOPES}
