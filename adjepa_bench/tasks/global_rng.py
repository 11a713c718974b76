"""Control the global generators of `random` and `np.random`, which an environment may use."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_global_rng(seed: int) -> None:
    """Seed `random` and `np.random` with a non-negative integer of any size."""
    random.seed(seed)
    np.random.seed(np.random.SeedSequence(seed).generate_state(4))


@contextmanager
def preserve_global_rng() -> Iterator[None]:
    """Restore the states of `random` and `np.random` on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
