"""Infer a window's actions with a trained state-space model, and no further weights.

The inferred actions minimize the squared distance between the prior's and the posterior's means.
"""

import torch
from torch import Tensor

from adjepa_baselines.prior_work.state_space import StateSpace

# Step sizes and the penalty apply to actions rescaled to [-1, 1].
_STEP_SIZES = tuple(0.3 * 0.7**step for step in range(8))
_ACTION_PENALTY = 0.45  # pulls an action that the frames do not determine toward the center


def infer_discrete_actions(dynamics: StateSpace, embeddings: Tensor) -> Tensor:
    """Select the best action at each step in turn: embeddings [B, T, E] -> int64 [B, T-1]."""
    candidates = dynamics.candidates
    z, selected = _filter_first_frame(dynamics, embeddings), []
    rows = torch.arange(len(z), device=z.device)
    for embedding in embeddings[:, 1:].unbind(1):
        steps = [_filter_step(dynamics, z, a.expand(len(z)), embedding) for a in candidates]
        latents, errors = (torch.stack(tensors) for tensors in zip(*steps, strict=True))
        best = errors.argmin(0)
        z = latents[best, rows]
        selected.append(candidates[best])
    return torch.stack(selected, dim=1)


@torch.enable_grad()
def infer_continuous_actions(dynamics: StateSpace, embeddings: Tensor) -> Tensor:
    """Optimize all actions jointly by gradient descent: embeddings [B, T, E] -> [B, T-1, A].

    A joint estimate uses later frames too, in which a torque has had more effect.
    """
    space = dynamics.spec.action_space
    low, high = (embeddings.new_tensor(x, dtype=torch.float32) for x in (space.low, space.high))
    center, radius = (high + low) / 2, (high - low) / 2
    initial_z = _filter_first_frame(dynamics, embeddings).detach()
    scaled = low.new_zeros(len(embeddings), embeddings.shape[1] - 1, len(low))
    for step_size in _STEP_SIZES:
        z, loss = initial_z, _ACTION_PENALTY * scaled.requires_grad_().square().sum()
        actions = (center + radius * scaled).unbind(1)
        for action, embedding in zip(actions, embeddings[:, 1:].unbind(1), strict=True):
            # For a centered prior, the central action approximates the mean over all candidates.
            z, errors = _filter_step(dynamics, z, action, embedding, center[None])
            loss = loss + errors.sum()
        (gradient,) = torch.autograd.grad(loss, scaled)
        row_rms = gradient.square().mean((1, 2), keepdim=True).sqrt().clamp(min=1e-12)
        scaled = (scaled.detach() - step_size * gradient / row_rms).clamp(-1, 1)
    return (center + radius * scaled).clamp(low, high)


def _filter_first_frame(dynamics: StateSpace, embeddings: Tensor) -> Tensor:
    return dynamics.condition_belief(dynamics.make_initial_belief(embeddings), embeddings[:, 0])[0]


def _filter_step(
    dynamics: StateSpace,
    z: Tensor,
    action: Tensor,
    embedding: Tensor,
    reference: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the next latent [B, 230] and the prior's squared error [B]."""
    belief = dynamics.advance_belief(z, action)
    next_z, posterior = dynamics.condition_belief(belief, embedding)
    prior = dynamics.compute_prior(z, action, belief, reference)
    return next_z, (posterior.loc - prior.loc).square().sum(-1) / 2
