"""An inverse model on three frames' features, because a torque shows in the acceleration."""

import torch
from torch import Tensor, nn

from adjepa_bench import Batch


def infer_action_vectors(network: nn.Module, features: Tensor) -> Tensor:
    """Return the actions [B, T - 2, A] between `features` [B, T, F], but for the first one."""
    deltas = features.diff(dim=1)
    return network(torch.cat([features[:, :-2], deltas[:, :-1], deltas[:, 1:]], dim=-1))


def compute_inverse_loss(
    network: nn.Module, features: Tensor, actions: Tensor, batch: Batch
) -> Tensor:
    """Return the squared error of inferring `actions` [B, T - 1, A] from `features` [B, T, F]."""
    errors = infer_action_vectors(network, features) - actions[:, 1:]
    return (errors.square() * batch.real[:, 1:, None]).mean()
