"""What all re-implementations of prior work share."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from adjepa_baselines.constraints import Positive
from adjepa_bench import Spec, WorldModel
from adjepa_bench.networks import FloatBatchNorm, make_encoder


def make_normalized_encoder(spec: Spec, frame_count: int, output_dim: int) -> nn.Module:
    """Build an encoder with a BatchNorm, which amplifies its nearly constant initial output."""
    return nn.Sequential(make_encoder(spec, frame_count, output_dim), FloatBatchNorm(output_dim))


class PriorWorkModel(WorldModel):
    """Keeps the last checkpoint, as none of these methods selects among them."""

    capturable = True
    selection = "last"

    @dataclass
    class Config(WorldModel.Config):
        learning_rate: Positive = 1e-3

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.learning_rate = self.config.learning_rate
