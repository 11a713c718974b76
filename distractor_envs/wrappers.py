"""Wrappers that add occluders or video to any pixel environment, with their factors in `info`."""

import os
import sys
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from distractor_envs.base import Snapshot, compute_delta
from distractor_envs.checks import validate_factor_periods, validate_integer
from distractor_envs.overlays import (
    MaskFunction,
    Occluders,
    Overlay,
    Video,
    bluish,
    mask_most_frequent_color,
)
from distractor_envs.rng import draw_episode_keys

__all__ = ["AddOccluders", "AddVideo", "bluish", "mask_most_frequent_color"]


def _get_frame_shape(env: gym.Env[Any, Any]) -> tuple[int, ...]:
    space = env.observation_space
    shape = (*space.shape, 1)[:3] if space.shape and len(space.shape) in (2, 3) else ()
    if space.dtype != np.uint8 or not shape or shape[2] not in (1, 3):
        raise ValueError(
            f"an overlay needs uint8 frames [H, W], [H, W, 1] or [H, W, 3], not {space}. "
            "gymnasium.wrappers.AddRenderObservation makes frames from render()"
        )
    return shape


class _OverlayWrapper(gym.Wrapper[np.ndarray, Any, np.ndarray, Any]):
    """Draws an overlay, and appends its factors to any `nuisance` of the inner environment."""

    def __init__(self, env: gym.Env[Any, Any], overlay: Overlay, settings: tuple[Any, ...]):
        gym.Wrapper.__init__(self, env)
        self._overlay, self._shape = overlay, _get_frame_shape(env)
        self._settings = (type(self).__name__, self._shape, *settings)
        self.observation_space = gym.spaces.Box(0, 255, env.observation_space.shape, np.uint8)
        inner_names = self._get_inner_attribute("factor_names")
        nuisance_names = inner_names.get("nuisance", ())
        self.factor_names = inner_names | {"nuisance": (*nuisance_names, *overlay.factor_names)}
        self._update_factor_periods(len(nuisance_names) or None)
        self.provenance = self._get_inner_attribute("provenance") | overlay.provenance
        self._rng = np.random.default_rng()
        # The latest observation. In "rgb_array_list" mode, also those that `render` may return.
        self._observations: list[np.ndarray] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset the inner environment and the overlay. `nuisance_seed` in `options` seeds both."""
        nuisance_seed = (options or {}).get("nuisance_seed")
        if options and not self._get_inner_attribute("factor_names"):  # It may reject the option.
            options = {name: v for name, v in options.items() if name != "nuisance_seed"} or None
        frame, info = self.env.reset(seed=seed, options=options)
        # Separates this random stream from the environment's and from other overlays'.
        stream_id = len(self.factor_names["nuisance"]) + 1
        if seed is not None:
            self._rng = np.random.default_rng([validate_integer("seed", seed, 0), stream_id])
        key = draw_episode_keys(self._rng, nuisance_seed)[1:] ^ np.uint64(stream_id)
        self._state = self._overlay.create_state(key)
        self._update_factor_periods(len(info.get("nuisance", ())))
        self._observations.clear()
        return self._draw_observation(frame), self._append_factors(info, self._state)

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        """Step the inner environment and the overlay."""
        frame, reward, terminated, truncated, info = self.env.step(action)
        previous_state, self._state = self._state, self._overlay.advance_state(self._state, action)
        info = self._append_factors(info, previous_state)
        return self._draw_observation(frame), reward, terminated, truncated, info

    def render(self) -> Any:
        """Return the observation as RGB in the `rgb_array` modes, else the inner `render()`."""
        if self.render_mode not in ("rgb_array", "rgb_array_list"):
            return self.env.render()
        self._require_reset()
        if self.render_mode == "rgb_array":
            return self._convert_to_rgb(self._observations[-1])
        frame_count = len(self.env.render() or ())  # The inner wrapper decides which are pending.
        pending = self._observations[-frame_count:] if frame_count else []
        del self._observations[: -max(frame_count, 1)]
        return [self._convert_to_rgb(observation) for observation in pending]

    def snapshot(self) -> Snapshot:
        """Return the state of the overlay and of the inner environment, which needs `snapshot`."""
        self._require_reset()
        # The observation is stored because wrappers below this one may have transformed it.
        state = self.env.get_wrapper_attr("snapshot")(), self._state, self._observations[-1]
        return Snapshot(self._settings, None, self._rng.bit_generator.state, state)

    def restore(self, snapshot: Snapshot) -> np.ndarray:
        """Set the state of the overlay and of the inner environment to `snapshot`.

        Returns:
            The observation of that state.

        Raises:
            ValueError: If `snapshot` is of a wrapper or an environment with other settings.
        """
        snapshot.check_settings(self._settings)
        inner_snapshot, state, observation = snapshot.state
        self.env.get_wrapper_attr("restore")(inner_snapshot)
        self._state, self._rng.bit_generator.state = state, snapshot.rng_state
        self._observations[-1:] = [observation]
        return observation.copy()

    def _get_inner_attribute(self, name: str) -> dict[str, Any]:
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else {}

    def _update_factor_periods(self, inner_size: int | None) -> None:
        """Append the overlay's periods to those of `inner_size` factors (None before a reset)."""
        inner_periods = self._get_inner_attribute("factor_periods")
        inner = inner_periods.get("nuisance", ())
        periods = {"nuisance": inner} if "nuisance" in inner_periods else {}
        size = np.size(inner) if inner_size is None else inner_size
        own = np.broadcast_to(self._overlay.factor_period, len(self._overlay.factor_names))
        parts = validate_factor_periods(periods, {"nuisance": size})["nuisance"], own
        self.factor_periods = inner_periods | {"nuisance": np.concatenate(parts, dtype=np.float32)}

    def _draw_observation(self, frame: np.ndarray) -> np.ndarray:
        observation = self._overlay.draw_frame(self._state, frame.reshape(self._shape))
        if self.render_mode != "rgb_array_list":
            self._observations.clear()
        self._observations.append(observation.reshape(frame.shape))
        return self._observations[-1].copy()

    def _convert_to_rgb(self, observation: np.ndarray) -> np.ndarray:
        return observation.reshape(self._shape).repeat(3 // self._shape[2], axis=2)

    def _append_factors(self, info: dict[str, Any], previous_state: Any) -> dict[str, Any]:
        current, previous = map(self._overlay.get_factors, (self._state, previous_state))
        delta = compute_delta(current, previous, self._overlay.factor_period)
        return info | {
            name: np.concatenate([info.get(name, ()), values], dtype=np.float32)
            for name, values in (("nuisance", current), ("delta_nuisance", delta))
        }

    def _require_reset(self) -> None:
        if not self._observations:
            raise gym.error.ResetNeeded("call reset() first")


class AddOccluders(_OverlayWrapper, gym.utils.RecordConstructorArgs):
    """Draw moving squares over the observations, and append their x and y to `nuisance`.

    Args:
        env: An environment with uint8 observations [H, W], [H, W, 1] or [H, W, 3].
        count: The number of squares, from 0 to 1024.
        size: The side of a square in pixels.
        speed: Pixels per step, less than half the frame.
        correlated: Whether the action determines the direction. Otherwise each square has its own.

    Raises:
        ValueError: If the observations are not such frames, or an argument is out of range.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        count: int = 16,
        size: int = 6,
        speed: float = 2.0,
        correlated: bool = False,
    ):
        overlay = Occluders(_get_frame_shape(env), env.action_space, count, size, speed, correlated)
        # Built-in types, because `spec.to_json()` rejects NumPy scalars.
        kwargs: dict[str, Any] = {
            "count": int(count),
            "size": int(size),
            "speed": float(speed),
            "correlated": bool(correlated),
        }
        gym.utils.RecordConstructorArgs.__init__(self, **kwargs)
        super().__init__(env, overlay, tuple(kwargs.values()))


class AddVideo(_OverlayWrapper, gym.utils.RecordConstructorArgs):
    """Replace the background with video, and append a 4x4 thumbnail of it to `nuisance`.

    Args:
        env: An environment with uint8 observations [H, W], [H, W, 1] or [H, W, 3].
        video_dir: The directory of clips, or None for generated ones.
        video_split: `"train"` or `"test"`.
        background: A function from a frame [H, W, channels] to the bool mask [H, W] of the pixels
            to replace, or its `"module:name"`. `spec.to_json()` needs a module-level function.

    Raises:
        ValueError: If the observations are not such frames, `background` is not a function, or
            `video_dir` has fewer than two clips or an unreadable one.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        video_dir: str | os.PathLike[str] | None = None,
        video_split: str = "train",
        background: MaskFunction | str = mask_most_frequent_color,
    ):
        function: Any = background
        if isinstance(background, str) and background.count(":") == 1:
            function = load_env_creator(background)
        if not callable(function):
            raise ValueError(f"background must be a function or 'module:name', not {background!r}")
        gym.utils.RecordConstructorArgs.__init__(
            self,
            video_dir=None if video_dir is None else os.fspath(video_dir),
            video_split=video_split,
            background=_get_import_path(function) or function,
        )
        super().__init__(env, Video(_get_frame_shape(env), function, video_dir, video_split), ())


def _get_import_path(function: Any) -> str | None:
    """Return `"module:name"` if that resolves to `function`."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    return f"{module}:{name}" if getattr(sys.modules.get(module), name, None) is function else None
