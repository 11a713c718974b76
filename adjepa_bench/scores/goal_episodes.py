"""The episodes of a task's goal problem: their seeds, their goal windows, and running a policy."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from adjepa_bench.data.dataset import Dataset
from adjepa_bench.protocol import MAX_CONTEXT, PROTOCOL_VERSION, get_episode_seeds
from adjepa_bench.tasks.episodes import Arrays
from adjepa_bench.tasks.goal import Goal

_MAX_SIMULATOR_COUNT = 10  # Each takes memory. Other environments all run at once.


def get_goal_episodes(dataset: Dataset, goal: Goal) -> Arrays:
    """Return each episode's reset `seed` [E], goal `window` [E, 16, ...] and goal `state` [E, C].

    No episode starts within tolerance of its goal. A window shows a twin that rests at the goal.
    """
    count, noop_action = dataset.budget.goal_episodes, dataset.env_metadata.noop_action

    def collect() -> Iterator[Arrays]:
        seeds = iter(get_episode_seeds(dataset.seed, "goal"))
        nuisance_seeds = get_episode_seeds(dataset.seed, "twin")[::-1]  # The test twins count up.
        with closing(dataset.task.make_env("goal")) as env:
            for index in range(count):
                info = env.reset(seed=(seed := next(seeds)))[1]
                while goal.distance(info["controllable"], info["goal"]) <= max(goal.tolerances):
                    info = env.reset(seed=(seed := next(seeds)))[1]
                options = goal.get_solved_options(info) | {"nuisance_seed": nuisance_seeds[index]}
                observation, info = env.reset(seed=seed, options=options)
                window = [
                    observation,
                    *(env.step(noop_action[()])[0] for _ in range(MAX_CONTEXT - 1)),
                ]
                episode = {"seed": seed, "window": window, "state": info["controllable"]}
                yield {name: np.array([values]) for name, values in episode.items()}

    return dataset.get_cached_arrays(
        f"goals, protocol {PROTOCOL_VERSION}", get_goal_episodes, count, collect
    )


class PlanningEpisode:
    """One running episode, with the history that `encode` needs."""

    def __init__(self, env: Any, index: int, seed: int, goal: Goal, noop_action: np.ndarray):
        self.env, self.index, self._goal = env, index, goal
        observation, self.info = env.reset(seed=seed)
        self.rng = np.random.default_rng([seed, 1])  # not the stream that the reset used
        self.observations = deque([observation] * MAX_CONTEXT, maxlen=MAX_CONTEXT)
        self.actions = deque([noop_action] * MAX_CONTEXT, maxlen=MAX_CONTEXT)
        self._distances: list[float] = []

    def step(self, action: np.ndarray) -> None:
        observation, *_, self.info = self.env.step(action)
        self.observations.append(observation)
        self.actions.append(action)
        distance = self._goal.distance(self.info["controllable"], self.info["goal"])
        self._distances.append(float(distance))

    @property
    def distance(self) -> float:
        """The smallest tolerance at which this episode is a success."""
        if self._goal.hold_steps:
            return max(self._distances[-self._goal.hold_steps :])
        return min(self._distances)

    @property
    def is_finished(self) -> bool:
        """Whether no further step can change the outcome at any tolerance."""
        goal, step_count = self._goal, len(self._distances)
        if not goal.hold_steps:
            return step_count == goal.steps or (
                step_count > 0 and self.distance <= min(goal.tolerances)
            )
        return step_count == goal.steps


Policy = Callable[[list[PlanningEpisode]], Any]


def run_policies(policies: dict[str, Policy], dataset: Dataset, goal: Goal) -> Arrays:
    """Return each policy's `PlanningEpisode.distance` [E]. All get the same episodes."""
    seeds = get_goal_episodes(dataset, goal)["seed"].tolist()
    distances: dict[str, list[float]] = {name: [] for name in policies}
    with ExitStack() as stack:
        env_count = min(len(seeds), _MAX_SIMULATOR_COUNT) if dataset.task.pixels else len(seeds)
        envs = [stack.enter_context(dataset.task.make_env("goal")) for _ in range(env_count)]
        for first in range(0, len(seeds), env_count):
            for name, policy in policies.items():
                episodes = [
                    PlanningEpisode(
                        env, index, seeds[index], goal, dataset.env_metadata.noop_action
                    )
                    for env, index in zip(envs, range(first, len(seeds)), strict=False)
                ]
                while running := [episode for episode in episodes if not episode.is_finished]:
                    for episode, action in zip(running, policy(running), strict=True):
                        episode.step(action)
                distances[name] += [episode.distance for episode in episodes]
            dataset.report("planning", min(first + env_count, len(seeds)), len(seeds))
    return {name: np.array(values) for name, values in distances.items()}
