"""Simulate the rewards of plans from an environment's current state, without changing it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from distractor_envs.dmc import DMCVectorEnv


def simulate_rewards(env: Any, plans: np.ndarray) -> np.ndarray:
    """Return the reward of each step of each plan, 0 after an episode's end.

    Args:
        env: A `DynamicsVectorEnv` of N environments, or an unwrapped `FactorEnv`, for which N is 1.
        plans: P sequences of H valid actions for each environment, [N, P, H, ...].

    Returns:
        float64 [N, P, H].
    """
    if isinstance(env, DMCVectorEnv):
        return _simulate_dmc_rewards(env, plans)
    snapshot = env.snapshot()
    return run_plans(env, plans, lambda: env.restore(snapshot))


def run_plans(env: Any, plans: np.ndarray, restore_state: Callable[[], Any]) -> np.ndarray:
    """Compute `simulate_rewards` with real steps, and call `restore_state` after each plan."""
    rewards = np.zeros(plans.shape[:3])
    for index in range(plans.shape[1]):
        running = np.ones(len(plans), bool)
        for step in range(plans.shape[2]):
            actions = plans[:, index, step].copy()
            outcome = env.step(actions if isinstance(env, VectorEnv) else actions[0])
            rewards[:, index, step] = running * np.ravel(outcome[1])
            running &= ~np.logical_or(outcome[2], outcome[3])
            if not running.any():
                break
        restore_state()
    return rewards


def _simulate_dmc_rewards(env: Any, plans: np.ndarray) -> np.ndarray:
    """Step the physics alone: rendering costs about 30 times as much."""
    dynamics, (env_count, plan_count, horizon) = env._dynamics, plans.shape[:3]
    states, goals = (env._state[name].repeat(plan_count, axis=0) for name in ("agent", "goal"))
    rewards = np.empty((env_count * plan_count, horizon))
    for step in range(horizon):
        actions = plans[:, :, step].reshape(len(states), -1)
        states, rewards[:, step] = dynamics.simulator.step_states_with_rewards(
            states, goals, actions, dynamics._action_repeat
        )
    remaining_counts = env.episode_steps - env._step_counts
    is_running = np.arange(horizon) < remaining_counts[:, None, None]
    return rewards.reshape(plans.shape[:3]) * is_running
