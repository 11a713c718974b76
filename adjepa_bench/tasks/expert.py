"""The expert policy: a planner on the simulator, which needs no script for any task."""

from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.tasks.goal import Goal
from adjepa_bench.tasks.policy import Policy, PolicyState, choose_rows
from distractor_envs import rng

_DISCOUNT = 0.98
_TIE_MARGIN = 1e-6
# The plan count, the horizon and the steps between two searches. The discrete tasks are games,
# whose rewards come long after the actions that earn them.
_DISCRETE_SEARCH, _CONTINUOUS_SEARCH = (8, 48, 16), (16, 16, 4)


def _map_uniform_to_actions(values: np.ndarray, space: Any) -> np.ndarray:
    """Map `values` [..., A] in [0, 1) to actions. A is 1 for a discrete space."""
    if isinstance(space, gym.spaces.Discrete):
        return (values[..., 0] * space.n).astype(np.int64)
    return (space.low + values * (space.high - space.low)).astype(np.float32)


class Expert(Policy):
    """Approaches the task's goal if it has one, and otherwise maximizes the simulator's reward."""

    noise_probability = 0.1  # of a uniform action
    reads_distractors = False

    def choose_actions(self, state: PolicyState) -> np.ndarray:
        goal = self.spec.goal
        actions = self._approach_goal(state, goal) if goal else self._maximize_reward(state)
        is_noise = state.draw_uniform(1)[:, 0] < self.noise_probability
        return choose_rows(is_noise, state.uniform_actions, actions)

    def _approach_goal(self, state: PolicyState, goal: Goal) -> np.ndarray:
        space = self.spec.action_space
        if isinstance(space, gym.spaces.Discrete):
            plans = np.arange(space.n)[:, None]
        else:  # A vector environment's `foresee` takes the same plans for all of its episodes.
            shape = (goal.plans, goal.horizon, *space.shape)
            key = rng.derive_next_key(np.array([state.time], np.uint64))
            values = rng.draw_uniform(key, int(np.prod(shape))).reshape(shape)
            plans = _map_uniform_to_actions(values, space)
        distances = goal.distance(state.foresee(plans), state.info["goal"][:, None, None])
        costs = distances.sum(axis=2) + _TIE_MARGIN * state.draw_uniform(len(plans))
        return plans[costs.argmin(axis=1), 0]

    def _maximize_reward(self, state: PolicyState) -> np.ndarray:
        space, episodes = self.spec.action_space, np.arange(len(state.seeds))
        is_discrete = isinstance(space, gym.spaces.Discrete)
        plan_count, horizon, interval = _DISCRETE_SEARCH if is_discrete else _CONTINUOUS_SEARCH
        if state.time % interval == 0:
            shape = (plan_count, horizon, 1 if is_discrete else space.shape[0])
            values = state.draw_uniform(int(np.prod(shape))).reshape(-1, *shape)
            # A plan holds each action for all, a half, a quarter or an eighth of the horizon.
            hold_steps = horizon >> np.arange(plan_count)[:, None] % 4
            steps = np.arange(horizon) // hold_steps
            plans = _map_uniform_to_actions(values[:, np.arange(plan_count)[:, None], steps], space)
            if state.time > 0:  # The rest of the current plan competes last, and so loses ties.
                plans[:, -1, :-interval] = self._plans[:, interval:]
            returns = (state.simulate_rewards(plans) * _DISCOUNT ** np.arange(horizon)).sum(axis=2)
            self._plans: np.ndarray = plans[episodes, returns.argmax(axis=1)]
        return self._plans[:, state.time % interval]


class Mixed(Expert):
    """The expert in every second episode, and the uniform policy in the others."""

    reads_distractors = False

    def choose_actions(self, state: PolicyState) -> np.ndarray:
        is_expert = state.seeds % 2 == 0
        if not is_expert.any():
            return state.uniform_actions
        return choose_rows(is_expert, super().choose_actions(state), state.uniform_actions)
