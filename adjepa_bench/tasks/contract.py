"""Check that an environment is repeatable, and that its labels describe its real steps."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.errors import UsageError
from adjepa_bench.tasks.base import Task, is_image
from adjepa_bench.tasks.episodes import (
    Arrays,
    EpisodeRequest,
    record_episodes,
    sample_uniform_actions,
    validate_output_shape,
)
from adjepa_bench.tasks.factors import FACTORS, get_env_attribute, subtract_wrapped

_SEEDS, _STEP_COUNT = (0, 1), 50
_PLAN_STEPS, _PLAN_INTERVAL = 16, 10
_RELATIVE_TOLERANCE = 1e-3  # of a factor's largest delta
_ROUNDING_TOLERANCE = 1e-6  # of a value's magnitude


def record_rollout(env: gym.Env[Any, Any]) -> Arrays:
    """Return the short seeded episodes on which the contract and the identity are based."""
    return record_episodes(env, _make_request(env))


def _make_request(env: gym.Env[Any, Any]) -> EpisodeRequest:
    shape = (len(_SEEDS), _STEP_COUNT)
    actions = sample_uniform_actions(env.action_space, shape, np.random.default_rng(0))
    return EpisodeRequest(_SEEDS, actions, FACTORS)


def check_contract(task: Task, rollout: Arrays, periods: tuple[float, ...]) -> bool:
    """Check a new instance of the task's environment against `rollout`.

    Args:
        task: The task.
        rollout: The result of `record_rollout` on another instance.
        periods: The period of each controllable factor.

    Returns:
        Whether the environment has a `foresee` that agrees with its real steps.

    Raises:
        UsageError: The environment breaks the contract.
    """
    with closing(task.make_env("test")) as env:
        _check_repeatability(env, rollout)
        check_deltas(rollout, periods)
        if not env.has_wrapper_attr("counterfactual"):
            return False
        _check_counterfactual(env, rollout, periods)
        return env.has_wrapper_attr("foresee") and _is_foresee_exact(env, rollout, periods)


def _check_repeatability(env: gym.Env[Any, Any], rollout: Arrays) -> None:
    request = _make_request(env)  # Reversed, to reveal state that survives a reset.
    replay = record_episodes(
        env, replace(request, seeds=request.seeds[::-1], actions=request.actions[::-1])
    )
    for name, expected in rollout.items():
        if not _is_repeated(env, name, replay[name][::-1], expected):
            raise UsageError(
                f"the same reset seed and actions gave different {name}. Call "
                "super().reset(seed=seed), sample from self.np_random, and keep no state between "
                "episodes (as NormalizeObservation and NormalizeReward do)"
            )


def _is_repeated(env: gym.Env[Any, Any], name: str, actual: Any, expected: np.ndarray) -> bool:
    if np.array_equal(actual, expected):
        return True
    if name == "observations" and is_image(env.observation_space):
        tolerance = 1.0  # OpenGL can render one state one intensity level apart.
    else:
        tolerance = _ROUNDING_TOLERANCE * np.abs(expected.astype(float)).max()
    return bool(np.abs(np.subtract(actual, expected, dtype=np.float32)).max() <= tolerance)


def _get_tolerances(episodes: Arrays) -> np.ndarray:
    """Return the absolute tolerance [C] of each controllable factor."""
    delta, value = (
        np.abs(episodes[name]).max(axis=(0, 1)) for name in ("delta_controllable", "controllable")
    )
    return _RELATIVE_TOLERANCE * delta + _ROUNDING_TOLERANCE * np.maximum(value, 1e-3)


def _get_step_mask(episodes: Arrays, excluded_count: int = 0) -> np.ndarray:
    """Return [E, T]: which steps were taken, without the last `excluded_count` of an episode."""
    return np.arange(episodes["actions"].shape[1]) < episodes["lengths"][:, None] - excluded_count


def _find_mismatch(
    actual: np.ndarray, expected: np.ndarray, mask: np.ndarray, episodes: Arrays, periods: Any
) -> tuple[int, ...] | None:
    """Return the first index at which two arrays [E, T, C] differ, among the `mask` [E, T]."""
    is_close = np.abs(subtract_wrapped(actual, expected, periods)) <= _get_tolerances(episodes)
    indices = np.argwhere(~is_close & mask[..., None])
    return tuple(indices[0].tolist()) if len(indices) else None


def check_deltas(episodes: Arrays, periods: tuple[float, ...]) -> None:
    """Raise `UsageError` unless `delta_controllable` is the change in `controllable`."""
    deltas, changes = (
        episodes["delta_controllable"][:, 1:],
        np.diff(episodes["controllable"], axis=1),
    )
    if index := _find_mismatch(deltas, changes, _get_step_mask(episodes), episodes, periods):
        raise UsageError(
            f"info['delta_controllable'][{index[2]}] is {deltas[index]:.6g} on a step in which "
            f"info['controllable'][{index[2]}] changed by {changes[index]:.6g}. If the factor "
            "wraps around, declare factor_periods = {'controllable': [period, ...]}. To repeat "
            "actions, use gymnasium.wrappers.RepeatAction"
        )


def check_discrete_counterfactuals(episodes: Arrays, periods: tuple[float, ...]) -> None:
    """Raise `UsageError` unless each executed action's recorded counterfactual is its delta."""
    executed = episodes["actions"][..., None, None]
    predicted = np.take_along_axis(episodes["counterfactuals"], executed, axis=2)[:, :, 0]
    _compare_counterfactuals(predicted, episodes, _get_step_mask(episodes, 1), periods)


def _compare_counterfactuals(
    predicted: np.ndarray, episodes: Arrays, mask: np.ndarray, periods: tuple[float, ...]
) -> None:
    deltas = episodes["delta_controllable"][:, 1:]
    if index := _find_mismatch(predicted, deltas, mask, episodes, periods):
        raise UsageError(
            f"counterfactual gives {predicted[index]:.6g} for controllable[{index[2]}] and action "
            f"{episodes['actions'][index[:2]]}, but step gives delta_controllable "
            f"{deltas[index]:.6g}. They must be equal, including any noise. A wrapper that "
            "changes actions must subclass gymnasium.ActionWrapper"
        )


def _get_comparable_steps(env: gym.Env[Any, Any], rollout: Arrays) -> np.ndarray:
    # An episode can end before an action has been repeated in full.
    return _get_step_mask(rollout, int(get_env_attribute(env, "repeat_count", 1) > 1))


def _replay_with_queries(env: gym.Env[Any, Any], rollout: Arrays, query: Any) -> bool:
    """Replay `rollout` with `query(episode, time)` before each step. Return whether it repeats."""
    for episode, seed in enumerate(_SEEDS):
        env.reset(seed=seed)
        for time in range(rollout["lengths"][episode]):
            query(episode, time)
            observation, *_, info = env.step(rollout["actions"][episode, time].copy())
            state = {name: np.float32(info[name]) for name in ("controllable", "nuisance")}
            for name, actual in (state | {"observations": observation}).items():
                if not _is_repeated(env, name, actual, rollout[name][episode, time + 1]):
                    return False
    return True


def _check_counterfactual(
    env: gym.Env[Any, Any], rollout: Arrays, periods: tuple[float, ...]
) -> None:
    rng, predicted = np.random.default_rng(1), np.zeros_like(rollout["controllable"][:, 1:])

    def query(episode: int, time: int) -> None:
        # K differs from C, so that a transposed result has the wrong shape.
        actions = sample_uniform_actions(env.action_space, (3 if len(periods) == 2 else 2,), rng)
        index = time % len(actions)
        actions[index] = rollout["actions"][episode, time]
        deltas = env.get_wrapper_attr("counterfactual")(actions)
        validate_output_shape("counterfactual", actions, deltas, (len(actions), len(periods)))
        predicted[episode, time] = deltas[index]

    if not _replay_with_queries(env, rollout, query):
        raise UsageError(
            "calling counterfactual changed the rest of the episode. It must leave the "
            "environment's state and random generator as they were"
        )
    _compare_counterfactuals(predicted, rollout, _get_comparable_steps(env, rollout), periods)


def _is_foresee_exact(env: gym.Env[Any, Any], rollout: Arrays, periods: tuple[float, ...]) -> bool:
    rng, comparable = np.random.default_rng(2), _get_comparable_steps(env, rollout)
    mismatches = []

    def query(episode: int, time: int) -> None:
        if time % _PLAN_INTERVAL:
            return
        steps = slice(time, time + _PLAN_STEPS)
        executed = rollout["actions"][episode, steps]
        plans = sample_uniform_actions(env.action_space, (2, len(executed)), rng)
        plans[1] = executed
        paths = env.get_wrapper_attr("foresee")(plans)
        validate_output_shape("foresee", plans, paths, (*plans.shape[:2], len(periods)))
        expected = rollout["controllable"][episode, 1:][steps]
        mask = comparable[episode, steps]
        mismatches.append(_find_mismatch(paths[1], expected, mask, rollout, periods))

    return _replay_with_queries(env, rollout, query) and not any(mismatches)
