"""The models whose results adjepa-bench 0.1.0 wrote to runs/. An edit changes their hash."""

from pathlib import Path

import torch
from torch import nn

from adjepa_bench import WorldModel


class Linear(WorldModel):
    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.encoder = nn.Linear(spec.observation_space.shape[0], 4)
        self.offset = nn.Linear(spec.action_dim, 4)

    def encode(self, obs, actions):
        return self.encoder(obs[:, -1])

    def predict(self, z, action):
        return z + self.offset(self.spec.action_vectors(action))

    def loss(self, batch):
        z, z_next = (self.encode(*batch.history(step)) for step in (0, 1))
        return (self.predict(z, batch.action()) - z_next).square().mean()

    def after_step(self):
        Path("trained").touch()


class UnsavedGain(Linear):
    gain = 1.0

    def predict(self, z, action):
        return torch.lerp(z, super().predict(z, action), self.gain)

    def after_step(self):
        self.gain += 1
