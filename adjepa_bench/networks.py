"""Networks that the baselines and the `supervised` control share."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from adjepa_bench.models.base import Spec

WIDTH = 256

# Each layer is (filters, kernel size, stride, padding).
_PAPER_CNN_LAYERS = ((32, 3, 1, 1), (64, 3, 2, 1), (64, 3, 2, 1))
_LIGHT_CNN_LAYERS = ((32, 4, 4, 0), (64, 3, 2, 1), (64, 3, 2, 1))
_CPU_CHUNK_SIZE = 64  # windows whose feature maps fit in the CPU cache


def make_mlp(input_dim: int, output_dim: int, hidden: int = 2, width: int = WIDTH) -> nn.Sequential:
    """Build an MLP with SiLU activations.

    Args:
        input_dim: The size of the input's last axis.
        output_dim: The size of the output's last axis.
        hidden: The number of hidden layers.
        width: The size of each hidden layer.

    Returns:
        The layers, of which the last is linear.
    """
    sizes = [input_dim, *[width] * hidden]
    layers = [layer for a, b in itertools.pairwise(sizes) for layer in (nn.Linear(a, b), nn.SiLU())]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], output_dim))


def make_encoder(spec: Spec, frame_count: int, output_dim: int) -> nn.Module:
    """Build the paper's encoder. Below the `paper` budget, its CNN starts with a stride of 4.

    Args:
        spec: The task's spaces and budget.
        frame_count: The number of stacked observations.
        output_dim: The size of the embedding.

    Returns:
        A module from [B, frame_count, *shape], in the environment's dtype, to [B, output_dim].
    """
    if not spec.pixels:
        return VectorEncoder(spec, frame_count, output_dim)
    layers = _PAPER_CNN_LAYERS if spec.budget.name == "paper" else _LIGHT_CNN_LAYERS
    return PixelEncoder(spec, frame_count, output_dim, layers)


def encode_frames(encoder: nn.Module, obs: Tensor) -> Tensor:
    """Apply a one-frame `encoder` to each frame: [B, T, *shape] -> [B, T, output_dim]."""
    return encoder(obs.flatten(0, 1)[:, None]).unflatten(0, obs.shape[:2])


def get_default_context(spec: Spec) -> int:
    """Return the number of frames to stack: 3 on pixels, where one shows no velocity, else 1."""
    return 3 if spec.pixels else 1


def get_observation_scale(spec: Spec) -> float:
    """Return the divisor that maps uint8 observations to [0, 1]; 1 for any other dtype."""
    space = spec.observation_space
    return float(space.high.max()) if space.dtype == np.uint8 else 1.0


def _get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which the first layer will run. Casting directly to it saves a pass."""
    is_autocast = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_autocast else torch.float32


class VectorEncoder(nn.Module):
    """An MLP from [B, frame_count, *shape] to [B, output_dim]."""

    def __init__(self, spec: Spec, frame_count: int, output_dim: int):
        super().__init__()
        self.scale = get_observation_scale(spec)
        self.net = make_mlp(frame_count * math.prod(spec.observation_space.shape), output_dim)

    def forward(self, obs: Tensor) -> Tensor:
        flat = obs.flatten(1).to(_get_compute_dtype(obs.device))
        return self.net(flat if self.scale == 1 else flat / self.scale)


class StackedFrames(nn.Conv2d):
    """A convolution over frames stacked as channels: uint8 [B, frames, H, W, C] -> [B, F, h, w].

    Stacking bytes along the channels would take longer than the convolution. Interleaving whole
    rows is fast, and a kernel `frame_count` times as tall then covers the same pixels.
    """

    def __init__(
        self, frame_count: int, channels: int, filters: int, size: int, stride: int, padding: int
    ):
        geometry = [(frame_count * length, length) for length in (size, stride, padding)]
        super().__init__(channels, filters, *geometry)  # type: ignore[arg-type]

    def forward(self, obs: Tensor) -> Tensor:
        rows = obs.transpose(1, 2).flatten(1, 2).permute(0, 3, 1, 2)
        centered = (rows ^ 128).view(torch.int8).to(_get_compute_dtype(obs.device))  # pixel - 128
        return self._conv_forward(centered, self.weight / 64, self.bias)


class PixelEncoder(nn.Module):
    """A CNN from uint8 [B, frame_count, H, W, C] to [B, output_dim].

    Args:
        spec: The task's spaces.
        frame_count: The number of stacked frames.
        output_dim: The size of the embedding.
        layers: The (filters, kernel size, stride, padding) of each convolution.
        make_activation: Builds the activation that follows each convolution.
        head_width: The size of the hidden layer that follows the convolutions.
    """

    def __init__(
        self,
        spec: Spec,
        frame_count: int,
        output_dim: int,
        layers: Sequence[tuple[int, int, int, int]],
        make_activation: Callable[[], nn.Module] = nn.SiLU,
        head_width: int = WIDTH,
    ):
        super().__init__()
        *sides, channels = spec.observation_space.shape
        modules: list[nn.Module] = []
        for filters, size, stride, padding in layers:
            args = (channels, filters, size, stride, padding)
            convolution = nn.Conv2d(*args) if modules else StackedFrames(frame_count, *args)
            modules += [convolution, make_activation()]
            sides, channels = [(side + 2 * padding - size) // stride + 1 for side in sides], filters
        self.convolutions = nn.Sequential(*modules).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.head = make_mlp(math.prod(sides) * channels, output_dim, hidden=1, width=head_width)

    def forward(self, obs: Tensor) -> Tensor:
        chunks = obs.split(_CPU_CHUNK_SIZE) if obs.is_cpu else [obs]
        maps = [self.convolutions(chunk).permute(0, 2, 3, 1).flatten(1) for chunk in chunks]
        return self.head(torch.cat(maps) if len(maps) > 1 else maps[0])


class ActionMLP(nn.Module):
    """An MLP of a latent and an action. The latent's half of its first layer runs once per row.

    Args:
        spec: The task's spaces.
        latent_dim: The size of the latent.
        output_dim: The size of the output.
        embedding_dim: The size of a learned action embedding. By default there is none.
    """

    def __init__(
        self, spec: Spec, latent_dim: int, output_dim: int, embedding_dim: int | None = None
    ):
        super().__init__()
        self.spec, self.latent_dim = spec, latent_dim
        self.embed = nn.Linear(spec.action_dim, embedding_dim) if embedding_dim else nn.Identity()
        if embedding_dim and spec.discrete:
            nn.init.normal_(self.embed.weight)  # type: ignore[arg-type]  # as in nn.Embedding
        self.first = nn.Linear(latent_dim + (embedding_dim or spec.action_dim), WIDTH)
        self.rest = nn.Sequential(nn.SiLU(), *make_mlp(WIDTH, output_dim, hidden=1))

    def forward(self, z: Tensor, actions: Tensor, *, average: bool = False) -> Tensor:
        """Evaluate the MLP on each of K actions.

        Args:
            z: Latents [B, latent_dim].
            actions: [B, K, ...], or [1, K, ...] if all rows share them.
            average: Whether to return the mean over the actions. It is taken before the last
                layer, which is linear.

        Returns:
            [B, K, output_dim], or [B, 1, output_dim] with `average`.
        """
        latent_weight, action_weight = self.first.weight.tensor_split([self.latent_dim], dim=1)
        embedded = self.embed(self.spec.action_vectors(actions))
        hidden = nn.functional.linear(z, latent_weight, self.first.bias)[:, None]
        hidden = hidden + nn.functional.linear(embedded, action_weight)
        *hidden_layers, last_layer = self.rest
        for layer in hidden_layers:
            hidden = layer(hidden)
        return last_layer(hidden.mean(1, keepdim=True) if average else hidden)


class _Float32Input(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.float())


class FloatLayerNorm(_Float32Input, nn.LayerNorm):
    """A LayerNorm that computes in float32 under autocast."""


class FloatBatchNorm(_Float32Input, nn.BatchNorm1d):
    """A BatchNorm1d that computes in float32 under autocast."""


class RunningStandardizer(nn.Module):
    """Standardizes each entry of [N, *shape] by its moments over all training batches so far."""

    VARIANCE_FLOOR = 1e-3  # keeps a nearly constant entry from being magnified

    moments: Tensor  # [3, *shape]: sums over batches of 1, the mean and the mean square

    def __init__(self, *shape: int):
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, *shape))

    @torch.no_grad()
    def forward(self, values: Tensor) -> Tensor:
        values = values.float()
        if self.training:
            count = torch.ones_like(values[0])
            self.moments += torch.stack([count, values.mean(0), values.square().mean(0)])
        mean, mean_square = self.moments[1:] / self.moments[0].clamp(min=1)
        variance = (mean_square - mean.square()).clamp(min=0)
        return (values - mean) / (variance + self.VARIANCE_FLOOR).sqrt()
