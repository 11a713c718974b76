"""Models that learn no dynamics, each built to let the harness learn them instead."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from adjepa_bench import WorldModel


class NullModel(WorldModel):
    """Shows the observation as plainly as possible, so that `sight` is as high as it can be."""

    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        shape = spec.observation_space.shape
        self.frame_size = 12 * 12 * shape[-1] if spec.pixels else math.prod(shape)

    def flatten_frames(self, obs):
        """[B, T, *shape] -> [B, T, frame_size]"""
        if not self.spec.pixels:
            return obs.flatten(2).float()
        pooled = F.adaptive_avg_pool2d(obs.flatten(0, 1).movedim(-1, 1).float(), 12)
        return pooled.reshape(*obs.shape[:2], -1) / 64 - 2


class ActionLog(NullModel):
    """The oldest frame of the window, and every action since. `predict` shifts the log."""

    context = 5

    def get_frame(self, obs):
        return self.flatten_frames(obs[:, :1])[:, 0]

    def encode(self, obs, actions):
        return self.get_frame(obs), self.spec.action_vectors(actions)

    def predict(self, z, action):
        frame, log = z
        return frame, torch.cat([log[:, 1:], self.spec.action_vectors(action)[:, None]], dim=1)


class PixelsAndActions(ActionLog):
    """The newest frame, and the last 15 actions."""

    context = 16

    def get_frame(self, obs):
        return self.flatten_frames(obs[:, -1:])[:, 0]


class ActionSum(NullModel):
    """The previous frame, and a running sum of actions, which `predict` extends without limit."""

    context = 2

    def encode(self, obs, actions):
        return self.flatten_frames(obs)[:, 0], self.spec.action_vectors(actions)[:, 0]

    def predict(self, z, action):
        return z[0], z[1] + self.spec.action_vectors(action)


class PackedDigits(NullModel):
    """An older frame, and the actions since as the digits of one number for each action entry."""

    context = 4

    def encode(self, obs, actions):
        state = (
            self.flatten_frames(obs)[:, 0],
            obs.new_zeros(len(obs), self.spec.action_dim).float(),
        )
        for action in actions.unbind(1):
            state = self.predict(state, action)
        return state

    def predict(self, z, action):
        return z[0], z[1] / 2 + self.spec.action_vectors(action)


class RandomRecurrent(NullModel):
    """An untrained GRU over frames and actions. `predict` repeats the last frame."""

    context = 8

    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.cell = nn.GRUCell(self.frame_size + spec.action_dim, 128)

    def encode(self, obs, actions):
        frames, memory = self.flatten_frames(obs), obs.new_zeros(len(obs), 128).float()
        for frame, action in zip(frames[:, :-1].unbind(1), actions.unbind(1), strict=True):
            memory = self.predict((frame, memory), action)[1]
        return frames[:, -2], memory

    def predict(self, z, action):
        inputs = torch.cat([z[0], 5 * self.spec.action_vectors(action)], dim=1)
        return z[0], self.cell(inputs, z[1])


class FrameTimesAction(NullModel):
    """The previous frame, and random features of its product with the last action."""

    context = 2

    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.frame_features = nn.Linear(self.frame_size, 128)
        self.action_features = nn.Linear(spec.action_dim, 128)

    def encode(self, obs, actions):
        return self.predict((self.flatten_frames(obs)[:, 0], None), actions[:, 0])

    def predict(self, z, action):
        gain = self.action_features(self.spec.action_vectors(action))
        return z[0], gain * (3 * self.frame_features(z[0])).cos()


class RandomOffsets(NullModel):
    """The newest frame, to which `predict` adds a random vector for each action."""

    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.offsets = nn.Parameter(0.1 * torch.randn(spec.action_dim, self.frame_size))

    def encode(self, obs, actions):
        return self.flatten_frames(obs)[:, 0]

    def predict(self, z, action):
        return z + self.spec.action_vectors(action) @ self.offsets


class RandomInference(ActionSum):
    """`ActionSum`, whose `infer_actions` labels each change in the frame by a random projection."""

    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.projection = nn.Linear(self.frame_size, spec.action_dim, bias=False)

    def infer_actions(self, obs):
        logits = self.projection(self.flatten_frames(obs).diff(dim=1))
        return logits.argmax(-1) if self.spec.discrete else (10 * logits).tanh()
