"""What the paper's five variants share: the encoder, its EMA target and the training objective."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from adjepa_baselines import losses
from adjepa_baselines.constraints import Fraction, NonNegative, Positive
from adjepa_bench import Batch, Spec, WorldModel, candidate_actions, propose_actions
from adjepa_bench.networks import FloatLayerNorm, get_default_context, make_encoder


def _get_default_latent_dim(spec: Spec) -> int:
    """Match a vector observation's size, within limits: distractors fill a narrower latent."""
    return 64 if spec.pixels else min(max(math.prod(spec.observation_space.shape), 32), 256)


def _match_norm(z: Tensor, prediction: Tensor) -> Tensor:
    """Scale `prediction` to the norm of `z`. A cosine loss determines only its direction."""
    norm = prediction.norm(dim=-1, keepdim=True).clamp(min=losses.MIN_NORM)
    return prediction * (z.detach().norm(dim=-1, keepdim=True) / norm)


class Jepa(WorldModel):
    """Predicts `predict_passive(z) + predict_offsets(z, action)`. A variant defines those two."""

    capturable = True
    penalizes_offsets = True

    @dataclass
    class Config(WorldModel.Config):
        latent_dim: PositiveInt | None = None
        """Default: 64 on pixels, else the observation's size, from 32 to 256."""
        context: PositiveInt | None = None
        """Stacked frames. Default: 3 on pixels, else 1."""
        rollout: PositiveInt = 3
        """Open-loop steps in the loss."""
        candidates: Annotated[int, Field(ge=2)] = 16
        """K, the number of sampled actions, when they are continuous."""
        learning_rate: Positive = 3e-4
        ema: Fraction = 0.996
        """The decay of the target encoder's moving average."""
        temperature: Positive = 0.1
        """The temperature of the InfoNCE term."""
        action_weight: NonNegative = 0.1
        """The weight of the InfoNCE term."""
        offset_weight: NonNegative = 1e-4
        """The weight of the executed offset's squared norm."""
        regulariser_weight: NonNegative = 0.1
        """The weight of the VICReg term."""
        selection: Literal["separation", "loss", "last"] = "separation"
        """Keep the lowest loss that passes the separation threshold, the lowest, or the last."""
        selection_start: Fraction = 0.5
        """The fraction of training before which no checkpoint is kept. The paper's is 0."""
        separation_threshold: float | None = None
        """Default: the task's."""

    candidates: Tensor
    bounds: Tensor

    def __init__(self, spec: Spec, config: Config | None = None):
        super().__init__(spec, config)
        config = self.config
        if config.separation_threshold is not None:
            self.spec = replace(spec, separation_threshold=config.separation_threshold)
        self.context = config.context or get_default_context(spec)
        self.latent_dim = config.latent_dim or _get_default_latent_dim(spec)
        self.horizon, self.selection = config.rollout, config.selection
        self.learning_rate, self.selection_start = config.learning_rate, config.selection_start
        # Without the norm's learned gain and bias, the latent never encodes FourRooms' agent.
        network = make_encoder(spec, self.context, self.latent_dim)
        self.encoder = nn.Sequential(network, FloatLayerNorm(self.latent_dim))
        self.target = copy.deepcopy(self.encoder).requires_grad_(False)
        self.register_buffer("candidates", candidate_actions(spec.action_space, config.candidates))
        if not spec.discrete:
            bounds = [torch.tensor(x) for x in (spec.action_space.low, spec.action_space.high)]
            self.register_buffer("bounds", torch.stack(bounds).float())

    def predict_passive(self, z: Tensor) -> Tensor:
        """Return the action-independent term of the prediction: [B, D] -> [B, D]."""
        raise NotImplementedError

    def predict_offsets(self, z: Tensor, actions: Tensor, reference: Tensor | None) -> Tensor:
        """Return the action-dependent term of the prediction.

        Args:
            z: Latents [B, D].
            actions: [B, K, ...], or [1, K] for discrete actions, which are all of them in order.
            reference: The actions [1, J, A] over which centering averages; if None, `actions`.

        Returns:
            [B, K, D].
        """
        raise NotImplementedError

    def encode(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self.encoder(obs)

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        offset = self._query_offsets(z, action[:, None])[:, 0]
        return _match_norm(z, self.predict_passive(z) + offset)

    def channel(self, z: Tensor, actions: Tensor) -> Tensor:
        return self._query_offsets(z, actions)

    def project(self, z: Tensor) -> Tensor:
        norm: Any = self.encoder[-1]
        return norm((z - norm.bias) / norm.weight)  # `z` already includes the gain and bias.

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        config, z = self.config, self.encode(*batch.history())
        cosines, executed, offsets = self._roll_out(z, batch)
        action_loss = losses.compute_action_loss(cosines, executed, config.temperature)
        terms = {
            "prediction": losses.compute_prediction_loss(cosines, executed),
            "action": config.action_weight * action_loss,
            "regulariser": config.regulariser_weight * losses.compute_anti_collapse_loss(z),
        }
        if self.penalizes_offsets:
            terms["offset"] = config.offset_weight * losses.compute_offset_loss(offsets)
        return terms | self.compute_extra_losses(z, batch)

    def compute_extra_losses(self, z: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Return a variant's own loss terms, given the latents `z` [B, D] of `batch` at step 0."""
        return {}

    def validation_loss(self, batch: Batch) -> Tensor:
        cosines, executed, _ = self._roll_out(self.encode(*batch.history()), batch)
        return losses.compute_prediction_loss(cosines, executed)

    def after_step(self) -> None:
        online, target = list(self.encoder.parameters()), list(self.target.parameters())
        torch._foreach_lerp_(target, online, 1 - self.config.ema)  # type: ignore[arg-type]

    def _query_offsets(self, z: Tensor, actions: Tensor) -> Tensor:
        """Return offsets centered on the fixed candidates, so that rows are independent."""
        if self.spec.discrete:
            offsets = self.predict_offsets(z, self.candidates[None], None)
            return losses.gather_columns(offsets, actions)
        return self.predict_offsets(z, actions, self.candidates[None])

    def _sample_candidates(self, batch: Batch, step: int) -> tuple[Tensor, Tensor]:
        """Return the actions that the loss compares, and the executed one's column [B]."""
        action = batch.action(step)
        if self.spec.discrete:
            return self.candidates[None], action
        replay = batch.actions[:, batch.context - 1 :].flatten(0, 1)
        low, high = self.bounds
        proposal = propose_actions(action, replay, low, high, len(self.candidates))
        return proposal, torch.zeros(len(action), dtype=torch.int64, device=action.device)

    def _roll_out(self, z: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        """Return, for N open-loop steps, cosines [N, K], executed columns [N], offsets [N, D]."""
        with torch.no_grad():
            windows = [batch.history(step + 1)[0] for step in range(batch.horizon)]
            targets = self.target(torch.cat(windows)).chunk(batch.horizon)
        outputs = []
        for step, target in enumerate(targets):
            actions, executed = self._sample_candidates(batch, step)
            offsets, passive = self.predict_offsets(z, actions, None), self.predict_passive(z)
            cosines, offset = losses.compare_predictions(passive, offsets, target, executed)
            outputs.append((cosines, executed, offset))
            if step + 1 < batch.horizon:
                z = _match_norm(z, passive + offset)
        return tuple(torch.cat(tensors) for tensors in zip(*outputs, strict=True))
