"""stable-worldmodel's LeWM and PLDM: one network, trained end to end with two regularizers."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from adjepa_adapters.base import Preset
from adjepa_adapters.history import HISTORY_SIZE, HistoryAdapter
from adjepa_adapters.inputs import ImageNetInput, flatten_observations, get_observation_size
from adjepa_adapters.swm_checkpoints import load_checkpoint, make_vit
from adjepa_bench import Batch, Spec
from adjepa_bench.networks import make_mlp

_WEIGHT_DECAY = 1e-3
_SIGREG_WEIGHT = 0.09
_PLDM_WEIGHTS = {"std_loss": 18, "std_t_loss": 0.7, "cov_loss": 12, "temp_align_loss": 0.2}


@dataclass(frozen=True, kw_only=True)
class _Preset(Preset):
    width: int  # of the encoder, the latent and the predictor
    encoder: dict[str, int]
    predictor: dict[str, float]
    projector_width: int
    projection_count: int  # of SIGReg


_PRESETS = {
    "small": _Preset(
        learning_rate=1e-3,
        batch_size=24,
        width=48,
        encoder={"depth": 2, "heads": 2, "patch_size": 16, "image_size": 64},
        predictor={"depth": 2, "heads": 2, "dim_head": 24, "mlp_dim": 192, "dropout": 0},
        projector_width=256,
        projection_count=64,
    ),
    "published": _Preset(
        learning_rate=5e-5,
        batch_size=128,
        width=192,
        encoder={"depth": 12, "heads": 3, "patch_size": 14, "image_size": 224},
        predictor={"depth": 6, "heads": 16, "dim_head": 64, "mlp_dim": 2048, "dropout": 0.1},
        projector_width=2048,
        projection_count=1024,
    ),
}


class _VectorEncoder(nn.Module):
    """Replaces the ViT on a task without images: [B, D] -> one token [B, 1, width]."""

    def __init__(self, spec: Spec, width: int):
        super().__init__()
        self.layers = make_mlp(get_observation_size(spec), width)

    def forward(self, obs: Tensor, interpolate_pos_encoding: bool) -> SimpleNamespace:
        return SimpleNamespace(last_hidden_state=self.layers(obs)[:, None])


class _EndToEndAdapter(HistoryAdapter):
    presets = _PRESETS

    def __init__(self, spec: Spec, config: Any, network_class: type, parts: Any):
        """`parts` is the library's module of layers for `network_class`."""
        super().__init__(spec, config)
        if self.checkpoint_path:
            self.network = load_checkpoint(self.checkpoint_path, network_class)
            self.check_action_dim(self.network.action_encoder.input_dim)
        else:
            self.network = self._build_network(network_class, parts)
        self.image_input = None
        if not isinstance(self.network.encoder, _VectorEncoder):
            self.image_input = ImageNetInput(spec, self.network.encoder.config.image_size)
        self.set_window(self.network.predictor.num_frames, 1)

    def _build_network(self, network_class: type, parts: Any) -> Any:
        preset, width = self.preset, self.preset.width
        encoder = (
            make_vit(width, **preset.encoder)
            if self.spec.pixels
            else _VectorEncoder(self.spec, width)
        )
        return network_class(
            encoder,
            parts.Predictor(
                num_frames=HISTORY_SIZE, input_dim=width, hidden_dim=width, **preset.predictor
            ),
            parts.Embedder(self.action_input.output_dim, emb_dim=width),
            projector=parts.MLP(width, preset.projector_width, norm_fn=nn.BatchNorm1d),
            pred_proj=parts.MLP(width, preset.projector_width, norm_fn=nn.BatchNorm1d),
        )

    def embed_frames(self, obs: Tensor) -> Tensor:
        inputs = self.image_input(obs) if self.image_input else flatten_observations(self.spec, obs)
        return self.network.encode({"pixels": inputs})["emb"]

    def predict_latents(self, latents: Tensor, actions: Tensor) -> Tensor:
        return self.network.predict(latents, self.network.action_encoder(actions))

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            self.parameters(), self.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True
        )


class LeWM(_EndToEndAdapter):
    """Next-latent prediction with SIGReg, which keeps the latents Gaussian."""

    version = 1

    def __init__(self, spec: Spec, config: Any = None):
        from stable_worldmodel.wm import lewm, loss
        from stable_worldmodel.wm.lewm import module

        super().__init__(spec, config, lewm.LeWM, module)
        self.regularizer = loss.SIGReg(num_proj=self.preset.projection_count)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        latents = self.embed_frames(batch.obs)
        return {
            "prediction": self.compute_prediction_loss(latents, batch),
            "sigreg": _SIGREG_WEIGHT * self.regularizer(latents.transpose(0, 1)),
        }


class PLDM(_EndToEndAdapter):
    """Next-latent prediction with variance, covariance and temporal alignment terms."""

    version = 1

    def __init__(self, spec: Spec, config: Any = None):
        from stable_worldmodel.wm import loss, pldm
        from stable_worldmodel.wm.pldm import module

        super().__init__(spec, config, pldm.PLDM, module)
        self.regularizer = loss.PLDMLoss()

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        latents = self.embed_frames(batch.obs)
        terms = self.regularizer(latents.float())
        weighted = {name: weight * terms[name] for name, weight in _PLDM_WEIGHTS.items()}
        return {"prediction": self.compute_prediction_loss(latents, batch), **weighted}
