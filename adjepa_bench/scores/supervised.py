"""The control that trains on the true factors. It shows what the observations allow."""

from typing import Any

import torch
from torch import Tensor, nn

from adjepa_bench.data.sampler import Batch
from adjepa_bench.models.base import Spec, WorldModel
from adjepa_bench.networks import make_encoder, make_mlp

_MAX_FACTOR_COUNT = 64  # A model is not told the number of factors, so unused outputs stay 0.
_EMBEDDING_SIZE = 128
_MEMORY_SIZE = 64
_PIXEL_CONTEXT = 8
_MIN_VARIANCE = 1e-12


class Supervised(WorldModel):
    """The baselines' encoder and a forward model, both trained on `controllable`.

    The state is the estimated factors in standard units, and a memory for what they omit, such as
    Freeway's stun timer. `encode` reads no action, so resampled actions do not affect it.
    """

    version = 1
    capturable = True
    horizon = 8
    learning_rate = 2e-3
    selection = "last"

    moments: Tensor  # [3, factors]: sums over batches of 1, the mean and the mean square

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.context = _PIXEL_CONTEXT if spec.pixels else 1
        state_size = _MAX_FACTOR_COUNT + _MEMORY_SIZE
        self.encoder = make_encoder(spec, 1, _EMBEDDING_SIZE)
        self.norm = nn.BatchNorm1d(_EMBEDDING_SIZE)
        # Its kernel spans one window, so it estimates the state at every step of a batch at once.
        self.window = nn.Conv1d(_EMBEDDING_SIZE, 2 * _EMBEDDING_SIZE, self.context)
        self.head = nn.Sequential(nn.SiLU(), make_mlp(2 * _EMBEDDING_SIZE, state_size, hidden=1))
        self.dynamics = make_mlp(state_size + spec.action_dim, state_size)
        self.register_buffer("moments", torch.zeros(3, _MAX_FACTOR_COUNT))

    def encode(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self._estimate_states(obs)[:, 0]

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        return z + self.dynamics(torch.cat([z, self.spec.action_vectors(action)], dim=1)).float()

    def get_features(self, state: Tensor) -> Tensor:
        return state[:, :_MAX_FACTOR_COUNT] * (self.moments[2] > 0)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.controllable is not None
        targets = self._standardize(batch.controllable[:, self.context - 1 :])
        factor_count = targets.shape[-1]
        states = self._estimate_states(batch.obs)
        predictions = [states[:, 0]]
        for step in range(batch.horizon):
            predictions.append(self.predict(predictions[-1], batch.action(step)))
        rollout = torch.stack(predictions[1:], dim=1)
        return {
            "state": (states[..., :factor_count] - targets).square().mean(),
            "rollout": (rollout[..., :factor_count] - targets[:, 1:]).square().mean(),
            # This keeps predictions on the encoder's outputs, so that long rollouts do not drift.
            "consistency": (rollout - states[:, 1:].detach())[..., factor_count:].square().mean(),
        }

    def _estimate_states(self, obs: Tensor) -> Tensor:
        """[B, T, *shape] -> the state after each full window, [B, T - context + 1, D]."""
        embeddings = self.norm(self.encoder(obs.flatten(0, 1)[:, None]).float())
        return self.head(self.window(embeddings.unflatten(0, obs.shape[:2]).mT).mT).float()

    @torch.no_grad()
    def _standardize(self, factors: Tensor) -> Tensor:
        """[B, T, C] in units of the standard deviation over all training batches so far."""
        moments = self.moments[:, : factors.shape[-1]]
        if self.training:
            powers = torch.stack([torch.ones_like(factors), factors, factors.square()])
            moments += powers.mean((1, 2))
        mean, mean_square = moments[1:] / moments[0].clamp(min=1)
        return (factors - mean) / (mean_square - mean.square()).clamp(min=_MIN_VARIANCE).sqrt()
