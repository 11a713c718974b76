"""Action-mean centering: subtract from a prediction what all actions have in common."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map

Predictor = Callable[[Any, Tensor], Any]

CANDIDATE_COUNT = 16
_PERTURBATION_STD = 0.3  # of the action half-range


def candidate_actions(space: gym.Space[Any], count: int = CANDIDATE_COUNT) -> Tensor:
    """Return the fixed actions over which the harness centers.

    Args:
        space: `Discrete`, or a bounded `Box`.
        count: The number of actions from a `Box`. They are uniform and in mirrored pairs, so an
            even `count` averages to the center of the `Box`.

    Returns:
        Every discrete action, int64 [n], or float32 [count, A].

    Raises:
        ValueError: If `space` is of another kind, or `count` is less than 2.
    """
    if isinstance(space, gym.spaces.Discrete):
        return torch.arange(int(space.n)) + int(space.start)
    if not isinstance(space, gym.spaces.Box) or not space.is_bounded():
        raise ValueError(f"centering needs a Discrete or a bounded Box action space, not {space}")
    if count < 2:
        raise ValueError(f"centering needs at least 2 candidate actions, not {count}")
    half = np.random.RandomState(0).uniform(size=(-(-count // 2), *space.shape))
    fractions = np.concatenate([half, 1 - half])[:count]
    return torch.tensor(space.low + fractions * (space.high - space.low), dtype=torch.float32)


def count_replayed_actions(count: int) -> int:
    """Return how many of a proposal's `count` actions are independent of the executed one."""
    return max((count - 1) // 2, 1)  # With none, the offset would average to 0 in training.


def propose_actions(
    executed: Tensor, replay: Tensor, low: Tensor, high: Tensor, count: int = CANDIDATE_COUNT
) -> Tensor:
    """Sample the paper's training proposal.

    Args:
        executed: The executed actions, [B, A].
        replay: Actions to resample from, [N, A].
        low: The lower bounds, [A].
        high: The upper bounds, [A].
        count: The number of actions for each row.

    Returns:
        [B, count, A]. The executed action is first. Half of the rest, rounded down, are drawn
        from `replay`; the others are Gaussian perturbations of it, clipped to the bounds.
    """
    batch_size, action_dim = executed.shape
    replayed_count = count_replayed_actions(count)
    indices = torch.randint(len(replay), (batch_size, replayed_count), device=executed.device)
    noise = torch.randn(batch_size, count - 1 - replayed_count, action_dim, device=executed.device)
    perturbed = executed[:, None] + noise * (_PERTURBATION_STD * (high - low) / 2)
    return torch.cat([executed[:, None], replay[indices], perturbed.clamp(low, high)], dim=1)


def for_each_action(f: Predictor, z: Any, actions: Tensor) -> Any:
    """Apply `f` to each row of `z` with each of its actions, in one call.

    Args:
        f: A function of a state [N, ...] and actions [N, ...].
        z: A tensor [B, ...], or a tuple or dict of them.
        actions: [B, K, ...].

    Returns:
        The output of `f`, with each tensor as [B, K, ...].
    """
    batch_size, count = actions.shape[:2]
    repeated = tree_map(lambda tensor: tensor.repeat_interleave(count, dim=0), z)
    output = f(repeated, actions.flatten(0, 1))
    return tree_map(lambda tensor: tensor.unflatten(0, (batch_size, count)), output)


def subtract_mean(values: Tensor, reference: Tensor | None = None) -> Tensor:
    """Subtract the mean over axis 1.

    Args:
        values: [B, K, ...].
        reference: [B, J, ...], of which the mean is taken. Default: `values`.

    Returns:
        [B, K, ...] in float32 or wider: bfloat16 cannot resolve a small channel in a prediction.
    """
    dtype = torch.promote_types(values.dtype, torch.float32)
    values = values.to(dtype)
    reference = values if reference is None else reference.to(dtype)
    # Negated while it is small, which saves two passes over [B, K, ...] in the backward pass.
    return values + reference.sum(1, keepdim=True) / -reference.shape[1]


def center(f: Predictor, action_space: gym.Space[Any], candidates: Any = None) -> Predictor:
    """Make the centered channel u(z, a) = f(z, a) - mean over a' of f(z, a').

    Args:
        f: Maps latents [B, ...] and actions (int64 [B], or float [B, A]) to a tensor [B, ...].
        action_space: `Discrete`, or a bounded `Box`.
        candidates: The actions [K, ...] of the mean. Default: `candidate_actions(action_space)`.

    Returns:
        The function u, with the same arguments and output shape as `f`.

    Raises:
        ValueError: If there are no `candidates` and `action_space` is of another kind.
    """
    pool = candidate_actions(action_space) if candidates is None else torch.as_tensor(candidates)

    def compute_channel(z: Tensor, action: Tensor) -> Tensor:
        if action.shape != (expected_shape := (len(z), *pool.shape[1:])):
            raise ValueError(f"the actions need shape {expected_shape}, not {tuple(action.shape)}")
        reference = for_each_action(f, z, pool.to(action).expand(len(z), *pool.shape))
        return subtract_mean(f(z, action)[:, None], reference)[:, 0]

    return compute_channel


def compute_action_separation(predictions: Tensor) -> Tensor:
    """Return the mean distance between L2-normalized `predictions` [B, K, D] of two actions."""
    unit = F.normalize(predictions.float(), dim=-1, eps=1e-30)
    count = unit.shape[1]
    # Not by dot products, which cancel to rounding noise at the small distances that matter here.
    total = sum((unit[:, k:] - unit[:, :-k]).norm(dim=-1).sum(dim=1) for k in range(1, count))
    return torch.as_tensor(total).mean() / (count * (count - 1) / 2)
