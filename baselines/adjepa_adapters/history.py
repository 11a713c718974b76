"""The base of the JEPA adapters, whose predictors attend to a history of latents and actions."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field, FiniteFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from adjepa_adapters.base import Adapter
from adjepa_adapters.inputs import ActionInput, get_uniform_moments
from adjepa_adapters.swm_checkpoints import SwmConfig
from adjepa_bench import Batch, Spec, UsageError

HISTORY_SIZE = 3  # frames, as published for all three models
State = dict[str, Tensor]  # "latents" [B, T, ...] and the "actions" between them [B, T-1, A]


class HistoryAdapter(Adapter):
    """A subclass defines `embed_frames` and `predict_latents`."""

    gradient_clip = 1.0

    @dataclass
    class Config(SwmConfig):
        scored_frames: PositiveInt = 2
        """How many of the latest latents the scores read. One alone holds no velocity."""
        frameskip: PositiveInt = 1
        """How many copies of an action the network takes in one step."""
        action_mean: tuple[FiniteFloat, ...] | None = None
        """The mean by which actions are standardized. Default: the uniform policy's."""
        action_std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] | None = None
        """The standard deviation by which they are. Default: the uniform policy's."""

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        mean, std = get_uniform_moments(spec)
        mean, std = self.config.action_mean or mean, self.config.action_std or std
        if not len(mean) == len(std) == spec.action_dim:
            raise UsageError(f"action_mean and action_std need {spec.action_dim} values each")
        self.action_input = ActionInput(spec, mean, std, self.config.frameskip)

    def check_action_dim(self, network_action_dim: int) -> None:
        """Raise `UsageError` unless the network takes the actions of `action_input`."""
        if network_action_dim != self.action_input.output_dim:
            frameskip, remainder = divmod(network_action_dim, self.spec.action_dim)
            raise UsageError(
                f"the checkpoint takes {network_action_dim} action values in a step, but this task "
                f"has {self.spec.action_dim} and frameskip is {self.config.frameskip}"
                + f". If it was trained on this task, set frameskip to {frameskip}"
                * (not remainder)
            )

    def embed_frames(self, obs: Tensor) -> Tensor:
        """[B, T, *shape] -> latents [B, T, ...]."""
        raise NotImplementedError

    def predict_latents(self, latents: Tensor, actions: Tensor) -> Tensor:
        """Predict the successor of each of `latents` [B, T, ...] under `actions` [B, T, A]."""
        raise NotImplementedError

    def encode(self, obs: Tensor, actions: Tensor) -> State:
        return {"latents": self.embed_frames(obs), "actions": self.action_input(actions)}

    def predict(self, z: State, action: Tensor) -> State:
        actions = torch.cat([z["actions"], self.action_input(action)[:, None]], dim=1)
        predicted = self.predict_latents(z["latents"], actions)[:, -1:]
        latents = torch.cat([z["latents"][:, 1:], predicted], dim=1)
        return {"latents": latents, "actions": actions[:, 1:]}

    def get_features(self, state: State) -> Tensor:
        return state["latents"][:, -self.config.scored_frames :]

    def compute_prediction_loss(self, latents: Tensor, batch: Batch) -> Tensor:
        """Return the teacher-forced squared error on the `latents` [B, T+1, ...] of `batch`."""
        predicted = self.predict_latents(latents[:, :-1], self.action_input(batch.actions))
        return F.mse_loss(predicted.float(), latents[:, 1:].float())
