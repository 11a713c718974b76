"""The FourRooms tasks."""

from typing import Any

import gymnasium as gym

from adjepa_bench.protocol import SPLITS, Budget, make_budgets
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.goal import Goal
from adjepa_bench.tasks.policies import UNIFORM
from distractor_envs import FAMILIES, four_rooms

SUITE = "fourrooms"
BUDGETS = make_budgets(
    Budget("quick", 12_000, 1024, 4000, 100, 400, 200, 100),
    smoke={
        "frames": 256,
        "train_episodes": 40,
        "decoder_episodes": 100,
        "test_episodes": 60,
        "goal_episodes": 20,
    },
    paper={"batches": 100_000},
)
_POLICIES_BY_ID = {"FourRooms-Confounded-n30-v0": "confounded"}


def _get_solved_options(info: dict[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(("start", "goal"), info["goal"].astype(int))


def _make_task(task_id: str) -> Task:
    env_kwargs = gym.spec(task_id).kwargs
    is_rolling = env_kwargs["n_distractors"] and "motion" not in env_kwargs
    return Task(
        task_id,
        BUDGETS,
        version=1,
        goal=Goal(four_rooms.compute_goal_distance, _get_solved_options, tolerance=0, steps=50),
        # Under rolling distractors, separation does not detect a collapse (Appendix A).
        separation_threshold=0.0 if is_rolling else 0.01,
        # Episodes that end at the goal would leave it out of the data (Appendix C).
        split_kwargs={split: {"terminate_on_goal": False} for split in SPLITS if split != "goal"},
        clean_kwargs={"n_distractors": 0},
        standard_policy=_POLICIES_BY_ID.get(task_id, UNIFORM),
    )


TASKS = [_make_task(task_id) for task_id in FAMILIES[SUITE]]
