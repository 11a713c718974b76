"""Sample training batches and enforce `budget.batches` and `budget.frames`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adjepa_bench.data.dataset import Dataset
from adjepa_bench.errors import ModelError, UsageError
from adjepa_bench.utils.progress import ProgressCallback

_VALIDATION_BATCHES = 4


@dataclass(frozen=True)
class Batch:
    """B windows, each of `context` frames up to step 0 and then `horizon` transitions.

    Attributes:
        obs: [B, context + horizon, *shape], in the environment's dtype.
        actions: [B, context - 1 + horizon, ...]. `actions[:, i]` is taken at `obs[:, i]`.
        rewards: Of each action, 0 in padding. None unless the model sets `uses_reward`.
        real: bool [B, context - 1 + horizon], false for padding before an episode's start.
        context: The number of frames that `encode` receives.
        progress: The fraction of the budget used before this batch. The shared loop gives a
            capturable model a 0-dim float32 tensor on the device; otherwise it is a float.
        controllable: The true factors [B, context + horizon, C], only for `supervised`.
    """

    obs: Tensor
    actions: Tensor
    rewards: Tensor | None
    real: Tensor
    context: int
    progress: Any
    controllable: Tensor | None = None

    @property
    def horizon(self) -> int:
        """The number of transitions after step 0."""
        return self.obs.shape[1] - self.context

    def history(self, step: int = 0) -> tuple[Tensor, Tensor]:
        """Return the arguments of `encode` at `step`.

        Raises:
            IndexError: `step` is not from 0 to `horizon`.
        """
        if not 0 <= step <= self.horizon:
            raise IndexError(f"step {step} is outside this batch, whose horizon is {self.horizon}")
        end = step + self.context
        return self.obs[:, step:end], self.actions[:, step : end - 1]

    def action(self, step: int = 0) -> Tensor:
        """Return the action taken at `step`: [B, ...]."""
        return self.actions[:, self.context - 1 + step]

    def reward(self, step: int = 0) -> Tensor:
        """Return the reward for the action taken at `step`: [B].

        Raises:
            ModelError: The model does not set `uses_reward`.
        """
        if self.rewards is None:
            raise ModelError("to get rewards, a model must set uses_reward = True")
        return self.rewards[:, self.context - 1 + step]


class TrainingData:
    """The first argument of `fit`. A batch depends on the seed and its index, not on the device.

    Attributes:
        budget: The limits on the number and size of batches.
    """

    def __init__(
        self,
        dataset: Dataset,
        context: int,
        with_reward: bool,
        device: torch.device,
        with_factors: bool = False,
    ):
        if offline := dataset.task.dataset:
            if with_factors:
                raise UsageError("this model trains on the true factors, which a dataset lacks")
            if with_reward and not offline.has_rewards:
                raise UsageError(f"the model sets uses_reward, but {offline.path} has no rewards")
        self.budget = dataset.budget
        self._dataset, self._context, self._device = dataset, context, device
        self._with_reward, self._with_factors = with_reward, with_factors
        self._used = 0
        self._rows: dict[tuple[str, int], tuple[np.ndarray, np.ndarray]] = {}
        self._has_sampled = False

    @property
    def used(self) -> int:
        """How many of `budget.batches` have been drawn."""
        return self._used

    def skip_to(self, used: int) -> None:
        """Continue after `used` batches, as when resuming. The remaining batches do not change."""
        self._used = max(self._used, used)

    def sample(self, horizon: int = 1, size: int | None = None) -> Batch:
        """Return the next training batch.

        Args:
            horizon: Transitions in each window.
            size: Windows in the batch. Default: as many as `budget.frames` allows.

        Raises:
            ModelError: The budget is used up, or `horizon` or `size` is out of range.
        """
        if not self._has_sampled:
            self._has_sampled = True
            self._dataset.get_split("train").move_to_device_if_fits(self._device)
        batch = self._gather("train", self._used, horizon, size)
        self.count_batch()
        return batch

    def batches(self, horizon: int = 1, size: int | None = None) -> Iterator[Batch]:
        """Yield `sample(horizon, size)` until the budget is used up."""
        while self._used < self.budget.batches:
            yield self.sample(horizon, size)

    def validation(self, horizon: int = 1, size: int | None = None) -> list[Batch]:
        """Return the same four batches of held-out episodes at every call, outside the budget."""
        return [self._gather("validation", i, horizon, size) for i in range(_VALIDATION_BATCHES)]

    def count_batch(self) -> None:
        """Charge one batch to the budget. Raise `ModelError` if none is left."""
        if self._used >= self.budget.batches:
            raise ModelError(f"the model asked for more than its {self.budget.batches} batches")
        self._used += 1
        self._dataset.report("training", self._used, self.budget.batches)

    def copy_with_report(self, report: ProgressCallback) -> TrainingData:
        """Return a picklable copy with no open split and no batch used, which calls `report`."""
        dataset = replace(self._dataset, report=report)
        return TrainingData(
            dataset, self._context, self._with_reward, self._device, self._with_factors
        )

    def open_splits(self) -> None:
        """Open the training and validation episodes now, instead of at first use."""
        for split in ("train", "validation"):
            self._dataset.get_split(split)

    def make_device_sampler(
        self, horizon: int, size: int | None, max_count: int
    ) -> DeviceSampler | None:
        """Return the shared loop's sampler for captured steps.

        Returns:
            None if the training split would take over half of the GPU's free memory.
        """
        episodes = self._dataset.get_split("train")
        names = ["observations", "actions", "rewards", *["controllable"] * self._with_factors]
        byte_count = sum(episodes[name].nbytes for name in names)
        if (
            self._device.type == "cuda"
            and byte_count > torch.cuda.mem_get_info(self._device)[0] / 2
        ):
            return None

        def choose_next(count: int) -> tuple[np.ndarray, np.ndarray]:
            indices = np.arange(self._used, self._used + count)
            rows = [self._choose_rows("train", index, horizon, size) for index in indices.tolist()]
            return np.array(rows), indices / self.budget.batches

        return DeviceSampler(
            {name: torch.tensor(episodes[name], device=self._device) for name in names},
            self._dataset.env_metadata.noop_action,
            choose_next,
            context=self._context,
            horizon=horizon,
            max_count=max_count,
            with_reward=self._with_reward,
        )

    def _choose_rows(
        self, split: str, index: int, horizon: int, size: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the episode and the time of each window's step 0."""
        episodes, frame_count = self._dataset.get_split(split), self._context + horizon
        if (split, horizon) not in self._rows:
            self._rows[split, horizon] = episodes.get_rows(horizon)
        episode, time = self._rows[split, horizon]
        if horizon < 1 or not len(episode):
            max_length = episodes.lengths.max()
            raise ModelError(f"horizon must be from 1 to {max_length}, an episode, not {horizon}")
        size = self.budget.frames // frame_count if size is None else size
        if not 0 < size * frame_count <= self.budget.frames:
            raise ModelError(
                f"a batch of {size} windows of {frame_count} frames does not fit the "
                f"{self.budget.name} budget's {self.budget.frames} frames"
            )
        rng = np.random.default_rng([self._dataset.seed, index, split == "train", 1])
        chosen = rng.integers(len(episode), size=size)
        return episode[chosen], time[chosen]

    def _gather(self, split: str, index: int, horizon: int, size: int | None) -> Batch:
        episodes, context, device = self._dataset.get_split(split), self._context, self._device
        episode, time = self._choose_rows(split, index, horizon, size)
        obs, actions = episodes.get_window(episode, time, context, horizon)
        rewards = episodes.get_recent_rewards(episode, time + horizon, context + horizon - 1).to(
            device
        )
        return Batch(
            obs.to(device),
            actions.to(device),
            rewards.nan_to_num() if self._with_reward else None,
            ~rewards.isnan(),
            context,
            self._used / self.budget.batches,
            episodes.get_controllable(episode, time, context, horizon).to(device)
            if self._with_factors
            else None,
        )


class DeviceSampler:
    """Gathers the batches of `TrainingData.sample` with device operators at fixed addresses."""

    def __init__(
        self,
        arrays: dict[str, Tensor],
        noop_action: np.ndarray,
        choose_next: Callable[[int], tuple[np.ndarray, np.ndarray]],
        *,
        context: int,
        horizon: int,
        max_count: int,
        with_reward: bool,
    ) -> None:
        device = arrays["actions"].device
        self._arrays, self._choose_next = arrays, choose_next
        self._context, self._with_reward = context, with_reward
        self._noop_action = torch.tensor(noop_action).to(arrays["actions"])
        self._offsets = torch.arange(1 - context, horizon + 1, device=device)
        row_shape = choose_next(1)[0].shape[1:]  # [2, B]: episodes and times
        self._rows = torch.zeros(max_count, *row_shape, dtype=torch.int64, device=device)
        self._progress = torch.zeros(max_count, dtype=torch.float32, device=device)
        self._cursor = torch.zeros(1, dtype=torch.int64, device=device)

    def load_indices(self, count: int) -> None:
        """Copy the indices of the next `count` batches to the device."""
        rows, progress = self._choose_next(count)
        self._rows[:count].copy_(torch.from_numpy(rows))
        self._progress[:count].copy_(torch.from_numpy(progress).float())
        self._cursor.zero_()

    def gather_batch(self) -> Batch:
        """Return the next loaded batch. The caller charges it to the budget."""
        episode, time = self._rows.index_select(0, self._cursor)[0, :, :, None]
        progress = self._progress.index_select(0, self._cursor)[0]
        self._cursor.add_(1)
        times = time + self._offsets
        is_real, times = times[:, :-1] >= 0, times.clamp(min=0)

        def take(name: str, times: Tensor) -> Tensor:
            values = self._arrays[name]
            flat_index = times.add(episode, alpha=values.shape[1]).flatten()
            return values.flatten(0, 1).index_select(0, flat_index).unflatten(0, times.shape)

        actions = take("actions", times[:, :-1])
        mask = is_real.view(*is_real.shape, *[1] * self._noop_action.ndim)
        return Batch(
            take("observations", times),
            actions.where(mask, self._noop_action),
            take("rewards", times[:, :-1]).masked_fill(~is_real, 0) if self._with_reward else None,
            is_real,
            self._context,
            progress,
            take("controllable", times) if "controllable" in self._arrays else None,
        )
