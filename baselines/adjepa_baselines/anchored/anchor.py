"""The loss that ties a frame's features to the effect of actions on the observation."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from adjepa_bench import Batch, Spec
from adjepa_bench.networks import get_observation_scale, make_mlp

_VARIANCE_FLOOR = 1e-3  # keeps a nearly constant entry from being magnified
_CALIBRATION_FRACTION = 0.02  # of training, during which the variances are measured


def compute_mean_action(actions: Tensor, mask: Tensor) -> Tensor:
    """Return the mean [A] of the action vectors [B, T, A] that `mask` [B, T, 1] selects."""
    return (actions * mask).sum((0, 1)) / mask.sum()


class EffectHead(nn.Module):
    """Predicts a change of `target_dim` entries, linearly in the last `reach` centered actions."""

    def __init__(
        self, feature_dim: int, action_dim: int, reach: int, pattern_count: int, target_dim: int
    ):
        super().__init__()
        # A body with inertia still moves from earlier actions. This is initialized to their sum.
        self.recent = nn.Conv1d(action_dim, action_dim, reach, bias=False)
        self.recent.weight.data[:] = torch.eye(action_dim)[..., None] / reach**0.5
        self.mixtures = make_mlp(feature_dim, action_dim * pattern_count, width=128)
        # Basis vectors of the change, which the head mixes.
        self.patterns = nn.Linear(pattern_count, target_dim, bias=False)
        nn.init.normal_(self.patterns.weight, std=0.01)

    def predict_changes(
        self, features: Tensor, centered_actions: Tensor, lag_mask: Tensor | None = None
    ) -> Tensor:
        """Return [B, T, target_dim], given `features` [B, T, F] before the actions [B, T, A].

        `lag_mask` [reach] selects which of the recent actions are used, oldest first.
        """
        kernel = self.recent.weight if lag_mask is None else self.recent.weight * lag_mask
        weights = F.conv1d(F.pad(centered_actions.mT, (kernel.shape[-1] - 1, 0)), kernel).mT
        mixtures = self.mixtures(features).unflatten(-1, (-1, self.patterns.in_features))
        return self.patterns((mixtures * weights[..., None]).sum(-2))


class Anchor(EffectHead):
    """Predicts the observation's change as a linear function of the centered actions.

    Such a prediction averages to zero over actions, so it cannot explain an action-independent
    change. Encoding a distractor does not lower the loss, however predictable it is.

    Args:
        spec: The task's spaces.
        feature_dim: The size of a frame's features.
        reach: The number of most recent actions that the prediction uses.
        centered: Whether to subtract the batch's mean action.
        standardized: Whether to scale each entry of the change by its own variance.
        pattern_count: The rank of the predictions.
    """

    variance: Tensor
    batches_measured: Tensor

    def __init__(
        self,
        spec: Spec,
        feature_dim: int,
        reach: int,
        centered: bool = True,
        standardized: bool = True,
        pattern_count: int = 128,
    ):
        target_dim = _flatten(spec, torch.zeros(1, 1, *spec.observation_space.shape)).shape[-1]
        super().__init__(feature_dim, spec.action_dim, reach, pattern_count, target_dim)
        self.spec, self.centered, self.standardized = spec, centered, standardized
        self.variance_floor = _VARIANCE_FLOOR * get_observation_scale(spec) ** 2
        self.register_buffer("variance", torch.ones(target_dim))
        self.register_buffer("batches_measured", torch.zeros(()))

    def forward(self, features: Tensor, actions: Tensor, batch: Batch) -> Tensor:
        """Return the loss, given `features` [B, T, F] before the action vectors [B, T, A]."""
        mask = batch.real[..., None]
        mean = compute_mean_action(actions, mask) if self.centered else 0
        centered_actions = (actions - mean) / actions.std().clamp(min=1e-6) * mask
        prediction = self.predict_changes(features, centered_actions)
        # Autocast would convert both arguments to float32, and they are the step's largest tensors.
        with torch.autocast(prediction.device.type, enabled=False):
            return F.mse_loss(prediction, self.compute_changes(batch, prediction.dtype)).float()

    def compute_changes(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        """Return [B, T, N], each entry divided by its root mean square change."""
        flat = _flatten(self.spec, batch.obs)
        changes = (flat if flat.is_floating_point() else flat.to(dtype)).diff(dim=1)
        if self.training:
            # A mask, not a branch: a CUDA graph replays this step at every value of `progress`.
            calibrating = torch.as_tensor(batch.progress < _CALIBRATION_FRACTION).float()
            self.batches_measured += calibrating
            measured = changes.float().square().mean((0, 1))
            self.variance.lerp_(measured, calibrating / self.batches_measured.clamp(min=1))
        return changes.to(dtype) / self.get_change_scale().to(dtype)

    def get_change_scale(self) -> Tensor:
        """Return the divisor of the changes: [N], or a scalar unless `standardized` is set."""
        variance = self.variance if self.standardized else self.variance.mean()
        return (variance + self.variance_floor).sqrt()


def _flatten(spec: Spec, obs: Tensor) -> Tensor:
    """[B, T, *shape] -> [B, T, N]. Images are downsampled by 2, to save time."""
    if not spec.pixels:
        return obs.flatten(2)
    frames = obs.flatten(0, 1).permute(0, 3, 1, 2)
    frames = frames if frames.is_cpu else frames.float()  # Only the CPU resizes uint8.
    downsampled = F.interpolate(frames, scale_factor=0.5, mode="bilinear")
    return downsampled.permute(0, 2, 3, 1).reshape(*obs.shape[:2], -1)
