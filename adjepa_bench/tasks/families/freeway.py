"""The Freeway tasks."""

from adjepa_bench.protocol import Budget, make_budgets
from adjepa_bench.tasks.families.atari import make_atari_task
from distractor_envs import FAMILIES

SUITE = "freeway"
# Long episodes: in a short one the chicken stays near the start, and meets few cars.
BUDGETS = make_budgets(
    Budget("quick", 10_000, 384, 50, 4, 20, 20, 0, episode_steps=1000),
    smoke={
        "frames": 96,
        "train_episodes": 8,
        "decoder_episodes": 15,
        "test_episodes": 8,
        "goal_episodes": 4,
        "episode_steps": 100,
    },
    paper={"batches": 50_000, "frames": 1536, "train_episodes": 200, "decoder_episodes": 40},
)

TASKS = [make_atari_task(task_id, "freeway", BUDGETS, ("stun",)) for task_id in FAMILIES[SUITE]]
