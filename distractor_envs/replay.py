"""Add a regime's distractors to a recorded clean DMC episode, without physics or rendering."""

from dataclasses import dataclass, fields
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding

from distractor_envs import dmc
from distractor_envs.base import compute_delta
from distractor_envs.checks import (
    DEFAULT_IMAGE_SIZE,
    validate_actions,
    validate_integer,
)
from distractor_envs.overlays import Overlay
from distractor_envs.regimes import RegimeOptions, get_regime, make_regime_overlay
from distractor_envs.rng import draw_episode_keys


@dataclass(frozen=True)
class EpisodeOverlay:
    """Converts episodes of a clean environment to those of a distracted one.

    Attributes:
        clean_env_id: The id of the environment to record.
        clean_env_kwargs: Its arguments. They omit those that affect only the distractors.
    """

    clean_env_id: str
    clean_env_kwargs: dict[str, Any]
    _overlay: Overlay
    _frame_shape: tuple[int, ...]
    _action_space: gym.spaces.Box

    def apply(
        self, clean_frames: np.ndarray, actions: Any, seed: int, nuisance_seed: int | None = None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return what the distracted environment would have produced in one episode.

        Rewards, `controllable` and `goal` equal those of the clean episode.

        Args:
            clean_frames: The observations from `reset` onward, uint8 [T + 1, H, W, 3].
            actions: The executed actions, [T, A].
            seed: The episode's reset seed.
            nuisance_seed: The reset option of that name, if any.

        Returns:
            The frames [T + 1, H, W, 3], and `nuisance` and `delta_nuisance`, float32 [T + 1, D].

        Raises:
            ValueError: If a shape or dtype differs from the above, or a seed or action is invalid.
        """
        actions = validate_actions(self._action_space, actions, 1)
        clean_frames = np.asarray(clean_frames)
        expected_shape = (len(actions) + 1, *self._frame_shape)
        if clean_frames.shape != expected_shape or clean_frames.dtype != np.uint8:
            raise ValueError(
                f"clean_frames is {clean_frames.dtype} {clean_frames.shape}; expected uint8 "
                f"{expected_shape} for {len(actions)} actions"
            )
        rng, _ = seeding.np_random(validate_integer("seed", seed, 0))
        overlay = self._overlay
        states = [overlay.create_state(draw_episode_keys(rng, nuisance_seed)[1:])]
        for action in actions:
            states.append(overlay.advance_state(states[-1], action))
        frames = np.empty(expected_shape, np.uint8)
        for step, state in enumerate(states):
            frames[step] = overlay.draw_frame(state, clean_frames[step])
        nuisance = np.array([overlay.get_factors(state) for state in states], np.float32)
        previous = np.concatenate([nuisance[:1], nuisance[:-1]])
        delta = compute_delta(nuisance, previous, overlay.factor_period)
        return frames, {"nuisance": nuisance, "delta_nuisance": delta}


def make_episode_overlay(env_id: str, **env_kwargs: Any) -> EpisodeOverlay | None:
    """Prepare to derive episodes of `gym.make(env_id, **env_kwargs)` from clean ones.

    Returns:
        None unless `env_id` is a DMC id whose regime only draws over the clean regime's frames.

    Raises:
        ValueError: If `task`, `regime`, `image_size` or a distractor argument is invalid.
    """
    if env_id not in dmc.KWARGS_BY_ID:
        return None
    kwargs: dict[str, Any] = dmc.KWARGS_BY_ID[env_id] | env_kwargs
    task, regime = kwargs.pop("task"), kwargs.pop("regime")
    option_names = kwargs.keys() & {field.name for field in fields(RegimeOptions)}
    options = RegimeOptions(**{name: kwargs.pop(name) for name in option_names})
    row = get_regime(regime, options)
    if row.black_background or row.scene_factories:
        return None
    frame_space, action_space = dmc.make_spaces(task, kwargs.get("image_size", DEFAULT_IMAGE_SIZE))
    overlay = make_regime_overlay(regime, frame_space.shape, action_space, options)
    clean_env_id = dmc.get_env_id(task, "clean")
    return EpisodeOverlay(clean_env_id, kwargs, overlay, frame_space.shape, action_space)
