"""Environments as a user would write them."""

import gymnasium as gym
import numpy as np


class Walk(gym.Env):
    """A walk on a line beside a drifting value. Episodes end at any length, one step included."""

    observation_space = gym.spaces.Box(-100, 100, (2,), np.float64)
    action_space = gym.spaces.Discrete(3)

    def __init__(self):
        self.state = np.zeros(2)  # reused for every observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.np_random.integers(-4, 5), self.np_random.normal()
        return self.state, self.info(np.zeros(2))

    def step(self, action):
        delta = np.array([action - 1, 0.1 * np.cos(self.state[1])])
        self.state += delta
        return self.state, 1.0, bool(abs(self.state[0]) > 4), False, self.info(delta)

    def info(self, delta):
        return {
            "controllable": self.state[:1],
            "nuisance": self.state[1:],
            "delta_controllable": delta[:1],
            "delta_nuisance": delta[1:],
        }


class BranchingWalk(Walk):
    def counterfactual(self, actions):
        return np.asarray(actions, float)[:, None] - 1


gym.register("Walk-v0", Walk)
gym.register("BranchingWalk-v0", BranchingWalk)
