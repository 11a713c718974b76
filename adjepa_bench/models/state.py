"""A model's state: a tensor [B, ...], or a tuple, list or dict of such tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

State = Any


def list_tensors(state: State) -> list[Tensor]:
    return tree_leaves(state)


def clone_state(state: State) -> State:
    return tree_map(torch.clone, state)


def select_rows(state: State, indices: Tensor) -> State:
    """Return a copy of the rows `indices` (int64 [N], on the state's device) of `state`."""
    return tree_map(lambda tensor: tensor.index_select(0, indices), state)


def flatten_state(state: State) -> Tensor:
    """Return all values of `state` as one tensor [B, D]."""
    parts = [tensor.reshape(len(tensor), -1) for tensor in list_tensors(state)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
