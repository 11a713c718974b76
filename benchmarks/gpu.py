"""Check and time the CUDA path.

    python benchmarks/gpu.py                  # every stage
    python benchmarks/gpu.py checks steps     # some stages

checks      Each trained model on each family: capture, repeatability, resume and scoring. DMC
            renders through EGL in the processes that use CUDA.
collection  The time to collect each family's `quick` episodes.
steps       Milliseconds per training step at `quick` batch sizes, eager and captured.
sweep       Cells per hour: one eager job, then captured cells in processes, then on streams.

The exit status is 1 if a check fails.
"""

import argparse
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import joblib
import torch

import adjepa_bench
from adjepa_bench.data.dataset import Dataset
from adjepa_bench.data.sampler import TrainingData
from adjepa_bench.models.base import Spec, WorldModel
from adjepa_bench.models.capture import (
    GRAPHS_VARIABLE,
    check_capture,
    compare_replay,
    requests_capture,
)
from adjepa_bench.models.checkpoints import Checkpoint
from adjepa_bench.models.graphs import StepRunner, use_capture_stream
from adjepa_bench.models.registry import find_model
from adjepa_bench.models.run import Run
from adjepa_bench.models.step import TrainingStep
from adjepa_bench.models.training import run_loop
from adjepa_bench.protocol import Budget
from adjepa_bench.runner.compute import Compute
from adjepa_bench.scores.evaluate import evaluate
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.utils.progress import ProgressCallback, ignore_progress

TASKS = (
    "Synthetic-Nonlinear-dw16-v0",
    "FourRooms-Distract-n30-v0",
    "DMC-CheetahRun-Occluded-v0",
    "Freeway-RAM-fs4-v0",
)
STAGES = ("checks", "collection", "steps", "sweep")


def make_dataset(task_id: str, budget: Budget) -> Dataset:
    task = adjepa_bench.get_task(task_id)
    return Dataset(task, inspect_environment(task), budget, 0)


def get_budget(task_id: str, name: str) -> Budget:
    return adjepa_bench.get_task(task_id).get_budget(name)


def set_up_training(
    name: str, dataset: Dataset, compute: Compute, report: ProgressCallback = ignore_progress
) -> tuple[WorldModel, TrainingData, Run]:
    torch.manual_seed(0)
    device = compute.get_torch_device()
    spec = Spec.of(dataset.task, dataset.env_metadata, dataset.budget)
    model = find_model(name).load()(spec).to(device)
    data = TrainingData(dataset, model.context, model.uses_reward, device, name == "supervised")
    return model, data.copy_with_report(report), Run(0, device, compute.get_hardware().precision)


def check_model(name: str, task_id: str, compute: Compute) -> str:
    """Return a line of the report. Raise an exception if a check fails."""
    dataset = make_dataset(task_id, replace(get_budget(task_id, "smoke"), decoder_steps=60))

    def interrupt(stage: str, done: int, total: int) -> None:
        if (stage, done) == ("training", 13):
            raise InterruptedError

    def train(capture: bool, path: Path | None = None, report: Any = ignore_progress) -> WorldModel:
        model, data, run = set_up_training(name, dataset, compute, report)
        run.checkpoint = Checkpoint(path, "") if path else None
        run_loop(model, data, run, capture)
        return model

    model, data, run = set_up_training(name, dataset, compute)
    assert requests_capture(model), "capturable is not set"
    check_capture(model, data, run)
    distance = compare_replay(model, data, run)
    train(capture=False)
    expected = train(capture=True)
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch("adjepa_bench.models.training._MIN_CUDA_CHECKPOINT_SECONDS", 0),
    ):
        with suppress(InterruptedError):
            train(True, path := Path(directory, "checkpoint"), interrupt)
        assert path.exists(), "no checkpoint was written"
        resumed = train(True, path)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=0, rtol=0)
    overall = evaluate(expected, dataset, run.device, ranking_only=True).scores["overall"]
    return f"replay - eager = {distance:.1g}, resume is exact, overall {overall:.2f}"


def time_steps(name: str, task_id: str, compute: Compute) -> str:
    frame_count = get_budget(task_id, "quick").frames
    budget = replace(get_budget(task_id, "smoke"), frames=frame_count, batches=1000)
    milliseconds = []
    for capture, count in ((False, 15), (True, 100)):
        model, data, run = set_up_training(name, make_dataset(task_id, budget), compute)
        with use_capture_stream(run.device):
            step = TrainingStep(model, run.autocast)
            if capture:
                step.make_static(run.device)
            with closing(StepRunner(step, data, run, count)) as runner:
                runner.run_steps(4)
                torch.get_device_module(run.device).synchronize()
                start = time.perf_counter()
                runner.run_steps(count)
                torch.get_device_module(run.device).synchronize()
                milliseconds.append(1000 * (time.perf_counter() - start) / count)
    eager, captured = milliseconds
    return f"eager {eager:.2f} ms, captured {captured:.2f} ms, {eager / captured:.1f}x"


def time_collection(name: str, task_id: str, compute: Compute) -> str:
    start = time.perf_counter()
    dataset = make_dataset(task_id, get_budget(task_id, name))
    for split in ("train", "validation", "decoder", "test"):
        dataset.get_split(split)
    return f"collected in {time.perf_counter() - start:.1f} s"


def run_case(function: Callable[..., str], name: str, task_id: str, compute: Compute) -> bool:
    """Print the outcome of one case, and return whether it passed."""
    try:
        with compute.apply_settings():
            print(f"{name} on {task_id}: {function(name, task_id, compute)}", flush=True)
    except Exception:
        print(f"{name} on {task_id}: FAILED\n{traceback.format_exc(-6)}", flush=True)
        return False
    return True


def time_sweep(mode: str, arguments: argparse.Namespace) -> dict[tuple[Any, ...], Any]:
    """Print the throughput of one way to run a sweep, and return each cell's weights and scores."""
    options = {"seed": range(arguments.seed_count), "jobs": arguments.jobs}
    models = arguments.sweep_model
    with ExitStack() as stack:
        if mode == "eager":
            stack.enter_context(mock.patch.dict(os.environ, {GRAPHS_VARIABLE: "0"}))
            options = {"seed": 0, "jobs": 1}
        elif mode == "processes":
            stack.enter_context(
                mock.patch("adjepa_bench.runner.workers.TrainingServer", type(None))
            )
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        start = time.perf_counter()
        results = adjepa_bench.run(
            models,
            arguments.sweep_task,
            budget=arguments.budget,
            device=arguments.device,
            out=directory,
            controls=False,
            progress=False,
            **options,
        )
        seconds = time.perf_counter() - start
    overall = [result.scores["overall"] for result in results]
    print(
        f"{mode}: {len(results)} cells in {seconds:.1f} s, {3600 * len(results) / seconds:.0f} per "
        f"hour; median training {median(r.seconds.train for r in results):.1f} s, scoring "
        f"{median(r.seconds.score for r in results):.1f} s; overall from {min(overall):.3f} to "
        f"{max(overall):.3f}",
        flush=True,
    )
    return {(r.model, r.task, r.seed): (r.weights_sha256, r.scores) for r in results}


def compare_sweeps(arguments: argparse.Namespace) -> bool:
    outcomes = {mode: time_sweep(mode, arguments) for mode in arguments.sweep_mode}
    if not outcomes.keys() >= {"processes", "streams"}:
        return True
    is_equal = outcomes["processes"] == outcomes["streams"]
    print(f"weights and scores are {'identical' if is_equal else 'DIFFERENT'} in both sweeps")
    return is_equal


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = ("eager", "processes", "streams")
    parser.add_argument("stages", nargs="*", choices=STAGES)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--model", nargs="+", help="default: every trained model")
    parser.add_argument("--task", nargs="+", default=TASKS)
    parser.add_argument("--budget", default="quick", help="of the collection and the sweep")
    parser.add_argument("--sweep-model", nargs="+", default=["centered"])
    parser.add_argument("--sweep-task", nargs="+", default=[TASKS[1]])
    parser.add_argument("--sweep-mode", nargs="+", default=modes, choices=modes)
    parser.add_argument("--seed-count", type=int, default=32)
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    os.environ[GRAPHS_VARIABLE] = "1"
    compute = Compute(arguments.device)
    print(compute.get_hardware(), f"torch {torch.__version__}, {os.cpu_count()} cores", flush=True)
    names = arguments.model or [
        name
        for name in adjepa_bench.list_models(adapters=False)
        if find_model(name).load().is_trained()
    ]
    cases = [(name, task_id, compute) for name in names for task_id in arguments.task]
    passed: list[bool] = []
    for stage in arguments.stages or STAGES:
        print(f"== {stage}", flush=True)
        if stage == "checks":
            calls = (joblib.delayed(run_case)(check_model, *case) for case in cases)
            passed += joblib.Parallel(arguments.jobs or -1, batch_size=1)(calls)
        elif stage == "collection":
            with (
                tempfile.TemporaryDirectory() as directory,
                mock.patch.dict(os.environ, ADJEPA_BENCH_CACHE=directory),
            ):
                for task_id in arguments.task:
                    passed.append(run_case(time_collection, arguments.budget, task_id, compute))
        elif stage == "steps":
            passed += [run_case(time_steps, *case) for case in cases]
        else:
            passed.append(compare_sweeps(arguments))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    raise SystemExit(main())
