"""The table of distractor regimes. Each row gives every DMC task one id."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from distractor_envs.checks import (
    DEFAULT_IMAGE_SIZE,
    validate_choice,
    validate_integer,
    validate_non_negative,
)
from distractor_envs.dmc_simulator import Simulator
from distractor_envs.overlays import MAX_OCCLUDERS, Occluders, Overlay, Video
from distractor_envs.rendering import MAX_BODY_COPIES
from distractor_envs.scene_distractors import CameraPose, Decoy, MaterialColors, SceneDistractor

MAX_STRENGTH = MAX_BODY_COPIES
_SCALE_PER_STRENGTH = 0.1  # The Distracting Control Suite's "easy" scale. Its maximum is 1.


@dataclass(frozen=True)
class RegimeOptions:
    """The arguments of a DMC environment that affect only its distractors."""

    n_occluders: int = 16
    video_dir: str | os.PathLike[str] | None = None
    video_split: str = "train"
    strength: float = 1.0
    dynamic: bool = True

    def __post_init__(self) -> None:
        validate_non_negative("strength", self.strength, MAX_STRENGTH)
        validate_choice("dynamic", self.dynamic, (True, False))


class _EmptyOverlay(Overlay):
    """Draws nothing, and has no factors."""

    def create_state(self, key: np.ndarray) -> Any:
        return None

    def advance_state(self, state: Any, action: Any) -> Any:
        return None

    def get_factors(self, state: Any) -> np.ndarray:
        return np.empty(0)

    def draw_frame(self, state: Any, frame: np.ndarray) -> np.ndarray:
        return frame.copy()


def _make_no_overlay(
    shape: tuple[int, ...], space: gym.Space[Any], options: RegimeOptions
) -> Overlay:
    return _EmptyOverlay()


SceneFactory = Callable[[Simulator, int, RegimeOptions], list[SceneDistractor]]


@dataclass(frozen=True)
class Regime:
    """A kind of distractor.

    Attributes:
        make_overlay: Maps the frame shape (H, W, 3), the action space and the `RegimeOptions` to
            an `Overlay`.
        black_background: Whether the overlay receives frames whose background is black, for it to
            replace. Otherwise it receives the frames of the clean regime. Below `strength` 1, the
            result is blended with the frame that has its background.
        scene_factories: Each maps the simulator, the action repeat and the `RegimeOptions` to
            distractors that edit the scene before it is rendered.
    """

    make_overlay: Callable[[tuple[int, ...], gym.Space[Any], RegimeOptions], Overlay] = (
        _make_no_overlay
    )
    black_background: bool = False
    scene_factories: tuple[SceneFactory, ...] = ()


def _make_occluders(
    shape: tuple[int, ...], space: gym.Space[Any], options: RegimeOptions, correlated: bool = False
) -> Overlay:
    count = validate_integer("n_occluders", options.n_occluders, 0, MAX_OCCLUDERS)
    count = validate_integer(
        "n_occluders * strength", round(count * options.strength), 0, MAX_OCCLUDERS
    )
    scale = shape[0] / DEFAULT_IMAGE_SIZE
    return Occluders(shape, space, count, round(6 * scale), 2 * scale, correlated)


def _mask_black_pixels(frame: np.ndarray) -> np.ndarray:
    return (frame[..., 0] | frame[..., 1] | frame[..., 2]) == 0


def _make_video(shape: tuple[int, ...], space: gym.Space[Any], options: RegimeOptions) -> Overlay:
    speed = max(options.strength, 1)
    return Video(shape, _mask_black_pixels, options.video_dir, options.video_split, speed)


def _make_scaled(
    distractor_class: type[CameraPose | MaterialColors],
    simulator: Simulator,
    action_repeat: int,
    options: RegimeOptions,
) -> list[SceneDistractor]:
    scale = _SCALE_PER_STRENGTH * options.strength
    return [distractor_class(simulator, scale, action_repeat if options.dynamic else 0)]


def _make_decoys(
    simulator: Simulator, action_repeat: int, options: RegimeOptions
) -> list[SceneDistractor]:
    return [
        Decoy(simulator, index, min(options.strength - index, 1), action_repeat)
        for index in range(math.ceil(options.strength))
    ]


_make_camera, _make_colors = (partial(_make_scaled, each) for each in (CameraPose, MaterialColors))


REGIMES = {
    "clean": Regime(),
    "occluded": Regime(_make_occluders),
    "correlated": Regime(partial(_make_occluders, correlated=True)),
    "video": Regime(_make_video, black_background=True),
    "camera": Regime(scene_factories=(_make_camera,)),
    "color": Regime(scene_factories=(_make_colors,)),
    "combined": Regime(_make_video, True, (_make_camera, _make_colors)),
    "decoy": Regime(scene_factories=(_make_decoys,)),
}


def get_regime(regime: str, options: RegimeOptions) -> Regime:
    """Validate `regime`, and return its row, or the clean one at `strength` 0."""
    validate_choice("regime", regime, REGIMES)
    return REGIMES[regime if options.strength else "clean"]


def make_regime_overlay(
    regime: str, shape: tuple[int, ...], space: gym.Space[Any], options: RegimeOptions
) -> Overlay:
    """Return the overlay of `regime` for frames of `shape` and actions in `space`.

    Raises:
        ValueError: If `regime` is unknown, or an option is invalid for it.
    """
    make_overlay = REGIMES[validate_choice("regime", regime, REGIMES)].make_overlay
    overlay = make_overlay(shape, space, options)
    if options.video_dir is not None and "video" not in overlay.provenance:
        raise ValueError(f"video_dir is for the video and combined regimes, not for {regime}")
    return overlay if options.strength else _make_no_overlay(shape, space, options)
