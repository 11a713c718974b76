"""The global random state with which a model is built, trained and scored."""

import random

import numpy as np
import torch

from adjepa_bench.protocol import MAX_SEED


def set_global_seeds(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    # `seed_global_rng` gives NumPy another stream, which would change a model that draws from it.
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)


def get_other_seed(seed: int) -> int:
    """Return the seed of the instance into which saved weights are loaded."""
    return MAX_SEED - seed
