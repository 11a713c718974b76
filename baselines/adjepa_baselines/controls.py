"""Models that have learned nothing. A score that they reach proves nothing about a model."""

from typing import Any

import torch
from torch import Tensor

from adjepa_baselines.jepa_variants import Centered
from adjepa_bench import Spec, WorldModel


class ActionOnly(WorldModel):
    """A constant latent, plus an offset for each action."""

    version = 1

    def encode(self, obs: Tensor, actions: Tensor) -> Tensor:
        return torch.ones(len(obs), self.spec.action_dim + 1, device=obs.device)

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        return z + torch.nn.functional.pad(self.spec.action_vectors(action), (0, 1))


class Blind(WorldModel):
    """Its latent is its recent actions. It never reads an observation."""

    version = 1
    context = 16

    def encode(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self.spec.action_vectors(actions).flatten(1)

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        return torch.cat([z[:, self.spec.action_dim :], self.spec.action_vectors(action)], dim=1)


class StaleFrame(WorldModel):
    """The previous frame and the last action. `predict` overwrites the action and nothing else."""

    version = 1
    context = 2
    POOLED_SIZE = 16  # pixels on each side

    def encode(self, obs: Tensor, actions: Tensor) -> Tensor:
        frame = obs[:, 0].float()
        if self.spec.pixels:
            frame = torch.nn.functional.adaptive_avg_pool2d(frame.movedim(-1, 1), self.POOLED_SIZE)
        return torch.cat([frame.flatten(1), self.spec.action_vectors(actions[:, 0])], dim=1)

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        return torch.cat([z[:, : -self.spec.action_dim], self.spec.action_vectors(action)], dim=1)


class Untrained(WorldModel):
    """`centered`, as it is initialized."""

    version = 1

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.network = Centered(spec)
        self.context = self.network.context

    def encode(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self.network.encode(obs, actions)

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        return self.network.predict(z, action)

    def channel(self, z: Tensor, actions: Tensor) -> Tensor:
        return self.network.channel(z, actions)

    def project(self, z: Tensor) -> Tensor:
        return self.network.project(z)
