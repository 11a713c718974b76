"""Load and score models that were trained earlier or outside the harness."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from adjepa_bench.data.dataset import Dataset
from adjepa_bench.errors import ModelError, UsageError
from adjepa_bench.models.base import WorldModel
from adjepa_bench.models.config import (
    REDACTED_PATH_PREFIX,
    get_config_changes,
    validate_config_changes,
)
from adjepa_bench.models.modes import preserve_modes
from adjepa_bench.models.registry import find_model
from adjepa_bench.models.weights import load_into, unpack
from adjepa_bench.results.schema import RESULT_FILE, WEIGHTS_FILE, Result, Training
from adjepa_bench.results.store import ResultDirectory
from adjepa_bench.runner.cell import Cell, check_context, load_weights, open_cell, pack_weights
from adjepa_bench.runner.compute import Compute, get_default_thread_count, validate_devices
from adjepa_bench.runner.options import RunOptions, ScoreOptions
from adjepa_bench.runner.plan import assign_model_names, plan_cells, resolve_seeds, resolve_tasks
from adjepa_bench.runner.plots import save_score_plots
from adjepa_bench.runner.scoring import Files, score_trained_model
from adjepa_bench.runner.seeding import get_other_seed, set_global_seeds
from adjepa_bench.runner.sweep import Outcome, run_planned
from adjepa_bench.runner.trained import TrainedModel
from adjepa_bench.runner.workers import Failure, call_catching_errors
from adjepa_bench.scores.contract import check_reloaded_model
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.tasks.registry import DEFAULT_TASK, get_task
from adjepa_bench.utils.files import ensure_writable_directory
from adjepa_bench.utils.pinning import pin_sources
from adjepa_bench.utils.progress import ProgressCallback, ProgressDisplay


def load_model(
    model: Any,
    weights: str | Path | None,
    task: str | Task = DEFAULT_TASK,
    *,
    budget: str = "quick",
    seed: int = 0,
    config: dict[str, Any] | None = None,
) -> WorldModel:
    """Build a model and load its weights.

    Args:
        model: A registered name, `package.module:Class`, `path/to/file.py:Class` or a class.
        weights: A safetensors file or a cell's directory. None if the class loads its own.
        task: The task whose spec the model is built for.
        budget: The budget in that spec.
        seed: Seeds the constructor.
        config: Overrides the configuration that `run` stored with the weights.

    Returns:
        The model, in evaluation mode.

    Raises:
        UsageError: The weights are missing, unreadable or do not fit the model.
    """
    path = Path(weights).expanduser() if weights else None
    if path and path.is_dir():
        path /= WEIGHTS_FILE
    reference, (seed,) = find_model(model), resolve_seeds(seed)
    saved_config = _read_saved_config(reference.load(), path) if path else {}
    config = saved_config | validate_config_changes(config)
    for name, value in config.items():
        if REDACTED_PATH_PREFIX in str(value):
            raise UsageError(f"{name} was a local path, which is not saved. Set it again")
    cell = Cell(reference, get_task(task), budget, seed, config)
    with Compute("cpu", threads=torch.get_num_threads()).apply_settings():
        instance = cell.build(inspect_environment(cell.task))
        if path:
            load_into(instance, path)
    if not path and instance.is_trained():
        raise UsageError(f"{reference.name} is trained by the harness: give its weights, or run it")
    return instance.eval()


def _read_saved_config(model_class: type[WorldModel], path: Path) -> dict[str, Any]:
    """Return the configuration in a weights header, under the defaults of the version it is of."""
    metadata = unpack(path)[1]
    if "config_changes" not in metadata:
        return {}
    version = metadata.get("model_version", 1)  # Headers without it predate version 2 of any model.
    defaults = getattr(model_class, "defaults_by_version", {}).get(version, {})
    return defaults | metadata["config_changes"]


def load_verified_model(
    model: Any, weights: Path, dataset: Dataset, device: torch.device
) -> WorldModel:
    """Load `weights` into a model on `device`, built as `run` builds the one that it scores.

    Raises:
        ModelError: The model's outputs depend on random values that the weights do not hold.
    """
    task, budget = dataset.task, dataset.budget.name
    original, reloaded = (
        load_model(model, weights, task, budget=budget, seed=seed).to(device)
        for seed in (dataset.seed, get_other_seed(dataset.seed))
    )
    check_reloaded_model(original, reloaded, dataset, device)
    return reloaded


def score(
    model: Any,
    task: str | Task = DEFAULT_TASK,
    *,
    weights: str | Path | None = None,
    seed: int = 0,
    config: dict[str, Any] | None = None,
    **options: Any,
) -> Result:
    """Score a model without training it, as `adjepa-bench score` does.

    Args:
        model: A `WorldModel` object, which is left unchanged, or anything that `load_model` takes.
        task: An id, `module:Id`, `file.py:Id` or a task from `get_task`.
        weights: A safetensors file or a cell's directory. Not for a model object.
        seed: Selects the episodes.
        config: Changes to the model's `Config`. Not for a model object.
        **options: The command's other flags: `budget`, `out`, `device`, `threads`, `video_dir`,
            `controls` and `progress`.

    Returns:
        The result, which is also stored under `out` with the weights.

    Raises:
        UsageError: An argument is invalid.
        ModelError: The model violates the interface, or its saved weights give other outputs.
        CellsFailed: A control failed.
    """
    outcome = score_frozen(model, task, weights, seed, config, ScoreOptions.from_kwargs(options))
    return outcome.get_results_or_raise()[0]


def score_frozen(
    model: Any, task: Any, weights: Any, seed: Any, config: Any, options: ScoreOptions
) -> Outcome:
    """Score a model and the controls. The arguments are those of `score`."""
    with pin_sources():
        tasks, seeds = resolve_tasks(task, None, options.video_dir), resolve_seeds(seed)
        if (len(tasks), len(seeds), len(options.device)) != (1, 1, 1):
            raise UsageError("score takes one task, one seed and one device")
        validate_devices(options.device)
        device, threads, budget = options.device[0], options.threads, options.budget
        threads = get_default_thread_count(1, device) if threads is None else threads
        output_directory = ensure_writable_directory(options.out)

        is_object = isinstance(model, WorldModel)
        if is_object and (weights or config):
            raise UsageError("a model object is scored as it is, without `weights` or `config`")
        reference = find_model(type(model) if is_object else model)
        if not is_object:
            model = load_model(model, weights, *tasks, budget=budget, seed=seeds[0], config=config)
        changes = get_config_changes(type(model), model.config)
        compute = Compute(device, "float32", threads)
        cells = plan_cells(
            [reference], tasks, seeds, budget, changes, compute, options.controls, False
        )
        planned, *controls = assign_model_names(cells, output_directory)

        display = ProgressDisplay(1, options.progress)
        with display.show_bars(), display.track_cell(str(planned.cell)) as report:
            files = call_catching_errors(_score_object, planned.cell, model, is_object, report)
        if isinstance(files, Failure):
            raise ModelError(f"{planned.cell}: {files.message}")
        weights_sha256 = Result.model_validate_json(files[RESULT_FILE]).weights_sha256
        directory = ResultDirectory(output_directory, planned.identity, weights_sha256)
        with directory.acquire_lock():
            result = directory.commit(files)
        outcome = run_planned(controls, RunOptions(**vars(options), jobs=1))
    outcome.results.append(result)
    outcome.failures += save_score_plots([(result, directory.path)], outcome.controls)
    return outcome


def _score_object(
    cell: Cell, model: WorldModel, is_callers_object: bool, report: ProgressCallback
) -> Files:
    with open_cell(cell, report) as dataset, _preserve_model_state(model):
        check_context(model)
        device = cell.compute.get_torch_device()
        weights = pack_weights(cell, model.to(device))
        trained = TrainedModel(weights, Training(loop="elsewhere"), cell.compute.get_hardware())
        if is_callers_object and not _has_standard_constructor(type(model)):
            return score_trained_model(model, trained, cell.identity, cell.compute, dataset)
        try:
            reloaded = _rebuild_model(model, weights, get_other_seed(cell.seed)).to(device)
            check_reloaded_model(model, reloaded, dataset, device)
        except ModelError:
            raise
        except Exception:
            if not is_callers_object:
                raise
            reloaded = model  # The caller attached or replaced submodules after construction.
        return score_trained_model(reloaded, trained, cell.identity, cell.compute, dataset)


def _has_standard_constructor(model_class: type[WorldModel]) -> bool:
    return list(inspect.signature(model_class).parameters) in (["spec"], ["spec", "config"])


def _rebuild_model(model: WorldModel, weights: bytes, seed: int) -> WorldModel:
    """Construct another instance with the dtypes of `model`, and load `weights` into it."""
    set_global_seeds(seed)
    parameter_count = len(inspect.signature(type(model)).parameters)
    rebuilt = type(model)(*(model.spec, model.config)[: 1 if parameter_count == 1 else 2])
    dtypes = {name: t.dtype for name, t in chain(model.named_parameters(), model.named_buffers())}
    for name, tensor in chain(rebuilt.named_parameters(), rebuilt.named_buffers()):
        if tensor.dtype != dtypes.get(name, tensor.dtype):
            tensor.data = tensor.data.to(dtypes[name])
    load_weights(rebuilt, weights)
    rebuilt.uses_reward = model.uses_reward
    return rebuilt


@contextmanager
def _preserve_model_state(model: WorldModel) -> Iterator[None]:
    """Restore the device and the training modes, since the caller may be in a training loop."""
    device = next((tensor.device for tensor in chain(model.parameters(), model.buffers())), None)
    try:
        with preserve_modes(model):
            yield
    finally:
        model.to(device)
