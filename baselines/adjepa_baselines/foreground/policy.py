"""An estimate of the policy that collected the training episodes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from adjepa_bench import Batch, Spec
from adjepa_bench.networks import get_observation_scale, make_mlp

_GRID_SIZE = 8  # With more pixels, it could memorize a uniform policy's actions.


class BehaviorPolicy(nn.Module):
    """Predicts the executed action from one unfiltered observation."""

    def __init__(self, spec: Spec):
        super().__init__()
        self.spec = spec
        input_dim = self._make_inputs(torch.zeros(1, 1, *spec.observation_space.shape)).shape[-1]
        self.network = make_mlp(input_dim, spec.action_dim, hidden=1, width=64)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss, and the expected action vectors [B, T, A], which have no gradient."""
        outputs = self.network(self._make_inputs(batch.obs[:, :-1])).float()
        if self.spec.discrete:
            errors = F.cross_entropy(outputs.mT, batch.actions, reduction="none")
            return (errors * batch.real).mean(), outputs.detach().softmax(-1)
        errors = (outputs - batch.actions).square().mean(-1)
        return (errors * batch.real).mean(), outputs.detach()

    def _make_inputs(self, obs: Tensor) -> Tensor:
        """[B, T, *shape] -> [B, T, N]."""
        if self.spec.pixels:
            row_step, column_step = (max(side // _GRID_SIZE, 1) for side in obs.shape[2:4])
            obs = obs[:, :, row_step // 2 :: row_step, column_step // 2 :: column_step]
        return obs.flatten(2).float() / get_observation_scale(self.spec)
