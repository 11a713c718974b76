"""Measure which of an Atari game's factors the action moves.

    python benchmarks/atari_factors.py [ID ...]

From states of the uniform policy, each action is held for 1 and for 8 steps. The table gives the
percentage of states in which a factor then differs between two actions.
"""

import sys

import gymnasium as gym
import numpy as np

from distractor_envs import FAMILIES

HORIZONS = (1, 8)
SEEDS, STATES_PER_EPISODE, STEPS_BETWEEN_STATES = range(100, 120), 5, 19


def record_held_actions(env, step_count):
    """Return the factors [actions, step_count, factors] while each action is held."""
    snapshot, paths = env.snapshot(), []
    for action in range(env.action_space.n):
        infos = [env.step(action)[4] for _ in range(step_count)]
        paths.append([np.r_[info["controllable"], info["nuisance"]] for info in infos])
        env.restore(snapshot)
    return np.array(paths)


def measure_dependence(env_id, seeds=SEEDS):
    """Return, by factor name, the fraction of states in which it differs at each of `HORIZONS`."""
    env, differences = gym.make(env_id).unwrapped, []
    for seed in seeds:
        env.reset(seed=seed)
        env.action_space.seed(seed)
        for _ in range(STATES_PER_EPISODE):
            for _ in range(STEPS_BETWEEN_STATES):
                env.step(env.action_space.sample())
            paths = record_held_actions(env, max(HORIZONS))
            differences.append(np.ptp(paths[:, np.subtract(HORIZONS, 1)], axis=0) > 0)
    names = (*env.factor_names["controllable"], *env.factor_names["nuisance"])
    return dict(zip(names, np.mean(differences, axis=0).T, strict=True))


if __name__ == "__main__":
    print(f"{'id':<26}{'factor':<16}" + "".join(f"{f'{h} step(s)':>11}" for h in HORIZONS))
    for env_id in sys.argv[1:] or ("Freeway-RAM-fs4-v0", *FAMILIES["atari"]):
        for name, fractions in measure_dependence(env_id).items():
            print(f"{env_id:<26}{name:<16}" + "".join(f"{value:>11.0%}" for value in fractions))
