"""What the three recurrent models share: a frame encoder, the state-space model and loss terms."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn import functional as F

from adjepa_baselines.prior_work.action_inference import (
    infer_continuous_actions,
    infer_discrete_actions,
)
from adjepa_baselines.prior_work.base import PriorWorkModel, make_normalized_encoder
from adjepa_baselines.prior_work.state_space import BELIEF_DIM, LATENT_DIM, StateSpace, compute_kl
from adjepa_bench import Batch, Spec, for_each_action
from adjepa_bench.networks import encode_frames, make_mlp

EMBEDDING_DIM = 128
_FREE_NATS = 3.0
_KL_WARM_UP_FRACTION = 0.5

BatchShare = Annotated[float, Field(gt=0, le=1)]


def make_reward_head() -> nn.Module:
    """Build an MLP from latents [..., 230] to rewards [..., 1]."""
    return make_mlp(LATENT_DIM, 1, width=BELIEF_DIM)


def average_transitions(values: Tensor, batch: Batch) -> Tensor:
    """Return the mean of `values` [B, T-1] over the transitions that are not padding."""
    return (values * batch.real).sum() / batch.real.sum()


def compute_reward_loss(predicted: Tensor, batch: Batch) -> Tensor:
    """Return the unit-variance Gaussian NLL of `predicted` [B, T, 1], the rewards on arrival."""
    assert batch.rewards is not None
    return average_transitions((predicted[:, 1:, 0].float() - batch.rewards).square(), batch) / 2


def compute_kl_loss(posterior: Normal, prior: Normal, batch: Batch) -> Tensor:
    """Return Dreamer's KL term with free nats, ramped in.

    At full weight from the start, the posterior collapses before the decoder uses it. At a low
    weight throughout, the prior does not learn the effect of actions.
    """
    ramp = (torch.as_tensor(batch.progress) / _KL_WARM_UP_FRACTION).clamp(max=1).square()
    return ramp * average_transitions(compute_kl(posterior, prior).clamp(min=_FREE_NATS), batch)


class Recurrent(PriorWorkModel):
    """The latent is the filter's belief and state after the window's last frame."""

    context = 6
    horizon = 2
    gradient_clip = 100.0

    @dataclass
    class Config(PriorWorkModel.Config):
        batch_share: BatchShare = 0.5
        """The fraction of the budget's frames per batch that is used."""

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        frame_count = int(self.get_batch_share() * spec.budget.frames)
        self.batch_size = frame_count // (self.context + self.horizon)
        self.encoder = make_normalized_encoder(spec, 1, EMBEDDING_DIM)
        self.dynamics = StateSpace(spec, EMBEDDING_DIM, getattr(self.config, "centered", False))

    def get_batch_share(self) -> float:
        return float(self.config.batch_share)

    def embed_frames(self, obs: Tensor) -> Tensor:
        """[B, T, *shape] -> [B, T, E]."""
        return encode_frames(self.encoder, obs)

    def encode(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self.dynamics.observe(self.embed_frames(obs), actions)[0][:, -1]

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        return self.dynamics.imagine(z, action)

    @torch.inference_mode(False)  # Continuous actions need autograd.
    @torch.no_grad()
    def infer_actions(self, obs: Tensor) -> Tensor:
        infer = infer_discrete_actions if self.spec.discrete else infer_continuous_actions
        return infer(self.dynamics, self.embed_frames(obs))

    def channel(self, z: Tensor, actions: Tensor) -> Tensor:
        if self.dynamics.passive is None:
            return super().channel(z, actions)
        return F.pad(for_each_action(self.dynamics.predict_offset, z, actions), (BELIEF_DIM, 0))
