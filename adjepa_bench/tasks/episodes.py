"""Run an environment on given seeds and actions, and record the episodes as arrays.

E episodes of at most T steps are a dict of arrays, zero past each episode's end: `lengths` [E];
`actions`, `rewards`, `terminated` [E, T, ...]; `observations` and each recorded `info` key
[E, T+1, ...]; and optionally `counterfactuals` [E, T, K, C].

This module does not import torch, so that collection processes start quickly.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.errors import UsageError
from adjepa_bench.protocol import MAX_SEED, get_episode_seeds
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.observations import ObservationValidator
from adjepa_bench.tasks.policies import UNIFORM, load_policy
from adjepa_bench.tasks.policy import Policy, PolicySpec, PolicyState
from distractor_envs.checks import validate_actions

Arrays = dict[str, np.ndarray]

_MAX_BATCH_EPISODES = 500
_MAX_BATCH_BYTES = 2**25


def sample_uniform_actions(
    space: Any, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Return uniform actions [*shape, ...]: int64, or float32 inside the Box."""
    if isinstance(space, gym.spaces.Discrete):
        return rng.integers(space.n, size=shape, dtype=np.int64)
    return rng.uniform(space.low, space.high, (*shape, *space.shape)).astype(np.float32)


@dataclass(frozen=True)
class EpisodeRequest:
    """The episodes to run, and what to record of them.

    Attributes:
        seeds: The reset seeds [E].
        actions: [E, T, ...]. A split's policy gets them as its uniform actions, and replaces them.
        info_keys: The entries of `info` to record.
        candidates: The actions [K, ...] whose counterfactuals to record at every step.
        nuisance_seeds: The values [E] of the reset option `nuisance_seed`.
    """

    seeds: Sequence[int]
    actions: np.ndarray
    info_keys: tuple[str, ...]
    candidates: np.ndarray | None = None
    nuisance_seeds: Sequence[int] | None = None

    def split(self, max_size: int) -> list[EpisodeRequest]:
        """Return the fewest consecutive requests of at most `max_size` episodes each."""
        total = len(self.seeds)
        size = math.ceil(total / math.ceil(total / max_size))
        return [
            replace(
                self,
                seeds=self.seeds[rows],
                actions=self.actions[rows],
                nuisance_seeds=self.nuisance_seeds and self.nuisance_seeds[rows],
            )
            for rows in (slice(first, first + size) for first in range(0, total, size))
        ]


def get_max_batch_size(observation_space: Any, step_count: int) -> int:
    """Return how many episodes of `step_count` steps to hold in memory at once."""
    episode_bytes = (step_count + 1) * observation_space.low.nbytes
    return min(max(_MAX_BATCH_BYTES // episode_bytes, 1), _MAX_BATCH_EPISODES)


def has_vector_env(task: Task) -> bool:
    """Return whether `task` is collected with a native vector environment."""
    return task.is_builtin and bool(task.get_registration().vector_entry_point)


def iter_episodes(
    task: Task, split: str, request: EpisodeRequest, max_batch_size: int
) -> Iterator[Arrays]:
    """Yield the requested episodes under the policy of `split`, at most `max_batch_size` at a time.

    Raises:
        UsageError: The environment or the policy returns a value of the wrong shape or outside
            its space.
    """
    policy = _make_policy(task, split)
    if has_vector_env(task):
        for size, batches in groupby(request.split(max_batch_size), lambda b: len(b.seeds)):
            envs: Any = gym.make_vec(task.id, size, **task.get_env_kwargs(split))
            with closing(envs):
                validator = ObservationValidator(envs.single_observation_space)
                yield from (_run_episodes(envs, batch, validator, policy) for batch in batches)
    else:
        with closing(task.make_env(split)) as env:
            yield from _iter_single_episodes(env, request, policy)


def _make_policy(task: Task, split: str) -> Policy | None:
    """Return None for the uniform policy, whose actions a request already holds."""
    if (name := task.get_policy_name(split)) == UNIFORM:
        return None
    with closing(task.make_env(split)) as env:
        space = env.action_space
    return load_policy(name)(PolicySpec(space, task.goal, partial(_record_factors, task, space)))


def make_probe_request(space: Any, episode_count: int, step_count: int) -> EpisodeRequest:
    """Return fixed episodes that belong to no split of any seed."""
    seeds = get_episode_seeds(MAX_SEED + 1, "train")[:episode_count]
    actions = sample_uniform_actions(space, (episode_count, step_count), np.random.default_rng(0))
    return EpisodeRequest(seeds, actions, ("controllable", "nuisance"))


def _record_factors(task: Task, space: Any, episode_count: int, step_count: int) -> Arrays:
    request = make_probe_request(space, episode_count, step_count)
    episodes = record_batch(replace(task, policy=UNIFORM), "train", request)
    is_recorded = np.arange(step_count + 1) <= episodes["lengths"][:, None]
    return {name: episodes[name][is_recorded] for name in request.info_keys}


def record_episodes(env: gym.Env[Any, Any], request: EpisodeRequest) -> Arrays:
    """Return the requested episodes, run one after another on `env`."""
    return _concatenate(list(_iter_single_episodes(env, request)))


def record_batch(task: Task, split: str, request: EpisodeRequest) -> Arrays:
    """Return all the episodes of `iter_episodes` at once."""
    return _concatenate(list(iter_episodes(task, split, request, len(request.seeds))))


def _concatenate(pieces: list[Arrays]) -> Arrays:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _iter_single_episodes(
    env: Any, request: EpisodeRequest, policy: Policy | None = None
) -> Iterator[Arrays]:
    validator = ObservationValidator(env.observation_space)
    for episode in request.split(1):
        yield _run_episodes(_BatchOfOne(env), episode, validator, policy)


class _BatchOfOne:
    """Gives a single environment the interface of a vector environment."""

    def __init__(self, env: gym.Env[Any, Any]):
        self.env = env

    def reset(self, seed: list[int], options: Any) -> Any:
        options = options and {name: values[0] for name, values in options.items()}
        observation, info = self.env.reset(seed=seed[0], options=options)
        return [observation], {name: [value] for name, value in info.items()}

    def step(self, actions: np.ndarray) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(actions[0].copy())
        info = {name: [value] for name, value in info.items()}
        return [observation], [reward], [terminated], [truncated], info

    def counterfactual(self, actions: np.ndarray) -> Any:
        return [self.env.get_wrapper_attr("counterfactual")(actions.copy())]


def validate_output_shape(method: str, argument: Any, output: Any, expected: Any) -> None:
    """Raise `UsageError` unless `output`, which `method(argument)` returned, has that shape."""
    if np.shape(output) != expected:
        raise UsageError(
            f"{method} returned shape {np.shape(output)} for actions of shape "
            f"{np.shape(argument)}; expected {expected}, whose last axis is that of "
            "info['controllable']"
        )


def _copy_numeric_info(info: dict[str, Any]) -> Arrays:
    arrays = {}
    for name, values in info.items():
        with suppress(ValueError):  # A user's environment may report ragged lists.
            if (array := np.array(values)).dtype.kind in "biuf":
                arrays[name] = array
    return arrays


def _choose_actions(policy: Policy, state: PolicyState) -> np.ndarray:
    name, expected_shape = type(policy).__name__, state.uniform_actions.shape
    actions = policy.choose_actions(state)
    if np.shape(actions) != expected_shape:
        raise UsageError(
            f"{name}.choose_actions returned shape {np.shape(actions)}; expected {expected_shape}"
        )
    try:
        return validate_actions(policy.spec.action_space, actions, 1)
    except ValueError as error:
        raise UsageError(f"{name}.choose_actions, on step {state.time}: {error}") from error


def _run_episodes(
    envs: Any, request: EpisodeRequest, validator: ObservationValidator, policy: Policy | None
) -> Arrays:
    actions, candidates = request.actions.copy(), request.candidates
    episode_count, step_count = actions.shape[:2]
    state_keys = {"observations", *request.info_keys}  # These have T+1 rows.
    arrays: Arrays = {"actions": actions}

    def store(name: str, time: int, values: Any, dtype: Any = np.float32) -> None:
        shape = np.shape(values)[1:]
        if name not in arrays:
            row_count = step_count + (name in state_keys)
            arrays[name] = np.zeros((episode_count, row_count, *shape), dtype)
        elif shape != arrays[name].shape[2:]:
            raise UsageError(f"{name} changed shape from {arrays[name].shape[2:]} to {shape}")
        arrays[name][:, time] = values

    def store_state(time: int, observations: Any, info: dict[str, Any]) -> None:
        observations = validator.validate(observations)
        store("observations", time, observations, observations.dtype)
        for name in request.info_keys:
            if name not in info:
                raise UsageError(f"info[{name!r}] is missing after {time} steps")
            store(name, time, info[name])

    nuisance_seeds = request.nuisance_seeds
    options = {"nuisance_seed": list(nuisance_seeds)} if nuisance_seeds else None
    observations, info = envs.reset(seed=list(request.seeds), options=options)
    store_state(0, observations, info)
    if policy:
        state = PolicyState(request.seeds, envs.env if isinstance(envs, _BatchOfOne) else envs)
    lengths, running = np.zeros(episode_count, np.int64), np.ones(episode_count, bool)
    for time in range(step_count):
        if policy:  # It gets copies, so that it cannot edit the record.
            state.time, state.observations = time, arrays["observations"][:, time].copy()
            state.info = _copy_numeric_info(info)
            state.uniform_actions = actions[:, time].copy()
            state.past_actions = actions[:, :time].copy()
            actions[:, time] = _choose_actions(policy, state)
        if candidates is not None:
            deltas = envs.counterfactual(candidates)
            expected_shape = (len(candidates), arrays["controllable"].shape[2])
            validate_output_shape("counterfactual", candidates, deltas[0], expected_shape)
            store("counterfactuals", time, deltas)
        observations, rewards, terminated, truncated, info = envs.step(actions[:, time])
        store("rewards", time, np.reshape(rewards, episode_count))
        store("terminated", time, terminated, bool)
        store_state(time + 1, observations, info)
        lengths += running
        running &= ~np.logical_or(terminated, truncated)
        if not running.any():
            break

    for name, values in arrays.items():
        for episode in np.flatnonzero(lengths < step_count):  # Later rows are another episode's.
            values[episode, lengths[episode] + (name in state_keys) :] = 0
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise UsageError(f"the environment gave NaN or infinite {name}")
    return arrays | {"lengths": lengths}
