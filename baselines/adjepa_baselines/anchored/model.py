"""Per-frame features trained by the anchor, a recurrent memory of them, and a forward model."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from adjepa_baselines.anchored.anchor import Anchor
from adjepa_baselines.anchored.inverse import compute_inverse_loss
from adjepa_baselines.anchored.optimizer import make_adamw
from adjepa_baselines.constraints import Fraction, NonNegative, Positive
from adjepa_baselines.losses import scale_gradient
from adjepa_bench import Batch, Spec, WorldModel
from adjepa_bench.networks import (
    FloatBatchNorm,
    PixelEncoder,
    VectorEncoder,
    encode_frames,
    make_mlp,
)

_CNN_LAYERS = ((16, 4, 4, 0), (32, 3, 2, 1))


def _get_defaults(spec: Spec) -> dict[str, Any]:
    """Return the settings for the kind of observation and action space in `spec`."""
    common = {"features": 32, "context": 1, "reach": 1, "decay": 0.05, "forward_share": 0.0}
    if spec.pixels:
        return common | {"context": 8, "reach": 4, "decay": 0.05 if spec.discrete else 2.0}
    if spec.observation_space.dtype.kind == "f":
        return common | {"forward_share": 0.3}
    return common | {"features": 64, "decay": 0.5}


def _make_frame_encoder(spec: Spec, feature_dim: int) -> nn.Module:
    network: nn.Module
    if spec.pixels:
        make_relu = partial(nn.ReLU, inplace=True)
        network = PixelEncoder(spec, 1, feature_dim, _CNN_LAYERS, make_relu, head_width=128)
    else:
        network = VectorEncoder(spec, 1, feature_dim)
    return nn.Sequential(network, FloatBatchNorm(feature_dim, momentum=0.02, affine=False))


class Anchored(WorldModel):
    """The latent is the newest frame's features, and a memory of the earlier frames and actions."""

    version = 1
    capturable = True
    horizon = 3
    selection = "last"

    @dataclass
    class Config(WorldModel.Config):
        features: PositiveInt | None = None
        """The size of a frame's features. Default: 64 on integer vectors, else 32."""
        context: PositiveInt | None = None
        """Frames that `encode` reads; with 1 there is no memory. Default: 8 on pixels, else 1."""
        reach: PositiveInt | None = None
        """The number of recent actions that the anchor uses. Default: 4 on pixels, else 1."""
        decay: NonNegative | None = None
        """The encoder's weight decay. Default: 2 on pixels with continuous actions, 0.5 on integer
        vectors, else 0.05."""
        forward_share: Fraction | None = None
        """The fraction of the forward loss's gradient that reaches the encoder. Default: 0.3 on
        float vectors, else 0."""
        memory: PositiveInt = 64
        """The size of the GRU's state."""
        learning_rate: Positive = 2e-3
        anchor_weight: NonNegative = 1.0
        inverse_weight: NonNegative = 0.1
        centered: bool = True
        """Whether the anchor subtracts the mean action."""
        standardised: bool = True
        """Whether the anchor scales each entry of the observation by its own variance."""

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        unset = {k: v for k, v in _get_defaults(spec).items() if getattr(self.config, k) is None}
        self.resolved_config = config = replace(self.config, **unset)
        self.context, self.learning_rate = config.context, config.learning_rate
        # Half of the frames that the budget allows, which nearly halves the training time.
        self.batch_size = spec.budget.frames // 2 // (self.context + self.horizon)
        feature_dim, action_dim = config.features, spec.action_dim
        self.split_sizes = [feature_dim, config.memory if self.context > 1 else 0]
        self.encoder = _make_frame_encoder(spec, feature_dim)
        if self.context > 1:
            self.memory = nn.GRU(feature_dim + action_dim, config.memory, batch_first=True)
        self.dynamics = make_mlp(sum(self.split_sizes) + action_dim, feature_dim)
        self.anchor = Anchor(spec, feature_dim, config.reach, config.centered, config.standardised)
        self.inverse = make_mlp(3 * feature_dim, action_dim, width=128)

    def encode(self, obs: Tensor, actions: Tensor) -> Tensor:
        features = encode_frames(self.encoder, obs)
        if self.context == 1:
            return features[:, 0]
        memories = self._update_memory(features[:, :-1], self.spec.action_vectors(actions))
        return torch.cat([features[:, -1], memories[:, -1]], dim=-1)

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        features, memory = z[:, None].split(self.split_sizes, dim=-1)
        vector = self.spec.action_vectors(action)[:, None]
        memory = self._update_memory(features, vector, memory.transpose(0, 1).contiguous())
        return torch.cat([self._predict_features(features, memory, vector), memory], dim=-1)[:, 0]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        config, mask = self.resolved_config, batch.real[..., None]
        features = encode_frames(self.encoder, batch.obs)
        actions = self.spec.action_vectors(batch.actions)
        inverse_loss = compute_inverse_loss(self.inverse, features, actions, batch)

        # The forward loss favors predictable distractors, so its gradient to the encoder is scaled.
        scaled = scale_gradient(features, config.forward_share)
        before, after = scaled[:, :-1], scaled[:, 1:]
        predicted = self._predict_features(before, self._update_memory(before, actions), actions)
        return {
            "anchor": config.anchor_weight * self.anchor(features[:, :-1], actions, batch),
            "inverse": config.inverse_weight * inverse_loss / actions.var().clamp(min=1e-12),
            "forward": ((predicted - after).square() * mask).mean(),
        }

    def make_optimizer(self) -> torch.optim.Optimizer:
        # Weight decay removes inputs that no loss uses. On an MLP it applies to the first layer
        # only: on all layers it lowers the rank of the features too far.
        decayed = list(self.encoder.parameters())[: None if self.spec.pixels else 1]
        return make_adamw(self, decayed, self.resolved_config.decay, self.learning_rate)

    def _update_memory(
        self, features: Tensor, actions: Tensor, initial: Tensor | None = None
    ) -> Tensor:
        """Return the memory [B, T, M] after each of `features` [B, T, F] and its action."""
        if self.context == 1:
            return features[..., :0]
        with torch.autocast(features.device.type, enabled=False):
            return self.memory(torch.cat([features, actions], dim=-1), initial)[0]

    def _predict_features(self, features: Tensor, memory: Tensor, actions: Tensor) -> Tensor:
        return features + self.dynamics(torch.cat([features, memory, actions], dim=-1))
