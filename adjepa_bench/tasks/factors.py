"""Read and validate what an environment declares about its factors."""

from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.errors import UsageError
from distractor_envs.checks import validate_factor_periods

FACTORS = ("controllable", "nuisance", "delta_controllable", "delta_nuisance")


def get_env_attribute(env: gym.Env[Any, Any], name: str, default: Any) -> Any:
    """Return the attribute of the outermost layer of `env` that has it, or `default`."""
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else default


def validate_factors(method: str, info: dict[str, Any]) -> None:
    """Raise `UsageError` unless the `info` returned by `method` has the four factor vectors."""
    for name in FACTORS:
        if name not in info:
            raise UsageError(f"{method}() must give info[{name!r}] to serve as a task")
        expected_shape = np.shape(info[name.removeprefix("delta_")])
        if np.shape(info[name]) != expected_shape or len(expected_shape) != 1:
            raise UsageError(
                f"info[{name!r}] has shape {np.shape(info[name])}. Factors must be flat vectors, "
                "each delta as long as its factor"
            )
    if not len(info["controllable"]):
        raise UsageError("info['controllable'] must have at least one entry")


def get_factor_names(env: gym.Env[Any, Any], size: int) -> tuple[str, ...]:
    """Return the names of the `size` controllable factors, or raise `UsageError`."""
    declared = get_env_attribute(env, "factor_names", {}).get("controllable", ())
    names = tuple(map(str, declared)) or tuple(f"controllable_{index}" for index in range(size))
    if len(names) != size or len(set(names)) != size:
        raise UsageError(
            f"factor_names['controllable'] must hold {size} distinct names, not {declared!r}"
        )
    return names


def get_factor_periods(env: gym.Env[Any, Any], info: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return the period of each entry of both factors in `info`: 0 if it does not wrap."""
    sizes = {name: np.shape(info[name])[-1] for name in ("controllable", "nuisance")}
    return validate_factor_periods(get_env_attribute(env, "factor_periods", {}), sizes)


def subtract_wrapped(after: Any, before: Any, periods: Any) -> np.ndarray:
    """Return `after - before` [..., C], reduced to half a period where `periods` [C] is not 0."""
    difference, periods = np.subtract(after, before, dtype=float), np.asarray(periods)
    return difference - periods * np.round(difference / np.where(periods > 0, periods, 1))
