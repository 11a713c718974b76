"""The DeepMind Control tasks."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.protocol import Budget, make_budgets
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.goal import Goal
from adjepa_bench.tasks.trajectories import IMAGE_TOLERANCE
from distractor_envs import FAMILIES, dmc
from distractor_envs.replay import make_episode_overlay

SUITE = "dmc"
BUDGETS = make_budgets(
    Budget("quick", 10_000, 384, 800, 20, 200, 100, 50),
    smoke={
        "frames": 96,
        "train_episodes": 8,
        "decoder_episodes": 40,
        "test_episodes": 15,
        "goal_episodes": 4,
        "episode_steps": 20,
    },
    paper={"batches": 50_000, "frames": 1536, "train_episodes": 2000, "decoder_episodes": 400},
)
_EVALUATION_SPLITS = ("decoder", "test", "twin", "goal")
# Frames depend on the renderer, and contacts amplify the solver's rounding errors.
_PHYSICS_TOLERANCE = 1e-3
_GOLDEN_TOLERANCES = {"observations": math.inf} | dict.fromkeys(
    ("controllable", "delta_controllable", "counterfactuals", "foresee", "rewards"),
    _PHYSICS_TOLERANCE,
)
# These are thumbnails of resized uint8 frames, in which one intensity level is most of a delta.
_VIDEO_TOLERANCES = {"nuisance": IMAGE_TOLERANCE, "delta_nuisance": math.inf}
_REGIME_TOLERANCES = {
    "video": _VIDEO_TOLERANCES,
    "combined": _VIDEO_TOLERANCES,
    "decoy": dict.fromkeys(("nuisance", "delta_nuisance"), _PHYSICS_TOLERANCE),
}


def _get_solved_options(info: dict[str, Any]) -> dict[str, Any]:
    # Of the two poses that reach the target, take the one whose wrist bends as at the start.
    return {"start": dmc.solve_reacher_pose(info["goal"], info["controllable"][2])}


_REACHER_GOAL = Goal(
    dmc.compute_reacher_distance,
    _get_solved_options,
    tolerance=0.04,
    steps=30,
    horizon=4,
    plans=32,
    other_tolerances=(0.02, 0.06),
    hold_steps=5,  # An arm that only rotates passes over the target.
    pose_size=3,
)


def _make_task(task_id: str) -> Task:
    env_kwargs = gym.spec(task_id).kwargs
    name, regime = env_kwargs["task"], env_kwargs["regime"]
    has_video = regime in ("video", "combined")
    return Task(
        task_id,
        BUDGETS,
        pixels=True,
        version=1,
        goal=_REACHER_GOAL if name == "reacher-easy" else None,
        action_space=gym.spaces.Box(-1, 1, (dmc.TASKS[name],), np.float32),
        split_kwargs={split: {"video_split": "test"} for split in _EVALUATION_SPLITS},
        simulator_packages=("dm_control", "mujoco"),
        clean_kwargs={"regime": "clean", "video_dir": None},
        accepts_video_dir=has_video,
        standard_options={"video": "generated"} if has_video else {},
        parallel_collection=True,
        make_overlay=make_episode_overlay,
        golden_tolerances=_GOLDEN_TOLERANCES | _REGIME_TOLERANCES.get(regime, {}),
    )


TASKS = [_make_task(task_id) for task_id in FAMILIES[SUITE]]
