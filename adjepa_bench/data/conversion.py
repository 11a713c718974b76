"""Validate a stored episode against a task's spaces, and convert it to the harness's dtypes."""

from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.errors import UsageError
from adjepa_bench.tasks.base import is_image
from adjepa_bench.tasks.episodes import Arrays
from adjepa_bench.tasks.observations import (
    ObservationValidator,
    find_image_axes,
    move_channels_last,
)

_ACTION_TOLERANCE = 1e-5  # relative to the space's width, for float rounding


class EpisodeConverter:
    """Converts the episodes of one dataset."""

    def __init__(self, observation_space: gym.spaces.Box, action_space: Any):
        self._observation_space, self._action_space = observation_space, action_space
        self._validator = ObservationValidator(observation_space)
        self._is_image = is_image(observation_space)

    def convert_episode(self, episode: Arrays) -> Arrays:
        """Return `observations` [T + 1, ...], `actions` [T, ...] and any `rewards` [T].

        Raises:
            UsageError: A field is invalid. The message starts with its name.
        """
        for name, values in episode.items():
            if values.ndim == 0 or values.dtype.kind not in "biuf":
                raise UsageError(f"{name} is {values.dtype} {values.shape}; expected numeric rows")
        if not (step_count := len(episode["actions"])):
            raise UsageError("actions is empty")
        for name, values in episode.items():
            if len(values) != (expected := step_count + (name == "observations")):
                hint = ", including the one after the last action" * (name == "observations")
                raise UsageError(
                    f"{name} has {len(values)} rows for {step_count} actions; expected "
                    f"{expected}{hint}"
                )
            _check_finite(name, values, "NaN or infinite")

        with np.errstate(over="ignore"):
            converted = {
                "observations": self._convert_observations(episode["observations"]),
                "actions": self._convert_actions(episode["actions"]),
            }
            if "rewards" in episode:
                rewards = _match_shape("rewards", episode["rewards"], ())
                converted["rewards"] = rewards.astype(np.float32)
        for name, values in converted.items():
            if values.dtype != episode[name].dtype:
                _check_finite(name, values, f"too large for {values.dtype}")
        return {name: np.ascontiguousarray(values) for name, values in converted.items()}

    def _convert_observations(self, values: np.ndarray) -> np.ndarray:
        shape = self._observation_space.shape
        if self._is_image and values.shape[1:] != shape:
            # The same layouts as a user's environment may have.
            axes = find_image_axes(gym.spaces.Box(0, 255, values.shape[1:], np.uint8))
            if axes and move_channels_last(values[0], axes).shape == shape:
                values = np.stack([move_channels_last(frame, axes) for frame in values])
        values = _match_shape("observations", values, shape)
        try:
            return self._validator.validate(values)
        except UsageError as error:
            raise UsageError(f"observations: {error}") from error

    def _convert_actions(self, values: np.ndarray) -> np.ndarray:
        space = self._action_space
        values = _match_shape("actions", values, space.shape)
        if is_discrete := isinstance(space, gym.spaces.Discrete):
            is_valid = (values[:, None] == np.arange(space.n)).any(axis=1)
        else:
            margin = _ACTION_TOLERANCE * (space.high - space.low)
            is_valid = ((values >= space.low - margin) & (values <= space.high + margin)).all(1)
        if not is_valid.all():
            step = is_valid.argmin()
            raise UsageError(f"actions is {values[step]} at step {step}, which is not in {space}")
        if is_discrete:
            return values.astype(np.int64)
        return values.clip(space.low, space.high).astype(np.float32)


def _check_finite(name: str, values: np.ndarray, problem: str) -> None:
    if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
        step = is_finite.reshape(len(values), -1).all(axis=1).argmin()
        raise UsageError(f"{name} is {problem} at step {step}")


def _match_shape(name: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `values` as [T, *shape], from which they may differ only in axes of size 1."""
    if [n for n in values.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise UsageError(
            f"{name} has shape {values.shape[1:]} at each step, but the task's have shape {shape}"
        )
    return values.reshape(len(values), *shape)
