"""A recurrent memory of features and actions, and a forward model that reads it."""

import torch
from torch import Tensor, nn

from adjepa_bench.networks import make_mlp


class RecurrentDynamics(nn.Module):
    """Maps features [..., F], a memory [..., M] and an action vector [..., A] to the next two."""

    def __init__(self, feature_dim: int, memory_dim: int, action_dim: int):
        super().__init__()
        self.cell = nn.GRUCell(feature_dim + action_dim, memory_dim)
        self.network = make_mlp(feature_dim + memory_dim + action_dim, feature_dim)

    def forward(self, features: Tensor, memory: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        memory = self._update_memory(features, memory, action)
        return self._predict_features(features, memory, action), memory

    def compute_memories(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return the memory [B, T, M] after each of `features` [B, T, F] and its action."""
        memories = [features.new_zeros(len(features), self.cell.hidden_size)]
        for current, action in zip(features.unbind(1), actions.unbind(1), strict=True):
            memories.append(self._update_memory(current, memories[-1], action))
        return torch.stack(memories[1:], dim=1)

    def compute_loss(self, features: Tensor, actions: Tensor, step_count: int) -> Tensor:
        """Return the squared error of open-loop rollouts from every frame.

        Args:
            features: [B, T + 1, F].
            actions: The action vectors between them, [B, T, A].
            step_count: The length of a rollout, unless the window ends first.
        """
        memories = self.compute_memories(features[:, :-1], actions)
        predicted = self._predict_features(features[:, :-1], memories, actions)
        errors = [predicted - features[:, 1:]]
        for step in range(1, step_count):
            predicted, memories = self(predicted[:, :-1], memories[:, :-1], actions[:, step:])
            errors.append(predicted - features[:, step + 1 :])
        return torch.cat(errors, dim=1).square().mean()

    def _update_memory(self, features: Tensor, memory: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([features, action], dim=-1).flatten(0, -2)
        with torch.autocast(inputs.device.type, enabled=False):
            return self.cell(inputs, memory.flatten(0, -2)).view(memory.shape)

    def _predict_features(self, features: Tensor, memory: Tensor, action: Tensor) -> Tensor:
        return features + self.network(torch.cat([features, memory, action], dim=-1))
