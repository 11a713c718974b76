"""Instantiate a task's environment, check it, and report what the harness needs to know."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.errors import UsageError
from adjepa_bench.tasks.actions import find_noop_action, validate_action_space
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.contract import check_contract, record_rollout
from adjepa_bench.tasks.episodes import iter_episodes, make_probe_request, record_batch
from adjepa_bench.tasks.factors import (
    get_env_attribute,
    get_factor_names,
    get_factor_periods,
    validate_factors,
)
from adjepa_bench.tasks.global_rng import preserve_global_rng
from adjepa_bench.tasks.golden import check_golden_trajectory
from adjepa_bench.tasks.identity import compute_identity, describe_value
from adjepa_bench.tasks.policies import POLICIES, load_policy
from adjepa_bench.tasks.trajectories import (
    IMAGE_TOLERANCE,
    Trajectory,
    find_changed_arrays,
    summarize_arrays,
)
from adjepa_bench.utils.hashing import hash_json
from adjepa_bench.utils.imports import hash_source

TRAINING_OPTION_NAMES = ("policy", "policy_source", "dataset_sha256")
_PROBE_STEP_COUNT = 16

# The identities that passed `check_contract` in this process, with its result.
_has_foresee_by_identity: dict[str, bool] = {}


@dataclass(frozen=True)
class EnvMetadata:
    """The properties of a task's environment, as `Task.make_env` presents it.

    Attributes:
        observation_space: Images are uint8 [H, W, C].
        action_space: Discrete, or a bounded Box with one axis.
        noop_action: A member of `action_space`.
        has_counterfactuals: Whether the environment has `counterfactual`.
        has_foresee: Whether it also has a `foresee` that agrees with real steps.
        has_twins: Whether it accepts the reset option `nuisance_seed`.
        factor_names: The name of each `controllable` entry.
        periods: The period at which each `controllable` entry wraps, or 0.
        options: How the task differs from its plain id. For a user's environment,
            `options["source"]` is its identity. It includes `training_options`.
        versions: The versions of its simulator and renderer.
        trajectory: The summary of a user's environment's seeded rollout.
        training_options: The `options` that change only the training and validation episodes.
    """

    observation_space: gym.spaces.Box
    action_space: Any
    noop_action: np.ndarray
    has_counterfactuals: bool
    has_foresee: bool
    has_twins: bool
    factor_names: tuple[str, ...]
    periods: tuple[float, ...]
    options: dict[str, Any]
    versions: dict[str, str]
    trajectory: Trajectory | None = field(default=None, repr=False)
    training_options: dict[str, Any] = field(default_factory=dict)


def inspect_environment(task: Task) -> EnvMetadata:
    """Check the task's environment and return its properties.

    A built-in environment must reproduce its golden trajectory, and a user's environment must
    keep the contract. Either check runs once per process.

    Args:
        task: Any task. If it is pinned, its environment must behave as it did then.

    Returns:
        The environment's properties.

    Raises:
        UsageError: The environment cannot be created, or fails a check.
    """
    with report_environment_errors(task), preserve_global_rng():
        with closing(task.make_env("test")) as env:
            env_metadata = _read_metadata(task, env)
            if not task.is_builtin:
                env_metadata = _inspect_user_environment(task, env, env_metadata)
        if task.is_builtin:
            check_golden_trajectory(task)
        training_options = _get_training_options(task, env_metadata.action_space)
        if names := training_options.keys() & env_metadata.options.keys():
            raise UsageError(f"the environment's argument {min(names)!r} has a reserved name")
        options = env_metadata.options | training_options
        return replace(env_metadata, options=options, training_options=training_options)


def _get_training_options(task: Task, action_space: Any) -> dict[str, Any]:
    options = {"dataset_sha256": task.dataset.sha256} if task.dataset else {}
    if task.policy is None:
        return options
    if task.policy in POLICIES:
        return options | {"policy": task.policy}
    # The actions reflect configuration files and other inputs that the code's hash omits.
    code, actions = hash_source(load_policy(task.policy)), _probe_policy(task, action_space)
    return options | {
        "policy": Path(task.policy).name,
        "policy_source": hash_json(describe_value([code, actions])),
    }


def _probe_policy(task: Task, action_space: Any, batch_size: int = 2) -> np.ndarray:
    request = make_probe_request(action_space, 2, _PROBE_STEP_COUNT)
    episodes = iter_episodes(task, "train", request, batch_size)
    return np.concatenate([piece["actions"] for piece in episodes])


def check_policy(task: Task) -> None:
    """Raise `UsageError` unless the task's policy runs, and a user's policy is repeatable."""
    policy_name = task.get_policy_name("train")
    load_policy(policy_name)
    action_space = inspect_environment(task).action_space
    with report_environment_errors(task), preserve_global_rng():
        if policy_name in POLICIES:
            record_batch(task, "train", make_probe_request(action_space, 1, 1))
        elif not np.allclose(
            _probe_policy(task, action_space), _probe_policy(task, action_space, 1), atol=1e-6
        ):
            raise UsageError(
                f"{Path(policy_name).name} chose other actions when the same episodes ran again in "
                "a batch of another size. Take random values from state.draw_uniform, "
                "state.draw_normal or state.uniform_actions, and reset any memory at state.time 0"
            )


def pin_task(task: Task) -> Task:
    """Return `task` with its environment's current identity fixed, for use throughout a sweep.

    Inspecting or collecting the returned task raises `UsageError` in any process in which the
    environment behaves differently. A built-in or already pinned task is returned unchanged.
    """
    if task.is_builtin or task.trajectory:
        return task
    env_metadata = inspect_environment(task)
    return replace(task, source=env_metadata.options["source"], trajectory=env_metadata.trajectory)


def check_environment_unchanged(task: Task, env_metadata: EnvMetadata) -> None:
    """Raise `UsageError` if a user's environment or clips have changed since `env_metadata`."""
    if task.is_builtin and not task.env_kwargs.get("video_dir"):
        return
    with report_environment_errors(task), closing(task.make_env("test")) as env:
        provenance = get_env_attribute(env, "provenance", {})
        if env_metadata.options != env_metadata.options | provenance:
            raise UsageError("video_dir changed after this run started. Run again to use it")
        if expected := env_metadata.trajectory:
            _compare_trajectories(task, summarize_arrays(record_rollout(env)), expected)


@contextmanager
def report_environment_errors(task: Task) -> Iterator[None]:
    """Convert an exception into a `UsageError` whose message starts with the task's id."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, ValueError | gym.error.Error)
        cause = str(error) if is_explained else f"{type(error).__name__}: {error}"
        raise UsageError(f"{task.id}: {cause}") from error


def _read_metadata(task: Task, env: gym.Env[Any, Any]) -> EnvMetadata:
    if not isinstance(env.observation_space, gym.spaces.Box):
        raise UsageError(f"observations must be a Box, not {env.observation_space}")
    validate_action_space(env.action_space)
    validate_factors("reset", info := env.reset(seed=0)[1])
    factor_count, noop_action = len(info["controllable"]), find_noop_action(env)
    validate_factors("step", env.step(noop_action.copy()[()])[4])
    try:
        env.reset(seed=0, options={"nuisance_seed": 0})
        has_twins = True
    except KeyError, TypeError, ValueError:
        has_twins = False

    options = {key: value for key, value in task.env_kwargs.items() if key != "video_dir"}
    options = json.loads(json.dumps(options, default=_serialize_option))
    versions = {name: metadata.version(name) for name in task.simulator_packages}
    if renderer := getattr(env.unwrapped, "renderer_name", None):
        versions["renderer"] = renderer
    has_counterfactuals = env.has_wrapper_attr("counterfactual")
    return EnvMetadata(
        observation_space=env.observation_space,
        action_space=env.action_space,
        noop_action=noop_action,
        has_counterfactuals=has_counterfactuals,
        has_foresee=has_counterfactuals and env.has_wrapper_attr("foresee"),
        has_twins=has_twins,
        factor_names=get_factor_names(env, factor_count),
        periods=tuple(get_factor_periods(env, info)["controllable"].tolist()),
        options=options | get_env_attribute(env, "provenance", {}),
        versions=versions,
    )


def _serialize_option(value: Any) -> Any:
    array = np.asarray(value)
    return hash_json(describe_value(value)) if array.dtype == object else array.tolist()


def _inspect_user_environment(
    task: Task, env: gym.Env[Any, Any], env_metadata: EnvMetadata
) -> EnvMetadata:
    rollout = record_rollout(env)
    trajectory = summarize_arrays(rollout)
    if task.trajectory:
        _compare_trajectories(task, trajectory, task.trajectory)
    declared = {name: v for name, v in vars(env_metadata).items() if name != "training_options"}
    source = task.source or compute_identity(task, env, rollout, declared)
    if source not in _has_foresee_by_identity:
        _has_foresee_by_identity[source] = check_contract(task, rollout, env_metadata.periods)
    return replace(
        env_metadata,
        has_foresee=_has_foresee_by_identity[source],
        options=env_metadata.options | {"source": source},
        trajectory=task.trajectory or trajectory,
    )


def _compare_trajectories(task: Task, actual: Trajectory, expected: Trajectory) -> None:
    tolerances = {"observations": IMAGE_TOLERANCE} if task.pixels else {}
    if names := find_changed_arrays(actual, expected, tolerances):
        raise UsageError(
            f"the environment changed after this run started: a seeded rollout now has different "
            f"{', '.join(names)}. Run again to use the new version"
        )
