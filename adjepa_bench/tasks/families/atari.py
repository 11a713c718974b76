"""The Atari tasks other than Freeway."""

import gymnasium as gym

from adjepa_bench.protocol import Budget, make_budgets
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.trajectories import IMAGE_TOLERANCE
from distractor_envs import FAMILIES
from distractor_envs.atari_games import GAMES

SUITE = "atari"
# The start states are random, so short episodes cover more states than long ones would.
BUDGETS = make_budgets(
    Budget("quick", 10_000, 384, 500, 20, 200, 50, 0, episode_steps=100),
    smoke={
        "frames": 96,
        "train_episodes": 8,
        "decoder_episodes": 30,
        "test_episodes": 10,
        "episode_steps": 30,
    },
    paper={"batches": 50_000, "frames": 1536, "train_episodes": 2000, "decoder_episodes": 400},
)
# `leak` compares twins where an action has the same effect in both. These keys complete that test.
_TWIN_KEYS = {
    "space_invaders": ("laser", "status"),
    # The opponent determines which fist punches and reacts to each move, so a correct model's
    # action effects differ between twins. Requiring it to be equal leaves no row, and no `leak`.
    "boxing": ("nuisance",),
}


def make_atari_task(
    task_id: str, game: str, budgets: dict[str, Budget], twin_keys: tuple[str, ...]
) -> Task:
    """Return the task of a registered id whose game is `GAMES[game]`."""
    return Task(
        task_id,
        budgets,
        pixels=True,
        version=1,
        action_space=gym.spaces.Discrete(GAMES[game].action_count),
        twin_keys=twin_keys,
        simulator_packages=("ale-py",),
        parallel_collection=True,
        golden_tolerances={"observations": IMAGE_TOLERANCE},
    )


_GAMES_BY_ID = {task_id: gym.spec(task_id).kwargs["game"] for task_id in FAMILIES[SUITE]}
TASKS = [
    make_atari_task(task_id, game, BUDGETS, _TWIN_KEYS.get(game, ()))
    for task_id, game in _GAMES_BY_ID.items()
]
