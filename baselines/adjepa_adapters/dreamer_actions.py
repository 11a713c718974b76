"""Infer a window's actions for DreamerV3, with the search that the recurrent baselines use."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from adjepa_baselines.prior_work.action_inference import (
    infer_continuous_actions,
    infer_discrete_actions,
)
from adjepa_bench import candidate_actions


def infer_actions(model: Any, embeddings: Tensor) -> Tensor:
    """Return the actions under which the prior best matches the posterior.

    Args:
        model: A `DreamerV3`.
        embeddings: Of a window's frames, [B, T, E].

    Returns:
        [B, T-1, ...], inside the action space.
    """
    infer = infer_discrete_actions if model.spec.discrete else infer_continuous_actions
    dynamics: Any = _Dynamics(model, embeddings.device)
    return infer(dynamics, embeddings)


class _Dynamics:
    """Presents the model as the search's state space, whose latent is one tensor."""

    def __init__(self, model: Any, device: torch.device):
        self._model, self.spec = model, model.spec
        self._belief_dim = model.preset.belief_dim
        self.candidates = candidate_actions(model.spec.action_space).to(device)

    def make_initial_belief(self, embeddings: Tensor) -> tuple[None, Tensor]:
        return None, self._model.make_initial_belief(embeddings)

    def advance_belief(self, z: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prior's probabilities too, since the library computes both in one call."""
        return self._model.predict(z.tensor_split([-self._belief_dim], dim=1), action)

    def condition_belief(self, prior: Any, embedding: Tensor) -> tuple[Tensor, SimpleNamespace]:
        state = self._model.condition_belief(prior[1], embedding)
        return torch.cat(state, dim=1), _locate_distribution(state[0])

    def compute_prior(self, z: Tensor, action: Tensor, prior: Any, reference: Any) -> Any:
        return _locate_distribution(prior[0])


def _locate_distribution(probabilities: Tensor) -> SimpleNamespace:
    """Return a point such that half of a squared distance is the KL divergence, to second order."""
    return SimpleNamespace(loc=2 * probabilities.sqrt())
