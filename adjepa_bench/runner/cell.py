"""Train one cell's model, score its saved weights, and return the files that record both."""

import math
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from adjepa_bench.data.dataset import Dataset
from adjepa_bench.data.sampler import TrainingData
from adjepa_bench.errors import ModelError, UsageError
from adjepa_bench.models.base import Spec, WorldModel
from adjepa_bench.models.checkpoints import Checkpoint
from adjepa_bench.models.config import build_config
from adjepa_bench.models.registry import ModelReference
from adjepa_bench.models.run import Run
from adjepa_bench.models.weights import check_serializable, load_into, pack
from adjepa_bench.protocol import MAX_CONTEXT, PROTOCOL_VERSION, Budget
from adjepa_bench.results.schema import (
    RESULT_FILE,
    WEIGHTS_FILE,
    ModelBehavior,
    Result,
    Training,
    format_settings,
    split_budget_name,
)
from adjepa_bench.results.store import TRAINED_SUFFIX
from adjepa_bench.runner.behavior import measure_behavior
from adjepa_bench.runner.compute import Compute
from adjepa_bench.runner.curves import format_curve, report_point
from adjepa_bench.runner.scoring import Files, score_trained_model
from adjepa_bench.runner.seeding import get_other_seed, set_global_seeds
from adjepa_bench.runner.trained import TrainedModel
from adjepa_bench.scores.contract import ADVICE, check_model_contract, check_reloaded_model
from adjepa_bench.scores.supervised import Supervised
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.inspection import EnvMetadata, inspect_environment
from adjepa_bench.utils.hashing import hash_json
from adjepa_bench.utils.pinning import PinnedSources, pin_sources
from adjepa_bench.utils.progress import ProgressCallback, ignore_progress

_SEPARATION_TOLERANCE = 1e-3  # relative
_PROCESS_LOCK = threading.RLock()  # Random state, thread counts and sys.modules are process-wide.


@dataclass(frozen=True)
class Cell:
    """One model, configuration, task, budget and seed, with all that a worker needs to run it."""

    model: ModelReference
    task: Task
    budget: str  # as in `Result.budget`
    seed: int
    config: dict[str, Any] = field(default_factory=dict)  # changes from the model's defaults
    compute: Compute = field(default_factory=Compute)
    identity: dict[str, Any] = field(default_factory=dict)  # `Result` fields, set by `plan_cells`
    sources: PinnedSources | None = None  # the users' code, as it was at planning
    trained: TrainedModel | None = None  # stored weights to score instead of training
    eval_task: Task | None = None  # on which to score `trained`, instead of `task`

    def __str__(self) -> str:
        model = format_settings(self.model.name, self.identity.get("config_changes", {}))
        tasks = [
            format_settings(task.id, {k: v for k, v in options.items() if k in task.env_kwargs})
            for task, options in (
                (self.task, self.identity.get("task_options", {})),
                (self.eval_task, self.identity.get("eval_task_options", {})),
            )
            if task
        ]
        return f"{model} on {', scored on '.join(tasks)}, seed {self.seed}"

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling a user's class imports its module, so `sources` must be active by then.
        with pin_sources(self.sources):
            fields = cloudpickle.dumps(vars(self) | {"sources": None})
        return _unpickle_cell, (self.sources, fields)

    def make_dataset(
        self, env_metadata: EnvMetadata, report: ProgressCallback = ignore_progress
    ) -> Dataset:
        """Return the cell's episodes, which are collected on first use."""
        return Dataset(self.task, env_metadata, self.get_budget(), self.seed, report)

    def make_eval_dataset(
        self, env_metadata: EnvMetadata, report: ProgressCallback = ignore_progress
    ) -> Dataset:
        """Return the episodes of `eval_task`, whose properties are `env_metadata`."""
        assert self.eval_task
        return replace(self, task=self.eval_task).make_dataset(env_metadata, report)

    def get_budget(self) -> Budget:
        """Return the task's budget, with the number of batches that `budget` names, if any."""
        name, batch_count = split_budget_name(self.budget)
        budget = self.task.get_budget(name)
        return replace(budget, batches=batch_count or budget.batches)

    def build(self, env_metadata: EnvMetadata) -> WorldModel:
        """Seed the global generators with the cell's seed, and construct its model."""
        model_class, spec, config = self._get_constructor_call(env_metadata)
        set_global_seeds(self.seed)
        model = model_class(spec, config)
        if not hasattr(model, "spec"):
            raise ModelError("__init__ must call super().__init__(spec, config)")
        return model

    def build_with_other_seed(self, env_metadata: EnvMetadata) -> WorldModel:
        """Construct a model that shares no random value with the one from `build`."""
        return replace(self, seed=get_other_seed(self.seed)).build(env_metadata)

    def measure_behavior(self, env_metadata: EnvMetadata) -> ModelBehavior | None:
        """Return the model's digest, which does not depend on the cell's seed."""
        return measure_behavior(*self._get_constructor_call(env_metadata))

    def _get_constructor_call(
        self, env_metadata: EnvMetadata
    ) -> tuple[type[WorldModel], Spec, Any]:
        model_class = self.model.load()
        spec = Spec.of(self.task, env_metadata, self.get_budget())
        return model_class, spec, build_config(model_class, self.config)


def _unpickle_cell(sources: PinnedSources | None, fields: bytes) -> Cell:
    with _PROCESS_LOCK, pin_sources(sources):
        return Cell(**cloudpickle.loads(fields) | {"sources": sources})


def check_context(model: WorldModel) -> None:
    """Raise `ModelError` if `model.context` is out of range."""
    if not isinstance(model.context, int) or not 1 <= model.context <= MAX_CONTEXT:
        raise ModelError(f"context must be from 1 to {MAX_CONTEXT}, not {model.context!r}")


def fit(model: WorldModel, dataset: Dataset, run: Run) -> Training:
    """Check `model`, train it within the budget of `dataset`, and return the training record."""
    if not model.is_trained():  # An adapter's instance that loads a checkpoint opts out.
        return Training(loop="elsewhere" if type(model).is_trained() else "none")
    check_serializable(model)
    uses_shared_loop = not model.overrides("fit")
    if uses_shared_loop:  # A model with its own loop may be unusable until that has run.
        check_model_contract(model, dataset, run.device)
    with_factors = type(model) is Supervised
    data = TrainingData(dataset, model.context, model.uses_reward, run.device, with_factors)
    model.train().fit(data, run)
    return Training(
        loop="shared" if uses_shared_loop else "own",
        batches=data.used,
        selected_step=run.selected_step,
        collapsed=run.collapsed,
    )


def run_cell(
    cell: Cell, checkpoint: Path | None = None, report: ProgressCallback = ignore_progress
) -> Files:
    """Score a planned cell's stored weights if it has usable ones, else train and then score.

    Args:
        cell: A cell from `plan_cells`.
        checkpoint: The file from which interrupted training resumes.
        report: Receives the progress.

    Returns:
        The result, the weights and the training curve.
    """
    with open_cell(cell, report) as dataset:
        trained = cell.trained
        if checkpoint and not trained:
            trained = TrainedModel.load(checkpoint.with_suffix(TRAINED_SUFFIX), _get_key(cell))
        if trained and (files := _score_stored_weights(cell, dataset, trained)):
            return files
        if cell.eval_task:
            raise ModelError("a new instance cannot load the weights of the training task's cell")
        model, trained = _train(cell, dataset, checkpoint)
        return score_trained_model(model, trained, cell.identity, cell.compute, dataset)


@contextmanager
def open_cell(cell: Cell, report: ProgressCallback) -> Iterator[Dataset]:
    """Apply a planned cell's code and compute settings, and yield its dataset."""
    with _PROCESS_LOCK, pin_sources(cell.sources), cell.compute.apply_settings():
        dataset = cell.make_dataset(inspect_environment(cell.task), report)
        for split in ("validation", "decoder", "test"):  # Collection is not timed.
            dataset.get_split(split)
        _check_identity(cell, dataset)  # Last, so that the model is built right after its check.
        yield dataset


def _check_identity(cell: Cell, dataset: Dataset) -> None:
    """Raise `UsageError` if this process would not run what was planned."""
    local_identity = {
        "protocol_version": PROTOCOL_VERSION,
        "model_version": cell.model.get_version(),
        "task_version": dataset.task.version,
        "data_fingerprint": dataset.fingerprint,
    }
    _check_fields(cell, local_identity)
    if expected := cell.identity["model_behavior"]:
        behavior = cell.measure_behavior(dataset.env_metadata)
        if behavior and not behavior.matches(expected):
            raise UsageError(
                "the model's initial outputs or loss have changed since the sweep began: a file "
                "that it reads was edited, or its module draws random values on import. Run again"
            )


def _check_fields(cell: Cell, local_identity: dict[str, Any]) -> None:
    for name, value in local_identity.items():
        if value != cell.identity[name]:
            raise UsageError(
                f"{name} is {value} in the worker, but was {cell.identity[name]} when the sweep "
                "began. Install the same versions on every worker, and run again"
            )


def open_eval_dataset(cell: Cell, report: ProgressCallback) -> Dataset | None:
    """Return the episodes of a planned cell's `eval_task`, if it has one, inside `open_cell`."""
    if not cell.eval_task:
        return None
    dataset = cell.make_eval_dataset(inspect_environment(cell.eval_task), report)
    _check_fields(cell, {"eval_data_fingerprint": dataset.fingerprint})
    dataset.get_split("test")  # Collection is not timed.
    return dataset


def _get_key(cell: Cell) -> str:
    """Return a hash of everything that determines training. The protocol does not."""
    behavior = cell.identity["model_behavior"]
    identity = cell.identity | {"protocol_version": None, "model_behavior": str(behavior)}
    device_type = cell.compute.get_torch_device().type
    return hash_json([identity, cell.compute.get_hardware().precision, device_type])


def _train(
    cell: Cell, dataset: Dataset, checkpoint: Path | None
) -> tuple[WorldModel, TrainedModel]:
    """Train the model, and return a new instance that holds only what was saved."""
    device, hardware = cell.compute.get_torch_device(), cell.compute.get_hardware()
    run = Run(cell.seed, device, hardware.precision, on_point=partial(report_point, dataset.report))
    run.checkpoint = Checkpoint(checkpoint, _get_key(cell)) if checkpoint else None
    # Built first, because a file that the constructor reads may be edited during training.
    reloaded = cell.build_with_other_seed(dataset.env_metadata)
    model = cell.build(dataset.env_metadata).to(device)
    check_context(model)
    if model.is_trained():
        dataset.get_split("train")

    start = time.perf_counter()
    training = fit(model, dataset, run)
    seconds = run.resumed_seconds + time.perf_counter() - start
    weights = pack_weights(cell, model)
    try:
        load_weights(reloaded, weights)
    except UsageError as error:
        cause = " ".join(str(error.__cause__).split())[:400]
        raise ModelError(
            f"a new instance cannot load the saved weights: {cause} {ADVICE['save and load']}"
        ) from error
    check_reloaded_model(model, reloaded.to(device), dataset, device)
    trained = TrainedModel(weights, training, hardware, seconds, format_curve(run.curve))
    if checkpoint and training.batches:
        trained.save(checkpoint.with_suffix(TRAINED_SUFFIX), _get_key(cell))
    return reloaded, trained


def _score_stored_weights(cell: Cell, dataset: Dataset, trained: TrainedModel) -> Files | None:
    """Return None if the weights do not reproduce the model that was trained."""
    device, env_metadata = cell.compute.get_torch_device(), dataset.env_metadata
    model, reloaded = cell.build(env_metadata), cell.build_with_other_seed(env_metadata)
    try:
        for instance in (model, reloaded):
            load_weights(instance, trained.weights)
    except UsageError:
        return None
    check_reloaded_model(model.to(device), reloaded.to(device), dataset, device)
    datasets = dataset, open_eval_dataset(cell, dataset.report)
    files = score_trained_model(reloaded, trained, cell.identity, cell.compute, *datasets)
    if cell.identity["model_version"] or (expected := trained.expected_separation) is None:
        return files
    # `separation` is the same in every protocol, so it reveals values missing from the weights.
    separation = Result.model_validate_json(files[RESULT_FILE]).scores["separation"] or 0
    is_reproduced = math.isclose(separation, expected, rel_tol=_SEPARATION_TOLERANCE, abs_tol=1e-6)
    return files if is_reproduced else None


def pack_weights(cell: Cell, model: WorldModel) -> bytes:
    """Return the weights file, whose header has what `load_model` needs to rebuild the model."""
    names = ("model", "model_version", "config_changes")
    return pack(model.state_dict(), {name: cell.identity[name] for name in names})


def load_weights(model: WorldModel, weights: bytes) -> None:
    """Load the contents of a weights file exactly as `load_model` would."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, WEIGHTS_FILE)
        path.write_bytes(weights)
        load_into(model, path)
