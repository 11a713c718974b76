"""Get and set the global random state of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


def get_random_state(device: torch.device) -> RandomState:
    """Return the state of the host's generators and of `device`'s, in types that `pack` accepts."""
    name, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: RandomState, device: torch.device) -> None:
    """Restore a state that `get_random_state` returned for a device of the same type."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    """On exit, restore the host's generators and `device`'s."""
    state = get_random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)
