"""stable-worldmodel's DINO-WM: a causal transformer on the patch tokens of a frozen DINOv2."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from adjepa_adapters.base import Preset
from adjepa_adapters.feature_cache import FeatureCache
from adjepa_adapters.history import HISTORY_SIZE, HistoryAdapter
from adjepa_adapters.inputs import ImageNetInput
from adjepa_adapters.swm_checkpoints import hide_loading_progress, load_checkpoint
from adjepa_bench import Batch, Spec, UsageError

_BACKBONE = "facebook/dinov2-small"
_ACTION_EMBEDDING_DIM = 10


@dataclass(frozen=True, kw_only=True)
class _Preset(Preset):
    grid_size: int
    predictor: dict[str, float]


class DinoWM(HistoryAdapter):
    """The library's `PreJEPA`, with no proprioception. Only the predictor is trained."""

    version = 1
    requires_pixels = True
    presets = {
        "small": _Preset(
            learning_rate=1e-3,
            batch_size=12,
            grid_size=2,
            predictor={"depth": 1, "heads": 2, "dim_head": 32, "mlp_dim": 128, "dropout": 0},
        ),
        "published": _Preset(
            learning_rate=5e-4,
            batch_size=32,
            grid_size=14,
            predictor={"depth": 6, "heads": 16, "dim_head": 64, "mlp_dim": 2048, "dropout": 0.1},
        ),
    }

    @dataclass
    class Config(HistoryAdapter.Config):
        grid_size: Annotated[int, Field(ge=1, le=16)] | None = None
        """Patches on each side of a frame, of 14 pixels each. Default: that of the size."""
        cache_gib: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 2.0
        """The host memory for the backbone's features, in GiB."""

    def __init__(self, spec: Spec, config: Any = None):
        from stable_worldmodel.wm.prejepa import PreJEPA

        super().__init__(spec, config)
        if self.checkpoint_path:
            self.network = load_checkpoint(self.checkpoint_path, PreJEPA)
            if (inputs := list(self.network.extra_encoders)) != ["action"]:
                raise UsageError(f"the checkpoint takes {inputs}, but a task gives only 'action'")
            self.check_action_dim(self.network.extra_encoders["action"].in_chans)
        else:
            self.network = self._build_network(PreJEPA)
        backbone = self.network.backbone.eval().requires_grad_(False)
        grid_size = math.isqrt(self.network.predictor.num_patches)
        self.image_input = ImageNetInput(spec, grid_size * backbone.config.patch_size)
        self.cache = FeatureCache(int(self.config.cache_gib * 2**30))
        self.register_load_state_dict_post_hook(_clear_cache)
        self.set_window(self.network.history_size, 1)

    def _build_network(self, network_class: type) -> Any:
        from stable_worldmodel.wm.prejepa import module

        with hide_loading_progress():
            backbone = module.create_backbone(_BACKBONE)
        predictor = module.CausalPredictor(
            num_patches=(self.config.grid_size or self.preset.grid_size) ** 2,
            num_frames=HISTORY_SIZE,
            dim=backbone.config.hidden_size + _ACTION_EMBEDDING_DIM,
            **self.preset.predictor,
        )
        embedder = module.Embedder(
            in_chans=self.action_input.output_dim, emb_dim=_ACTION_EMBEDDING_DIM
        )
        extra_encoders = nn.ModuleDict({"action": embedder})
        return network_class(backbone, predictor, extra_encoders, history_size=HISTORY_SIZE)

    @torch.no_grad()
    def _compute_tokens(self, frames: Tensor) -> Tensor:
        """uint8 [N, H, W, C] -> [N, P, D], in float32 since validation reads the same cache."""
        with torch.autocast(frames.device.type, enabled=False):
            inputs = {"pixels": self.image_input(frames[:, None])}
            return self.network.encode(inputs, emb_keys=[])["emb"][:, 0]

    def embed_frames(self, obs: Tensor) -> Tensor:
        tokens = self.cache.get_features(obs.flatten(0, 1), self._compute_tokens)
        return tokens.unflatten(0, obs.shape[:2])

    def predict_latents(self, latents: Tensor, actions: Tensor) -> Tensor:
        padded = F.pad(latents, (0, self.network.extra_encoders["action"].emb_dim))
        tokens = self.network.replace_action_in_embedding(padded[:, None], actions[:, None])
        return self.network.predict(tokens[:, 0])[..., : latents.shape[-1]]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"prediction": self.compute_prediction_loss(self.embed_frames(batch.obs), batch)}

    def make_optimizer(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, self.learning_rate, fused=True)


def _clear_cache(model: DinoWM, incompatible_keys: Any) -> None:
    model.cache.clear()  # The loaded backbone may differ.
