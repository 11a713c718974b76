"""A forward model on the observation itself. It shows which tasks need distractor rejection."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from adjepa_baselines.constraints import Positive
from adjepa_bench import Batch, Spec, WorldModel
from adjepa_bench.networks import (
    ActionMLP,
    RunningStandardizer,
    get_default_context,
    get_observation_scale,
)

_MAX_PIXEL_LATENT_DIM = 1024


class RawDynamics(WorldModel):
    """The latent is the window's observations, pooled on pixels, each entry in standard units."""

    version = 2
    defaults_by_version = {1: {"rollout": 3}}  # for loading that version's weights
    capturable = True
    selection = "last"

    @dataclass
    class Config(WorldModel.Config):
        rollout: PositiveInt = 1
        """Open-loop steps in the loss."""
        learning_rate: Positive = 1e-3

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.context, self.horizon = get_default_context(spec), self.config.rollout
        self.learning_rate = self.config.learning_rate
        self.scale = get_observation_scale(spec)
        shape = spec.observation_space.shape
        if spec.pixels:
            max_side = max(math.isqrt(_MAX_PIXEL_LATENT_DIM // (self.context * shape[2])), 1)
            self.pooled_size = (min(shape[0], max_side), min(shape[1], max_side))
            shape = (*self.pooled_size, shape[2])
        self.frame_dim = math.prod(shape)
        self.standardizer = RunningStandardizer(self.frame_dim)
        self.dynamics = ActionMLP(
            spec, self.context * self.frame_dim, self.frame_dim, embedding_dim=32
        )

    def encode(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self._embed_frames(obs).flatten(1)

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        frame = z[:, -self.frame_dim :] + self.dynamics(z, action[:, None])[:, 0]
        return torch.cat([z[:, self.frame_dim :], frame], dim=1)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        frames = self._embed_frames(batch.obs)
        z, predictions = frames[:, : self.context].flatten(1), []
        for step in range(batch.horizon):
            z = self.predict(z, batch.action(step))
            predictions.append(z[:, -self.frame_dim :])
        return {"forward": F.mse_loss(torch.stack(predictions, dim=1), frames[:, self.context :])}

    def _embed_frames(self, obs: Tensor) -> Tensor:
        """[B, T, *shape] -> [B, T, frame_dim]."""
        frames = obs.flatten(0, 1).float()
        if self.spec.pixels:
            frames = F.adaptive_avg_pool2d(frames.movedim(-1, 1), self.pooled_size).movedim(1, -1)
        frames = frames.reshape(len(frames), -1) / self.scale
        return self.standardizer(frames).unflatten(0, obs.shape[:2])
