"""Save the shared loop's state, so that a resumed cell ends with the same weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from adjepa_bench.errors import ModelError, UsageError
from adjepa_bench.models.attributes import Snapshot, compute_checksum, find_changes, take_snapshot
from adjepa_bench.models.rng import get_random_state, set_random_state
from adjepa_bench.models.step import TrainingStep
from adjepa_bench.models.weights import pack, unpack
from adjepa_bench.utils.files import write_atomic

_LAYOUT_VERSION = 2


@dataclass
class LoopState:
    """The loop's progress at its latest validation."""

    step: int = 0
    curve: list[dict[str, float]] = field(default_factory=list)
    seconds: float = 0.0
    best_step: int = 0
    best_weights: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    """Where a cell's training state is saved."""

    path: Path
    identity: str  # a hash of all inputs to the training; a file with another one is ignored


class Checkpointer:
    """Saves and restores one training. Create it before the first step."""

    def __init__(self, checkpoint: Checkpoint, step: TrainingStep, device: torch.device) -> None:
        self._path, self._step, self._device = checkpoint.path, step, device
        self._identity = [checkpoint.identity, _LAYOUT_VERSION, step.is_static]
        self._initial_attributes = self._take_snapshot()

    def save(self, state: LoopState) -> None:
        """Write a checkpoint, unless the model has state that `resume` could not restore.

        In that case an interrupted cell continues from the previous checkpoint, or restarts.
        """
        initial, current = self._initial_attributes, self._take_snapshot()
        paths = find_changes(initial, current)
        if any(p not in s or s[p].container is None for p in paths for s in (initial, current)):
            return
        entries = {
            "loop": vars(state),
            "model": self._step.model.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self._step.optimizers],
            "attributes": {path: current[path].value for path in paths},
            "random": get_random_state(self._device),
        }
        try:
            contents = pack(entries, {"identity": self._identity})
        except ModelError:  # An optimizer's state holds a type that cannot be stored.
            return
        write_atomic(self._path, contents)

    def resume(self) -> LoopState:
        """Load this training's checkpoint, or return the initial state if none is readable."""
        try:
            entries, metadata = unpack(self._path)
        except UsageError:
            return LoopState()
        if metadata.get("identity") != self._identity or any(
            path not in self._initial_attributes for path in entries["attributes"]
        ):
            return LoopState()
        for path, value in entries["attributes"].items():
            attribute = self._initial_attributes[path]
            attribute.container[attribute.key] = value
        self._step.model.load_state_dict(entries["model"])
        for optimizer, moments in zip(self._step.optimizers, entries["optimizers"], strict=True):
            groups = optimizer.param_groups  # Loading would replace them with copies.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
            optimizer.param_groups = groups
            _restore_memory_formats(optimizer)
        set_random_state(entries["random"], self._device)
        return LoopState(**entries["loop"])

    def _take_snapshot(self) -> Snapshot:
        step = self._step
        saved = {id(value) for value in step.model.state_dict(keep_vars=True).values()}
        if step.is_static:  # Each step recomputes the rates.
            saved |= {id(group["lr"]) for group in step.groups}

        def describe_tensor(tensor: Tensor) -> Any:
            checksum = None if id(tensor) in saved else compute_checksum(tensor)
            return tensor.shape, tensor.requires_grad, checksum

        roots = {
            "model": step.model,
            "groups": step.groups,
            "schedulers": step.schedulers,
            "rates": step.assigned_rates,
        }
        return take_snapshot(roots, describe_tensor, excluded=step.optimizers)


def _restore_memory_formats(optimizer: torch.optim.Optimizer) -> None:
    """A fused optimizer indexes raw memory, so each moment needs its parameter's strides."""
    for parameter, values in optimizer.state.items():
        for name, value in values.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                values[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
