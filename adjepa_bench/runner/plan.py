"""Expand a request into cells, fix their identities, and reject invalid requests early."""

from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from adjepa_bench.errors import UsageError
from adjepa_bench.models.config import (
    build_config,
    get_config_changes,
    redact_paths,
    serialize_config,
)
from adjepa_bench.models.registry import ModelReference, find_model
from adjepa_bench.protocol import CONTROLS, DEFAULT_CONTROLS, MAX_SEED, PROTOCOL_VERSION
from adjepa_bench.results.names import claim_model_name
from adjepa_bench.results.schema import Result
from adjepa_bench.results.versions import matches_identity
from adjepa_bench.runner.cell import Cell
from adjepa_bench.runner.compute import Compute
from adjepa_bench.runner.grid import as_list, check_cell_count
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.inspection import EnvMetadata, inspect_environment, pin_task
from adjepa_bench.tasks.registry import DEFAULT_TASK, get_task, list_tasks
from adjepa_bench.utils.hashing import hash_json
from adjepa_bench.utils.pinning import pin_sources


@dataclass(frozen=True)
class PlannedCell:
    """A cell of a sweep."""

    cell: Cell
    requested: bool  # false for a control that was added by default

    @property
    def identity(self) -> dict[str, Any]:
        """The fields that a `Result` must have to be this cell's."""
        return self.cell.identity


def resolve_models(models: Any) -> list[ModelReference]:
    """Resolve and load one or several models, without duplicates."""
    references: dict[tuple[str, Path | None], ModelReference] = {}
    for model in map(find_model, as_list(models)):
        if references.setdefault((model.name, model.get_path()), model).load() is not model.load():
            raise UsageError(f"two different models are both named {model.name}. Rename one")
    if not references:
        raise UsageError("name at least one model. `adjepa-bench list` shows them")
    return list(references.values())


def resolve_tasks(tasks: Any, suites: Any = None, video_dir: Any = None) -> list[Task]:
    """Resolve tasks and suites, without duplicates. Default: `DEFAULT_TASK`."""
    names = as_list(tasks) + [name for suite in as_list(suites) for name in list_tasks(suite)]
    chosen: list[Task] = []
    for task in map(get_task, names or [DEFAULT_TASK]):
        if task not in chosen:
            chosen.append(task)
    return apply_video_dir(chosen, video_dir)


def apply_video_dir(tasks: list[Task], video_dir: Any) -> list[Task]:
    """Give `video_dir`, unless it is None, to each of `tasks` that has a video background."""
    if video_dir is None:
        return tasks
    if not any(task.accepts_video_dir for task in tasks):
        raise UsageError(f"video_dir is {video_dir}, but none of the tasks has a video background")
    return [get_task(t, video_dir=video_dir) if t.accepts_video_dir else t for t in tasks]


def resolve_seeds(seeds: Any) -> list[int]:
    """Validate one or several seeds, and remove duplicates. Default: 0."""
    seeds = as_list(seeds) or [0]
    for seed in seeds:
        if not isinstance(seed, Integral) or not 0 <= int(seed) <= MAX_SEED:
            raise UsageError(f"a seed must be an integer from 0 to {MAX_SEED}, not {seed!r}")
    return list(dict.fromkeys(map(int, seeds)))


def plan_cells(
    models: list[ModelReference],
    tasks: list[Task],
    seeds: list[int],
    budget: str,
    config: dict[str, Any] | list[dict[str, Any]],
    compute: Compute,
    controls: bool,
    with_behavior: bool = True,
) -> list[PlannedCell]:
    """Return the requested cells, model by model, followed by the controls' cells.

    Args:
        models: From `resolve_models`.
        tasks: From `resolve_tasks`.
        seeds: From `resolve_seeds`.
        budget: A `Result.budget`.
        config: Changes to the `Config` of each model that is not a control, or a list of such.
        compute: Where the cells run.
        controls: Whether to add `DEFAULT_CONTROLS`.
        with_behavior: Whether to build each unversioned model for its behavior digest.

    Raises:
        UsageError: The request is invalid, or has more than `MAX_CELL_COUNT` cells.
    """
    configs = as_list(config)
    check_cell_count(count_variants(models, len(configs)) * len(tasks) * len(seeds))
    names = [model.name for model in models]
    if any(configs) and set(names) <= set(CONTROLS):
        raise UsageError("the controls have no configuration to change")
    added = [find_model(name) for name in DEFAULT_CONTROLS if controls and name not in names]
    planned = []
    with pin_sources() as sources:
        tasks = list(map(pin_task, tasks))
        env_metadata = list(map(inspect_environment, tasks))
        data_identities: dict[tuple[int, int], dict[str, Any]] = {}  # by task index and seed
        for model, changes, model_identity in _list_variants(models + added, configs):
            if not model.is_registered and not model.module_path.endswith(".py"):
                # If its file was edited after the import, a worker cannot import this class.
                model = replace(model, model_class=model.load())
            requested = model.name in names
            for index, (task, metadata) in enumerate(zip(tasks, env_metadata, strict=True)):
                if model.name == "oracle" and not requested and not metadata.has_counterfactuals:
                    continue
                cells = [
                    Cell(model, task, budget, seed, changes, compute, sources=sources)
                    for seed in seeds
                ]
                is_probed = with_behavior and model_identity["model_version"] is None
                behavior = cells[0].measure_behavior(metadata) if is_probed else None
                for cell in cells:
                    if (key := (index, cell.seed)) not in data_identities:
                        data_identities[key] = _identify_data(cell, metadata)
                    identity = model_identity | data_identities[key] | {"model_behavior": behavior}
                    planned.append(PlannedCell(replace(cell, identity=identity), requested))
    return planned


def count_variants(models: list[ModelReference], config_count: int) -> int:
    """Return the number of pairs of a model and a configuration. A control has only its default."""
    return sum(1 if model.name in CONTROLS else config_count for model in models)


def _list_variants(
    models: list[ModelReference], configs: list[dict[str, Any]]
) -> list[tuple[ModelReference, dict[str, Any], dict[str, Any]]]:
    """Return each model with `_identify_model` of each of its distinct configurations."""
    variants = {}
    for index, model in enumerate(models):
        for config in [{}] if model.name in CONTROLS else configs:
            changes, identity = _identify_model(model, config)
            variants[index, hash_json(changes)] = model, changes, identity
    return list(variants.values())


def _identify_model(
    model: ModelReference, config: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fields of `config` that are not defaults, and the model's `Result` fields."""
    model_class = model.load()
    full_config = build_config(model_class, config)
    changes = get_config_changes(model_class, full_config)
    return changes, {
        "model": model.name,
        "model_version": model.get_version(),
        "model_source": model.get_source(),
        "config": redact_paths(serialize_config(full_config)),
        "config_changes": redact_paths(changes),
    }


def _identify_data(cell: Cell, env_metadata: EnvMetadata) -> dict[str, Any]:
    return {
        "protocol_version": PROTOCOL_VERSION,
        "task": cell.task.id,
        "task_version": cell.task.version,
        "task_options": redact_paths(env_metadata.options),
        "budget": cell.budget,
        "seed": cell.seed,
        "data_fingerprint": cell.make_dataset(env_metadata).fingerprint,
    }


def assign_model_names(cells: list[PlannedCell], output_directory: Path) -> list[PlannedCell]:
    """Rename each model whose name belongs to another file's results in `output_directory`."""
    names: dict[ModelReference, str] = {}
    renamed = []
    for planned in cells:
        model = planned.cell.model
        if model not in names and not model.is_registered:
            names[model] = claim_model_name(output_directory, model.name, model.get_path())
        name = names.get(model, model.name)
        identity = planned.identity | {"model": name}
        cell = replace(planned.cell, model=replace(model, name=name), identity=identity)
        renamed.append(replace(planned, cell=cell))
    return renamed


def is_same_training(result: Result, planned: PlannedCell) -> bool:
    """Return whether `result`, of any protocol or schema, holds the weights of `planned`."""
    ignored = {"protocol_version"}
    if result.schema_version == 1:
        with pin_sources(planned.cell.sources):
            if not planned.cell.model.matches_source(result.model_source):
                return False
        ignored |= {"model_source", "model_version"}
    identity = {name: value for name, value in planned.identity.items() if name not in ignored}
    return matches_identity(result, identity, planned.cell.compute.precision)
