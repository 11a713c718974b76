"""Recognize image layouts, and validate observations against their space."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.errors import UsageError

MIN_IMAGE_SIZE = 32
_BOUND_TOLERANCE = 1e-5  # relative to the bound, for float rounding


def find_image_axes(space: gym.Space[Any]) -> tuple[int, int] | None:
    """Return the height and width axes of a uint8 image space, or None for any other space.

    The layouts are [H, W], [H, W, C], [C, H, W], [N, H, W, C] and [N, C, H, W].
    """
    if not isinstance(space, gym.spaces.Box) or space.dtype != np.uint8:
        return None
    shape = space.shape
    if not 2 <= len(shape) <= 4 or space.high.max() != 255:
        return None
    channels_last = len(shape) > 2 and shape[-1] <= shape[-3]
    height_axis = len(shape) - (3 if channels_last else 2)
    is_large = min(shape[height_axis : height_axis + 2]) >= MIN_IMAGE_SIZE
    return (height_axis, height_axis + 1) if is_large else None


def move_channels_last(image: np.ndarray, axes: tuple[int, int]) -> np.ndarray:
    """Return `image` as [H, W, C]. Stacked frames become channels, oldest first."""
    moved = np.moveaxis(image, axes, (0, 1))
    return np.ascontiguousarray(moved).reshape(*moved.shape[:2], math.prod(moved.shape[2:]))


class ObservationValidator:
    """Checks that batches of observations lie in a Box and convert to its dtype without loss."""

    def __init__(self, space: gym.spaces.Box):
        self._space = space
        margin = _BOUND_TOLERANCE if space.dtype.kind == "f" else 0  # type: ignore[union-attr]
        low, high = space.low.astype(float), space.high.astype(float)
        self._low = low - margin * np.abs(np.nan_to_num(low, neginf=0))
        self._high = high + margin * np.abs(np.nan_to_num(high, posinf=0))
        self._max_low, self._min_high = self._low.max(), self._high.min()

    def validate(self, observations: Any) -> np.ndarray:
        """Return `observations` [N, ...] in the space's dtype, or raise `UsageError`."""
        space, values = self._space, np.asarray(observations)
        if values.shape[1:] != space.shape or values.dtype.kind not in "biuf":
            raise UsageError(
                f"an observation has shape {values.shape[1:]} and dtype {values.dtype}, but "
                f"observation_space has shape {space.shape} and dtype {space.dtype}"
            )
        if not (values.min() >= self._max_low and values.max() <= self._min_high):
            outside = ~((values >= self._low) & (values <= self._high))
            if outside.any():
                index = tuple(np.argwhere(outside)[0].tolist())
                raise UsageError(
                    f"observation{list(index[1:])} is {values[index]}, but observation_space "
                    f"allows {space.low[index[1:]]} to {space.high[index[1:]]}"
                )
        converted = values.astype(space.dtype, copy=False)
        is_rounded = converted is not values and converted.dtype.kind != "f"
        if is_rounded and (changed := converted != values).any():
            raise UsageError(
                f"an observation holds the {values.dtype} value {values[changed][0]}, which "
                f"observation_space's dtype {space.dtype} cannot represent"
            )
        return converted
