"""Frames of a task's environment: of a running episode, and of any `controllable` vector."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.families import dmc, four_rooms, synthetic
from distractor_envs.four_rooms import LAYOUT

# From an environment, an episode's first `info` and a state [C], reset options that start there.
_OptionsMaker = Callable[[Any, dict[str, Any], np.ndarray], dict[str, Any]]

_MAX_POSITION = 100  # meters, for a rollout that diverges
_LIMIT_MARGIN = 0.4  # MuJoCo's joint limits are soft, so real poses exceed them.
_FREE_POSITIONS = np.argwhere([[symbol != "#" for symbol in line] for line in LAYOUT.split()])


def make_rendering_env(task: Task, split: str) -> Any:
    """Return the environment of `split`, in the render mode `rgb_array` if `get_frame` needs it."""
    env = task.make_env(split)
    if task.pixels or "rgb_array" not in env.metadata.get("render_modes", ()):
        return env
    env.close()
    return replace(task, env_kwargs=task.env_kwargs | {"render_mode": "rgb_array"}).make_env(split)


def get_frame(task: Task, env: Any, observation: np.ndarray) -> np.ndarray | None:
    """Return the current frame of an environment from `make_rendering_env`, if it has frames."""
    if task.pixels:
        return np.array(observation)
    return np.array(env.render(), np.uint8) if env.render_mode == "rgb_array" else None


def render_states(task: Task, split: str, seed: int, states: np.ndarray) -> list[np.ndarray]:
    """Draw each of `states` [T, C] in the scene of the episode `seed`, if the task's family can.

    Distractors are removed if the task has a clean variant, and otherwise stay as at the reset.
    """
    if (make_options := _OPTIONS_MAKERS.get(task.family)) is None:
        return []
    clean_task = replace(task, env_kwargs=task.env_kwargs | (task.clean_kwargs or {}))
    frames: list[Any] = []
    with closing(make_rendering_env(clean_task, split)) as env:
        info = env.reset(seed=seed)[1]
        for state in states:
            observation = env.reset(seed=seed, options=make_options(env, info, state))[0]
            frames.append(get_frame(task, env, observation))
    return frames


def _make_grid_options(env: Any, info: dict[str, Any], state: np.ndarray) -> dict[str, Any]:
    nearest = np.square(_FREE_POSITIONS - state).sum(axis=1).argmin()
    return {"start": _FREE_POSITIONS[nearest], "goal": info["goal"].astype(int)}


def _make_point_options(env: Any, info: dict[str, Any], state: np.ndarray) -> dict[str, Any]:
    return {"start": state.clip(-1, 1)}


def _make_pose_options(env: Any, info: dict[str, Any], state: np.ndarray) -> dict[str, Any]:
    names = env.unwrapped.factor_names["controllable"]
    factors, model = dict(zip(names, state, strict=True)), env.unwrapped.physics.model.ptr
    pose = []
    for joint in map(model.joint, range(model.njnt)):
        if f"{joint.name}_sin" in factors:
            pose.append(np.arctan2(factors[f"{joint.name}_sin"], factors[f"{joint.name}_cos"]))
        else:
            low, high = joint.range if joint.limited[0] else (-_MAX_POSITION, _MAX_POSITION)
            position = factors.get(joint.name, 0)  # A joint that the camera tracks is no factor.
            pose.append(np.clip(position, low - _LIMIT_MARGIN, high + _LIMIT_MARGIN))
    return {"start": np.array(pose)}


_OPTIONS_MAKERS: dict[str | None, _OptionsMaker] = {
    four_rooms.__name__: _make_grid_options,
    synthetic.__name__: _make_point_options,
    dmc.__name__: _make_pose_options,
}
