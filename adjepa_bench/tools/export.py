"""Export a task's training data, for training outside the harness."""

import itertools
import json
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from adjepa_bench.data.dataset import Dataset
from adjepa_bench.data.formats import MINARI_ABOUT_KEY, get_minari_root, import_minari
from adjepa_bench.data.sources import select_training_data
from adjepa_bench.errors import UsageError, make_unknown_name_error
from adjepa_bench.models.config import redact_paths
from adjepa_bench.protocol import PROTOCOL_VERSION, TRAINING_SPLITS
from adjepa_bench.runner.plan import resolve_seeds, resolve_tasks
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.utils.files import open_atomic, require_new_path

FORMAT_VERSION = 1
_EXPORTED_ARRAYS = ("observations", "actions", "rewards", "terminated", "lengths")


def export(
    task: str | Task,
    out: str | Path,
    *,
    format: str = "npz",
    split: str = "train",
    budget: str = "quick",
    seed: int = 0,
    video_dir: str | Path | None = None,
    policy: str | None = None,
) -> Path:
    """Write the episodes that `run` would train on, without their factors.

    Args:
        task: An id, `module:Id`, `file.py:Id` or a task.
        out: A new `.npz` file, or a new directory named like `my-data-v0` for Minari. Below
            Minari's root directory, the directories between the two are the dataset's namespace.
        format: "npz" or "minari".
        split: "train" or "validation".
        budget: Selects the number of episodes.
        seed: Selects the episodes.
        video_dir: The clips of a task with a video background.
        policy: A data policy's name, `module:Class` or `file.py:Class`. Default: the task's own.

    Returns:
        The path written.

    Raises:
        UsageError: An argument is invalid, or `out` exists.
    """
    if format not in _WRITERS:
        raise make_unknown_name_error("format", format, _WRITERS)
    if split not in TRAINING_SPLITS:
        raise make_unknown_name_error("split", split, TRAINING_SPLITS)
    (task,), (seed,) = resolve_tasks(task, None, video_dir), resolve_seeds(seed)
    task = select_training_data(task, policy)
    if task.dataset:
        raise UsageError(f"the task's training data is already stored, in {task.dataset.path}")
    dataset = Dataset(task, inspect_environment(task), task.get_budget(budget), seed)
    about = {
        "format_version": FORMAT_VERSION,
        "protocol_version": PROTOCOL_VERSION,
        "task": task.id,
        "task_options": redact_paths(dataset.env_metadata.options),
        "policy": Path(task.get_policy_name(split)).name,
        "split": split,
        "seed": seed,
        "budget": vars(dataset.budget),
        "data_fingerprint": dataset.fingerprint,
        "noop_action": dataset.env_metadata.noop_action.tolist(),
        "versions": dataset.env_metadata.versions,
    }
    path = require_new_path(out)
    _WRITERS[format](path, dataset, split, about)
    return path


def _write_npz(path: Path, dataset: Dataset, split: str, about: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {name: dataset.get_split(split)[name] for name in _EXPORTED_ARRAYS}
    arrays["about"] = np.array(json.dumps(about))
    with open_atomic(path) as file:
        np.savez_compressed(file, **arrays)


def _write_minari(path: Path, dataset: Dataset, split: str, about: dict[str, Any]) -> None:
    minari = import_minari()
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    dataset_id = _get_minari_id(path)
    episodes, env_metadata = dataset.get_split(split), dataset.env_metadata

    def make_buffer(index: int, length: int) -> Any:
        terminated = episodes["terminated"][index, :length]
        return EpisodeBuffer(
            id=index,
            observations=episodes["observations"][index, : length + 1],
            actions=episodes["actions"][index, :length],
            rewards=episodes["rewards"][index, :length],
            terminations=terminated,
            truncations=(np.arange(length) == length - 1) & ~terminated,
        )

    # Absolute, because Minari joins a relative path to itself when it measures a dataset.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent.absolute()) as staging:
        data_directory = Path(staging, path.name, "data")
        data_directory.mkdir(parents=True)
        storage = MinariStorage.new(
            data_directory,
            env_metadata.observation_space,
            env_metadata.action_space,
            _get_serializable_spec(dataset.task, split),
            jpeg_encoding=False,
        )
        storage.update_metadata(
            {
                "dataset_id": dataset_id,
                "minari_version": minari.__version__,
                MINARI_ABOUT_KEY: about,
            }
        )
        storage.update_episodes(
            itertools.starmap(make_buffer, enumerate(episodes.lengths.tolist()))
        )
        data_directory.parent.rename(path)


def _get_minari_id(path: Path) -> str:
    """Return the id under which Minari will list the dataset at `path`."""
    from minari.dataset.minari_dataset import parse_dataset_id

    root, location = get_minari_root().resolve(), path.resolve()
    dataset_id = location.relative_to(root).as_posix() if root in location.parents else path.name
    try:
        parse_dataset_id(dataset_id)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"a Minari dataset must be named like my-data-v0 or namespace/my-data-v0, "
            f"not {dataset_id!r}"
        ) from error
    return dataset_id


def _get_serializable_spec(task: Task, split: str) -> EnvSpec | None:
    """Return the spec from which Minari can recreate the environment, if JSON can hold it."""
    with closing(task.make_env(split)) as env:
        spec = env.spec
    if spec is None or any(wrapper.kwargs is None for wrapper in spec.additional_wrappers):
        return None
    try:
        spec.to_json()
    except TypeError, ValueError:  # The entry point is a class, or an argument is an object.
        return None
    return spec


_WRITERS = {"npz": _write_npz, "minari": _write_minari}
