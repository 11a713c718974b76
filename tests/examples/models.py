"""A minimal model, and variants of it that break the interface."""

import os

import torch
from torch import nn

from adjepa_bench import WorldModel


class Tiny(WorldModel):
    """Trains quickly on any task, and draws random numbers in training."""

    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.encoder = nn.Linear(int(torch.tensor(spec.observation_space.shape).prod()), 8)
        self.dynamics = nn.Linear(8 + spec.action_dim, 8)

    def encode(self, obs, actions):
        return self.encoder(obs.flatten(1).float()).tanh()

    def predict(self, z, action):
        return self.dynamics(torch.cat([z, self.spec.action_vectors(action)], dim=1))

    def loss(self, batch):
        z = self.encode(*batch.history(0))
        target = self.encode(*batch.history(1)).detach()
        return (
            (self.predict(z + 0.1 * torch.randn_like(z), batch.action(0)) - target).square().mean()
        )


class PrintsToStdout(Tiny):
    def __init__(self, spec, config=None):
        print("hello from Python")
        os.write(1, b"hello from C\n")
        super().__init__(spec, config)


class OwnLoop(Tiny):
    uses_reward = True

    def fit(self, data, run):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        for batch in data.batches(horizon=2, size=8):
            assert batch.reward(1).shape == (8,)
            optimizer.zero_grad()
            (loss := self.loss(batch)).backward()
            optimizer.step()
            run.log(data.used, loss=loss)


class ExceedsBudget(Tiny):
    def fit(self, data, run):
        while True:
            data.sample()


class Wide(Tiny):
    batch_size = 10_000


class LongMemory(Tiny):
    context = 17


class WrongShape(Tiny):
    def predict(self, z, action):
        return super().predict(z, action)[:, :5]


class NotANumber(Tiny):
    def predict(self, z, action):
        return z * torch.nan


class Diverges(Tiny):
    def loss(self, batch):
        return super().loss(batch) / 0


class Raises(Tiny):
    def loss(self, batch):
        raise KeyError("my own bug")


class Sampling(Tiny):
    def predict(self, z, action):
        return super().predict(z, action) + 0.01 * torch.randn_like(z)


class BatchMean(Tiny):
    def encode(self, obs, actions):
        z = super().encode(obs, actions)
        return z - z.mean(0)


class OffManifold(Tiny):
    def encode(self, obs, actions):
        return nn.functional.layer_norm(super().encode(obs, actions), (8,))


class HasUnregisteredBuffer(Tiny):
    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.shift = torch.randn(8)

    def encode(self, obs, actions):
        return super().encode(obs, actions) + self.shift


class DiscreteOnly(Tiny):
    def predict(self, z, action):
        return self.dynamics(torch.cat([z, nn.functional.one_hot(action, 5)], dim=1))


class ImagesOnly(Tiny):
    def encode(self, obs, actions):
        return super().encode(
            obs.permute(0, 1, 4, 2, 3)[:, :, :3, :64, :64].reshape(-1, 12288), actions
        )


class MissingDependency(Tiny):
    def __init__(self, spec, config=None):
        import module_that_is_not_installed  # noqa: F401


class FreezesPythonValue(Tiny):
    capturable = True
    step_count = 0

    def loss(self, batch):
        self.step_count += 1
        return super().loss(batch) / self.step_count
