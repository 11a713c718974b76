"""The synthetic generator's tasks."""

from typing import Any

from adjepa_bench.protocol import Budget, make_budgets
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.goal import Goal
from distractor_envs import FAMILIES, synthetic

SUITE = "synthetic"
BUDGETS = make_budgets(
    Budget("quick", 4000, 1024, 600, 100, 400, 160, 100),
    smoke={
        "frames": 256,
        "train_episodes": 40,
        "decoder_episodes": 100,
        "test_episodes": 60,
        "goal_episodes": 20,
    },
    paper={"batches": 20_000},
)


def _get_solved_options(info: dict[str, Any]) -> dict[str, Any]:
    return {"start": info["goal"]}


# Steps of 0.3 can miss a point by 0.15 on each axis, which is a distance of 0.212.
_GOAL = Goal(synthetic.compute_goal_distance, _get_solved_options, tolerance=0.22, steps=18)

TASKS = [
    Task(task_id, BUDGETS, version=1, goal=_GOAL, split_kwargs={"goal": {"goal": None}})
    for task_id in FAMILIES[SUITE]
]
