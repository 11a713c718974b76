"""All the episodes of one task, budget and seed, shared by every model."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adjepa_bench.data.cache import get_cached_arrays
from adjepa_bench.data.collect import apply_overlay, collect_episodes, make_episode_request
from adjepa_bench.data.offline import OfflineSplit
from adjepa_bench.protocol import TRAINING_SPLITS, Budget
from adjepa_bench.tasks.base import OfflineDataset, Task
from adjepa_bench.tasks.episodes import Arrays
from adjepa_bench.tasks.fingerprint import compute_fingerprint
from adjepa_bench.tasks.global_rng import preserve_global_rng
from adjepa_bench.tasks.identity import describe_value
from adjepa_bench.tasks.inspection import (
    EnvMetadata,
    check_environment_unchanged,
    inspect_environment,
)
from adjepa_bench.tasks.policies import UNIFORM, load_policy
from adjepa_bench.tasks.registry import get_task
from adjepa_bench.utils.hashing import hash_json
from adjepa_bench.utils.imports import hash_source
from adjepa_bench.utils.progress import ProgressCallback, ignore_progress

_EPISODE_FORMAT_VERSION = 1  # Increment it when the arrays of a split change for every task.


class Episodes:
    """One split. A row is an episode and a time, given as two int64 arrays of the same length."""

    def __init__(self, arrays: Arrays, noop_action: np.ndarray):
        self.arrays = {name: np.asarray(values) for name, values in arrays.items()}
        self.lengths = self.arrays["lengths"]
        with warnings.catch_warnings(action="ignore"):  # torch warns about read-only memory.
            self._flat: dict[str, Tensor] = {
                name: torch.from_numpy(self.arrays[name]).flatten(0, 1)
                for name in ("observations", "controllable", "actions", "rewards")
                if name in arrays  # A user's dataset has no factors.
            }
        self._step_count = self.arrays["actions"].shape[1]
        # Append a padding row, which represents every step before an episode's start.
        for name, padding in {"actions": noop_action, "rewards": np.nan}.items():
            values = self._flat[name]
            self._flat[name] = torch.cat([values, torch.tensor(padding)[None].to(values)])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def move_to_device_if_fits(self, device: torch.device) -> None:
        """Move to a GPU, if that leaves half of its free memory to the model."""
        size = sum(values.nbytes for values in self._flat.values())
        if device.type == "cuda" and size < torch.cuda.mem_get_info(device)[0] / 2:
            self._flat = {name: values.to(device) for name, values in self._flat.items()}

    def get_rows(self, ahead: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return the episode and time [N] of every row followed by at least `ahead` steps."""
        episode, time = np.nonzero(np.arange(self._step_count + 1) + ahead <= self.lengths[:, None])
        return episode, time

    def get_window(
        self, episode: np.ndarray, time: np.ndarray, context: int, ahead: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return observations [B, context + ahead, ...] and the actions between them, one fewer.

        Before an episode's start, its first frame repeats under the no-op action.
        """
        frames = self._gather(
            "observations", self._get_window_indices(episode, time, context, ahead)
        )
        return frames, self.get_recent_actions(episode, time + ahead, context + ahead - 1)

    def get_controllable(
        self, episode: np.ndarray, time: np.ndarray, context: int, ahead: int
    ) -> Tensor:
        """Return the true state at each frame of `get_window`: [B, context + ahead, C]."""
        return self._gather("controllable", self._get_window_indices(episode, time, context, ahead))

    def get_recent_actions(self, episode: np.ndarray, time: np.ndarray, count: int) -> Tensor:
        """Return the `count` actions that led to each row: [B, count, ...]."""
        return self._gather("actions", self._get_recent_indices(episode, time, count))

    def get_recent_rewards(self, episode: np.ndarray, time: np.ndarray, count: int) -> Tensor:
        """Return the rewards of those actions, NaN before the episode's start: [B, count]."""
        return self._gather("rewards", self._get_recent_indices(episode, time, count))

    def _get_window_indices(
        self, episode: np.ndarray, time: np.ndarray, context: int, ahead: int
    ) -> np.ndarray:
        times = (time[:, None] + np.arange(1 - context, ahead + 1)).clip(min=0)
        return episode[:, None] * (self._step_count + 1) + times

    def _get_recent_indices(self, episode: np.ndarray, time: np.ndarray, count: int) -> np.ndarray:
        times = time[:, None] + np.arange(-count, 0)
        padding = len(self.lengths) * self._step_count
        return np.where(times < 0, padding, episode[:, None] * self._step_count + times)

    def _gather(self, name: str, index: np.ndarray) -> Tensor:
        source, flat = self._flat[name], torch.from_numpy(index.ravel())
        if source.is_cuda:
            flat = flat.pin_memory().to(source.device, non_blocking=True)
        return source.index_select(0, flat).view(*index.shape, *source.shape[1:])


@dataclass(frozen=True)
class Dataset:
    """The splits of one task, budget and seed. Each is collected or opened on first use."""

    task: Task
    env_metadata: EnvMetadata
    budget: Budget
    seed: int
    report: ProgressCallback = ignore_progress
    _open_splits: dict[str, Episodes] = field(default_factory=dict, init=False)

    @cached_property
    def fingerprint(self) -> str:
        """The `data_fingerprint` of results on this dataset."""
        options, action_space = self.env_metadata.options, self.env_metadata.action_space
        return compute_fingerprint(self.task, options, action_space, self.budget, self.seed)

    def get_split(self, name: str) -> Episodes:
        """Return the episodes of the split `name`, collecting them if they are not cached.

        Collection uses as many processes as torch has threads, if the task is slow enough.
        """
        if name not in self._open_splits:
            arrays = self._get_split_arrays(name)
            self._open_splits[name] = Episodes(arrays, self.env_metadata.noop_action)
        return self._open_splits[name]

    def get_cached_arrays(
        self, name: str, maker: Any, row_count: int, produce: Callable[[], Iterable[Arrays]]
    ) -> Arrays:
        """Return cached arrays that are derived from this dataset.

        Args:
            name: Distinguishes the arrays from others of the same dataset.
            maker: The function that computes them. A change to its code invalidates them.
            row_count: The length of every array.
            produce: Yields the arrays in consecutive pieces, on a cache miss.
        """
        settings = hash_json(describe_value([self.task.goal, self.task.split_kwargs]))
        key = {"fingerprint": self.fingerprint, "settings": settings, "code": hash_source(maker)}
        return self._get_arrays(name, key, row_count, produce)

    def _get_split_arrays(self, name: str) -> Arrays:
        task, env_metadata = self.task, self.env_metadata
        if name == "train" and task.dataset:
            return self._get_offline_arrays(task.dataset)
        request = make_episode_request(task, env_metadata, self.budget, self.seed, name)
        policy_name = task.get_policy_name(name)
        policy_class = load_policy(policy_name)
        overlay = None if policy_class.reads_distractors else task.get_overlay(name)

        def produce() -> Iterator[Arrays]:
            if overlay and overlay.clean_env_id != task.id:
                clean_task = get_task(overlay.clean_env_id, **overlay.clean_env_kwargs)
                if policy_name != clean_task.get_policy_name(name):
                    clean_task = replace(clean_task, policy=policy_name)
                clean = replace(self, task=clean_task, env_metadata=inspect_environment(clean_task))
                clean_arrays = clean._get_split_arrays("test" if name == "twin" else name)
                pieces = apply_overlay(overlay, clean_arrays, request)
            else:
                core_count = torch.get_num_threads()
                pieces = collect_episodes(task, env_metadata, name, request, core_count)
            return self._report_pieces(f"collecting {name} episodes", pieces, len(request.seeds))

        # The scoring splits are shared by every source of training data.
        ignored = set(env_metadata.training_options)
        if name in TRAINING_SPLITS:
            ignored &= {"dataset_sha256"}
        options = {key: value for key, value in env_metadata.options.items() if key not in ignored}
        inputs: list[Any] = [vars(request), task.split_kwargs.get(name), options]
        if policy_name != UNIFORM:
            inputs.append(policy_class.version)
        key = {"format": _EPISODE_FORMAT_VERSION, "inputs": hash_json(describe_value(inputs))}
        return self._get_arrays(name, key, len(request.seeds), produce)

    def _get_offline_arrays(self, dataset: OfflineDataset) -> Arrays:
        split = OfflineSplit(dataset, self.env_metadata, self.budget, self.seed)
        stage = f"reading {split.lengths.sum()} of the dataset's {dataset.lengths.sum()} steps"
        key = {"format": _EPISODE_FORMAT_VERSION, "fingerprint": self.fingerprint}
        return self._get_arrays(
            "dataset",
            key,
            split.row_count,
            lambda: self._report_pieces(stage, split.iter_rows(), split.row_count),
        )

    def _report_pieces(
        self, stage: str, pieces: Iterable[Arrays], row_count: int
    ) -> Iterator[Arrays]:
        done_count = 0
        for piece in pieces:
            done_count += len(piece["lengths"])
            self.report(stage, done_count, row_count)
            yield piece

    def _get_arrays(
        self,
        name: str,
        key: dict[str, Any],
        row_count: int,
        produce: Callable[[], Iterable[Arrays]],
    ) -> Arrays:
        def produce_checked() -> Iterator[Arrays]:
            check_environment_unchanged(self.task, self.env_metadata)
            yield from produce()
            check_environment_unchanged(self.task, self.env_metadata)

        identity = {"name": name, "task": self.task.id, "version": self.task.version}
        key = identity | key | {"versions": self.env_metadata.versions}
        # A model's random numbers must not depend on whether the cache was hit.
        with preserve_global_rng(), torch.random.fork_rng(devices=[]):
            return get_cached_arrays(key, row_count, produce_checked)
