"""The interface that a world model implements, and all that it is told about its task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from adjepa_bench.centering import for_each_action
from adjepa_bench.data.sampler import Batch, TrainingData
from adjepa_bench.models.modes import FreezableModule
from adjepa_bench.models.run import Run
from adjepa_bench.models.state import State, flatten_state
from adjepa_bench.models.training import train
from adjepa_bench.protocol import Budget
from adjepa_bench.tasks.base import Task, is_image
from adjepa_bench.tasks.inspection import EnvMetadata, inspect_environment
from adjepa_bench.tasks.registry import DEFAULT_TASK, get_task


@dataclass(frozen=True)
class Spec:
    """What a model is told about its task. It holds no task id and no factor.

    Attributes:
        observation_space: The space of one observation.
        action_space: `Discrete`, or a `Box` with one axis.
        budget: Its `name`, `batches` and `frames` limit training.
        separation_threshold: The separation that a selected checkpoint must exceed.
    """

    observation_space: gym.spaces.Box
    action_space: Any
    budget: Budget
    separation_threshold: float = 0.01

    @classmethod
    def of(cls, task: Task, env_metadata: EnvMetadata, budget: Budget) -> Spec:
        spaces = env_metadata.observation_space, env_metadata.action_space
        return cls(*spaces, budget, task.separation_threshold)

    @property
    def discrete(self) -> bool:
        """Whether the action space is `Discrete`."""
        return isinstance(self.action_space, gym.spaces.Discrete)

    @property
    def action_dim(self) -> int:
        """The number of discrete actions, or the length of a continuous one."""
        return int(self.action_space.n if self.discrete else self.action_space.shape[0])

    @property
    def pixels(self) -> bool:
        """Whether observations are uint8 frames [H, W, channels]."""
        return is_image(self.observation_space)

    def action_vectors(self, actions: Tensor) -> Tensor:
        """Convert either kind of action to floats.

        Args:
            actions: int64 [...], or float [..., action_dim].

        Returns:
            float [..., action_dim]: one-hot if discrete, else `actions` itself.
        """
        if not self.discrete:
            return actions
        return (actions[..., None] == torch.arange(self.action_dim, device=actions.device)).float()


def make_spec(task: str | Task = DEFAULT_TASK, budget: str = "quick") -> Spec:
    """Return the spec with which the harness builds a model.

    Args:
        task: An id, `module:Id`, `file.py:Id`, or a task from `get_task`.
        budget: `smoke`, `quick` or `paper`.

    Returns:
        The first argument of a model's constructor.

    Raises:
        UsageError: If `task` or `budget` is unknown.
    """
    task = get_task(task)
    return Spec.of(task, inspect_environment(task), task.get_budget(budget))


class WorldModel(FreezableModule):
    """Implement `encode` and `predict` to be scored; add `loss`, or override `fit`, to be trained.

    In evaluation mode every method is deterministic, and no row depends on the rest of its batch.

    Args:
        spec: The task's spaces and budget.
        config: An instance of `Config`. Default: `Config()`.

    Attributes:
        version: The identity of a registered model. Increment it when its results change.
        context: The number of frames that `encode` receives, at most 16.
        uses_reward: Whether batches hold rewards.
        requires_pixels: Whether the model takes only images. It selects the tasks of `check`.
        capturable: Whether a training step may be replayed as a CUDA graph.
        horizon: The number of transitions in each window of a batch.
        batch_size: The number of windows in a batch. Default: as many as the budget allows.
        learning_rate: The peak rate of the default optimizer.
        gradient_clip: The maximum gradient norm.
        selection: Which checkpoint to keep: "separation", "loss" or "last".
        selection_start: The fraction of training before which no checkpoint is kept. A latent
            that is still nearly constant has a low loss, so early checkpoints would often win.
    """

    @dataclass
    class Config:
        """A subclass's fields become flags such as `--model.latent-dim`."""

    version: int | None = None
    context = 1
    uses_reward = False
    requires_pixels = False

    capturable = False
    horizon = 1
    batch_size: int | None = None
    learning_rate = 3e-4
    gradient_clip = 10.0
    selection = "separation"
    selection_start = 0.5

    def __init__(self, spec: Spec, config: Any = None):
        super().__init__()
        self.spec = spec
        self.config: Any = self.Config() if config is None else config

    def encode(self, obs: Tensor, actions: Tensor) -> State:
        """Estimate the current state from a window.

        Args:
            obs: [B, context, *shape], in the environment's dtype.
            actions: [B, context - 1, ...], the actions between those frames.

        Returns:
            A float tensor [B, ...], or a tuple or dict of them.
        """
        raise NotImplementedError(f"{type(self).__name__} must define encode(obs, actions)")

    def predict(self, z: State, action: Tensor) -> State:
        """Predict the next state.

        Args:
            z: A state from `encode` or `predict`.
            action: int64 [B], or float [B, A].

        Returns:
            A state of the same structure and shapes, in `encode`'s space.
        """
        raise NotImplementedError(f"{type(self).__name__} must define predict(z, action)")

    def get_features(self, state: State) -> Tensor:
        """Select what the scores read. Default: all of `state`.

        Args:
            state: A state from `encode` or `predict`.

        Returns:
            A float tensor [B, ...].
        """
        return state if isinstance(state, Tensor) else flatten_state(state)

    def infer_actions(self, obs: Tensor) -> Tensor:
        """Optional: estimate a window's actions, for the harness to fit its decoder with.

        Args:
            obs: [B, context, *shape], in the environment's dtype.

        Returns:
            [B, context - 1, ...], inside the action space.
        """
        raise NotImplementedError

    def channel(self, z: State, actions: Tensor) -> Tensor:
        """Compute the model's own action channel. Default: the predicted change in the features.

        Args:
            z: A state of B rows.
            actions: [B, K, ...].

        Returns:
            [B, K, ...], with the features' trailing shape.
        """

        def predict_features(state: State, action: Tensor) -> Tensor:
            return self.get_features(self.predict(state, action))

        return for_each_action(predict_features, z, actions) - self.get_features(z)[:, None]

    def project(self, z: Tensor) -> Tensor:
        """Map shifted features back into `encode`'s space. Only the steering scores use it.

        Args:
            z: Features [B, ...].

        Returns:
            Features of the same shape.
        """
        return z

    def loss(self, batch: Batch) -> Tensor | dict[str, Tensor]:
        """Return a scalar, or named scalars that are summed and each logged."""
        raise NotImplementedError

    def validation_loss(self, batch: Batch) -> Tensor | dict[str, Tensor]:
        """Return the loss by which checkpoints are compared. Default: `loss`."""
        return self.loss(batch)

    def make_optimizer(self) -> torch.optim.Optimizer | Sequence[Any]:
        """Return an optimizer, or several with their schedulers. Default: AdamW, decay 1e-6."""
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, self.learning_rate, weight_decay=1e-6, fused=True)

    def after_step(self) -> None:
        """Run after each optimizer step, without gradients, as for an EMA update."""

    def fit(self, data: TrainingData, run: Run) -> None:
        """Train. Default: the shared loop on `loss`, or nothing if there is no `loss`.

        Args:
            data: The source of batches, which enforces the budget.
            run: The seed, the device, the precision and the log.
        """
        if self.overrides("loss"):
            train(self, data, run)

    @classmethod
    def overrides(cls, method_name: str) -> bool:
        """Return whether this class replaces `WorldModel`'s method of that name."""
        return getattr(cls, method_name) is not getattr(WorldModel, method_name)

    @classmethod
    def is_trained(cls) -> bool:
        """Return whether the harness trains this class."""
        return cls.overrides("loss") or cls.overrides("fit")
