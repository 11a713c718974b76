"""Dreamer's world model without its reward head."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from adjepa_baselines.constraints import NonNegative
from adjepa_baselines.prior_work.reconstruction import (
    ObservationDecoder,
    compute_reconstruction_loss,
    make_target_transform,
    select_decoded_frames,
)
from adjepa_baselines.prior_work.recurrent import Recurrent, compute_kl_loss
from adjepa_bench import Batch, Spec


class Dreamer(Recurrent):
    """Trains on reconstruction and a KL term."""

    version = 1

    @dataclass
    class Config(Recurrent.Config):
        kl_weight: NonNegative = 1.0

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.decoder, self.targets = ObservationDecoder(spec), make_target_transform(spec)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        embeddings = self.embed_frames(batch.obs)
        latents, posterior, prior = self.dynamics.filter_transitions(embeddings, batch.actions)
        obs, z = select_decoded_frames(self.spec, batch, latents)
        return {
            "reconstruction": compute_reconstruction_loss(self.decoder(z)[0], self.targets(obs)),
            "kl": self.config.kl_weight * compute_kl_loss(posterior, prior, batch),
        }
