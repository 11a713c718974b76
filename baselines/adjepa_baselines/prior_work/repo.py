"""RePo: reward prediction under a bound on the KL term, with no decoder."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from adjepa_baselines.constraints import NonNegative, Positive
from adjepa_baselines.losses import scale_gradient
from adjepa_baselines.prior_work.recurrent import (
    Recurrent,
    average_transitions,
    compute_reward_loss,
    make_reward_head,
)
from adjepa_baselines.prior_work.state_space import compute_kl, make_normal
from adjepa_bench import Batch, Spec

_PRIOR_FRACTION = 5 / 6  # of the KL term's gradient; the rest goes to the posterior
# The source's 100,000 updates at a rate of 1e-4 can change log β by this much. So can any budget.
_MAX_LOG_BETA_CHANGE = 10.0


def _scale_normal_gradient(normal: Normal, fraction: float) -> Normal:
    return make_normal(scale_gradient(normal.loc, fraction), scale_gradient(normal.scale, fraction))


class RePo(Recurrent):
    """The dual variable β holds the KL term at `kl_bound`."""

    version = 2
    # for loading that version's weights
    defaults_by_version = {1: {"kl_bound": 1.0, "initial_beta": 1e-3}}
    uses_reward = True

    @dataclass
    class Config(Recurrent.Config):
        kl_bound: NonNegative = 3.0
        """In nats per step."""
        initial_beta: Positive = 1e-5
        centered: bool = False
        """Whether to train centering into the prior."""

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__(spec, config)
        self.reward = make_reward_head()
        self.log_beta = nn.Parameter(torch.tensor(math.log(self.config.initial_beta)))

    def make_optimizer(self) -> torch.optim.Optimizer:
        others = [parameter for parameter in self.parameters() if parameter is not self.log_beta]
        # The cosine schedule halves the mean rate.
        dual_rate = 2 * _MAX_LOG_BETA_CHANGE / self.spec.budget.batches
        groups: Any = [{"params": others}, {"params": [self.log_beta], "lr": dual_rate}]
        return torch.optim.Adam(groups, self.learning_rate, fused=True)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        embeddings = self.embed_frames(batch.obs)
        latents, posterior, prior = self.dynamics.filter_transitions(embeddings, batch.actions)
        kl = compute_kl(
            _scale_normal_gradient(posterior, 1 - _PRIOR_FRACTION),
            _scale_normal_gradient(prior, _PRIOR_FRACTION),
        )
        excess = average_transitions(kl, batch) - self.config.kl_bound
        return {
            "reward": compute_reward_loss(self.reward(latents), batch),
            "kl": self.log_beta.detach().exp() * excess,
            "dual": -self.log_beta * excess.detach(),
        }
