"""The optimizer of the models that use an anchor."""

from typing import Any

import torch
from torch import nn


def make_adamw(
    model: nn.Module, decayed: list[nn.Parameter], decay: float, learning_rate: float
) -> torch.optim.AdamW:
    """Build AdamW with weight decay `decay` on `decayed`, and 0.05 on the rest of `model`."""
    others = [p for p in model.parameters() if all(p is not other for other in decayed)]
    groups: list[dict[str, Any]] = [
        {"params": decayed, "weight_decay": decay},
        {"params": others, "weight_decay": 0.05},
    ]
    return torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.99), fused=True)
