"""What is the same for every model: the protocol version, budgets, seeds and limits."""

from dataclasses import dataclass, replace
from typing import Literal

# Increment this when a change to the scoring can change a score. Tasks and models declare their
# own versions.
PROTOCOL_VERSION = 2

BudgetName = Literal["smoke", "quick", "paper"]
SPLITS = ("train", "validation", "decoder", "test", "goal", "twin")
TRAINING_SPLITS = ("train", "validation")  # the only ones that a policy or a dataset changes
LEADERBOARD_SEEDS = (0, 1, 2)

NULL_CONTROLS = ("action-only", "blind", "untrained", "stale-frame")
DEFAULT_CONTROLS = (*NULL_CONTROLS, "oracle")  # scored beside every requested model
CONTROLS = (*DEFAULT_CONTROLS, "supervised")

MAX_SEED = 2**32 - 1
MAX_CONTEXT = 16
MAX_FEATURE_COUNT = 2**18
MAX_DISCRETE_ACTIONS = 64
_SEEDS_PER_SPLIT = 2**24


@dataclass(frozen=True)
class Budget:
    """How much data and training a cell gets. It never limits wall time."""

    name: str
    batches: int
    frames: int  # the maximum number of observations in one batch
    train_episodes: int
    validation_episodes: int
    decoder_episodes: int
    test_episodes: int
    goal_episodes: int
    episode_steps: int = 50
    decoder_steps: int = 1500

    def get_episode_count(self, split: str) -> int:
        return getattr(self, f"{'test' if split == 'twin' else split}_episodes")


def make_budgets(quick: Budget, smoke: dict[str, int], paper: dict[str, int]) -> dict[str, Budget]:
    """Return the three budgets by name. `smoke` and `paper` override fields of `quick`."""
    smoke_defaults = {"batches": 20, "validation_episodes": 4, "decoder_steps": 300}
    return {
        "smoke": replace(quick, name="smoke", **smoke_defaults | smoke),
        "quick": quick,
        "paper": replace(quick, name="paper", **paper),
    }


def get_episode_seeds(seed: int, split: str) -> range:
    """Return reset seeds that no other split, and no other `seed`, shares."""
    first = (seed * len(SPLITS) + SPLITS.index(split)) * _SEEDS_PER_SPLIT
    return range(first, first + _SEEDS_PER_SPLIT)
