"""LeWM: next-embedding prediction, with SIGReg in place of a target network."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from adjepa_baselines.constraints import NonNegative
from adjepa_baselines.prior_work.end_to_end import EndToEnd
from adjepa_bench import Batch, Spec

_KNOT_COUNT, _LAST_KNOT = 17, 3.0
_SOURCE_BATCH_SIZE = 128


def compute_sigreg(z: Tensor, direction_count: int) -> Tensor:
    """Measure how far latents are from a standard normal, along random directions.

    Args:
        z: Latents [T, B, D].
        direction_count: The number of directions to draw.

    Returns:
        The Epps-Pulley statistic: about 1 for normal latents, and 0.4 B for collapsed ones.
    """
    with torch.autocast(z.device.type, enabled=False):
        directions = torch.randn(z.shape[-1], direction_count, device=z.device)
        projected = z.float() @ F.normalize(directions, dim=0)
        knots = torch.linspace(0, _LAST_KNOT, _KNOT_COUNT, device=z.device)
        expected = (-knots.square() / 2).exp()  # the normal's characteristic function
        angles = projected[..., None] * knots
        error = (angles.cos().mean(1) - expected).square() + angles.sin().mean(1).square()
        return z.shape[1] * 2 * torch.trapezoid(error * expected, knots).mean()


class LeWM(EndToEnd):
    """Trains on the forward loss and SIGReg, with no stop-gradient."""

    version = 2
    defaults_by_version = {1: {"latent_dim": 64}}  # for loading that version's weights
    horizon = 3

    @dataclass
    class Config(EndToEnd.Config):
        sigreg_weight: NonNegative = 0.09
        """The weight of SIGReg at the source's batch size, 128. Smaller batches are scaled up."""
        directions: PositiveInt = 64
        """The number of random directions, drawn anew at each step."""

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        max_batch_size = spec.budget.frames // (self.context + self.horizon)
        self.batch_size = min(_SOURCE_BATCH_SIZE, max_batch_size)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        z, actions = self.encode_trajectory(batch)
        # The statistic is proportional to the batch size, which the budget can hold below 128.
        weight = self.config.sigreg_weight * _SOURCE_BATCH_SIZE / z.shape[1]
        return {
            "forward": self.compute_forward_loss(z[:-1], actions, z[1:]),
            "sigreg": weight * compute_sigreg(z, self.config.directions),
        }
