"""The learned gate C(z) of the `gated` variant."""

import math

import torch
from torch import Tensor, nn

from adjepa_bench.networks import make_mlp

_INITIAL_LOGIT = 3.0  # The gate starts open.
# The hard-concrete distribution of Louizos et al. (2018).
_BETA, _LOW, _HIGH = 2 / 3, -0.1, 1.1


class Gate(nn.Module):
    """A sigmoid or hard-concrete gate on each dimension of the latent."""

    def __init__(self, latent_dim: int, hard_concrete: bool):
        super().__init__()
        self.hard_concrete = hard_concrete
        self.logits = make_mlp(latent_dim, latent_dim, hidden=1)
        nn.init.constant_(self.logits.get_parameter("2.bias"), _INITIAL_LOGIT)

    def forward(self, z: Tensor) -> Tensor:
        """[B, D] -> [B, D], from 0 to 1."""
        logits = self.logits(z).float()
        if not self.hard_concrete:
            return logits.sigmoid()
        if self.training:
            logits = (logits + torch.rand_like(logits).logit(eps=1e-6)) / _BETA
        return (logits.sigmoid() * (_HIGH - _LOW) + _LOW).clamp(0, 1)

    def compute_penalty(self, z: Tensor) -> Tensor:
        """Return the gate's mean L1 norm, or the expected number of open hard-concrete gates."""
        shift = _BETA * math.log(-_LOW / _HIGH) if self.hard_concrete else 0.0
        return (self.logits(z).float() - shift).sigmoid().sum(-1).mean()
