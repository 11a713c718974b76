"""Atari games from pixels, with factors read from RAM."""

import math
from itertools import accumulate, pairwise
from typing import Any

import gymnasium as gym
import numpy as np

from distractor_envs import rng
from distractor_envs.atari_games import GAMES, StartValues
from distractor_envs.base import FactorEnv, Factors
from distractor_envs.checks import (
    DEFAULT_IMAGE_SIZE,
    import_extra,
    validate_choice,
    validate_image_size,
    validate_integer,
)

_LUMINANCE_SCALE = np.uint8(16)

# Freeway is a family of its own, with several frameskips.
KWARGS_BY_ID = {
    f"{game.id_name}-RAM-fs4-v0": {"game": name, "frameskip": 4}
    for name, game in GAMES.items()
    if name != "freeway"
}


class AtariEnv(FactorEnv):
    """A game of `atari_games.GAMES`, whose start state depends on the seed.

    The observation is the playfield's luminance, uint8 [image_size, image_size, 1]. The actions
    are the game's minimal set, of which 0 is the no-op, and are never sticky. The reward is the
    game's. An episode terminates when the game is over, and is truncated after `episode_steps`.
    The factors are bytes of RAM, in the game's own units.

    Args:
        game: A key of `GAMES`.
        frameskip: Emulator frames for each action, from 1 to 32.
        episode_steps: The time limit. The default and maximum is the game's own clock, or else
            108,000 frames.
        render_mode: None or `"rgb_array"`.
        image_size: The height and width of an observation, from 32 to 512.
    """

    noop_action = 0

    def __init__(
        self,
        game: str = "pong",
        frameskip: int = 4,
        episode_steps: int | None = None,
        render_mode: str | None = None,
        image_size: int = DEFAULT_IMAGE_SIZE,
    ):
        self._rom_name = validate_choice("game", game, GAMES)
        self._game = spec = GAMES[game]
        self._frameskip = validate_integer("frameskip", frameskip, 1, 32)
        self._image_size = size = validate_image_size(image_size)
        # A reset takes one step, and the game's last step is incomplete.
        max_steps = spec.max_frames // self._frameskip - 2
        if episode_steps is None:
            episode_steps = max_steps
        validate_integer("episode_steps", episode_steps, 1, max_steps)
        super().__init__((spec.id_name, self._frameskip, size), episode_steps, render_mode)
        self.observation_space = gym.spaces.Box(0, 255, (size, size, 1), np.uint8)
        self.action_space = gym.spaces.Discrete(spec.action_count)
        factors = {"controllable": spec.controllable, "nuisance": spec.nuisance}
        self.factor_names = {name: tuple(addresses) for name, addresses in factors.items()}
        self.factor_periods = dict(spec.factor_periods)
        vectors = {name: tuple(addresses.values()) for name, addresses in factors.items()}
        vectors |= spec.other_info
        self._addresses = np.concatenate(list(vectors.values()))
        bounds = pairwise(accumulate(map(len, vectors.values()), initial=0))
        self._entries = {name: slice(*pair) for name, pair in zip(vectors, bounds, strict=True)}
        self._nuisance_start = spec.nuisance_start
        # To see both frames of a flickering game, a step runs its frames one at a time.
        self._act_count = self._frameskip if spec.flickers else 1
        self._load_emulator()

    def __getstate__(self) -> dict[str, Any]:
        # The emulator and the module cannot be pickled, but the emulator's state can.
        return vars(self) | {"ale": self.ale.cloneState(), "_cv2": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._load_emulator()
        self.ale.restoreState(attributes["ale"])

    def _load_emulator(self) -> None:
        ale_py, self._cv2 = import_extra("ale_py", "atari"), import_extra("cv2", "atari")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        frames_per_act = self._frameskip // self._act_count
        self.ale = ale_py.ALEInterface()
        self.ale.setInt("random_seed", 0)
        self.ale.setInt("frame_skip", frames_per_act)
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.loadROM(ale_py.roms.get_rom_path(self._rom_name))
        self._ale_actions = self.ale.getMinimalActionSet()
        for _ in range(math.ceil(self._game.intro_frames / frames_per_act)):
            self.ale.act(self._ale_actions[self.noop_action])
        self._initial_ale_state = self.ale.cloneState()
        self._screen, self._previous_screen = np.empty((2, *self.ale.getScreenDims()), np.uint8)

    def _start_episode(self, keys: np.ndarray, options: dict[str, Any]) -> None:
        # Writing RAM gives many start states and costs no emulation.
        self.ale.restoreState(self._initial_ale_state)
        self._write_start_values(keys[:1], self._game.controllable_start)
        self._write_start_values(keys[1:], self._nuisance_start)
        self._apply_action(self.noop_action)  # The screen is stale until a frame has run.

    def _write_start_values(self, key: np.ndarray, start_values: StartValues) -> None:
        fractions = rng.draw_uniform(key, len(start_values))
        for (address, values), fraction in zip(start_values.items(), fractions, strict=True):
            self.ale.setRAM(address, values[int(fraction * len(values))])

    def _apply_action(self, action: Any) -> tuple[float, bool]:
        ale, ale_action = self.ale, self._ale_actions[action]
        reward = ale.act(ale_action)
        if self._act_count > 1:
            for _ in range(self._act_count - 2):
                reward += ale.act(ale_action)
            ale.getScreen(self._previous_screen)
            reward += ale.act(ale_action)
        cv2, size = self._cv2, self._image_size
        # Interpolation is faster than averaging. At the default size it skips no two adjacent
        # rows or columns, so it shows every sprite that is at least two pixels on each side.
        interpolation = cv2.INTER_LINEAR if size == DEFAULT_IMAGE_SIZE else cv2.INTER_AREA
        self._frame = cv2.resize(self._read_playfield(), (size, size), None, 0, 0, interpolation)
        values = ale.getRAM()[self._addresses].astype(np.float32)
        self._factors = {name: values[entries] for name, entries in self._entries.items()}
        return float(reward), ale.game_over()

    def _read_playfield(self) -> np.ndarray:
        """Return the playfield at the screen's resolution, uint8 [H, W], in a reused buffer."""
        screen = self._screen
        self.ale.getScreen(screen)
        if self._act_count > 1:
            # The shots are one pixel wide. Widen them, so that no resize skips one.
            pixels = np.maximum(screen, self._previous_screen).ravel()
            np.maximum(pixels[1:], pixels[:-1], out=screen.ravel()[1:])
        # A palette index is a hue and a luminance, of four bits each. The product overflows to
        # the luminance alone, which is faster than a lookup in the palette.
        screen *= _LUMINANCE_SCALE
        return screen[self._game.playfield]

    def _get_factors(self) -> Factors:
        return self._factors

    def _get_observation(self) -> np.ndarray:
        return self._frame[..., None].copy()

    def _render_frame(self) -> np.ndarray:
        return np.repeat(self._frame[..., None], 3, axis=2)

    def _simulate_plans(self, plans: np.ndarray) -> np.ndarray:
        start_state, addresses = (
            self.ale.cloneState(),
            self._addresses[self._entries["controllable"]],
        )
        paths = np.empty((*plans.shape, len(addresses)))
        for plan_index, plan in enumerate(plans):
            for step, action in enumerate(plan):
                for _ in range(self._act_count):
                    self.ale.act(self._ale_actions[action])
                paths[plan_index, step] = self.ale.getRAM()[addresses]
            self.ale.restoreState(start_state)
        return paths

    def _get_state(self) -> Any:
        return self.ale.cloneState(), self._frame, self._factors

    def _set_state(self, state: Any) -> None:
        ale_state, self._frame, self._factors = state
        self.ale.restoreState(ale_state)
