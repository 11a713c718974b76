"""The interface of a data policy, which chooses the actions of the training episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from gymnasium.vector import VectorEnv

from adjepa_bench.errors import UsageError
from adjepa_bench.tasks.adapter import EnvAdapter
from adjepa_bench.tasks.goal import Goal
from distractor_envs import lookahead, rng

_POLICY_STREAM = np.uint64(0x706F6C696379)  # separates a policy's keys from any other use of a seed


def choose_rows(mask: np.ndarray, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
    """Return, for each episode, its row of `if_true` [E, ...] where `mask` [E] holds."""
    return np.where(mask.reshape(-1, *[1] * (if_false.ndim - 1)), if_true, if_false)


@dataclass(frozen=True)
class PolicySpec:
    """What a policy knows about its task.

    Attributes:
        action_space: Discrete, or a bounded Box with one axis.
        goal: The task's goal-reaching problem, or None.
        record_factors: Given an episode count and a step count, returns `controllable` and
            `nuisance` [N, ...] of all the states of fixed episodes under the uniform policy.
    """

    action_space: Any
    goal: Goal | None
    record_factors: Callable[[int, int], dict[str, np.ndarray]]


class PolicyState:
    """The current step of E episodes that run in lockstep.

    Attributes:
        seeds: The reset seeds, uint64 [E].
        time: The number of steps taken so far.
        observations: [E, ...].
        info: The environment's `info`, with each numeric value as an array [E, ...].
        uniform_actions: The actions [E, ...] that the uniform policy takes on this step.
        past_actions: The actions taken so far, [E, time, ...].
    """

    time: int
    observations: np.ndarray
    info: dict[str, np.ndarray]
    uniform_actions: np.ndarray
    past_actions: np.ndarray

    def __init__(self, seeds: Sequence[int], env: Any):
        self.seeds, self._env = np.array(seeds, np.uint64), env
        self._keys = rng.derive_next_key(self.seeds[:, None] ^ _POLICY_STREAM)

    def draw_uniform(self, count: int) -> np.ndarray:
        """Return new uniform values in [0, 1), [E, count]. Each row depends on its seed alone."""
        self._keys = rng.derive_next_key(self._keys)
        return rng.draw_uniform(self._keys, count)

    def draw_normal(self, count: int) -> np.ndarray:
        """Return new standard normal values [E, count]. Each row depends on its seed alone."""
        self._keys = rng.derive_next_key(self._keys)
        return rng.draw_normal(self._keys, count)

    def foresee(self, plans: np.ndarray) -> np.ndarray:
        """Return `controllable` [E, P, H, C] along `plans` [P, H, ...] in each episode."""
        if isinstance(self._env, VectorEnv):
            return self._env.foresee(plans)  # type: ignore[attr-defined]
        if not self._env.has_wrapper_attr("foresee"):
            raise UsageError("the policy calls foresee, which the environment does not define")
        return np.asarray(self._env.get_wrapper_attr("foresee")(plans))[None]

    def simulate_rewards(self, plans: np.ndarray) -> np.ndarray:
        """Return the rewards [E, P, H] along `plans` [E, P, H, ...], 0 after an episode's end."""
        if not isinstance(self._env, EnvAdapter):
            return lookahead.simulate_rewards(self._env.unwrapped, plans)

        # A user's wrappers have no snapshots, but a seed repeats its episode.
        def replay_episode() -> None:
            self._env.reset(seed=int(self.seeds[0]))
            for action in self.past_actions[0].copy():
                self._env.step(action)

        return lookahead.run_plans(self._env, plans, replay_episode)


class Policy:
    """Base class of data policies.

    One instance runs many batches of episodes, and the batch size varies with the machine. An
    episode's actions must therefore depend only on its own row of the state.

    Attributes:
        version: Must increase whenever a built-in policy's actions change.
        reads_distractors: False if the actions are the same under any distractors, which lets
            the regimes of a DMC task share their rendered frames. A subclass does not inherit it.
    """

    version: ClassVar[int] = 1
    reads_distractors: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        cls.reads_distractors = vars(cls).get("reads_distractors", True)

    def __init__(self, spec: PolicySpec):
        self.spec = spec

    def choose_actions(self, state: PolicyState) -> np.ndarray:
        """Return an action for each episode, [E, ...]. Reset any memory when `state.time` is 0."""
        raise NotImplementedError(f"{type(self).__name__} must define choose_actions(state)")
