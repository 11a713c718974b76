"""Decide whether a CUDA graph of a model's training step computes what the Python code does."""

import copy
import functools
import itertools
import os
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from adjepa_bench.data.sampler import TrainingData
from adjepa_bench.errors import ModelError, UsageError
from adjepa_bench.models.attributes import Snapshot, compute_checksum, find_changes, take_snapshot
from adjepa_bench.models.graphs import StepRunner, use_capture_stream
from adjepa_bench.models.rng import get_random_state, preserve_random_state
from adjepa_bench.models.run import Run
from adjepa_bench.models.step import TrainableModel, TrainingStep, convert_progress
from adjepa_bench.models.tracing import trace_step

GRAPHS_VARIABLE = "ADJEPA_BENCH_CUDA_GRAPHS"
_COMPARED_STEPS = 8
_TOLERANCE = 0.05  # of the change in the weights: kernels with atomic additions do not repeat


def are_graphs_enabled() -> bool:
    """Return whether training may use CUDA graphs. `ADJEPA_BENCH_CUDA_GRAPHS=0` disables them.

    Raises:
        UsageError: The variable is neither 0 nor 1.
    """
    value = os.environ.get(GRAPHS_VARIABLE, "1")
    if value not in ("0", "1"):
        raise UsageError(f"{GRAPHS_VARIABLE} must be 0 or 1, not {value!r}")
    return value == "1"


def requests_capture(model: TrainableModel) -> bool:
    """Return whether `capturable` is true and was set for this model's own code.

    A class cannot vouch for a subclass in another package, so that subclass must set it again.
    """
    owner = next(cls for cls in type(model).__mro__ if "capturable" in vars(cls))
    packages = {cls.__module__.partition(".")[0] for cls in (owner, type(model))}
    return bool(model.capturable) and ("capturable" in vars(model) or len(packages) == 1)


def should_capture(model: TrainableModel, data: TrainingData, run: Run) -> bool:
    """Return whether to train from a CUDA graph. Warn if `model` asks for one but is unfit."""
    if not (run.device.type == "cuda" and are_graphs_enabled() and requests_capture(model)):
        return False
    try:
        _check_traces(model, data, run)
    except Exception as error:  # If the model itself is at fault, eager training raises it again.
        warnings.warn(f"{type(model).__name__} trains without a CUDA graph: {error}", stacklevel=1)
        return False
    return True


def check_capture(model: TrainableModel, data: TrainingData, run: Run) -> None:
    """Check that replaying a captured step equals running it, if `model` requests capture.

    On any device, this compares the operators and the Python state of consecutive steps. On CUDA
    it also compares the weights after replayed and after eager steps. The arguments and the random
    state are left unchanged.

    Args:
        model: A model on `run.device`, in either mode.
        data: Training data with no batch used.
        run: The device and precision.

    Raises:
        ModelError: A graph would freeze a Python value, or cannot be captured.
    """
    if not requests_capture(model):
        return
    try:
        _check_traces(model, data, run)
    except ModelError as error:
        raise ModelError(f"capturable is true, but {error}") from error
    if run.device.type != "cuda" or not are_graphs_enabled():
        return
    if (distance := compare_replay(model, data, run)) > _TOLERANCE:
        raise ModelError(
            f"capturable is true, but after {_COMPARED_STEPS} steps the captured and the eager "
            f"weights differ by {distance:.0%} of their change"
        )


def compare_replay(model: TrainableModel, data: TrainingData, run: Run) -> float:
    """Return the distance between replayed and eager weights, relative to their change."""

    def flatten_weights(module: TrainableModel) -> Tensor:
        tensors = [*module.parameters(), *module.buffers()]
        return torch.cat([tensor.detach().flatten().double() for tensor in tensors])

    def train_copy(replay: bool) -> Tensor:
        step, count = _make_static_copy(model, run), min(_COMPARED_STEPS, data.budget.batches)
        runner = StepRunner(step, copy.copy(data), run, count, replay)
        with preserve_random_state(run.device):
            runner.run_steps(count)
        runner.close()
        return flatten_weights(step.model)

    with use_capture_stream(run.device):
        eager, replayed = train_copy(replay=False), train_copy(replay=True)
        change = (eager - flatten_weights(model)).norm().clamp(min=1e-30)
        return float((replayed - eager).norm() / change)


def _make_static_copy(model: TrainableModel, run: Run) -> TrainingStep:
    # `to` makes the weights of a recurrent layer contiguous again.
    step = TrainingStep(copy.deepcopy(model).to(run.device).train(), run.autocast)
    if None in step.assigned_rates:
        raise ModelError("its scheduler computes the learning rate in Python")
    step.make_static(run.device)
    return step


def _check_traces(model: TrainableModel, data: TrainingData, run: Run) -> None:
    """Raise `ModelError` unless consecutive steps of a copy of `model` differ only in tensors."""
    batches = data.validation(model.horizon, model.batch_size)[:3]  # These cost no budget.
    first, *others = (
        convert_progress(model, replace(batch, progress=index / len(batches)))
        for index, batch in enumerate(batches)
    )
    with preserve_random_state(run.device):
        step = _make_static_copy(model, run)
        expected_versions = [group["lr"]._version + 1 for group in step.groups]  # one write each
        step(first)  # Lazy initialization is allowed: it happens before the capture.
        if [getattr(group["lr"], "_version", None) for group in step.groups] != expected_versions:
            raise ModelError("it sets the learning rate in Python")
        storages: list[Any] = []
        before, traces = _take_snapshot(step, run.device, storages), []
        for batch in others:
            traces.append(trace_step(functools.partial(step, batch), step.optimizers, run.device))
            if paths := find_changes(before, _take_snapshot(step, run.device, storages)):
                raise ModelError(
                    f"a step changes {paths[0]} in Python. Keep such state in a buffer that is "
                    "updated in place, and draw random numbers with torch on the device"
                )
    for call, next_call in itertools.zip_longest(*traces, fillvalue=("no call", [], "the end")):
        if call[:2] != next_call[:2]:
            raise ModelError(
                f"consecutive steps differ at {call[2]}: {call[0]}{call[1]}, then "
                f"{next_call[0]}{next_call[1]}. Compute the value from batch.progress or a buffer"
            )


def _take_snapshot(step: TrainingStep, device: torch.device, storages: list[Any]) -> Snapshot:
    def describe_tensor(tensor: Tensor) -> Any:
        storages.append(tensor.detach())  # This keeps its address from being reused.
        if tensor.device.type == device.type:
            return tensor.data_ptr(), tensor.shape
        return compute_checksum(tensor)

    random_state = get_random_state(device)
    del random_state[device.type]  # A graph advances this generator.
    roots = {"model": step.model, "param_groups": step.groups}
    for name, state in random_state.items():
        description = compute_checksum(state) if isinstance(state, Tensor) else str(state)
        roots[f"the global {name} random state"] = description  # type: ignore[assignment]
    return take_snapshot(roots, describe_tensor, excluded=step.optimizers)
