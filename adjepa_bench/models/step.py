"""One training step: learning rate schedule, loss, gradient clipping and optimizers."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from adjepa_bench.data.sampler import Batch
from adjepa_bench.errors import ModelError


class TrainableModel(Protocol):
    """The members of `WorldModel` that the shared loop uses."""

    spec: Any
    capturable: bool
    horizon: int
    batch_size: int | None
    gradient_clip: float
    selection: str
    selection_start: float

    def loss(self, batch: Batch) -> Tensor | dict[str, Tensor]: ...

    def validation_loss(self, batch: Batch) -> Tensor | dict[str, Tensor]: ...

    def make_optimizer(self) -> Any: ...

    def after_step(self) -> None: ...

    def __getattr__(self, name: str) -> Any: ...  # the members of `nn.Module`, and inference


def get_loss_terms(loss: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `loss` as named terms. Raise `ModelError` if one is not a scalar tensor."""
    terms = loss if isinstance(loss, dict) else {"loss": loss}
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.ndim:
            actual = (
                f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
            )
            raise ModelError(f"{name} must be a scalar tensor, not {actual}. Take its mean")
    return terms


def convert_progress(model: TrainableModel, batch: Batch) -> Batch:
    """Return `batch`, with `progress` as a float32 tensor on its device for a capturable model."""
    if not model.capturable or isinstance(batch.progress, Tensor):
        return batch
    progress = torch.full((), batch.progress, dtype=torch.float32, device=batch.obs.device)
    return replace(batch, progress=progress)


class TrainingStep:
    """Creates a model's optimizers, and applies one update for each batch that it is called with.

    Attributes:
        optimizers: From `make_optimizer`.
        schedulers: From `make_optimizer`. Each is stepped after the optimizers.
        assigned_rates: For each parameter group, the rate that the cosine schedule last assigned,
            or None if the model schedules that group itself.
        is_static: Whether a step reads and writes only tensors, at fixed addresses.
    """

    def __init__(
        self, model: TrainableModel, autocast: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self.model, self._autocast = model, autocast
        members = list(_flatten(model.make_optimizer()))
        self.optimizers = [member for member in members if isinstance(member, Optimizer)]
        self.schedulers = [member for member in members if not isinstance(member, Optimizer)]
        self._check_members()
        held = [*self.schedulers, *_flatten(list(vars(model).values()))]
        scheduled = [value.optimizer for value in held if isinstance(value, LRScheduler)]
        # Every scheduler but `ReduceLROnPlateau` adds "initial_lr" to its groups.
        self.assigned_rates = [
            None
            if optimizer in scheduled or "initial_lr" in group or group.get("lr") is None
            else float(group["lr"])
            for optimizer in self.optimizers
            for group in optimizer.param_groups
        ]
        self._peak_rates = [rate or 0.0 for rate in self.assigned_rates]
        self._parameters = list({id(p): p for g in self.groups for p in g["params"]}.values())
        self._loss_sums: dict[str, Tensor] = {}  # on the device until a validation reads them
        self.is_static = False

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The parameter groups of all optimizers."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def make_static(self, device: torch.device) -> None:
        """Keep the learning rates and the optimizers' step counts in tensors on `device`."""
        self.is_static = True
        for group, rate in zip(self.groups, self._peak_rates, strict=True):
            group["lr"] = torch.full((), rate, dtype=torch.float32, device=device)
            if "capturable" in group:
                group["capturable"] = device.type == "cuda"
            elif "fused" in group:  # SGD reads a tensor rate on the device only when fused.
                group.update(fused=True, foreach=False)
        for optimizer in self.optimizers:  # Warm-up steps run outside the graph on purpose.
            optimizer._warned_capturable_if_run_uncaptured = True

    def __call__(self, batch: Batch) -> None:
        model = self.model
        if self.is_static:
            batch = convert_progress(model, batch)
        self._apply_schedule(batch.progress)
        with self._autocast():
            terms = get_loss_terms(model.loss(convert_progress(model, batch)))
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        torch.stack(list(terms.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(self._parameters, model.gradient_clip)
        for member in (*self.optimizers, *self.schedulers):
            member.step()
        with torch.no_grad():
            model.after_step()
            for name, term in terms.items():
                if name not in self._loss_sums:
                    self._loss_sums[name] = torch.zeros_like(term, dtype=torch.float32)
                self._loss_sums[name].add_(term)

    def pop_loss_sums(self) -> dict[str, Tensor]:
        """Return each loss term's sum over the steps since the previous call."""
        sums = {name: value.clone() for name, value in self._loss_sums.items()}
        if self.is_static:
            torch._foreach_zero_(list(self._loss_sums.values()))
        else:
            self._loss_sums.clear()
        return sums

    def _apply_schedule(self, progress: Any) -> None:
        if self.is_static:
            factor = 1 + (math.pi * progress).cos()
            for group, peak_rate in zip(self.groups, self._peak_rates, strict=True):
                torch.mul(factor, peak_rate / 2, out=group["lr"])
            return
        # A group that the model adds during training keeps the rate that it was given.
        for index, (group, rate) in enumerate(zip(self.groups, self.assigned_rates, strict=False)):
            if rate is not None and group["lr"] == rate:
                rate = self._peak_rates[index] * (1 + math.cos(math.pi * progress)) / 2
                group["lr"] = self.assigned_rates[index] = rate
            else:
                self.assigned_rates[index] = None

    def _check_members(self) -> None:
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                raise ModelError(
                    "make_optimizer returned a ReduceLROnPlateau, whose step needs a metric. Keep "
                    "it in an attribute and step it in after_step"
                )
            if not isinstance(scheduler, LRScheduler):
                raise ModelError(
                    "make_optimizer must return an optimizer, or a tuple, list or dict of "
                    f"optimizers and schedulers, but it returned a {type(scheduler).__name__}"
                )
        if not self.optimizers:
            raise ModelError("make_optimizer must return at least one optimizer")


def _flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _flatten(item)
    else:
        yield value
