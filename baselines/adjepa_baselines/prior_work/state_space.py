"""The recurrent state-space model. Its latent is [h, s]: a belief and a Gaussian state."""

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

from adjepa_bench import Spec, candidate_actions, center
from adjepa_bench.networks import make_mlp

BELIEF_DIM, STOCHASTIC_DIM = 200, 30
LATENT_DIM = BELIEF_DIM + STOCHASTIC_DIM
_MIN_STD = 0.1


def make_normal(mean: Tensor, std: Tensor) -> Normal:
    """Build a `Normal` without argument validation, which would synchronize a GPU."""
    return Normal(mean, std, validate_args=False)


def parameterize_normal(output: Tensor) -> Normal:
    """Convert a network's `output` [..., 2 S] to a distribution over [..., S]."""
    mean, raw_std = output.float().chunk(2, dim=-1)
    return make_normal(mean, F.softplus(raw_std) + _MIN_STD)


def compute_kl(posterior: Normal, prior: Normal) -> Tensor:
    """Return KL(posterior || prior), summed over the last axis."""
    return kl_divergence(posterior, prior).sum(-1)


class StateSpace(nn.Module):
    """Dreamer's filter and transition model.

    Args:
        spec: The task's spaces.
        embedding_dim: The size of a frame's embedding.
        centered: Whether the prior's mean is a passive head plus an action-centered offset.
    """

    candidates: Tensor

    def __init__(self, spec: Spec, embedding_dim: int, centered: bool):
        super().__init__()
        self.spec = spec
        self.entry = nn.Linear(STOCHASTIC_DIM + spec.action_dim, BELIEF_DIM)
        self.cell = nn.GRUCell(BELIEF_DIM, BELIEF_DIM)
        self.prior = make_mlp(BELIEF_DIM, 2 * STOCHASTIC_DIM, hidden=1, width=BELIEF_DIM)
        self.posterior = make_mlp(
            BELIEF_DIM + embedding_dim, 2 * STOCHASTIC_DIM, hidden=1, width=BELIEF_DIM
        )
        self.passive = (
            make_mlp(LATENT_DIM, STOCHASTIC_DIM, hidden=1, width=BELIEF_DIM) if centered else None
        )
        self.register_buffer("candidates", candidate_actions(spec.action_space))

    def observe(self, embeddings: Tensor, actions: Tensor) -> tuple[Tensor, list[Normal]]:
        """Filter a window from a zero belief.

        Args:
            embeddings: [B, T, E].
            actions: The actions between the frames, [B, T-1, ...].

        Returns:
            The latents [B, T, 230], and the posterior over [B, 30] at each of the T steps.
        """
        belief = self.make_initial_belief(embeddings)
        latents: list[Tensor] = []
        posteriors = []
        for step, embedding in enumerate(embeddings.unbind(1)):
            if step:
                belief = self.advance_belief(latents[-1], actions[:, step - 1])
            latent, posterior = self.condition_belief(belief, embedding)
            latents.append(latent)
            posteriors.append(posterior)
        return torch.stack(latents, dim=1), posteriors

    def filter_transitions(
        self, embeddings: Tensor, actions: Tensor
    ) -> tuple[Tensor, Normal, Normal]:
        """Return `observe`'s latents, and each transition's posterior and prior [B, T-1, 30]."""
        latents, (_, *posteriors) = self.observe(embeddings, actions)
        posterior = make_normal(
            torch.stack([each.loc for each in posteriors], dim=1),
            torch.stack([each.scale for each in posteriors], dim=1),
        )
        inputs = (latents[:, :-1], actions, latents[:, 1:, :BELIEF_DIM])
        prior = self.compute_prior(*(tensor.flatten(0, 1) for tensor in inputs))
        shape = posterior.loc.shape
        return latents, posterior, make_normal(prior.loc.reshape(shape), prior.scale.reshape(shape))

    def imagine(self, z: Tensor, action: Tensor) -> Tensor:
        """Return the next latent [B, 230], with the prior's mean as its state."""
        belief = self.advance_belief(z, action)
        return torch.cat([belief, self.compute_prior(z, action, belief).loc], dim=1)

    def predict_offset(self, z: Tensor, action: Tensor, reference: Tensor | None = None) -> Tensor:
        """Return the prior network's mean [B, 30], centered over `reference` or the candidates."""

        def predict_mean(z: Tensor, action: Tensor) -> Tensor:
            return self.prior(self.advance_belief(z, action))[:, :STOCHASTIC_DIM]

        reference = self.candidates if reference is None else reference
        return center(predict_mean, self.spec.action_space, reference)(z, action)

    def make_initial_belief(self, embeddings: Tensor) -> Tensor:
        """Return the zero belief [B, 200] that precedes `embeddings` [B, T, E]."""
        return torch.zeros(len(embeddings), BELIEF_DIM, device=embeddings.device)

    def advance_belief(self, z: Tensor, action: Tensor) -> Tensor:
        """Return the belief [B, 200] that follows the latent `z` under `action`."""
        belief, state = z.split([BELIEF_DIM, STOCHASTIC_DIM], dim=1)
        entry = self.entry(torch.cat([state, self.spec.action_vectors(action)], dim=1))
        return self.cell(F.silu(entry), belief).float()

    def condition_belief(self, belief: Tensor, embedding: Tensor) -> tuple[Tensor, Normal]:
        """Return the latent and the posterior. The state is sampled in training, else the mean."""
        posterior = parameterize_normal(self.posterior(torch.cat([belief, embedding], dim=1)))
        state = posterior.rsample() if self.training else posterior.loc
        return torch.cat([belief, state], dim=1), posterior

    def compute_prior(
        self, z: Tensor, action: Tensor, next_belief: Tensor, reference: Tensor | None = None
    ) -> Normal:
        """Return the prior over the next state [B, 30]. `reference` is as in `predict_offset`."""
        prior = parameterize_normal(self.prior(next_belief))
        if self.passive is None:
            return prior
        return make_normal(self.passive(z) + self.predict_offset(z, action, reference), prior.scale)
