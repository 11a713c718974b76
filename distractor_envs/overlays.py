"""Distractors that are drawn over frames."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from distractor_envs import rng
from distractor_envs.checks import (
    import_extra,
    validate_choice,
    validate_integer,
    validate_non_negative,
)
from distractor_envs.clips import ClipFrames, open_clip_set

MaskFunction = Callable[[np.ndarray], np.ndarray]  # frame [H, W, channels] -> bool [H, W]

MAX_OCCLUDERS = 1024
_SUBPIXELS = 64  # Positions are multiples of 1/64 pixel, which float32 represents exactly.
_THUMBNAIL_SIZE = 4


class Distractor(ABC):
    """A distractor, as pure functions of one episode's state, which is any picklable value.

    Attributes:
        factor_names: The name of each nuisance factor.
        factor_period: The period at which they wrap, for all or for each. 0 means no wrapping.
        provenance: Identifies external data, such as video clips. Results record it.
    """

    factor_names: tuple[str, ...] = ()
    factor_period: Any = 0
    provenance: dict[str, str] = {}

    @abstractmethod
    def create_state(self, key: np.ndarray) -> Any:
        """Return a start state that depends only on the uint64 `key` [1]."""

    @abstractmethod
    def advance_state(self, state: Any, action: Any) -> Any:
        """Return the next state, without mutating `state`."""

    @abstractmethod
    def get_factors(self, state: Any) -> np.ndarray:
        """Return the nuisance factors, [len(factor_names)]."""


class Overlay(Distractor):
    """A distractor that is drawn over a finished frame."""

    @abstractmethod
    def draw_frame(self, state: Any, frame: np.ndarray) -> np.ndarray:
        """Return a copy of the uint8 `frame` [H, W, channels] with the distractor drawn on it."""


def _round_to_subpixels(values: np.ndarray) -> np.ndarray:
    return np.rint(values * _SUBPIXELS) / _SUBPIXELS


class Occluders(Overlay):
    """Colored squares that wrap around the frame. The factors are their top left corners.

    Args:
        shape: The frame shape, (H, W, channels).
        action_space: The environment's action space.
        count: The number of squares, from 0 to 1024.
        size: The side of a square in pixels.
        speed: Pixels per step, less than half the frame.
        correlated: If false, each square has its own constant direction. If true, the action moves
            all of them: even entries along x and odd entries along y. Discrete actions map to
            evenly spaced directions.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        action_space: Any,
        count: int = 16,
        size: int = 6,
        speed: float = 2.0,
        correlated: bool = False,
    ):
        self._shape, self._action_space = shape, action_space
        self._count = validate_integer("count", count, 0, MAX_OCCLUDERS)
        self._pixel_offsets = np.arange(validate_integer("size", size, 1, min(shape[:2])))
        self._speed = validate_non_negative("speed", speed)
        if self._speed >= (max_speed := min(shape[:2]) / 2):
            raise ValueError(f"speed must be less than half the frame ({max_speed:g}), not {speed}")
        self._correlated = validate_choice("correlated", correlated, (True, False))
        if correlated:
            self._directions = _make_action_directions(action_space)
        self._frame_size = np.array([shape[1], shape[0]])
        self.factor_names = tuple(f"occluder_{i}_{axis}" for i in range(count) for axis in "xy")
        self.factor_period = np.tile(self._frame_size, count).astype(np.float32)

    def create_state(self, key: np.ndarray) -> Any:
        draw_count = 3 + self._shape[2]  # x, y, angle and color
        uniform = rng.draw_uniform(key, self._count * draw_count).reshape(self._count, draw_count)
        positions = _round_to_subpixels(uniform[:, :2] * self._frame_size) % self._frame_size
        angles = 2 * np.pi * uniform[:, 2]
        velocities = self._speed * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        colors = (256 * uniform[:, None, None, 3:]).astype(np.uint8)
        return positions, _round_to_subpixels(velocities), colors

    def advance_state(self, state: Any, action: Any) -> Any:
        positions, velocities, colors = state
        displacement = velocities
        if self._correlated:
            displacement = _round_to_subpixels(self._speed * self._get_direction(action))
        return (positions + displacement) % self._frame_size, velocities, colors

    def get_factors(self, state: Any) -> np.ndarray:
        return state[0].ravel()

    def draw_frame(self, state: Any, frame: np.ndarray) -> np.ndarray:
        positions, _, colors = state
        corners = positions.astype(np.intp)[..., None]
        pixels = (corners + self._pixel_offsets) % self._frame_size[:, None]  # [count, 2, size]
        frame = frame.copy()
        frame[pixels[:, 1, :, None], pixels[:, 0, None, :]] = colors
        return frame

    def _get_direction(self, action: Any) -> np.ndarray:
        """Map an action to (x, y), each from -1 to 1."""
        space = self._action_space
        if isinstance(space, gym.spaces.Discrete):
            return self._directions[action - space.start]
        return (2 * (action - space.low) / (space.high - space.low) - 1).ravel() @ self._directions


def _make_action_directions(space: Any) -> np.ndarray:
    """Return the (x, y) of each discrete action, or of each entry of a continuous action."""
    if isinstance(space, gym.spaces.Discrete):
        angles = 2 * np.pi * np.arange(space.n) / space.n
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)
    if not isinstance(space, gym.spaces.Box) or not space.is_bounded():
        raise ValueError(f"correlated occluders need Discrete or bounded Box actions, not {space}")
    axes = np.eye(2)[np.arange(space.low.size) % 2]
    return axes / axes.sum(axis=0).clip(min=1)


def mask_most_frequent_color(frame: np.ndarray) -> np.ndarray:
    """Select the background of a scene with flat colors.

    Args:
        frame: uint8 [H, W, channels].

    Returns:
        bool [H, W], true where `frame` has its most frequent color.
    """
    codes = frame @ 256 ** np.arange(frame.shape[2])
    colors, counts = np.unique(codes, return_counts=True)
    return codes == colors[counts.argmax()]


def bluish(frame: np.ndarray) -> np.ndarray:
    """Select the sky and the floor of a dm_control frame.

    Args:
        frame: uint8 [H, W, 3].

    Returns:
        bool [H, W], true where blue exceeds both red and green.
    """
    return frame[..., 2] > frame[..., :2].max(axis=-1)


class Video(Overlay):
    """A clip that replaces the background, played alternately forward and backward.

    The factors are a 4x4 thumbnail of the clip's current frame, from 0 to 1.

    Args:
        shape: The frame shape, (H, W, channels).
        background: Maps a frame to the bool mask [H, W] of the pixels to replace.
        video_dir: The directory of clips, or None for generated ones.
        split: `"train"` or `"test"`.
        speed: The clip's frames for each step.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        background: MaskFunction,
        video_dir: str | os.PathLike[str] | None = None,
        split: str = "train",
        speed: float = 1,
    ):
        self._shape, self._background, self._speed = shape, background, speed
        self._clip_set = open_clip_set(video_dir, split)
        import_extra("cv2", "video")  # Report a missing extra now, not on the first reset.
        self.provenance = {"video": self._clip_set.name}
        indices = np.ndindex(_THUMBNAIL_SIZE, _THUMBNAIL_SIZE, shape[2])
        self.factor_names = tuple(f"video_{y}_{x}_{channel}" for y, x, channel in indices)

    def create_state(self, key: np.ndarray) -> Any:
        clips, (clip_fraction, start_fraction) = self._clip_set.clips, rng.draw_uniform(key, 2)
        clip = clips[int(clip_fraction * len(clips))]
        return ClipFrames(clip, self._shape), int(start_fraction * 2**20)

    def advance_state(self, state: Any, action: Any) -> Any:
        clip_frames, time = state
        return clip_frames, time + self._speed

    def get_factors(self, state: Any) -> np.ndarray:
        import cv2

        size = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
        thumbnail = cv2.resize(self._get_clip_frame(state), size, interpolation=cv2.INTER_AREA)
        return thumbnail.ravel() / np.float32(255)

    def draw_frame(self, state: Any, frame: np.ndarray) -> np.ndarray:
        return np.where(self._background(frame)[..., None], self._get_clip_frame(state), frame)

    def _get_clip_frame(self, state: Any) -> np.ndarray:
        clip_frames, time = state
        last_index = len(clip_frames.array) - 1
        return clip_frames.array[abs(int(time) % max(2 * last_index, 1) - last_index)]
