"""Per-frame features of the filtered observation, and the losses that train them."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from adjepa_baselines.anchored.anchor import EffectHead, compute_mean_action
from adjepa_baselines.anchored.inverse import compute_inverse_loss, infer_action_vectors
from adjepa_baselines.anchored.optimizer import make_adamw
from adjepa_baselines.constraints import Fraction, NonNegative, Positive
from adjepa_baselines.foreground.dynamics import RecurrentDynamics
from adjepa_baselines.foreground.filters import (
    PATTERN_COUNT,
    REACH,
    EntryFilter,
    Filter,
    PixelFilter,
    divide_by_rms,
)
from adjepa_baselines.foreground.policy import BehaviorPolicy
from adjepa_baselines.foreground.slowness import SlownessLoss
from adjepa_bench import Batch, Spec, WorldModel
from adjepa_bench.networks import FloatBatchNorm, make_mlp

_RAMP_LENGTH = 0.1  # a fraction of training
_MAX_EARLY_WEIGHT = 0.3  # of the reconstruction and inverse losses, before the ramp
_HEAD_WIDTH = 128
_CENTER_MOMENTUM = 0.1  # high, because the filter's output changes as it trains


def _ramp_weight(weight: float, ramp: Tensor) -> Tensor:
    """Return `weight` at `ramp` 1, and at most `_MAX_EARLY_WEIGHT` at `ramp` 0."""
    return weight - (1 - ramp) * max(weight - _MAX_EARLY_WEIGHT, 0)


class _MovingCenter(nn.Module):
    """Subtracts each entry's moving mean from [N, D], and divides all by one moving deviation.

    Unlike batch normalization, this does not magnify an entry that the filter has suppressed.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, size: int):
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(()))

    def update_moments(self, values: Tensor) -> None:
        self.mean.lerp_(values.mean(0), _CENTER_MOMENTUM)
        self.variance.lerp_((values - self.mean).square().mean(), _CENTER_MOMENTUM)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) * (self.variance + 1e-12).rsqrt()


class Foreground(WorldModel):
    """The latent is the newest filtered frame's features, and a memory of the earlier steps."""

    version = 2
    capturable = True
    context = 8
    horizon = 3
    selection = "last"

    @dataclass
    class Config(WorldModel.Config):
        features: PositiveInt = 64
        """The size of a frame's features."""
        memory: PositiveInt = 64
        """The size of the GRU's state."""
        rollout: Annotated[int, Field(ge=1, le=10)] = 3
        """Open-loop steps in the forward loss. A window has 10."""
        learning_rate: Positive = 2e-3
        decay: NonNegative = 0.5
        """The weight decay of the encoder's first layer."""
        effect_weight: NonNegative = 1.0
        reconstruction_weight: NonNegative = 2.0
        inverse_weight: NonNegative = 1.0
        slowness_weight: NonNegative = 0.5
        erasure: Fraction = 0.1
        """The fraction of a filtered image that is hidden from the encoder in training."""
        ramp_start: Fraction = 0.3
        """The fraction of training before slowness and erasure start, and the reconstruction and
        inverse weights rise above 0.3. Until the filter is fitted, they would favor distractors."""
        filter_delay: Fraction = 0.1
        """The fraction of training in which the pixel filter uses only earlier actions, so that it
        prefers a body with inertia to a distractor that responds at once."""
        consistency_weight: NonNegative = 0.5
        """The weight of the pixel filter's agreement with the effects predicted on its output."""
        filter_noise: Fraction = 0.03
        """The fraction of patches that get a random color while the pixel filter is fitted, so that
        it also rejects colors that the training frames lack."""
        fit_filter: bool = True
        """Whether the filter is trained. Otherwise it keeps its initial weights."""
        fit_policy: bool = True
        """Whether to subtract the policy's expected action. Otherwise the batch's mean action."""
        fit_estimator: bool = True
        """Whether `infer_actions` is trained. Otherwise the harness resamples the actions."""

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        config = self.config
        feature_dim, action_dim = config.features, spec.action_dim
        # Half of the frames that the budget allows, which nearly halves the training time.
        self.batch_size = spec.budget.frames // 2 // (self.context + self.horizon)
        self.filter: Filter = (
            PixelFilter(
                spec,
                feature_dim,
                config.filter_noise,
                config.filter_delay,
                config.consistency_weight,
            )
            if spec.pixels
            else EntryFilter(spec, feature_dim)
        )
        self.center = _MovingCenter(self.filter.output_dim)
        self.encoder = nn.Sequential(
            make_mlp(self.filter.output_dim, feature_dim),
            FloatBatchNorm(feature_dim, momentum=0.02, affine=False),
        )
        self.dynamics = RecurrentDynamics(feature_dim, config.memory, action_dim)
        self.slowness = SlownessLoss(feature_dim)
        self.policy = BehaviorPolicy(spec)
        target_dim = self.filter.target_dim
        self.effect = EffectHead(feature_dim, action_dim, REACH, PATTERN_COUNT, target_dim)
        self.decoder = make_mlp(feature_dim, target_dim, width=_HEAD_WIDTH)
        self.inverse = make_mlp(3 * feature_dim, action_dim, width=_HEAD_WIDTH)
        # `inverse` predicts the residual, which is not the action unless the policy is uniform.
        self.estimator = make_mlp(3 * feature_dim, action_dim, width=_HEAD_WIDTH)

    def encode(self, obs: Tensor, actions: Tensor) -> Tensor:
        features = self._encode_frames(obs)
        vectors = self.spec.action_vectors(actions)
        memories = self.dynamics.compute_memories(features[:, :-1], vectors)
        return torch.cat([features[:, -1], memories[:, -1]], dim=-1)

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        features, memory = z.tensor_split([self.config.features], dim=-1)
        return torch.cat(self.dynamics(features, memory, self.spec.action_vectors(action)), dim=-1)

    def infer_actions(self, obs: Tensor) -> Tensor:
        features = self._encode_frames(obs)
        # The first action has no earlier frame, so the first frame stands in for one.
        estimates = infer_action_vectors(self.estimator, torch.cat([features[:, :1], features], 1))
        if self.spec.discrete:
            return estimates.argmax(-1)
        space = self.spec.action_space
        return estimates.clamp(estimates.new_tensor(space.low), estimates.new_tensor(space.high))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        config, mask = self.config, batch.real[..., None]
        progress = torch.as_tensor(batch.progress, device=mask.device)
        ramp = ((progress - config.ramp_start) / _RAMP_LENGTH).clamp(0, 1)
        inputs, targets = self._make_training_pairs(batch.obs.flatten(0, 1), ramp)
        features = self.encoder(inputs).unflatten(0, batch.obs.shape[:2])
        targets = targets.unflatten(0, batch.obs.shape[:2])
        actions = self.spec.action_vectors(batch.actions)
        terms = {}
        if config.fit_policy:
            terms["policy"], expected = self.policy(batch)
        else:
            expected = compute_mean_action(actions, mask)
        residuals = divide_by_rms((actions - expected) * mask)
        effects = self.effect.predict_changes(features[:, :-1], residuals).float()
        if config.fit_filter:
            terms |= self.filter.compute_losses(batch, features[:, :-1], residuals, effects)
        if config.fit_estimator:
            error = compute_inverse_loss(self.estimator, features.detach(), actions, batch)
            terms["estimator"] = error / actions.var().clamp(min=1e-12)

        effect_loss = F.mse_loss(effects, divide_by_rms(targets.diff(dim=1)))
        reconstruction_loss = F.mse_loss(self.decoder(features).float(), targets)
        inverse_loss = compute_inverse_loss(self.inverse, features, residuals, batch)
        return terms | {
            "effect": config.effect_weight * effect_loss,
            "reconstruction": _ramp_weight(config.reconstruction_weight, ramp)
            * reconstruction_loss,
            "inverse": _ramp_weight(config.inverse_weight, ramp) * inverse_loss,
            "slowness": config.slowness_weight * ramp * self.slowness(features),
            # Detached: its gradient would make all features copy the slowest ones.
            "forward": self.dynamics.compute_loss(features.detach(), actions, config.rollout),
        }

    def make_optimizer(self) -> torch.optim.Optimizer:
        first = next(self.encoder.parameters())
        return make_adamw(self, [first], self.config.decay, self.config.learning_rate)

    def _encode_frames(self, obs: Tensor) -> Tensor:
        """[B, T, *shape] -> [B, T, F]."""
        filtered = self.center(self.filter(obs.flatten(0, 1)))
        return self.encoder(filtered).unflatten(0, obs.shape[:2])

    @torch.no_grad()  # Only the filter's own losses decide what the model sees.
    def _make_training_pairs(self, frames: Tensor, ramp: Tensor) -> tuple[Tensor, Tensor]:
        """[N, *shape] -> the encoder's inputs [N, D], and the heads' targets [N, target_dim]."""
        filtered = inputs = self.filter(frames)
        if self.training:
            self.center.update_moments(filtered)
            inputs = self.filter.erase_regions(filtered, self.config.erasure * ramp)
        return self.center(inputs), divide_by_rms(self.filter.make_target(self.center(filtered)))
