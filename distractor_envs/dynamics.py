"""Environments defined by pure functions of a state, shared by the single and vector classes."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np

from distractor_envs.base import FactorEnv, Factors

State = dict[str, Any]


class Dynamics(ABC):
    """Pure functions of a state, a dict of arrays that have one leading batch axis or none.

    `state["agent"]` is the controllable part, and no other entry affects how it changes. The
    attributes have the same meaning as those of `FactorEnv`.
    """

    observation_space: gym.spaces.Box
    action_space: gym.Space[Any]
    factor_names: dict[str, tuple[str, ...]]
    factor_periods: dict[str, Any] = {}
    noop_action: Any
    episode_steps: int
    settings: tuple[Any, ...]
    reset_options: tuple[str, ...] = ()
    provenance: dict[str, str] = {}  # identifies external data, such as video clips

    @abstractmethod
    def create_states(self, keys: np.ndarray, options: dict[str, Any]) -> State:
        """Return N start states from uint64 `keys` [N, 2]: controllable key, nuisance key."""

    @abstractmethod
    def move_agent(self, agent: Any, action: Any) -> Any:
        """Return the next `agent`. The batch axes of `agent` and `action` broadcast."""

    @abstractmethod
    def get_controllable(self, agent: Any) -> np.ndarray:
        """Return the `controllable` vector [..., C] of `agent`."""

    @abstractmethod
    def advance_state(self, state: State, action: Any) -> State:
        """Return the next state, without mutating `state`."""

    @abstractmethod
    def compute_outcome(self, state: State) -> tuple[Any, Any]:
        """Return the reward for reaching `state`, and whether `state` is terminal."""

    @abstractmethod
    def get_observation(self, state: State) -> np.ndarray:
        """Return the observation as a new array."""

    @abstractmethod
    def get_factors(self, state: State) -> Factors:
        """Return `controllable`, `nuisance` and any other info vectors."""

    @abstractmethod
    def render_frame(self, state: State) -> np.ndarray:
        """Return a new uint8 RGB frame [H, W, 3] of one unbatched state."""

    def simulate_plans(self, agent: Any, plans: np.ndarray) -> np.ndarray:
        """Return `controllable` [..., P, H, C] along `plans` [P, H, ...]."""
        trajectory = []
        for actions in plans.swapaxes(0, 1):
            agent = self.move_agent(agent, actions)
            trajectory.append(self.get_controllable(agent))
        return np.stack(trajectory, axis=-2)


def get_row(state: State, index: int) -> State:
    """Return one unbatched state of a batch."""
    return {name: values[index] for name, values in state.items()}


class DynamicsEnv(FactorEnv):
    """The single environment of `dynamics_class`, which receives `dynamics_kwargs`."""

    dynamics_class: type[Dynamics]

    def __init__(self, render_mode: str | None = None, **dynamics_kwargs: Any):
        self._dynamics = dynamics = self.dynamics_class(**dynamics_kwargs)
        super().__init__(dynamics.settings, dynamics.episode_steps, render_mode)
        self.observation_space = dynamics.observation_space
        self.action_space = dynamics.action_space
        self.factor_names = dynamics.factor_names
        self.factor_periods = dynamics.factor_periods
        self.noop_action = dynamics.noop_action
        self.reset_options = dynamics.reset_options
        self.provenance = dynamics.provenance

    def _start_episode(self, keys: np.ndarray, options: dict[str, Any]) -> None:
        self._set_state(get_row(self._dynamics.create_states(keys[None], options), 0))

    def _apply_action(self, action: Any) -> tuple[float, bool]:
        self._set_state(self._dynamics.advance_state(self._state, action))
        reward, terminated = self._dynamics.compute_outcome(self._state)
        return float(reward), bool(terminated)

    def _get_factors(self) -> Factors:
        return self._factors

    def _get_observation(self) -> np.ndarray:
        return self._dynamics.get_observation(self._state)

    def _simulate_plans(self, plans: np.ndarray) -> np.ndarray:
        return self._dynamics.simulate_plans(self._state["agent"], plans)

    def _get_state(self) -> State:
        return self._state

    def _set_state(self, state: State) -> None:
        self._state, self._factors = state, self._dynamics.get_factors(state)

    def _render_frame(self) -> np.ndarray:
        return self._dynamics.render_frame(self._state)
