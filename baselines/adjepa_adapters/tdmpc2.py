"""stable-worldmodel's TD-MPC2: a latent model trained on consistency, reward and value."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from adjepa_adapters.base import Adapter, Preset
from adjepa_adapters.inputs import (
    ImageNetInput,
    flatten_observations,
    get_observation_size,
    make_unit_action_input,
)
from adjepa_adapters.swm_checkpoints import SwmConfig, load_checkpoint
from adjepa_bench import Batch, Spec, UsageError
from adjepa_bench.networks import make_encoder

_LOSS_SETTINGS = {
    "rho": 0.5,
    "tau": 0.01,
    "consistency_coef": 20.0,
    "reward_coef": 0.1,
    "value_coef": 0.1,
    "num_bins": 101,
    "vmin": -10,  # The paper's range. The library's script uses [-6, 2], for negative rewards.
    "vmax": 10,
}
_FRAME_COUNT, _IMAGE_SIZE = 3, 64  # as in the paper
_MAX_GRADIENT_NORM = 20.0
_ENCODER_RATE_FACTOR, _POLICY_RATE_FACTOR = 0.3, 0.1


@dataclass(frozen=True, kw_only=True)
class _Preset(Preset):
    beta2: float  # of Adam. At 0.999, the first steps' large gradients stall a short run.
    stacks_frames: bool
    latent_dim: int
    network: dict[str, int]


class _FrameStackEncoder(nn.Module):
    """The baselines' CNN for the library's `extra_encoders`: flat frames [B, D] -> [B, latent_dim].

    The library's CNN sees one frame, in which a constant background dominates. Its latent is then
    nearly constant from the start, and a short run does not recover. This encoder stacks frames, as
    the paper's does, and subtracts the mean frame of the first training batch.
    """

    mean_frame: Tensor
    is_calibrated: Tensor

    def __init__(self, spec: Spec, latent_dim: int):
        super().__init__()
        self.register_buffer("mean_frame", torch.full(spec.observation_space.shape, 128.0))
        self.register_buffer("is_calibrated", torch.tensor(False))
        self.layers = nn.Sequential(
            make_encoder(spec, _FRAME_COUNT, latent_dim), nn.LayerNorm(latent_dim)
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(self, frames: Tensor) -> Tensor:
        frames = frames.unflatten(1, (_FRAME_COUNT, *self.mean_frame.shape))
        if self.training and not self.is_calibrated:
            self.mean_frame.copy_(frames.mean((0, 1)).round())
            self.is_calibrated.fill_(True)
        # The CNN takes uint8 with 128 as its zero, so the difference is halved to fit.
        return self.layers(torch.add(128 - self.mean_frame / 2, frames, alpha=0.5).byte())


class TDMPC2(Adapter):
    """The library's network and loss, without its planner."""

    version = 1
    uses_reward = True
    gradient_clip = math.inf  # Each parameter group is clipped by itself.
    Config = SwmConfig
    presets = {
        "small": _Preset(
            learning_rate=1e-3,
            batch_size=16,
            beta2=0.95,
            stacks_frames=True,
            latent_dim=64,
            network={"horizon": 2, "enc_dim": 128, "mlp_dim": 128, "num_q": 2},
        ),
        "published": _Preset(
            learning_rate=3e-4,
            batch_size=256,
            beta2=0.999,
            stacks_frames=False,
            latent_dim=512,
            network={"horizon": 3, "enc_dim": 256, "mlp_dim": 512, "num_q": 5},
        ),
    }

    def __init__(self, spec: Spec, config: Any = None):
        from stable_worldmodel.wm import tdmpc2

        super().__init__(spec, config)
        if self.checkpoint_path:
            self.network = load_checkpoint(self.checkpoint_path, tdmpc2.TDMPC2)
            self._check_inputs(self.network.cfg)
        else:
            self.network = self._build_network(tdmpc2.TDMPC2)
        (self.input_key,) = self.network.cfg.wm.encoding
        if self.network.use_pixels:
            self.image_input = ImageNetInput(spec, self.network.cfg.image_size)
        self.action_input = make_unit_action_input(spec)
        is_stacked = spec.pixels and not self.network.use_pixels
        self.set_window(_FRAME_COUNT if is_stacked else 1, self.preset.network["horizon"])

    def _build_network(self, network_class: type) -> Any:
        from omegaconf import OmegaConf

        key, encoders = "pixels" if self.spec.pixels else "state", None
        if self.spec.pixels and self.preset.stacks_frames:
            key = "frames"
            encoders = nn.ModuleDict({key: _FrameStackEncoder(self.spec, self.preset.latent_dim)})
        encoding = {key: self.preset.latent_dim}
        settings = {
            "action_dim": self.spec.action_dim,
            "image_size": _IMAGE_SIZE,
            "extra_dims": {"state": get_observation_size(self.spec)},
            "wm": {"encoding": encoding, **self.preset.network, **_LOSS_SETTINGS},
        }
        return network_class(OmegaConf.create(settings), encoders)

    def _check_inputs(self, settings: Any) -> None:
        """Raise `UsageError` unless the network takes this task's observations and actions."""
        sizes = [
            key if key == "pixels" else settings.extra_dims[key] for key in settings.wm.encoding
        ]
        expected = "pixels" if self.spec.pixels else get_observation_size(self.spec)
        if (sizes, settings.action_dim) != ([expected], self.spec.action_dim):
            raise UsageError(
                f"the checkpoint takes observations {sizes} and {settings.action_dim} action "
                f"values, but this task has {[expected]} and {self.spec.action_dim}"
            )

    def _convert_observations(self, obs: Tensor) -> dict[str, Tensor]:
        """Return the network's input for each window in `obs`: [B, T - context + 1, ...]."""
        if self.context > 1:
            starts = range(obs.shape[1] - self.context + 1)
            inputs = torch.stack([obs[:, i : i + self.context].flatten(1) for i in starts], dim=1)
        elif self.spec.pixels:
            inputs = self.image_input(obs)
        else:
            inputs = flatten_observations(self.spec, obs)
        return {self.input_key: inputs}

    def encode(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self.network.encode(self._convert_observations(obs))[:, 0]

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        return self.network(z, self.action_input(action))[0]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        from stable_worldmodel.wm.tdmpc2 import tdmpc2_forward

        # The library expects an action for every frame, and ignores the last.
        actions = F.pad(self.action_input(batch.actions[:, self.context - 1 :]), (0, 0, 0, 1))
        inputs = {**self._convert_observations(batch.obs), "action": actions}
        inputs["reward"] = torch.stack([batch.reward(step) for step in range(self.horizon)], dim=1)
        trainer = SimpleNamespace(model=self.network, log_dict=lambda *args, **kwargs: None)
        stage = "train" if self.training else "validate"
        return {"total": tdmpc2_forward(trainer, inputs, stage, self.network.cfg)["loss"]}

    def validation_loss(self, batch: Batch) -> dict[str, Tensor]:
        # The library updates its running scale of values in validation too.
        scale = self.network.scale.value.clone()
        terms = self.loss(batch)
        self.network.scale.value.copy_(scale)
        return terms

    def make_optimizer(self) -> torch.optim.Optimizer:
        def list_parameters(*names: str) -> list[nn.Parameter]:
            named = self.network.named_parameters()
            return [parameter for name, parameter in named if name.partition(".")[0] in names]

        rate = self.learning_rate
        encoder = list_parameters("cnn", "pixel_encoder", "extra_encoders")
        groups: list[dict[str, Any]] = [
            {"params": list_parameters("dynamics", "reward", "qs")},
            {"params": encoder, "lr": _ENCODER_RATE_FACTOR * rate},
            {"params": list_parameters("pi"), "lr": _POLICY_RATE_FACTOR * rate, "eps": 1e-5},
        ]
        optimizer = torch.optim.AdamW(groups, rate, (0.9, self.preset.beta2), fused=True)
        optimizer.register_step_pre_hook(_clip_each_group)
        return optimizer


def _clip_each_group(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """With small rewards the policy's gradient is huge, so a joint norm would erase the others."""
    for group in optimizer.param_groups:
        nn.utils.clip_grad_norm_(group["params"], _MAX_GRADIENT_NORM)
