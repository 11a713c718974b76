"""Native vector environments: the values of `SyncVectorEnv`, computed in one batch."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from distractor_envs.base import FACTORS, FactorEnv, Snapshot, compute_delta, make_factor_info
from distractor_envs.checks import (
    validate_actions,
    validate_choice,
    validate_factor_periods,
    validate_integer,
    validate_reset_options,
)
from distractor_envs.dynamics import Dynamics, State, get_row
from distractor_envs.rng import draw_episode_keys


def _add_masks(info: dict[str, Any], mask: np.ndarray) -> dict[str, Any]:
    """Apply Gymnasium's layout: rows outside `mask` are zero, and `_key` is the mask of `key`."""
    if not mask.all():
        for values in info.values():
            values[~mask] = 0
    return info | {"_" + name: mask.copy() for name in info}


class DynamicsVectorEnv(VectorEnv):
    """The vector environment of `dynamics_class`.

    Args:
        num_envs: The number of environments, N.
        autoreset_mode: `"NextStep"`, `"SameStep"` or `"Disabled"`.
        max_episode_steps: Shortens the time limit, as a `TimeLimit` around each environment would.
        render_mode: None or `"rgb_array"`.
        **dynamics_kwargs: The arguments of the single environment.
    """

    dynamics_class: type[Dynamics]

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
        **dynamics_kwargs: Any,
    ):
        self.num_envs = validate_integer("num_envs", num_envs, 1)
        self._dynamics = dynamics = self.dynamics_class(**dynamics_kwargs)
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {**FactorEnv.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = validate_choice("render_mode", render_mode, (None, "rgb_array"))
        self.single_observation_space = dynamics.observation_space
        self.single_action_space = dynamics.action_space
        self.observation_space = batch_space(dynamics.observation_space, self.num_envs)
        self.action_space = batch_space(dynamics.action_space, self.num_envs)
        self.factor_names = dynamics.factor_names
        self.factor_periods = dynamics.factor_periods
        validate_factor_periods(
            self.factor_periods, {n: len(self.factor_names[n]) for n in FACTORS}
        )
        self.noop_action = dynamics.noop_action
        self.provenance = dynamics.provenance
        self.episode_steps = validate_integer("episode_steps", dynamics.episode_steps, 1)
        if max_episode_steps is not None:
            limit = validate_integer("max_episode_steps", max_episode_steps, 1)
            self.episode_steps = min(self.episode_steps, limit)
        self._settings = (*dynamics.settings, f"{num_envs} environments")
        self._rngs_and_seeds: list[Any] = [None] * num_envs
        self._state: State = {}
        self._step_counts = np.zeros(num_envs, np.int64)
        self._ended = np.zeros(num_envs, bool)
        self._all_envs_mask = np.ones(num_envs, bool)

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """The random generator of each environment."""
        return tuple(self._get_rng_and_seed(index)[0] for index in range(self.num_envs))

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each environment's random generator."""
        return tuple(self._get_rng_and_seed(index)[1] for index in range(self.num_envs))

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode in each environment, or in those of `options["reset_mask"]`.

        Args:
            seed: One seed for each environment, or an integer: environment i gets `seed + i`.
            options: The single environment's options, which apply to all environments.
                `nuisance_seed` may also hold one value for each environment.

        Returns:
            The observations [N, ...] and the batched `info`.

        Raises:
            ValueError: For an unknown option, or an invalid seed or option value.
        """
        known_options = ("reset_mask", "nuisance_seed", *self._dynamics.reset_options)
        options = validate_reset_options(options, known_options)
        mask = np.asarray(options.pop("reset_mask", self._all_envs_mask))
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise ValueError(f"reset_mask must hold {self.num_envs} booleans, not {mask!r}")
        if not mask.all():
            self._require_reset()
        if seed is not None and np.isscalar(seed):
            first_seed = validate_integer("seed", seed, 0)
            seed = range(first_seed, first_seed + self.num_envs)
        seeds = self._broadcast_to_envs("seed", seed)
        nuisance_seeds = self._broadcast_to_envs(
            "nuisance_seed", options.pop("nuisance_seed", None)
        )
        indices = np.flatnonzero(mask)
        for index in indices:
            if seeds[index] is not None:
                env_seed = validate_integer("seed", seeds[index], 0)
                self._rngs_and_seeds[index] = seeding.np_random(env_seed)
        self._start_episodes(indices, options, nuisance_seeds)
        info = _add_masks(self._make_info(self._state), mask)
        return self._dynamics.get_observation(self._state), info

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Apply `actions` [N, ...], and reset ended episodes as `autoreset_mode` specifies.

        Returns:
            The batched observations, rewards, `terminated`, `truncated` and `info`.

        Raises:
            ValueError: If `actions` has another shape, or an action outside the action space.
            gymnasium.error.ResetNeeded: If autoreset is disabled and an episode has ended.
        """
        self._require_reset()
        actions = validate_actions(self.single_action_space, actions, 1)
        if len(actions) != self.num_envs:
            raise ValueError(f"{self.num_envs} environments got {len(actions)} actions")
        reset_indices = self._ended.nonzero()[0]
        if self.autoreset_mode is AutoresetMode.DISABLED and len(reset_indices):
            raise gym.error.ResetNeeded("an episode has ended: reset it with a reset_mask")

        previous, self._state = self._state, self._dynamics.advance_state(self._state, actions)
        self._step_counts += 1
        self._start_episodes(reset_indices)
        rewards, terminated = self._dynamics.compute_outcome(self._state)
        rewards, terminated = rewards.astype(np.float64), terminated.copy()
        rewards[reset_indices], terminated[reset_indices] = 0, False
        truncated = self._step_counts >= self.episode_steps
        self._ended = terminated | truncated

        final_info = {}
        if self.autoreset_mode is AutoresetMode.SAME_STEP and self._ended.any():
            reset_indices = self._ended.nonzero()[0]
            final_info = self._make_final_info(previous)
            self._start_episodes(reset_indices)
        info = self._make_info(previous)
        info["delta_controllable"][reset_indices] = info["delta_nuisance"][reset_indices] = 0
        info = _add_masks(info, self._all_envs_mask) | final_info
        return self._dynamics.get_observation(self._state), rewards, terminated, truncated, info

    def render(self) -> Any:
        """Return a uint8 RGB frame of each environment, or None if `render_mode` is None."""
        self._require_reset()
        if not self.render_mode:
            return None
        states = (get_row(self._state, index) for index in range(self.num_envs))
        return tuple(map(self._dynamics.render_frame, states))

    def foresee(self, plans: Any) -> np.ndarray:
        """Simulate the same plans from each environment's state, without changing it.

        Args:
            plans: P sequences of H actions, [P, H, ...].

        Returns:
            `controllable` after each action, float32 [N, P, H, C].

        Raises:
            ValueError: If `plans` has another shape, or an action outside the action space.
        """
        self._require_reset()
        plans = validate_actions(self.single_action_space, plans, 2)
        trajectories = self._dynamics.simulate_plans(self._state["agent"][:, None], plans)
        return trajectories.astype(np.float32, copy=False)

    def counterfactual(self, actions: Any) -> np.ndarray:
        """Simulate one step of the same actions from each environment's state, without changing it.

        Args:
            actions: K actions, [K, ...].

        Returns:
            The `delta_controllable` of each environment and action, float32 [N, K, C].

        Raises:
            ValueError: If `actions` has another shape, or an action outside the action space.
        """
        outcomes = self.foresee(validate_actions(self.single_action_space, actions, 1)[:, None])
        current = self._dynamics.get_controllable(self._state["agent"][:, None])
        return compute_delta(outcomes[:, :, 0], current, self.factor_periods.get("controllable"))

    def snapshot(self) -> Snapshot:
        """Return the complete state of every environment, including pending autoresets."""
        self._require_reset()
        rng_states = [rng.bit_generator.state for rng in self.np_random]
        state = copy.deepcopy((self._state, self._ended))
        return Snapshot(self._settings, self._step_counts.copy(), rng_states, state)

    def restore(self, snapshot: Snapshot) -> np.ndarray:
        """Set the state to `snapshot`, which may come from another instance.

        Returns:
            The observations of that state.

        Raises:
            ValueError: If `snapshot` has other settings or another `num_envs`.
        """
        snapshot.check_settings(self._settings)
        self._state, self._ended = copy.deepcopy(snapshot.state)
        self._step_counts = snapshot.step_count.copy()
        for rng, rng_state in zip(self.np_random, snapshot.rng_state, strict=True):
            rng.bit_generator.state = rng_state
        return self._dynamics.get_observation(self._state)

    def _get_rng_and_seed(self, index: int) -> tuple[np.random.Generator, int]:
        # Created on demand: a seeded reset would discard N generators.
        if self._rngs_and_seeds[index] is None:
            self._rngs_and_seeds[index] = seeding.np_random()
        return self._rngs_and_seeds[index]

    def _start_episodes(
        self, indices: np.ndarray, options: dict[str, Any] | None = None, nuisance_seeds: Any = None
    ) -> None:
        if not len(indices):
            return
        keys = [
            draw_episode_keys(self._get_rng_and_seed(i)[0], nuisance_seeds and nuisance_seeds[i])
            for i in indices.tolist()
        ]
        start_states = self._dynamics.create_states(np.array(keys), options or {})
        if len(indices) == self.num_envs:
            self._state = start_states
        else:
            for name, values in start_states.items():
                self._state[name][indices] = values
        self._step_counts[indices] = 0
        self._ended[indices] = False

    def _make_info(self, previous: State) -> dict[str, Any]:
        get_factors = self._dynamics.get_factors
        return make_factor_info(
            get_factors(self._state), get_factors(previous), self.factor_periods
        )

    def _make_final_info(self, previous: State) -> dict[str, Any]:
        observations = self._dynamics.get_observation(self._state)
        final_observations = np.full(self.num_envs, None, object)
        for index in np.flatnonzero(self._ended):
            final_observations[index] = observations[index].copy()
        return {
            "final_obs": final_observations,
            "_final_obs": self._ended.copy(),
            "final_info": _add_masks(self._make_info(previous), self._ended),
            "_final_info": self._ended.copy(),
        }

    def _broadcast_to_envs(self, name: str, value: Any) -> list[Any]:
        values = [value] * self.num_envs if value is None or np.isscalar(value) else list(value)
        if len(values) != self.num_envs:
            raise ValueError(f"{name} has {len(values)} values for {self.num_envs} environments")
        return values

    def _require_reset(self) -> None:
        if not self._state:
            raise gym.error.ResetNeeded("call reset() first")
