"""Decoders from a recurrent latent to the observation.

Images stay split into patches, [N, patches, channels, patch], as the decoder produces them:
splitting the target is cheaper than joining the prediction. A vector is one patch of one channel.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from adjepa_baselines.prior_work.state_space import LATENT_DIM
from adjepa_bench import Batch, Spec
from adjepa_bench.networks import WIDTH, RunningStandardizer, make_mlp

_PATCH_SIDE = 8
_FILTER_COUNT = 64  # the features from which a patch is decoded
_DECODED_FRACTION = 0.25  # of the windows of a pixel batch: decoding all would be most of the cost


class ObservationDecoder(nn.Module):
    """Decodes latents [N, 230] to a list: the image and, if `masked`, a channel of mask logits."""

    def __init__(self, spec: Spec, masked: bool = False):
        super().__init__()
        shape = spec.observation_space.shape
        # The rows and columns of 2x2 patches that cover a frame.
        self.grid = [math.ceil(n / (2 * _PATCH_SIDE)) for n in shape[:2]] if spec.pixels else None
        if self.grid:
            self.stem: nn.Module = nn.Linear(LATENT_DIM, _FILTER_COUNT * math.prod(self.grid))
            self.upsample = nn.ConvTranspose2d(_FILTER_COUNT, _FILTER_COUNT, 4, 2, 1)
            width, channels, self.patch_size = _FILTER_COUNT, shape[2], _PATCH_SIDE**2
        else:
            self.stem = make_mlp(LATENT_DIM, WIDTH, hidden=1)
            width, channels, self.patch_size = WIDTH, 1, math.prod(shape)
        head_channels = [channels, 1] if masked else [channels]
        self.heads = nn.ModuleList(nn.Linear(width, n * self.patch_size) for n in head_channels)

    def forward(self, z: Tensor) -> list[Tensor]:
        features = F.silu(self.stem(z))[:, None]
        if self.grid:
            maps = self.upsample(features.view(len(z), *self.grid, -1).permute(0, 3, 1, 2))
            features = F.silu(maps).permute(0, 2, 3, 1).flatten(1, 2)
        return [head(features).unflatten(2, (-1, self.patch_size)) for head in self.heads]


class PixelTargets(nn.Module):
    """Splits uint8 frames [N, H, W, C] into patches, with values from -1 to 1."""

    def forward(self, frames: Tensor) -> Tensor:
        bottom, right = (-side % (2 * _PATCH_SIDE) for side in frames.shape[1:3])
        padded = F.pad(frames, (0, 0, 0, right, 0, bottom))
        patches = padded.unfold(1, _PATCH_SIDE, _PATCH_SIDE).unfold(2, _PATCH_SIDE, _PATCH_SIDE)
        return patches.flatten(4).flatten(1, 2).float().div_(127.5).sub_(1)


class VectorTargets(RunningStandardizer):
    """Standardizes vectors [N, *shape] and returns each as one patch.

    Unscaled, a rarely active entry such as the agent's cell costs half a nat to omit, so the model
    omits it.
    """

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values).flatten(1)[:, None, None]


def make_target_transform(spec: Spec) -> nn.Module:
    """Build the module that converts observations [N, *shape] to a decoder's targets."""
    return PixelTargets() if spec.pixels else VectorTargets(*spec.observation_space.shape)


def select_decoded_frames(spec: Spec, batch: Batch, *latents: Tensor) -> list[Tensor]:
    """Return the N observations to decode, then each of `latents` [B, T, 230] at those frames."""
    window_count = math.ceil(len(batch.obs) * (_DECODED_FRACTION if spec.pixels else 1))
    return [tensor[:window_count].flatten(0, 1) for tensor in (batch.obs, *latents)]


def compute_reconstruction_loss(decoded: Tensor, target: Tensor) -> Tensor:
    """Return the unit-variance Gaussian NLL, summed over each observation."""
    return torch.linalg.vector_norm((decoded - target).flatten(1), dim=1).square().mean() / 2
