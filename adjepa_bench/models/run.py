"""The settings that `fit` receives, and the record that it leaves."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from adjepa_bench.models.checkpoints import Checkpoint


@dataclass
class Run:
    """The second argument of `fit`.

    Attributes:
        seed: The cell's seed. The global generators have already been seeded with it.
        device: The device of the model and of every batch.
        precision: "float32" or "bfloat16".
        checkpoint: Where the shared loop saves its state, or None to save nothing.
        curve: The points that `log` has recorded.
        resumed_seconds: Training time that was spent before the loaded checkpoint.
        selected_step: The step whose weights were kept.
        collapsed: Whether those weights are at or under the separation threshold.
        release_lock: A context in which other cells may use the process's global state. The shared
            loop enters it while it replays a CUDA graph.
        on_point: Receives each point of the curve with its index, as soon as it is recorded.
    """

    seed: int
    device: torch.device
    precision: str = "float32"
    checkpoint: Checkpoint | None = None
    curve: list[dict[str, float]] = field(default_factory=list)
    resumed_seconds: float = 0.0
    selected_step: int | None = None
    collapsed: bool | None = None
    release_lock: Callable[[], AbstractContextManager[Any]] = nullcontext
    on_point: Callable[[int, dict[str, float]], None] | None = None

    def autocast(self) -> torch.autocast:
        """Return a context that runs a forward pass at the run's precision."""
        return torch.autocast(self.device.type, torch.bfloat16, self.precision == "bfloat16")

    def log(self, step: int, **values: float | Tensor) -> None:
        """Add a point to the training curve.

        Args:
            step: The number of batches used so far.
            **values: Scalars, by column name.
        """
        numbers = {name: float(torch.as_tensor(value).detach()) for name, value in values.items()}
        self.curve.append({"step": step, **numbers})
        if self.on_point:
            self.on_point(len(self.curve) - 1, self.curve[-1])

    def restore_curve(self, curve: list[dict[str, float]]) -> None:
        """Continue the `curve` of a checkpoint, after passing its points to `on_point`."""
        self.curve = curve
        if self.on_point:
            for index, point in enumerate(curve):
                self.on_point(index, point)
