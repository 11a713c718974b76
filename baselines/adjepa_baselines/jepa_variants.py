"""The paper's five predictors (section 4.1). They differ only as their formulas do."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from adjepa_baselines.constraints import NonNegative, Positive
from adjepa_baselines.gate import Gate
from adjepa_baselines.jepa import Jepa
from adjepa_bench import Batch, Spec, count_replayed_actions, subtract_mean
from adjepa_bench.networks import ActionMLP, make_mlp


class AllOffsets(nn.Module):
    """Computes every discrete action's offset in one pass: [B, D] -> [B, n, D]."""

    def __init__(self, spec: Spec, latent_dim: int):
        super().__init__()
        self.net = make_mlp(latent_dim, spec.action_dim * latent_dim)

    def forward(self, z: Tensor, actions: Tensor) -> Tensor:
        return self.net(z).unflatten(1, (-1, z.shape[1]))


class Standard(Jepa):
    """P(z, a)"""

    version = 1
    penalizes_offsets = False  # Its offset is the whole prediction.

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.predictor = ActionMLP(spec, self.latent_dim, self.latent_dim, embedding_dim=32)

    def predict_passive(self, z: Tensor) -> Tensor:
        return torch.zeros_like(z)

    def predict_offsets(self, z: Tensor, actions: Tensor, reference: Tensor | None) -> Tensor:
        return self.predictor(z, actions).float()

    def channel(self, z: Tensor, actions: Tensor) -> Tensor:
        """Return the paper's raw change P(z, a) - z, without the rescaling that `predict` does."""
        return super().channel(z, actions) - z[:, None]


class Residual(Jepa):
    """z + Δ(z, a)"""

    version = 1

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        dim = self.latent_dim
        self.delta = AllOffsets(spec, dim) if spec.discrete else ActionMLP(spec, dim, dim)

    def predict_passive(self, z: Tensor) -> Tensor:
        return z

    def predict_offsets(self, z: Tensor, actions: Tensor, reference: Tensor | None) -> Tensor:
        return self.delta(z, actions).float()


class Noncentered(Residual):
    """B(z) + Δ(z, a)"""

    version = 1

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.base = make_mlp(self.latent_dim, self.latent_dim)

    def predict_passive(self, z: Tensor) -> Tensor:
        return self.base(z).float()


class Centered(Noncentered):
    """B(z) + Δ(z, a) - mean Δ(z, ·), the paper's AD-JEPA"""

    version = 1

    def predict_offsets(self, z: Tensor, actions: Tensor, reference: Tensor | None) -> Tensor:
        if reference is None:
            return subtract_mean(self.delta(z, actions))
        # In training, the candidates at or near the executed action cancel their fraction of its
        # offset, and Δ grows to compensate. The fixed `reference` actions cancel none of it.
        count = reference.shape[1]
        scale = count_replayed_actions(count) / count
        return scale * subtract_mean(self.delta(z, actions), self.delta(z, reference, average=True))


class Gated(Centered):
    """B(z) + C(z) (Δ(z, a) - mean Δ(z, ·))"""

    version = 2
    defaults_by_version = {1: {"learning_rate": 3e-4}}  # for loading that version's weights

    WARM_UP_FRACTION = 0.2  # The penalty is 0 for this long, then ramps in over the same time.

    @dataclass
    class Config(Jepa.Config):
        learning_rate: Positive = 1e-3
        gate: Literal["sigmoid", "hard-concrete"] = "sigmoid"
        gate_weight: NonNegative = 1e-5
        """The weight of the gate's sparsity penalty."""

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.gate = Gate(self.latent_dim, self.config.gate == "hard-concrete")

    def predict_offsets(self, z: Tensor, actions: Tensor, reference: Tensor | None) -> Tensor:
        return self.gate(z)[:, None] * super().predict_offsets(z, actions, reference)

    def compute_extra_losses(self, z: Tensor, batch: Batch) -> dict[str, Tensor]:
        ramp = (torch.as_tensor(batch.progress) / self.WARM_UP_FRACTION - 1).clamp(0, 1)
        return {"gate": self.config.gate_weight * ramp * self.gate.compute_penalty(z)}
