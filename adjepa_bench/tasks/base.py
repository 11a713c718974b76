"""A task is an environment with its settings for collecting data and for scoring control."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from adjepa_bench.errors import make_unknown_name_error
from adjepa_bench.protocol import TRAINING_SPLITS, Budget
from adjepa_bench.tasks.adapter import EnvAdapter
from adjepa_bench.tasks.global_rng import preserve_global_rng, seed_global_rng
from adjepa_bench.tasks.goal import Goal
from adjepa_bench.tasks.observations import MIN_IMAGE_SIZE
from adjepa_bench.tasks.policies import UNIFORM
from adjepa_bench.utils.imports import load_module

# Two files may register the same id, and Gymnasium's registry keeps only the later one.
_registrations_by_file: WeakKeyDictionary[ModuleType, dict[str, EnvSpec]] = WeakKeyDictionary()


@dataclass(frozen=True)
class OfflineDataset:
    """A user's validated dataset.

    Attributes:
        path: The absolute path of its file or directory.
        sha256: The hash of its episodes, which does not depend on the format or the dtypes.
        has_rewards: Whether it stores rewards.
        lengths: The number of steps of each episode.
    """

    path: Path
    sha256: str
    has_rewards: bool
    lengths: np.ndarray = field(compare=False, repr=False)


@dataclass(frozen=True)
class Task:
    """An environment and its benchmark settings.

    Attributes:
        id: The Gymnasium id.
        budgets: The budgets by name.
        pixels: Whether the observations are images.
        version: A built-in task's data version, which must increase whenever its episodes change.
            None for a user's environment.
        goal: The goal-reaching problem, if the task has one.
        action_space: Lets results be verified without the task's simulator installed.
        separation_threshold: The `separation` below which a checkpoint counts as collapsed.
        twin_keys: Further `info` keys on which twins must agree.
        split_kwargs: Arguments of `gym.make` by split.
        env_kwargs: The user's arguments of `gym.make`, for every split.
        simulator_packages: Distributions whose versions are recorded in results and cache keys.
        clean_kwargs: Arguments of `gym.make` that remove the distractors, for `show`.
        accepts_video_dir: Whether `--video-dir` applies to the task.
        standard_options: The `task_options` of a result when no setting is changed.
        standard_policy: The policy that collects the training splits when no setting is changed.
        policy: Another policy for them. Set by `select_training_data`.
        dataset: Replaces the training episodes. Set by `select_training_data`.
        parallel_collection: Whether steps are slow enough to collect in several processes.
        golden_tolerances: Relative tolerances of the golden trajectory by array name, for arrays
            that vary between machines by more than the default. An array whose tolerance is
            infinite is not recorded.
        make_overlay: Called with the id and the arguments of `gym.make`. It returns a
            `distractor_envs.replay.EpisodeOverlay` if the episodes can be derived from clean ones.
        family: The name of the module that declares a built-in task. Set by the registry.
        module_path: The file or module that registers a user's environment.
        env_spec: The registration of a user's environment that was given by id alone.
        source: The identity of a user's environment. Set by `pin_task`.
        trajectory: The summary of its seeded rollout. Set by `pin_task`.
    """

    id: str
    budgets: dict[str, Budget]
    pixels: bool = False
    version: int | None = None
    goal: Goal | None = None
    action_space: Any = None
    separation_threshold: float = 0.01
    twin_keys: tuple[str, ...] = ()
    split_kwargs: dict[str, dict[str, Any]] = field(default_factory=dict)
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    simulator_packages: tuple[str, ...] = ()
    clean_kwargs: dict[str, Any] | None = None
    accepts_video_dir: bool = False
    standard_options: dict[str, Any] = field(default_factory=dict)
    standard_policy: str = UNIFORM
    policy: str | None = None
    dataset: OfflineDataset | None = None
    parallel_collection: bool = False
    golden_tolerances: dict[str, float] = field(default_factory=dict)
    make_overlay: Callable[..., Any] | None = None
    family: str | None = None
    module_path: str | None = None
    env_spec: EnvSpec | None = None
    source: str | None = None
    trajectory: dict[str, list[float]] | None = field(default=None, repr=False)

    @property
    def is_builtin(self) -> bool:
        return self.version is not None

    def get_budget(self, name: str) -> Budget:
        """Return the budget called `name`, or raise `UsageError`."""
        if name not in self.budgets:
            raise make_unknown_name_error("budget", name, self.budgets)
        return self.budgets[name]

    def get_registration(self) -> EnvSpec:
        """Return the environment's Gymnasium registration, importing `module_path` if needed."""
        if self.module_path:
            return load_registration(self.module_path, self.id)
        return self.env_spec or gym.spec(self.id)

    def get_env_kwargs(self, split: str) -> dict[str, Any]:
        """Return the arguments of `gym.make` for `split`."""
        # The user's arguments shape the data. They cannot change the goal problem's own settings.
        fixed = self.split_kwargs.get(split, {})
        return self.env_kwargs | fixed if split == "goal" else fixed | self.env_kwargs

    def get_policy_name(self, split: str) -> str:
        """Return the name of the policy that collects `split`."""
        return (self.policy or self.standard_policy) if split in TRAINING_SPLITS else UNIFORM

    def get_overlay(self, split: str) -> Any:
        """Return the overlay that derives the episodes of `split` from clean ones, or None."""
        return self.make_overlay and self.make_overlay(self.id, **self.get_env_kwargs(split))

    def make_env(self, split: str) -> gym.Env[Any, Any]:
        """Create the environment as the harness sees it.

        Args:
            split: One of `protocol.SPLITS`.

        Returns:
            An environment whose images are uint8 [H, W, C], and whose `counterfactual` and
            `foresee`, read with `get_wrapper_attr`, take the same actions as its `step`.
        """
        registration, env_kwargs = self.get_registration(), self.get_env_kwargs(split)
        if self.is_builtin:
            return gym.make(registration, disable_env_checker=True, **env_kwargs)
        with preserve_global_rng():
            seed_global_rng(0)  # A constructor may sample, for example, a mixing matrix.
            return EnvAdapter(gym.make(registration, disable_env_checker=True, **env_kwargs))


def load_registration(module_path: str, env_id: str) -> EnvSpec:
    """Import `module_path` and return its registration of `env_id`.

    Raises:
        UsageError: The import fails, or `env_id` is not registered.
    """
    previous = dict(gym.registry)
    module = load_module(module_path)
    if env_id not in gym.registry:
        hint = "`adjepa-bench list` shows the tasks."
        raise make_unknown_name_error("task", env_id, gym.registry, hint)
    if not module_path.endswith(".py"):
        return gym.spec(env_id)
    registrations = _registrations_by_file.setdefault(module, {})
    registrations |= {n: spec for n, spec in gym.registry.items() if previous.get(n) is not spec}
    return registrations.setdefault(env_id, gym.spec(env_id))


def is_image(space: gym.Space[Any]) -> bool:
    """Return whether `space` holds uint8 frames [H, W, C]."""
    shape = space.shape or ()
    if not isinstance(space, gym.spaces.Box) or space.dtype != np.uint8 or len(shape) != 3:
        return False
    # Many channels with a small range are a one-hot grid, and not a stack of frames.
    return min(shape[:2]) >= MIN_IMAGE_SIZE and bool(shape[2] <= 4 or space.high.max() == 255)
