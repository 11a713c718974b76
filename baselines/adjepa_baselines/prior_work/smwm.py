"""SMWM: next-embedding prediction, kept from collapsing by one-step inverse dynamics."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from adjepa_baselines.constraints import NonNegative
from adjepa_baselines.prior_work.end_to_end import EndToEnd
from adjepa_bench import Batch, Spec
from adjepa_bench.networks import make_mlp


class SMWM(EndToEnd):
    """Trains on the forward loss and the inverse loss, with no stop-gradient."""

    version = 2
    defaults_by_version = {1: {"latent_dim": 64}}  # for loading that version's weights

    @dataclass
    class Config(EndToEnd.Config):
        inverse_weight: NonNegative = 10.0

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.inverse = make_mlp(2 * self.config.latent_dim, spec.action_dim)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        z, actions = self.encode_trajectory(batch)
        prediction = self.inverse(torch.cat([z[:-1], z[1:]], dim=-1))
        return {
            "forward": self.compute_forward_loss(z[:-1], actions, z[1:]),
            "inverse": self.config.inverse_weight * self.compute_inverse_loss(prediction, actions),
        }
