"""Convert the harness's observations and actions to the inputs that the libraries expect."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from adjepa_bench import Spec, UsageError
from adjepa_bench.networks import get_observation_scale

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def get_observation_size(spec: Spec) -> int:
    """Return the number of values in one observation."""
    return math.prod(spec.observation_space.shape)


def flatten_observations(spec: Spec, obs: Tensor) -> Tensor:
    """[B, T, *shape] -> float [B, T, D]."""
    return obs.flatten(2).float() / get_observation_scale(spec)


def resize_frames(frames: Tensor, image_size: int, antialias: bool = True) -> Tensor:
    """uint8 [..., H, W, C] -> float [..., C, image_size, image_size], from 0 to 255."""
    images = frames.flatten(0, -4).permute(0, 3, 1, 2).float()
    if images.shape[2:] != (image_size, image_size):
        images = F.interpolate(images, image_size, mode="bilinear", antialias=antialias)
    return images.unflatten(0, frames.shape[:-3])


class ImageNetInput(nn.Module):
    """uint8 frames [..., H, W, 1 or 3] -> standardized RGB [..., 3, image_size, image_size]."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: Spec, image_size: int):
        super().__init__()
        if not spec.pixels or spec.observation_space.shape[-1] not in (1, 3):
            raise UsageError(
                "this model takes uint8 frames [H, W, 1 or 3], but the task's observations are "
                f"{spec.observation_space}"
            )
        self.image_size = image_size
        for name, values in (("mean", _IMAGENET_MEAN), ("std", _IMAGENET_STD)):
            self.register_buffer(name, 255 * torch.tensor(values)[:, None, None], persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        return (resize_frames(frames, self.image_size) - self.mean) / self.std


class ActionInput(nn.Module):
    """Actions [...] or [..., A] -> `(vector - offset) / scale`, repeated: [..., frameskip * A]."""

    offset: Tensor
    scale: Tensor

    def __init__(
        self, spec: Spec, offset: Sequence[float], scale: Sequence[float], frameskip: int = 1
    ):
        super().__init__()
        self.spec, self.frameskip, self.output_dim = spec, frameskip, frameskip * spec.action_dim
        for name, values in (("offset", offset), ("scale", scale)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, actions: Tensor) -> Tensor:
        vectors = (self.spec.action_vectors(actions) - self.offset) / self.scale
        return vectors.tile(self.frameskip)


def get_uniform_moments(spec: Spec) -> tuple[list[float], list[float]]:
    """Return the mean and the standard deviation of the uniform policy's action vectors."""
    if spec.discrete:
        mean = np.full(spec.action_dim, 1 / spec.action_dim)
        std = np.sqrt(mean * (1 - mean))
    else:
        low, high = spec.action_space.low, spec.action_space.high
        mean, std = (high + low) / 2, (high - low) / math.sqrt(12)
    return mean.tolist(), np.where(std > 0, std, 1).tolist()


def make_unit_action_input(spec: Spec) -> ActionInput:
    """Return the map of a `Box` onto [-1, 1]. A discrete action becomes one-hot."""
    if spec.discrete:
        return ActionInput(spec, [0.0], [1.0])
    low, high = spec.action_space.low, spec.action_space.high
    radius = np.where(high > low, (high - low) / 2, 1)
    return ActionInput(spec, ((high + low) / 2).tolist(), radius.tolist())
