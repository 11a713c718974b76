"""ACRO and ACDF: a multi-step inverse model, and a forward model."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from adjepa_baselines.constraints import Fraction, NonNegative
from adjepa_baselines.losses import scale_gradient
from adjepa_baselines.prior_work.end_to_end import EndToEnd
from adjepa_bench import Batch, Spec
from adjepa_bench.networks import make_mlp


class MultistepInverse(EndToEnd):
    """Predicts the first action from two latents k steps apart."""

    version = 1

    @dataclass
    class Config(EndToEnd.Config):
        latent_dim: PositiveInt = 64
        steps: PositiveInt = 4
        """The largest k."""
        forward_share: Fraction = 0.2
        """The fraction of the forward loss's gradient that reaches the encoder."""
        continuous_weight: NonNegative = 30.0
        """The weight of the inverse loss on continuous actions."""

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.horizon = self.config.steps
        self.inverse = make_mlp(2 * self.config.latent_dim + self.horizon, spec.action_dim)

    def project(self, z: Tensor) -> Tensor:
        # With a detached target, no loss term determines the latent's scale.
        return F.layer_norm(z, z.shape[-1:])

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        z, actions = self.encode_trajectory(batch)
        later = z[1:]
        one_hot_k = torch.eye(len(later), device=z.device)[:, None].expand(-1, z.shape[1], -1)
        prediction = self.inverse(torch.cat([z[:1].expand_as(later), later, one_hot_k], dim=-1))
        first_actions = actions[:1].expand_as(actions)
        before = scale_gradient(z[:-1], self.config.forward_share)
        weight = 1 if self.spec.discrete else self.config.continuous_weight
        return {
            "inverse": weight * self.compute_inverse_loss(prediction, first_actions),
            "forward": self.compute_forward_loss(before, actions, later.detach()),
        }
