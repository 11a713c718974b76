"""The seeds and actions of each split, and the fingerprint that identifies a dataset."""

import hashlib
from typing import Any

import numpy as np

from adjepa_bench.protocol import SPLITS, Budget, get_episode_seeds
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.episodes import sample_uniform_actions
from adjepa_bench.tasks.policies import UNIFORM, load_policy
from adjepa_bench.utils.hashing import hash_json

_USER_TASK_VERSION = 1  # A user's environment is identified by `options["source"]` instead.


def sample_seeds_and_actions(
    space: Any, budget: Budget, seed: int, split: str
) -> tuple[range, np.ndarray]:
    """Return the reset seeds [E] and uniform actions [E, T, ...] of `split`. Twins share them."""
    split = "test" if split == "twin" else split
    count = budget.get_episode_count(split)
    rng = np.random.default_rng([seed, SPLITS.index(split)])
    actions = sample_uniform_actions(space, (count, budget.episode_steps), rng)
    return get_episode_seeds(seed, split)[:count], actions


def compute_fingerprint(
    task: Task, options: dict[str, Any], action_space: Any, budget: Budget, seed: int
) -> str:
    """Hash everything that determines a dataset, except pixels, which differ between renderers.

    Args:
        task: Its version and id are hashed.
        options: `EnvMetadata.options`.
        action_space: The task's action space.
        budget: The cell's budget.
        seed: The cell's seed.

    Returns:
        The `data_fingerprint` of a result.
    """
    # Stored results depend on these keys, so they do not follow the fields of `Budget`.
    budget_values = {
        "name": budget.name,
        "batches": budget.batches,
        "frames": budget.frames,
        "train_episodes": budget.train_episodes,
        "validation_episodes": budget.validation_episodes,
        "decoder_episodes": budget.decoder_episodes,
        "test_episodes": budget.test_episodes,
        "goal_episodes": budget.goal_episodes,
        "episode_steps": budget.episode_steps,
        "decoder_steps": budget.decoder_steps,
    }
    version = task.version if task.is_builtin else _USER_TASK_VERSION
    parts: list[Any] = [version, task.id, options, budget_values]
    for split in ("train", "validation", "decoder", "test"):
        seeds, actions = sample_seeds_and_actions(action_space, budget, seed, split)
        parts.append([seeds.start, hashlib.sha256(actions.tobytes()).hexdigest()])
    if (policy_name := task.get_policy_name("train")) != UNIFORM:
        parts.append({"policy_version": load_policy(policy_name).version})
    return hash_json(parts)
