"""Random numbers as a pure function of a 64-bit key (SplitMix64).

NumPy cannot draw from many generators in one call. With keys, a batch of environments draws in one
call, and each row equals what its environment would draw alone.
"""

from functools import cache
from typing import Any

import numpy as np

from distractor_envs.checks import validate_integer

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
# Zero-dimensional arrays, which NumPy need not convert on each operation.
_MULTIPLIERS = [np.array(value, np.uint64) for value in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]
_SHIFTS = [np.array(value, np.uint64) for value in (30, 27, 31)]


def draw_episode_keys(rng: np.random.Generator, nuisance_seed: Any = None) -> np.ndarray:
    """Return uint64 [2]: the key of the controllable start state and that of the distractors."""
    keys = rng.bit_generator.random_raw(2)
    if nuisance_seed is not None:
        seed = validate_integer("nuisance_seed", nuisance_seed, 0)
        keys[1:] = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    return keys


@cache
def _get_increments(count: int) -> np.ndarray:
    return np.arange(1, count + 1, dtype=np.uint64) * _INCREMENT


def draw_bits(key: np.ndarray, count: int) -> np.ndarray:
    """Map uint64 [..., 1] to uint64 [..., count], with no value repeated within a row."""
    bits = key + _get_increments(count)
    bits ^= bits >> _SHIFTS[0]
    bits *= _MULTIPLIERS[0]
    bits ^= bits >> _SHIFTS[1]
    bits *= _MULTIPLIERS[1]
    bits ^= bits >> _SHIFTS[2]
    return bits


def derive_next_key(key: np.ndarray) -> np.ndarray:
    """Return a key whose draws are independent of those of `key`."""
    return draw_bits(~key, 1)


def draw_uniform(key: np.ndarray, count: int) -> np.ndarray:
    """Map uint64 [..., 1] to float64 [..., count], uniform in [0, 1)."""
    return (draw_bits(key, count) >> 11) * 2.0**-53


def draw_normal(key: np.ndarray, count: int) -> np.ndarray:
    """Map uint64 [..., 1] to standard normal float64 [..., count] (Box-Muller transform)."""
    uniform = draw_uniform(key, 2 * count)
    radius = np.sqrt(-2 * np.log1p(-uniform[..., :count]))
    return radius * np.cos(2 * np.pi * uniform[..., count:])
