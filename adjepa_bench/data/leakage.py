"""Detect a dataset that holds episodes on which the model will be scored.

The scoring episodes' actions are random, so a long enough run of them identifies an episode. This
needs no simulator, and holds for frames that were rendered elsewhere or edited afterwards.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from adjepa_bench.protocol import Budget
from adjepa_bench.tasks.fingerprint import sample_seeds_and_actions
from distractor_envs import rng

# A chance match between 200,000 training steps and 30,000 scoring steps has probability 5e-6.
_MIN_RUN_BITS = 50
_BITS_PER_FLOAT = 20
_SCORING_SPLITS = ("test", "decoder")  # Twins have the test's actions, and goals have a planner's.


class LeakageDetector:
    """Finds runs of actions that belong to the scoring episodes of one budget and seed."""

    def __init__(self, space: Any, budget: Budget, seed: int):
        if isinstance(space, gym.spaces.Discrete):
            bits_per_step = math.log2(space.n)
        else:
            bits_per_step = _BITS_PER_FLOAT * max(int((space.high > space.low).sum()), 1)
        self._run_length = math.ceil(_MIN_RUN_BITS / bits_per_step)
        value_count = self._run_length * math.prod(space.shape)
        self._multipliers = rng.draw_bits(np.zeros(1, np.uint64), value_count) | np.uint64(1)
        self._hashes_by_split = {}
        for split in _SCORING_SPLITS:
            actions = sample_seeds_and_actions(space, budget, seed, split)[1]
            hashes = [self._hash_runs(episode_actions) for episode_actions in actions]
            self._hashes_by_split[split] = set(np.concatenate(hashes).tolist())

    def find_split(self, actions: np.ndarray) -> str | None:
        """Return the scoring split with which an episode's `actions` [T, ...] share a run."""
        hashes = self._hash_runs(actions).tolist()
        for split, scoring_hashes in self._hashes_by_split.items():
            if not scoring_hashes.isdisjoint(hashes):
                return split
        return None

    def _hash_runs(self, actions: np.ndarray) -> np.ndarray:
        if len(actions) < self._run_length:
            return np.zeros(0, np.uint64)
        values = actions.view(np.uint32) if actions.dtype == np.float32 else actions
        runs = sliding_window_view(values.astype(np.uint64).ravel(), len(self._multipliers))
        return runs[:: actions[0].size] @ self._multipliers
