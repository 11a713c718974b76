"""The interface of every environment: factor info, snapshots, counterfactuals and twins."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from distractor_envs.checks import (
    validate_actions,
    validate_choice,
    validate_factor_periods,
    validate_integer,
    validate_reset_options,
)
from distractor_envs.rng import draw_episode_keys

Factors = dict[str, np.ndarray]
FACTORS = ("controllable", "nuisance")


def compute_delta(current: np.ndarray, previous: np.ndarray, period: Any = None) -> np.ndarray:
    """Return `current - previous` in float32, wrapped to [-period / 2, period / 2].

    `period` is a number or one for each entry of the last axis. None or 0 means no wrapping.
    """
    if current.dtype.kind == "b":  # Subtracting bytes is twice as fast as converting both operands.
        delta = (current.view(np.int8) - previous.view(np.int8)).astype(np.float32)
    else:
        delta = np.subtract(current, previous, dtype=np.float32)
    if period is None:
        return delta
    period = np.asarray(period, np.float32)
    return delta - period * np.rint(delta / np.where(period, period, np.inf))


def make_factor_info(
    current: Factors, previous: Factors, periods: dict[str, Any]
) -> dict[str, Any]:
    """Return float32 copies of `current`, with `delta_controllable` and `delta_nuisance`."""
    info = {name: value.astype(np.float32) for name, value in current.items()}
    for name in FACTORS:
        info["delta_" + name] = compute_delta(current[name], previous[name], periods.get(name))
    return info


@dataclass(frozen=True)
class Snapshot:
    """An environment's complete state. It can be pickled, and restored any number of times."""

    settings: tuple[Any, ...]
    step_count: Any
    rng_state: Any
    state: Any

    def check_settings(self, settings: tuple[Any, ...]) -> None:
        """Raise `ValueError` if the snapshot was taken under other `settings`."""
        if settings != self.settings:
            raise ValueError(f"the snapshot has settings {self.settings}; expected {settings}")


class FactorEnv(gym.Env[np.ndarray, Any], ABC):
    """Base class of environments whose `info` holds their controllable and nuisance factors.

    A subclass sets the spaces, `factor_names` and `noop_action`, and implements the abstract
    methods. This class validates input, counts steps and builds `info`.

    Args:
        settings: The values that must be equal for a snapshot to be restored.
        episode_steps: The time limit, reported as truncation.
        render_mode: None or `"rgb_array"`.

    Attributes:
        factor_names: The name of each entry of `controllable` and of `nuisance`.
        factor_periods: The period of each factor that wraps: one number for all of its entries,
            or one for each, where 0 means that the entry does not wrap.
        noop_action: The action that applies no control.
        reset_options: The keys that `reset` accepts in `options`, besides `nuisance_seed`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    factor_names: dict[str, tuple[str, ...]]
    factor_periods: dict[str, Any] = {}
    noop_action: Any
    reset_options: tuple[str, ...] = ()

    def __init__(self, settings: tuple[Any, ...], episode_steps: int, render_mode: str | None):
        self.episode_steps = validate_integer("episode_steps", episode_steps, 1)
        self.render_mode = validate_choice("render_mode", render_mode, (None, "rgb_array"))
        self._settings = settings
        self._step_count = -1

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode.

        Args:
            seed: Determines the controllable start state and the distractors.
            options: `nuisance_seed` replaces the distractors and keeps the controllable start
                state. `reset_options` lists the other keys.

        Returns:
            The observation and `info`, whose deltas are zero.

        Raises:
            ValueError: For an unknown option, or an invalid seed or option value.
        """
        options = validate_reset_options(options, ("nuisance_seed", *self.reset_options))
        super().reset(seed=None if seed is None else validate_integer("seed", seed, 0))
        keys = draw_episode_keys(self.np_random, options.pop("nuisance_seed", None))
        self._start_episode(keys, options)
        factors = self._get_factors()
        if self._step_count < 0:
            validate_factor_periods(self.factor_periods, {n: len(factors[n]) for n in FACTORS})
        self._step_count = 0
        return self._get_observation(), make_factor_info(factors, factors, self.factor_periods)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Apply `action`.

        Returns:
            The observation, the reward, `terminated`, `truncated` and `info`.

        Raises:
            ValueError: If `action` is outside the action space. Nothing is clipped.
        """
        self._require_reset()
        previous = self._get_factors()
        reward, terminated = self._apply_action(validate_actions(self.action_space, action))
        self._step_count += 1
        truncated = self._step_count >= self.episode_steps
        info = make_factor_info(self._get_factors(), previous, self.factor_periods)
        return self._get_observation(), reward, terminated, truncated, info

    def render(self) -> Any:
        """Return a uint8 RGB frame [H, W, 3], or None if `render_mode` is None."""
        self._require_reset()
        return self._render_frame() if self.render_mode else None

    def snapshot(self) -> Snapshot:
        """Return the complete state, including the random generator and the step count."""
        self._require_reset()
        rng_state, state = self.np_random.bit_generator.state, copy.deepcopy(self._get_state())
        return Snapshot(self._settings, self._step_count, rng_state, state)

    def restore(self, snapshot: Snapshot) -> np.ndarray:
        """Set the state to `snapshot`, which may come from another instance.

        Returns:
            The observation of that state.

        Raises:
            ValueError: If `snapshot` is of an environment with other settings.
        """
        snapshot.check_settings(self._settings)
        self._set_state(copy.deepcopy(snapshot.state))
        self._step_count = snapshot.step_count
        self.np_random.bit_generator.state = snapshot.rng_state
        return self._get_observation()

    def foresee(self, plans: Any) -> np.ndarray:
        """Simulate plans from the current state, without changing it.

        Args:
            plans: P sequences of H actions, [P, H, ...].

        Returns:
            `controllable` after each action, float32 [P, H, C].

        Raises:
            ValueError: If `plans` has another shape, or an action outside the action space.
        """
        self._require_reset()
        plans = validate_actions(self.action_space, plans, 2)
        return self._simulate_plans(plans).astype(np.float32)

    def counterfactual(self, actions: Any) -> np.ndarray:
        """Simulate one step of each action from the current state, without changing it.

        Args:
            actions: K actions, [K, ...].

        Returns:
            The `delta_controllable` of each action, float32 [K, C].

        Raises:
            ValueError: If `actions` has another shape, or an action outside the action space.
        """
        outcomes = self.foresee(validate_actions(self.action_space, actions, 1)[:, None])[:, 0]
        current = self._get_factors()["controllable"]
        return compute_delta(outcomes, current, self.factor_periods.get("controllable"))

    def _require_reset(self) -> None:
        if self._step_count < 0:
            raise gym.error.ResetNeeded("call reset() first")

    @abstractmethod
    def _start_episode(self, keys: np.ndarray, options: dict[str, Any]) -> None:
        """Draw the controllable start state from `keys[:1]` and the distractors from `keys[1:]`."""

    @abstractmethod
    def _apply_action(self, action: Any) -> tuple[float, bool]:
        """Apply a validated action. Return the reward and whether the episode terminated."""

    @abstractmethod
    def _get_factors(self) -> Factors:
        """Return `controllable`, `nuisance` and other info vectors, which no later step mutates."""

    @abstractmethod
    def _get_observation(self) -> np.ndarray:
        """Return the observation as a new array."""

    @abstractmethod
    def _simulate_plans(self, plans: np.ndarray) -> np.ndarray:
        """Return `controllable` [P, H, C] along `plans` [P, H, ...], leaving the state as it is."""

    @abstractmethod
    def _get_state(self) -> Any:
        """Return the state as a picklable object. The caller copies it."""

    @abstractmethod
    def _set_state(self, state: Any) -> None:
        """Adopt a copy of a value that `_get_state` returned."""

    @abstractmethod
    def _render_frame(self) -> np.ndarray:
        """Return a new uint8 RGB frame [H, W, 3]."""
