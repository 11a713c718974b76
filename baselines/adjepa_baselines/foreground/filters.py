"""Filters that keep the part of an observation whose change the actions explain.

Each has an anchor, which predicts the unfiltered observation's change from the action residuals.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from adjepa_baselines.anchored.anchor import Anchor
from adjepa_bench import Batch, Spec
from adjepa_bench.networks import get_observation_scale

REACH = 4  # the number of recent actions that explain a change
PATTERN_COUNT = 64
_PATCH_SIZE = 2  # the anchor's downsampling factor
_HIDDEN_SIZE = 16
_CPU_CHUNK_SIZE = 16  # frames whose hidden activations fit in the CPU cache
_MIN_GAIN = 1e-4
_GAIN_MOMENTUM = 0.01
_ANCHOR_WEIGHT = 0.2  # On pixels, a larger one adds the distractors' noise to the encoder.
_MIN_MEAN_SQUARE = 1e-12
_PIXEL_REACH = 8
_ERASED_SIZE = 3  # in patches
_VARIANCE_WEIGHT = 0.3


def divide_by_rms(values: Tensor) -> Tensor:
    """Return `values` in float32, divided by the root mean square of all their entries."""
    values = values.float()
    return values * (values.square().mean() + _MIN_MEAN_SQUARE).rsqrt()


def _normalize_changes(pairs: Tensor) -> Tensor:
    """Return the changes [B, ...] within consecutive rows of `pairs` [2 * B, ...], rescaled.

    The divisor includes the variance between windows, so a static distractor also shrinks them.
    """
    changes = pairs.unflatten(0, (-1, 2)).diff(dim=1)[:, 0]
    mean_square = changes.square().mean() + _VARIANCE_WEIGHT * pairs.var(0, correction=0).mean()
    return changes * (mean_square / (1 + _VARIANCE_WEIGHT) + _MIN_MEAN_SQUARE).rsqrt()


def _smooth_maps(intensities: Tensor) -> Tensor:
    """[N, H, W] -> [N, (H - 1) * (W - 1)]."""
    return F.avg_pool2d(intensities, 2, stride=1).flatten(1)


class Filter(nn.Module, ABC):
    """Maps observations [N, *shape] to [N, output_dim]."""

    output_dim: int
    target_dim: int

    @abstractmethod
    def make_target(self, filtered: Tensor) -> Tensor:
        """Return what the model's heads predict: [N, output_dim] -> [N, target_dim]."""

    def erase_regions(self, filtered: Tensor, fraction: Tensor) -> Tensor:
        """Replace `fraction` of each image in `filtered` by its mean. A vector has no regions."""
        return filtered

    @abstractmethod
    def compute_losses(
        self, batch: Batch, features: Tensor, residuals: Tensor, effects: Tensor
    ) -> dict[str, Tensor]:
        """Return the filter's losses.

        Args:
            batch: The windows.
            features: Those of each frame but the last, [B, T, F].
            residuals: The action residuals that follow them, [B, T, A].
            effects: The predicted changes of `make_target`'s output, [B, T, target_dim].
        """


class EntryFilter(Filter):
    """Scales each entry of a vector by a gate, which rises with its explained variance."""

    gains: Tensor  # the fraction of the variance of each entry's change that the anchor explains

    def __init__(self, spec: Spec, feature_dim: int):
        super().__init__()
        self.output_dim = self.target_dim = size = math.prod(spec.observation_space.shape)
        self.anchor = Anchor(spec, feature_dim, REACH, pattern_count=PATTERN_COUNT)
        # With the model's features, an entry whose gate had closed could never be explained.
        self.embedding = nn.Sequential(
            nn.BatchNorm1d(size, eps=1e-3, affine=False), nn.Linear(size, feature_dim, bias=False)
        )
        self.register_buffer("gains", torch.zeros(size))

    def forward(self, obs: Tensor) -> Tensor:
        # The gate saturates, so that entries that are explained late are not lost beside the first.
        gains = self.gains.clamp(min=_MIN_GAIN)
        return obs.flatten(1) * (gains / (gains + gains.mean()) / self.anchor.get_change_scale())

    def make_target(self, filtered: Tensor) -> Tensor:
        return filtered

    def compute_losses(
        self, batch: Batch, features: Tensor, residuals: Tensor, effects: Tensor
    ) -> dict[str, Tensor]:
        obs = batch.obs[:, :-1].flatten(0, 1).flatten(1).float()
        embeddings = self.embedding(obs).view(features.shape)
        explained = self.anchor.predict_changes(embeddings, residuals).float()
        changes = self.anchor.compute_changes(batch, torch.float32)
        if self.training:
            self.gains.lerp_((explained.detach() * changes).mean((0, 1)), _GAIN_MOMENTUM)
        return {"anchor": _ANCHOR_WEIGHT * F.mse_loss(explained, changes)}


class PixelFilter(Filter):
    """Maps each 2x2 patch to one intensity, with the same MLP at every position.

    It is fitted where the actions' effect is visible, and applies everywhere. It therefore also
    keeps a passive part, such as a ball, that looks like an actuated one. The model's
    `Config` describes `noise`, `delay` and `consistency_weight`.
    """

    def __init__(
        self, spec: Spec, feature_dim: int, noise: float, delay: float, consistency_weight: float
    ):
        super().__init__()
        *sides, channel_count = spec.observation_space.shape
        self.scale, self.sides = get_observation_scale(spec), [s // _PATCH_SIZE for s in sides]
        self.output_dim = math.prod(side - 1 for side in self.sides)
        self.target_dim = math.prod(side // 2 for side in self.sides)
        self.noise, self.delay, self.consistency_weight = noise, delay, consistency_weight
        self.anchor = Anchor(spec, feature_dim, _PIXEL_REACH, pattern_count=PATTERN_COUNT)
        if delay:
            self.anchor.recent.weight.data[..., -1] = 0  # so that unmasking it changes nothing
        self.first = nn.Linear(_PATCH_SIZE**2 * channel_count, _HIDDEN_SIZE)
        self.second = nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE)
        self.readout = nn.Linear(_HIDDEN_SIZE, 1, bias=False)
        self.color = nn.Parameter(torch.ones(channel_count))  # of a unit of intensity

    def forward(self, obs: Tensor) -> Tensor:
        chunks = obs.split(_CPU_CHUNK_SIZE) if obs.is_cpu else [obs]
        return _smooth_maps(torch.cat([self._compute_intensities(chunk) for chunk in chunks]))

    def make_target(self, filtered: Tensor) -> Tensor:
        maps = filtered.unflatten(1, [side - 1 for side in self.sides])
        return F.avg_pool2d(maps, 2, ceil_mode=True).flatten(1)

    def erase_regions(self, filtered: Tensor, fraction: Tensor) -> Tensor:
        device, sides = filtered.device, [side - 1 for side in self.sides]
        shifts = torch.randint(_ERASED_SIZE, (2,), device=device)
        rows, columns = (
            (torch.arange(side, device=device) + shift) // _ERASED_SIZE
            for side, shift in zip(sides, shifts, strict=True)
        )
        cells = torch.rand(len(filtered), *(s // _ERASED_SIZE + 2 for s in sides), device=device)
        mask = (cells < fraction).index_select(2, columns).index_select(1, rows).flatten(1)
        return torch.where(mask, filtered.mean(1, keepdim=True), filtered)

    def compute_losses(
        self, batch: Batch, features: Tensor, residuals: Tensor, effects: Tensor
    ) -> dict[str, Tensor]:
        # A mask, not a branch: a CUDA graph replays this step at every value of `progress`.
        has_started = torch.as_tensor(batch.progress >= self.delay, device=features.device).float()
        lag_mask = F.pad(has_started[None], (_PIXEL_REACH - 1, 0), value=1)
        explained = self.anchor.predict_changes(features, residuals, lag_mask).float()
        anchor_loss = F.mse_loss(explained, self.anchor.compute_changes(batch, torch.float32))
        # The MLP has few weights, so each window's last transition is enough to fit it.
        intensities = self._compute_intensities(batch.obs[:, -2:].flatten(0, 1), self.noise)
        colored = _normalize_changes(intensities)[..., None] * F.normalize(self.color, dim=0)
        target = divide_by_rms(explained[:, -1].detach() * self.anchor.get_change_scale())
        own_changes = _normalize_changes(self.make_target(_smooth_maps(intensities)))
        consistency = (own_changes * divide_by_rms(effects[:, -1].detach())).mean()
        # Correlations: a squared error would shrink the output to 0 while nothing is explained.
        return {
            "anchor": _ANCHOR_WEIGHT * anchor_loss,
            "filter": -(colored.flatten(1) * target).mean(),
            "consistency": -self.consistency_weight * has_started * consistency,
        }

    def _compute_intensities(self, obs: Tensor, noise: float = 0) -> Tensor:
        """[N, H, W, C] -> [N, H // 2, W // 2]. A fraction `noise` of patches gets random colors."""
        height, width = self.sides
        pixels = obs[:, : height * _PATCH_SIZE, : width * _PATCH_SIZE].float()
        patches = (
            pixels.mul_(4 / self.scale).sub_(2).reshape(len(obs) * height, _PATCH_SIZE, width, -1)
        )
        if noise:
            draws = torch.rand(len(patches), 1, width, 1 + len(self.color), device=obs.device)
            colors = (4 * draws[..., 1:] - 2).tile(_PATCH_SIZE)
            patches = torch.where(draws[..., :1] < noise, colors, patches)
        # One column for each patch: such narrow matrices multiply faster in this layout.
        values = patches.permute(1, 3, 0, 2).flatten(0, 1).flatten(1)
        for layer in (self.first, self.second):
            values = (layer.weight @ values).add_(layer.bias[:, None]).relu_()
        return (self.readout.weight @ values).view(-1, height, width).float()
