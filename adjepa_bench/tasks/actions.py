"""Validate an environment's action space, and find its no-op among the outermost actions."""

from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.errors import UsageError
from adjepa_bench.protocol import MAX_DISCRETE_ACTIONS
from adjepa_bench.tasks.adapter import get_layers_outside, translate_plans
from adjepa_bench.tasks.episodes import sample_uniform_actions
from adjepa_bench.tasks.factors import get_env_attribute

_SEARCH_SAMPLE_COUNT = 64
_HELD_STEP_COUNT = 16  # An action is held this long, in case a wrapper delays it.


def validate_action_space(space: gym.Space[Any]) -> None:
    """Raise `UsageError` unless the harness supports `space`."""
    if isinstance(space, gym.spaces.Discrete):
        is_supported = space.start == 0 and 2 <= space.n <= MAX_DISCRETE_ACTIONS
    elif isinstance(space, gym.spaces.Box):
        is_supported = len(space.shape) == 1 and space.is_bounded() and space.low.dtype.kind == "f"
    else:
        is_supported = False
    if not is_supported:
        raise UsageError(
            f"actions must be Discrete(2) to Discrete({MAX_DISCRETE_ACTIONS}) from 0, "
            f"or a bounded float Box with one axis, not {space}"
        )


def find_noop_action(env: gym.Env[Any, Any]) -> np.ndarray:
    """Return the action of `env` that its action wrappers map closest to `noop_action`.

    Args:
        env: An environment that has been reset. `noop_action` defaults to zero.

    Raises:
        UsageError: `noop_action` is not in the action space.
    """
    space: Any = env.action_space
    layers = get_layers_outside(env, "noop_action")
    wrappers: list[Any] = [layer for layer in layers if isinstance(layer, gym.ActionWrapper)]
    inner_space = wrappers[-1].env.action_space if wrappers else space
    inner_noop = get_env_attribute(env, "noop_action", _get_zero_action(inner_space))
    if wrappers:
        return np.asarray(_invert_wrappers(wrappers, space, inner_space, inner_noop), space.dtype)
    noop = np.asarray(inner_noop, space.dtype)
    if not space.contains(noop):
        raise UsageError(f"noop_action is {inner_noop!r}, which is not in {space}")
    return noop


def _get_zero_action(space: Any) -> np.ndarray:
    if isinstance(space, gym.spaces.Box):
        return np.clip(0, space.low, space.high)
    return np.zeros(space.shape or (), np.int64)


def _invert_wrappers(wrappers: list[Any], space: Any, inner_space: Any, target: Any) -> Any:
    if inner_space.shape is None:  # A Dict or Tuple space has no distance.
        return _get_zero_action(space)

    def compute_residuals(action: Any) -> np.ndarray:
        plans = np.full((1, _HELD_STEP_COUNT, *space.shape), action, space.dtype)
        return np.subtract(translate_plans(wrappers, plans)[0, -1], target, dtype=float).ravel()

    if isinstance(space, gym.spaces.Discrete):
        candidates: list[Any] = list(range(space.n))
    else:
        samples = sample_uniform_actions(space, (_SEARCH_SAMPLE_COUNT,), np.random.default_rng(0))
        candidates = [_get_zero_action(space), (space.low + space.high) / 2, *samples]
    best = min(candidates, key=lambda action: np.square(compute_residuals(action)).sum())
    if isinstance(space, gym.spaces.Discrete) or not compute_residuals(best).any():
        return best

    from scipy.optimize import least_squares  # slow to import, and rarely needed

    # The variables run from 1 to 2, so that a relative step is always resolved in float32.
    width = (space.high - space.low).astype(float)
    solution = least_squares(
        lambda scaled: compute_residuals(space.low + (scaled - 1) * width),
        1 + (best - space.low) / np.where(width > 0, width, 1),
        bounds=(1, 2),
        method="dogbox",
        diff_step=1e-3,
    )
    return np.clip(space.low + (solution.x - 1) * width, space.low, space.high)
