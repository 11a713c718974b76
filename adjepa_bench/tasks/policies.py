"""The built-in data policies, and the lookup of a policy by name or by `file.py:Class`."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.errors import UsageError, make_unknown_name_error
from adjepa_bench.tasks.expert import Expert, Mixed
from adjepa_bench.tasks.policy import Policy, PolicySpec, PolicyState, choose_rows
from adjepa_bench.utils.imports import load_module, split_reference
from distractor_envs import rng

UNIFORM = "uniform"


def _map_normal_to_box(values: np.ndarray, space: gym.spaces.Box) -> np.ndarray:
    """Map standard normal `values` [E, A] to actions that are uniform in `space`."""
    quantiles = (1 + np.vectorize(math.erf)(values / math.sqrt(2))) / 2
    return np.clip(space.low + quantiles * (space.high - space.low), space.low, space.high)


class Uniform(Policy):
    """Independent uniform actions."""

    reads_distractors = False

    def choose_actions(self, state: PolicyState) -> np.ndarray:
        return state.uniform_actions


class Smooth(Policy):
    """Temporally correlated actions, each of which is still uniform on its own."""

    reads_distractors = False
    correlation = 0.8  # of consecutive steps

    def choose_actions(self, state: PolicyState) -> np.ndarray:
        space = self.spec.action_space
        if isinstance(space, gym.spaces.Discrete):
            if state.time == 0:
                return state.uniform_actions
            repeats = state.draw_uniform(1)[:, 0] < self.correlation
            return choose_rows(repeats, state.past_actions[:, -1], state.uniform_actions)
        noise = state.draw_normal(space.shape[0])
        if state.time > 0:
            noise = self.correlation * self._noise + math.sqrt(1 - self.correlation**2) * noise
        self._noise: np.ndarray = noise
        return _map_normal_to_box(noise, space)


class Confounded(Policy):
    """Mostly a fixed random linear function of the nuisance factors, and otherwise uniform."""

    probability = 0.95
    calibration_shape = (32, 24)  # uniform episodes, and steps of each

    def __init__(self, spec: PolicySpec):
        super().__init__(spec)
        # Without standardization, the factors' offsets would select one action nearly always.
        nuisance = spec.record_factors(*self.calibration_shape)["nuisance"].astype(float)
        self._mean, deviations = nuisance.mean(axis=0), nuisance.std(axis=0)
        is_varying = np.ptp(nuisance, axis=0) > 0
        if not is_varying.any():
            raise UsageError("the confounded policy needs nuisance factors that vary")
        space = spec.action_space
        score_count = int(space.n) if isinstance(space, gym.spaces.Discrete) else space.shape[0]
        keys = rng.derive_next_key(np.arange(score_count, dtype=np.uint64)[:, None])
        self._weights = rng.draw_normal(keys, len(deviations))
        self._weights /= np.where(is_varying, deviations, np.inf)
        self._weights /= self._compute_scores(nuisance).std(axis=0)[:, None]

    def choose_actions(self, state: PolicyState) -> np.ndarray:
        space, scores = self.spec.action_space, self._compute_scores(state.info["nuisance"])
        is_discrete = isinstance(space, gym.spaces.Discrete)
        actions = scores.argmax(axis=1) if is_discrete else _map_normal_to_box(scores, space)
        is_confounded = state.draw_uniform(1)[:, 0] < self.probability
        return choose_rows(is_confounded, actions, state.uniform_actions)

    def _compute_scores(self, nuisance: np.ndarray) -> np.ndarray:
        # Not a matrix product, whose rounding depends on the number of rows.
        return np.einsum("ed,ad->ea", nuisance - self._mean, self._weights)


POLICIES: dict[str, type[Policy]] = {
    UNIFORM: Uniform,
    "smooth": Smooth,
    "expert": Expert,
    "mixed": Mixed,
    "confounded": Confounded,
}


def load_policy(name: str) -> type[Policy]:
    """Return the class of a key of `POLICIES`, of `module:Class` or of `file.py:Class`.

    Raises:
        UsageError: `name` is unknown, cannot be imported, or does not name a `Policy`.
    """
    if name in POLICIES:
        return POLICIES[name]
    module_path, class_name = split_reference(name)
    if not module_path:
        raise make_unknown_name_error("policy", name, POLICIES)
    policy_class: Any = getattr(load_module(module_path), class_name, None)
    if not isinstance(policy_class, type) or not issubclass(policy_class, Policy):
        raise UsageError(f"{module_path} has no subclass of Policy named {class_name!r}")
    return policy_class
