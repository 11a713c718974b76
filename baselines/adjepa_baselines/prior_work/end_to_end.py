"""An encoder and a forward model, trained together with no EMA target."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from adjepa_baselines.prior_work.base import PriorWorkModel, make_normalized_encoder
from adjepa_bench import Batch, Spec
from adjepa_bench.networks import ActionMLP, get_default_context


class EndToEnd(PriorWorkModel):
    """Predicts `z + MLP(z, action)`. A subclass's `loss` keeps the latent from collapsing."""

    @dataclass
    class Config(PriorWorkModel.Config):
        latent_dim: PositiveInt = 192

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.context, latent_dim = get_default_context(spec), self.config.latent_dim
        self.encoder = make_normalized_encoder(spec, self.context, latent_dim)
        self.dynamics = ActionMLP(spec, latent_dim, latent_dim, embedding_dim=32)

    def encode(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self.project(self.encoder(obs))

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        return self.project(z + self.dynamics(z, action[:, None])[:, 0])

    def encode_trajectory(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return latents [horizon + 1, B, D], and the actions between them [horizon, B, ...]."""
        steps = range(batch.horizon + 1)
        windows = [torch.cat(tensors) for tensors in zip(*map(batch.history, steps), strict=True)]
        actions = torch.stack([batch.action(step) for step in steps[:-1]])
        return self.encode(*windows).unflatten(0, (len(steps), -1)), actions

    def compute_forward_loss(self, before: Tensor, actions: Tensor, after: Tensor) -> Tensor:
        """Return the one-step squared error, for latents `before` and `after` [T, B, D]."""
        predicted = self.predict(before.flatten(0, 1), actions.flatten(0, 1))
        return F.mse_loss(predicted, after.flatten(0, 1))

    def compute_inverse_loss(self, prediction: Tensor, actions: Tensor) -> Tensor:
        """Return the cross-entropy or squared error of `prediction` [T, B, action_dim]."""
        if self.spec.discrete:
            return F.cross_entropy(prediction.float().flatten(0, 1), actions.flatten())
        return F.mse_loss(prediction.float(), actions)
