"""Slow feature analysis: decorrelated features that change little between frames."""

import torch
from torch import Tensor, nn

_MOMENTUM = 0.1
_DECORRELATION_WEIGHT = 1.2


class SlownessLoss(nn.Module):
    """Favors features that are smooth in the state, because the state changes little in a step.

    Without the decorrelation, every feature would copy the slowest one.
    """

    correlations: Tensor  # a moving mean, because one batch has too few independent windows

    def __init__(self, feature_dim: int):
        super().__init__()
        self.register_buffer("correlations", torch.zeros(feature_dim, feature_dim))

    def forward(self, features: Tensor) -> Tensor:
        """Return the loss of standardized `features` [B, T, F]."""
        rows = features.flatten(0, 1)
        correlations = (rows.T @ rows).float() / len(rows)
        correlations = correlations - correlations.diagonal().diag()
        if self.training:
            self.correlations.lerp_(correlations.detach(), _MOMENTUM)
        # Its gradient is that of half the squared moving correlations.
        redundancy = (self.correlations * correlations).sum(1).mean()
        return features.diff(dim=1).square().mean() + _DECORRELATION_WEIGHT * redundancy
