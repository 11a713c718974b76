"""Rebuild the model and the data of a finished cell, and refuse any that have changed since."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from adjepa_bench.errors import UsageError
from adjepa_bench.models.config import REDACTED_PATH_PREFIX, validate_config_changes
from adjepa_bench.models.registry import ModelReference, find_model
from adjepa_bench.models.weights import load_into, unpack
from adjepa_bench.protocol import PROTOCOL_VERSION
from adjepa_bench.results.schema import RESULT_FILE, WEIGHTS_FILE, Result, read_record
from adjepa_bench.results.versions import matches_identity
from adjepa_bench.runner.cell import Cell, open_cell, open_eval_dataset
from adjepa_bench.runner.compute import Compute
from adjepa_bench.runner.eval_tasks import add_eval_cells
from adjepa_bench.runner.plan import apply_video_dir, plan_cells
from adjepa_bench.runner.scoring import DECODER_FILE
from adjepa_bench.runner.seeding import set_global_seeds
from adjepa_bench.scores.context import ScoringContext
from adjepa_bench.scores.decoder import Decoder
from adjepa_bench.scores.oracle import make_evaluator
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.inspection import TRAINING_OPTION_NAMES
from adjepa_bench.tasks.registry import TASKS, get_task
from adjepa_bench.utils.hashing import hash_file
from adjepa_bench.utils.progress import ProgressCallback

# Entries of `task_options` that are not arguments of `gym.make`. No scoring episode depends on the
# training options, so a diagnosis needs neither the policy nor the dataset.
_PROVENANCE_OPTIONS = ("source", "video")

_MODEL_FIELDS = ("model_version", "model_source", "config_changes", "config", "model_behavior")
_TASK_FIELDS = ("task", "task_version", "task_options", "data_fingerprint")


def read_cell_result(directory: Path) -> Result:
    """Return the result in a cell's `directory`. Raise `UsageError` if it has none."""
    if not (directory / RESULT_FILE).is_file():
        raise UsageError(
            f"{directory} is not a directory with a {RESULT_FILE}. Name one cell, such as "
            "runs/MODEL/TASK/quick-seed0"
        )
    return read_record(Result, directory / RESULT_FILE)


def check_stored_cell(result: Result, directory: Path) -> None:
    """Raise `UsageError` unless `result` has the current protocol and its weights are intact."""
    if result.protocol_version != PROTOCOL_VERSION:
        raise UsageError(
            f"{directory} was scored under protocol {result.protocol_version}, not "
            f"{PROTOCOL_VERSION}. Repeat its command, which scores the stored weights, and then "
            "diagnose it"
        )
    weights_path = directory / WEIGHTS_FILE
    if not weights_path.is_file() or hash_file(weights_path) != result.weights_sha256:
        raise UsageError(f"{weights_path} is missing, or is not the file that the result scored")


def find_stored_model(result: Result, model: Any) -> ModelReference:
    """Return `model`, or by default the model that `result` names."""
    if model is not None:
        return find_model(model)
    try:
        reference = find_model(result.model.partition("@")[0])  # See `claim_model_name`.
        reference.load()
    except UsageError as error:
        raise UsageError(
            f"cannot load the cell's model {result.model}. Name it with "
            f"--model path/to/file.py:Class. Cause: {error}"
        ) from error
    return reference


def find_stored_tasks(
    result: Result, task: str | Task | None, eval_task: str | Task | None, video_dir: Any
) -> list[Task]:
    """Return the training task with its stored settings, and then the evaluation task, if any."""
    tasks = [_find_task(task, result.task, result.task_options, "task")]
    if result.eval_task:
        tasks.append(_find_task(eval_task, result.eval_task, result.eval_task_options, "eval-task"))
    elif eval_task is not None:
        raise UsageError("eval_task is given, but this cell was scored on its training task")
    return apply_video_dir(tasks, video_dir)


def _find_task(task: str | Task | None, task_id: str, options: dict[str, Any], flag: str) -> Task:
    given = task.env_kwargs if isinstance(task, Task) else {}
    ignored = (*_PROVENANCE_OPTIONS, *TRAINING_OPTION_NAMES, *given)
    env_kwargs = {name: value for name, value in options.items() if name not in ignored}
    _check_no_redacted_path(env_kwargs, flag)
    try:
        return get_task(task or task_id, **env_kwargs)
    except UsageError as error:
        if task is not None or task_id in TASKS:
            raise
        raise UsageError(
            f"cannot find the cell's task {task_id}. Name it with "
            f"--{flag} path/to/file.py:{task_id}"
        ) from error


def _check_no_redacted_path(settings: dict[str, Any], flag: str) -> None:
    for name, value in settings.items():
        if REDACTED_PATH_PREFIX in str(value):
            raise UsageError(
                f"the setting {name} was a local path, which results do not store. Give it again "
                f"as --{flag}.{name.replace('_', '-')}"
            )


def plan_stored_cell(
    result: Result,
    model: ModelReference,
    tasks: list[Task],
    config: dict[str, Any] | None,
    compute: Compute,
) -> Cell:
    """Return the cell that gave `result`, from `find_stored_model` and `find_stored_tasks`."""
    config = result.config_changes | validate_config_changes(config)
    _check_no_redacted_path(config, "model")
    has_behavior = result.model_behavior is not None
    cells = plan_cells(
        [model], tasks[:1], [result.seed], result.budget, config, compute, False, has_behavior
    )
    planned = add_eval_cells(cells, tasks[1:])[0][-1]

    def check_fields(names: Sequence[str], subject: str, flags: str) -> None:
        for name in names:
            if not matches_identity(result, {name: identity.get(name)}):
                raise UsageError(
                    f"{subject} has changed since this cell ran: its {name} differs from the "
                    f"result's. Name the original with {flags}, or run the cell again"
                )

    identity = dict(planned.identity)
    if training := {k: v for k, v in result.task_options.items() if k in TRAINING_OPTION_NAMES}:
        identity["task_options"] = identity["task_options"] | training
        identity["data_fingerprint"] = result.data_fingerprint  # which hashes the training options
    # The tasks come first, because a model's behavior depends on their spaces.
    check_fields(_TASK_FIELDS, f"the task {result.task}", "--task or --video-dir")
    if result.eval_task:
        names = [f"eval_{name}" for name in _TASK_FIELDS]
        check_fields(names, f"the task {result.eval_task}", "--eval-task or --video-dir")
    check_fields(_MODEL_FIELDS, f"the model {result.model}", "--model")
    return planned.cell


@contextmanager
def open_stored_cell(
    cell: Cell, directory: Path, report: ProgressCallback
) -> Iterator[ScoringContext]:
    """Yield the context in which `run` scored the weights in `directory`."""
    with open_cell(cell, report) as dataset:
        device = cell.compute.get_torch_device()
        model = cell.build_with_other_seed(dataset.env_metadata)
        load_into(model, directory / WEIGHTS_FILE)
        eval_dataset = open_eval_dataset(cell, report)
        set_global_seeds(cell.seed)
        evaluator = make_evaluator(model.to(device), device)
        context = ScoringContext(evaluator, dataset)
        if (decoder_path := directory / DECODER_FILE).exists():
            context.decoder = Decoder.from_state(unpack(decoder_path)[0], device)
        yield ScoringContext(evaluator, eval_dataset, context) if eval_dataset else context
