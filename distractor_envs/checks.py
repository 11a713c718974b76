"""Validation of constructor arguments, reset options and actions."""

import importlib
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

DEFAULT_IMAGE_SIZE, MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 64, 32, 512


def validate_integer(name: str, value: Any, low: int, high: float = np.inf) -> int:
    """Return `value` as an `int`. Raise `ValueError` unless it is an integer in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == np.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}")
    return int(value)


def validate_image_size(image_size: Any) -> int:
    """Return `image_size` as an `int`. Raise `ValueError` unless it is from 32 to 512."""
    return validate_integer("image_size", image_size, MIN_IMAGE_SIZE, MAX_IMAGE_SIZE)


def validate_non_negative(name: str, value: Any, high: float = np.inf) -> float:
    """Return `value` as a `float`. Raise `ValueError` unless it is finite and in [0, high]."""
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf or float(value) > high:
        bounds = "of at least 0" if high == np.inf else f"from 0 to {high}"
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}")
    return float(value)


def validate_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Return `value`. Raise `ValueError` unless it is one of `choices`."""
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}")
    return value


def validate_vector(name: str, value: Any, size: int) -> np.ndarray:
    """Return `value` as float64 [size]. Raise `ValueError` unless it is `size` finite numbers."""
    try:
        vector = np.asarray(value, float)
    except TypeError, ValueError:
        vector = np.array(np.nan)
    if vector.shape != (size,) or not np.isfinite(vector).all():
        raise ValueError(f"{name} must be {size} finite numbers, not {value!r}")
    return vector


def validate_reset_options(
    options: dict[str, Any] | None, known_options: Collection[str]
) -> dict[str, Any]:
    """Return a copy of `options`. Raise `ValueError` for a key outside `known_options`."""
    for name in options or ():
        validate_choice("a reset option", name, known_options)
    return dict(options or {})


def validate_actions(space: Any, actions: Any, batch_axes: int = 0) -> Any:
    """Return `actions` in `space.dtype`.

    Raises:
        ValueError: Unless `actions` holds members of `space` under `batch_axes` leading axes.
    """
    discrete = isinstance(space, gym.spaces.Discrete)
    if discrete and not batch_axes and type(actions) in (int, np.int64) and 0 <= actions < space.n:
        return actions  # The array checks below would double the cost of a FourRooms step.
    array = np.asarray(actions)
    if array.ndim != batch_axes + len(space.shape) or array.shape[batch_axes:] != space.shape:
        expected = ", ".join(["n"] * batch_axes + [str(size) for size in space.shape])
        raise ValueError(f"actions of {space} need shape ({expected}), not {array.shape}")
    if array.dtype.kind not in ("iu" if discrete else "iuf"):
        raise ValueError(f"an action of type {array.dtype} is not in {space}")
    low, high = (0, space.n - 1) if discrete else (space.low, space.high)
    in_bounds = (array >= low) & (array <= high)
    if not in_bounds.all():
        raise ValueError(f"action value {array[~in_bounds].flat[0]} is outside {space}")
    return array.astype(space.dtype, copy=False)


def validate_factor_periods(periods: Any, factor_sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Expand an environment's `factor_periods` to one period for each entry of each factor.

    Args:
        periods: Maps a factor to the period at which it wraps: one number for all of its entries,
            or one for each. An entry with period 0, or of an absent factor, does not wrap.
        factor_sizes: The length of each factor vector.

    Returns:
        float32 [size] for each key of `factor_sizes`.

    Raises:
        ValueError: For an unknown factor, a wrong length, or a negative or non-finite period.
    """
    if not isinstance(periods, Mapping):
        raise ValueError(f"factor_periods must be a dict, not {periods!r}")
    expanded = {name: np.zeros(size, np.float32) for name, size in factor_sizes.items()}
    for name, period in periods.items():
        size = factor_sizes[validate_choice("a key of factor_periods", name, factor_sizes)]
        label = f"factor_periods[{name!r}]"
        values = [period] if np.ndim(period) == 0 else validate_vector(label, period, size).tolist()
        expanded[name][:] = [validate_non_negative(label, value) for value in values]
    return expanded


def import_extra(module: str, extra: str, note: str = "") -> ModuleType:
    """Import `module`, which the optional dependency group `extra` installs.

    Raises:
        gymnasium.error.DependencyNotInstalled: With the install command, followed by `note`.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise gym.error.DependencyNotInstalled(
            f"{error.name} is not installed. In the adjepa-bench checkout, run: "
            f'pip install ".[{extra}]"{note}'
        ) from error
