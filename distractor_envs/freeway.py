"""Atari Freeway, whose traffic is a pure distractor."""

import numpy as np

from distractor_envs.atari import AtariEnv
from distractor_envs.checks import DEFAULT_IMAGE_SIZE, validate_choice

KWARGS_BY_ID = {f"Freeway-RAM-fs{skip}-v0": {"frameskip": skip} for skip in (2, 4, 8)}


class FreewayEnv(AtariEnv):
    """Move a chicken across ten lanes of traffic.

    The observation is grayscale, uint8 [image_size, image_size, 1]. Actions 0 to 2 are no-op, up
    and down, and are never sticky. The reward is 1 for each crossing. An episode never terminates,
    and is truncated after `episode_steps`.

    `controllable` is the chicken's height and `nuisance` is the ten cars' x, in the game's own
    units. `info["stun"]` counts down after a collision or a crossing, while input may be ignored.

    Args:
        frameskip: Emulator frames for each action, from 1 to 32.
        episode_steps: The time limit. The default and maximum is the game's own clock.
        render_mode: None or `"rgb_array"`.
        stock_traffic: Use the game's own traffic, which is the same in every episode.
        image_size: The height and width of an observation, from 32 to 512.
    """

    def __init__(
        self,
        frameskip: int = 4,
        episode_steps: int | None = None,
        render_mode: str | None = None,
        stock_traffic: bool = False,
        image_size: int = DEFAULT_IMAGE_SIZE,
    ):
        self.stock_traffic = validate_choice("stock_traffic", stock_traffic, (True, False))
        super().__init__("freeway", frameskip, episode_steps, render_mode, image_size)
        if stock_traffic:
            self._nuisance_start = {}

    def _read_playfield(self) -> np.ndarray:
        """Use the palette's gray levels, and blur them where three rows will become one."""
        self.ale.getScreenGrayscale(self._screen)
        playfield = self._screen[self._game.playfield]
        is_interpolated = self._image_size == DEFAULT_IMAGE_SIZE
        return self._cv2.blur(playfield, (3, 3)) if is_interpolated else playfield
