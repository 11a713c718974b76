"""Golden trajectories: short seeded episodes that tie a built-in task's version to its behavior."""

import importlib
import json
import math
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from adjepa_bench.errors import UsageError
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.episodes import (
    Arrays,
    EpisodeRequest,
    record_batch,
    record_episodes,
    sample_uniform_actions,
)
from adjepa_bench.tasks.factors import FACTORS
from adjepa_bench.tasks.trajectories import Trajectory, find_changed_arrays, summarize_arrays

RECORD_COMMAND = "python -m adjepa_bench.tasks.record_golden"
_MAX_STEPS, _SHORT_STEPS = 200, 8
_checked_registrations: dict[str, EnvSpec] = {}


def get_golden_path(family: str) -> Path:
    """Return the file that holds the golden trajectories of the module named `family`."""
    return Path(importlib.import_module(family).__file__ or "").with_suffix(".golden.json")


def read_golden_records(family: str) -> dict[str, Any]:
    """Return `{"version": ..., "trajectory": ...}` for each recorded task id of `family`."""
    path = get_golden_path(family)
    return json.loads(path.read_bytes()) if path.exists() else {}


def check_golden_trajectory(task: Task) -> None:
    """Check, once per process, that a built-in environment behaves as its version was recorded.

    The task is checked as its family declares it, without the user's arguments.

    Raises:
        UsageError: The trajectory differs from the record, or this version has no record.
    """
    registration = task.get_registration()
    if _checked_registrations.get(task.id) is registration:
        return
    if task.family is None:
        raise UsageError("only a task declared in adjepa_bench.tasks.families can have a version")
    (declared,) = (t for t in importlib.import_module(task.family).TASKS if t.id == task.id)
    record = read_golden_records(task.family).get(task.id, {})
    if record.get("version") != declared.version:
        raise UsageError(
            f"version {declared.version} has no golden trajectory. Run `{RECORD_COMMAND}`"
        )
    actual = compute_golden_trajectory(declared)
    if names := find_changed_arrays(actual, record["trajectory"], declared.golden_tolerances):
        packages = " or ".join(("distractor_envs", *declared.simulator_packages))
        raise UsageError(
            f"the environment is not version {declared.version} of this task: its golden "
            f"trajectory differs in {', '.join(names[:4])}. Undo the change to {packages}, or "
            f"increment the task's version and run `{RECORD_COMMAND}`"
        )
    _checked_registrations[task.id] = registration


def record_verified_batch(task: Task, split: str, request: EpisodeRequest) -> Arrays:
    """Run `record_batch` in a spawned process, which has imported the environment's code anew."""
    check_golden_trajectory(task)
    return record_batch(task, split, request)


def compute_golden_trajectory(task: Task) -> Trajectory:
    """Run `task` in each way that the harness does, and summarize the recorded arrays."""
    episode_count = 1 if task.parallel_collection else 4
    seeds, rng = range(episode_count), np.random.default_rng(0)
    step_count = min(task.get_budget("quick").episode_steps, _MAX_STEPS)
    arrays_by_split: dict[str, Arrays] = {}

    # The single environment, on which planning and multi-step effects are scored.
    with closing(task.make_env("goal" if task.goal else "test")) as env:
        shape = (episode_count, step_count)
        actions = sample_uniform_actions(env.action_space, shape, rng)
        plans = sample_uniform_actions(env.action_space, (4, _SHORT_STEPS), rng)
        info_keys = (*FACTORS, *task.twin_keys, *(("goal",) if task.goal else ()))
        single = record_episodes(env, EpisodeRequest(seeds, actions, info_keys))
        if task.goal:
            single["goal_distance"] = task.goal.distance(single["controllable"], single["goal"])
        if env.has_wrapper_attr("foresee"):
            env.reset(seed=0)
            single["foresee"] = env.get_wrapper_attr("foresee")(plans)
        candidates = plans[0] if env.has_wrapper_attr("counterfactual") else None
    arrays_by_split["single"] = single

    # Collection, which uses a native vector environment if there is one.
    short_actions = actions[:, : _SHORT_STEPS if task.parallel_collection else None]
    requests = {
        "train": EpisodeRequest(seeds, short_actions, FACTORS),
        "twin": EpisodeRequest(seeds, short_actions, FACTORS, candidates, seeds),
    }
    for split, request in requests.items():
        arrays_by_split[split] = record_batch(task, split, request)

    # An overlay on black frames shows the distractors' appearance without a renderer.
    if overlay := task.get_overlay("train"):
        black_frames = np.zeros_like(arrays_by_split["train"]["observations"][0])
        arrays_by_split["train"]["overlay"] = overlay.apply(black_frames, short_actions[0], 0)[0]

    return summarize_arrays(
        {
            f"{split}/{name}": values
            for split, arrays in arrays_by_split.items()
            for name, values in arrays.items()
            if name != "actions" and task.golden_tolerances.get(name) != math.inf
        }
    )
