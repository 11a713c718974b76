"""Identify a user's dataset by its content, and turn it into a cell's training split."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.data.conversion import EpisodeConverter
from adjepa_bench.data.formats import DatasetReader, open_dataset
from adjepa_bench.data.leakage import LeakageDetector
from adjepa_bench.errors import UsageError
from adjepa_bench.protocol import Budget
from adjepa_bench.tasks.base import OfflineDataset
from adjepa_bench.tasks.episodes import Arrays
from adjepa_bench.tasks.inspection import EnvMetadata

_MAX_PADDING_FACTOR = 4
_SUBSET_STREAM = 2**16  # separates the subset's generator from those of the splits


def scan_dataset(path: Path, env_metadata: EnvMetadata) -> tuple[OfflineDataset, dict[str, Any]]:
    """Validate and hash every episode. Return the dataset's identity, and `DatasetReader.about`.

    Raises:
        UsageError: The dataset cannot be read, or does not fit the environment's spaces.
    """
    digest, lengths = hashlib.sha256(), []
    with open_dataset(path) as reader:
        for episode in _iter_converted_episodes(reader, env_metadata, digest):
            lengths.append(len(episode["actions"]))
        if not lengths:
            raise UsageError("it has no episodes")
    dataset = OfflineDataset(path, digest.hexdigest(), "rewards" in episode, np.array(lengths))
    return dataset, reader.about


def _iter_converted_episodes(
    reader: DatasetReader, env_metadata: EnvMetadata, digest: Any
) -> Iterator[Arrays]:
    """Yield each episode after adding it to `digest`, which the file's format does not affect."""
    space = env_metadata.action_space
    if reader.action_space is not None and not _is_same_space(reader.action_space, space):
        raise UsageError(f"its action_space is {reader.action_space}, but the task's is {space}")
    converter = EpisodeConverter(env_metadata.observation_space, space)
    for index, stored in enumerate(reader.episodes):
        try:
            episode = converter.convert_episode(stored)
        except UsageError as error:
            raise UsageError(f"episode {index}: {error}") from error
        for name, values in episode.items():
            digest.update(f"{name} {values.dtype.str} {values.shape}".encode())
            digest.update(values.data)
        yield episode


def _is_same_space(actual: Any, expected: Any) -> bool:
    """Compare two action spaces, whatever their dtypes."""
    if isinstance(expected, gym.spaces.Discrete):
        return isinstance(actual, type(expected)) and (actual.start, actual.n) == (0, expected.n)
    if not isinstance(actual, gym.spaces.Box) or actual.shape != expected.shape:
        return False
    return np.allclose([actual.low, actual.high], [expected.low, expected.high])


class OfflineSplit:
    """The part of a dataset that one budget and seed train on.

    Attributes:
        lengths: The number of steps used of each of the dataset's episodes, 0 if it is left out.
        row_count: The number of rows that `iter_rows` yields.
    """

    def __init__(
        self, dataset: OfflineDataset, env_metadata: EnvMetadata, budget: Budget, seed: int
    ):
        self._dataset, self._env_metadata = dataset, env_metadata
        self._budget, self._seed = budget, seed
        max_step_count = budget.train_episodes * budget.episode_steps
        # In random order, because a dataset is often sorted by the skill of its policy.
        order = np.random.default_rng([seed, _SUBSET_STREAM]).permutation(len(dataset.lengths))
        shuffled = dataset.lengths[order]
        self.lengths = np.zeros_like(shuffled)
        self.lengths[order] = (max_step_count - (shuffled.cumsum() - shuffled)).clip(0, shuffled)

        # Rows are padded to one length, so an outlier is divided among several rows.
        max_padded_count = max(_MAX_PADDING_FACTOR * self.lengths.sum(), max_step_count)
        max_row_length = math.ceil(max_padded_count / np.count_nonzero(self.lengths))
        self._row_length = min(int(self.lengths.max()), max_row_length)
        self.row_count = int(np.ceil(self.lengths / self._row_length).sum())

    def iter_rows(self) -> Iterator[Arrays]:
        """Yield the split's arrays, one row at a time.

        Raises:
            UsageError: The dataset has changed since `scan_dataset`, or holds scoring episodes.
        """
        detector = LeakageDetector(self._env_metadata.action_space, self._budget, self._seed)
        digest = hashlib.sha256()
        with open_dataset(self._dataset.path) as reader:
            episodes = _iter_converted_episodes(reader, self._env_metadata, digest)
            for index, episode in enumerate(episodes):
                if split := detector.find_split(episode["actions"]):
                    raise UsageError(
                        f"episode {index}: actions repeats those of a {split} episode of seed "
                        f"{self._seed}, which is used for scoring. Remove it from the dataset"
                    )
                length = int(self.lengths[index]) if index < len(self.lengths) else 0
                for start in range(0, length, self._row_length):
                    yield self._make_row(episode, start, min(self._row_length, length - start))
            if digest.hexdigest() != self._dataset.sha256:
                raise UsageError("it changed after this run started. Run again to use it")

    def _make_row(self, episode: Arrays, start: int, length: int) -> Arrays:
        row = {"lengths": np.array([length])}
        default_rewards = np.zeros(start + length, np.float32)
        for name, values in ({"rewards": default_rewards} | episode).items():
            extra_count = name == "observations"
            row[name] = np.zeros(
                (1, self._row_length + extra_count, *values.shape[1:]), values.dtype
            )
            used = values[start : start + length + extra_count]
            row[name][0, : len(used)] = used
        return row
