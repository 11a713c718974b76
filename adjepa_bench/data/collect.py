"""Collect the episodes of a split under its policy.

The arrays are those of `tasks.episodes`. The training splits record `controllable`, the scoring
splits all factors, and the test and twin splits also `counterfactuals`.
"""

import math
from collections.abc import Iterator
from typing import Any

import joblib
import numpy as np

from adjepa_bench.centering import candidate_actions
from adjepa_bench.protocol import TRAINING_SPLITS, Budget, get_episode_seeds
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.contract import check_deltas, check_discrete_counterfactuals
from adjepa_bench.tasks.episodes import (
    Arrays,
    EpisodeRequest,
    get_max_batch_size,
    iter_episodes,
)
from adjepa_bench.tasks.factors import FACTORS
from adjepa_bench.tasks.fingerprint import sample_seeds_and_actions
from adjepa_bench.tasks.golden import record_verified_batch
from adjepa_bench.tasks.inspection import EnvMetadata, report_environment_errors
from adjepa_bench.tasks.policies import POLICIES

MIN_STEPS_PER_PROCESS = 2500  # Fewer steps take less time than starting a process does.
_IDLE_PROCESS_SECONDS = 15


def make_episode_request(
    task: Task, env_metadata: EnvMetadata, budget: Budget, seed: int, split: str
) -> EpisodeRequest:
    """Return the seeds and actions of `split`, and what it records."""
    space = env_metadata.action_space
    seeds, actions = sample_seeds_and_actions(space, budget, seed, split)
    is_training_split = split in TRAINING_SPLITS
    has_candidates = split in ("test", "twin") and env_metadata.has_counterfactuals
    return EpisodeRequest(
        seeds,
        actions,
        info_keys=("controllable",) if is_training_split else (*FACTORS, *task.twin_keys),
        candidates=candidate_actions(space).numpy() if has_candidates else None,
        nuisance_seeds=get_episode_seeds(seed, "twin")[: len(seeds)] if split == "twin" else None,
    )


def collect_episodes(
    task: Task, env_metadata: EnvMetadata, split: str, request: EpisodeRequest, core_count: int = 1
) -> Iterator[Arrays]:
    """Yield the requested episodes in order, a few at a time.

    Args:
        task: The task.
        env_metadata: The result of inspecting it.
        split: Selects the arguments of the environment.
        request: The episodes to run.
        core_count: The most processes to use. The episodes do not depend on it.

    Raises:
        UsageError: The environment fails, or breaks its contract.
    """
    episode_count, step_count = request.actions.shape[:2]
    batch_size = get_max_batch_size(env_metadata.observation_space, step_count)
    process_count = min(core_count, episode_count * step_count // MIN_STEPS_PER_PROCESS)
    # Another process would load a user's policy from a file that may have been edited since.
    is_parallel = task.parallel_collection and task.get_policy_name(split) in POLICIES
    with report_environment_errors(task):
        if is_parallel and process_count > 1:
            batches = request.split(min(batch_size, math.ceil(episode_count / process_count)))
            # loky spawns its processes; a forked one would hang on its parent's GL context.
            parallel = joblib.Parallel(
                process_count,
                backend="loky",
                return_as="generator",
                batch_size=1,
                max_nbytes=None,
                idle_worker_timeout=_IDLE_PROCESS_SECONDS,
            )
            yield from parallel(
                joblib.delayed(record_verified_batch)(task, split, batch) for batch in batches
            )
            return
        for episodes in iter_episodes(task, split, request, batch_size):
            if not task.is_builtin:
                _check_labels(episodes, env_metadata)
            yield episodes


def _check_labels(episodes: Arrays, env_metadata: EnvMetadata) -> None:
    """Extend the contract's short checks to rare states, such as those beside a wall."""
    if "delta_controllable" in episodes:
        check_deltas(episodes, env_metadata.periods)
    if "counterfactuals" in episodes and episodes["actions"].ndim == 2:
        check_discrete_counterfactuals(episodes, env_metadata.periods)


def apply_overlay(overlay: Any, clean: Arrays, request: EpisodeRequest) -> Iterator[Arrays]:
    """Yield the requested episodes one at a time, given the same episodes without distractors."""
    for index, seed in enumerate(request.seeds):
        episode = {name: values[index] for name, values in clean.items()}
        nuisance_seed = request.nuisance_seeds and request.nuisance_seeds[index]
        frames, info = overlay.apply(
            episode["observations"], episode["actions"], seed, nuisance_seed
        )
        for name, values in (info | {"observations": frames}).items():
            if name in episode:
                values[episode["lengths"] + 1 :] = 0
                episode[name] = values
        yield {name: np.asarray(values)[None] for name, values in episode.items()}
