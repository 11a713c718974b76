"""The shared training loop: steps, validation, checkpoint selection and resume."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import closing
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from adjepa_bench.centering import candidate_actions, compute_action_separation, for_each_action
from adjepa_bench.data.sampler import Batch, TrainingData
from adjepa_bench.errors import ModelError
from adjepa_bench.models.capture import should_capture
from adjepa_bench.models.checkpoints import Checkpointer, LoopState
from adjepa_bench.models.graphs import StepRunner, use_capture_stream
from adjepa_bench.models.modes import preserve_modes
from adjepa_bench.models.run import Run
from adjepa_bench.models.state import State, flatten_state
from adjepa_bench.models.step import TrainableModel, TrainingStep, convert_progress, get_loss_terms

_VALIDATION_COUNT = 20
_MIN_VALIDATION_INTERVAL = 5  # steps
_MIN_CUDA_CHECKPOINT_SECONDS = 30  # Saving can take longer than the replays between validations.
_SELECTIONS = ("separation", "loss", "last")

# Set in a worker of a GPU sweep. It runs `run_loop` in the process that the GPU's cells share, and
# leaves the result in `run.checkpoint`.
remote_loop: ContextVar[Callable[[TrainableModel, TrainingData, Run], None] | None] = ContextVar(
    "remote_loop", default=None
)


def train(model: TrainableModel, data: TrainingData, run: Run) -> None:
    """Train `model` on the whole budget, and load the selected checkpoint into it.

    Args:
        model: A `WorldModel` on `run.device` that defines `loss`.
        data: The source of batches.
        run: The settings. Its curve, selected step and `collapsed` are filled in.

    Raises:
        ModelError: A setting of `model` is invalid, or training diverged.
    """
    if model.selection not in _SELECTIONS:
        raise ModelError(f"selection must be one of {_SELECTIONS}, not {model.selection!r}")
    if not 0 <= model.selection_start <= 1:
        raise ModelError(f"selection_start must be from 0 to 1, not {model.selection_start}")
    model.train()
    capture = should_capture(model, data, run)
    start_time = time.perf_counter()
    if capture and run.checkpoint and (run_remotely := remote_loop.get()):
        run_remotely(model, data, run)
    remote_seconds = time.perf_counter() - start_time
    run_loop(model, data, run, capture)
    # The remote loop's time is in its checkpoint, but it is also part of this call.
    run.resumed_seconds = max(run.resumed_seconds - remote_seconds, 0)


def run_loop(model: TrainableModel, data: TrainingData, run: Run, capture: bool) -> None:
    """Train from `run.checkpoint`, if it exists, to the end of the budget.

    With `capture`, the step keeps all of its state in tensors, and on CUDA it is replayed.
    """
    with use_capture_stream(run.device):
        step = TrainingStep(model, run.autocast)
        if capture:
            step.make_static(run.device)
        checkpointer = Checkpointer(run.checkpoint, step, run.device) if run.checkpoint else None
        state = checkpointer.resume() if checkpointer else LoopState()
        run.restore_curve(state.curve)
        run.resumed_seconds = state.seconds
        data.skip_to(state.step)
        if data.used < data.budget.batches:
            _run_intervals(step, data, run, state, checkpointer)
        model.load_state_dict(state.best_weights)
        model.zero_grad()  # Captured gradients would keep the graph's memory.
    run.selected_step = state.best_step
    (selected,) = (point for point in state.curve if point["step"] == state.best_step)
    run.collapsed = selected["separation"] <= model.spec.separation_threshold


def _run_intervals(
    step: TrainingStep,
    data: TrainingData,
    run: Run,
    state: LoopState,
    checkpointer: Checkpointer | None,
) -> None:
    model, total = step.model, data.budget.batches
    interval = max(total // _VALIDATION_COUNT, _MIN_VALIDATION_INTERVAL)
    checkpoint_seconds = _MIN_CUDA_CHECKPOINT_SECONDS if run.device.type == "cuda" else 0
    start_time = saved_time = time.perf_counter()
    with closing(StepRunner(step, data, run, interval)) as runner:
        while data.used < total:
            count = min(interval - data.used % interval, total - data.used)
            runner.run_steps(count)
            state.step = data.used
            means = {name: value / count for name, value in step.pop_loss_sums().items()}
            run.log(state.step, **means | _validate(model, data))
            _require_finite(state.curve[-1])
            candidates = [p for p in state.curve if p["step"] >= model.selection_start * total]
            if candidates and _select_point(model, candidates) is state.curve[-1]:
                state.best_step, state.best_weights = state.step, _copy_weights(model)
            now = time.perf_counter()
            if checkpointer and (state.step == total or now - saved_time >= checkpoint_seconds):
                state.seconds, saved_time = run.resumed_seconds + now - start_time, now
                checkpointer.save(state)


def _copy_weights(model: TrainableModel) -> dict[str, Any]:
    return {
        name: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        for name, value in model.state_dict().items()
    }


@torch.no_grad()
def _validate(model: Any, data: TrainingData) -> dict[str, Tensor]:
    def predict_features(state: State, action: Tensor) -> Tensor:
        return flatten_state(model.get_features(model.predict(state, action)))

    def compute_metrics(batch: Batch) -> Tensor:
        state = model.encode(*batch.history())
        candidates = candidate_actions(model.spec.action_space).to(batch.obs.device)
        actions = candidates.expand(len(batch.obs), *candidates.shape)
        predictions = for_each_action(predict_features, state, actions)
        terms = get_loss_terms(model.validation_loss(convert_progress(model, batch)))
        loss = torch.stack(list(terms.values())).sum()
        return torch.stack([loss.float(), compute_action_separation(predictions)])

    with preserve_modes(model):
        model.eval()
        batches = data.validation(model.horizon, model.batch_size)
        loss, separation = torch.stack([compute_metrics(batch) for batch in batches]).mean(dim=0)
    return {"validation_loss": loss, "separation": separation}


def _require_finite(point: dict[str, float]) -> None:
    for name, value in point.items():
        if not math.isfinite(value):
            raise ModelError(f"training diverged: {name} is {value} by step {point['step']}")


def _select_point(model: TrainableModel, candidates: list[dict[str, float]]) -> dict[str, float]:
    """Appendix A: the lowest loss above the separation threshold, else the highest separation."""

    def get_sort_key(point: dict[str, float]) -> tuple[bool, float]:
        if model.selection == "last":
            return True, point["step"]
        if model.selection == "loss" or point["separation"] > model.spec.separation_threshold:
            return True, -point["validation_loss"]
        return False, point["separation"]

    return max(candidates, key=get_sort_key)
