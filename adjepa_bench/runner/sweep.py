"""Run many cells: skip finished ones, distribute the rest, and isolate their failures."""

import queue
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import joblib

from adjepa_bench.data.sources import select_training_data
from adjepa_bench.errors import CellsFailed, UsageError
from adjepa_bench.models.config import validate_config_changes
from adjepa_bench.results.schema import Result, join_budget_name
from adjepa_bench.runner.cell_job import CellJob
from adjepa_bench.runner.cluster import Cluster
from adjepa_bench.runner.compute import (
    Compute,
    get_default_job_count,
    get_default_thread_count,
    validate_devices,
)
from adjepa_bench.runner.eval_tasks import add_eval_cells
from adjepa_bench.runner.grid import Grid, as_list, check_cell_count, make_grids
from adjepa_bench.runner.log_writers import LOG_WRITERS
from adjepa_bench.runner.options import RunOptions
from adjepa_bench.runner.plan import (
    PlannedCell,
    apply_video_dir,
    assign_model_names,
    count_variants,
    plan_cells,
    resolve_models,
    resolve_seeds,
    resolve_tasks,
)
from adjepa_bench.runner.plots import save_score_plots
from adjepa_bench.runner.task_settings import apply_task_grid
from adjepa_bench.runner.workers import Failure, Worker, create_workers
from adjepa_bench.tasks.base import Task
from adjepa_bench.utils.files import ensure_writable_directory, get_cache_directory
from adjepa_bench.utils.pinning import pin_sources
from adjepa_bench.utils.progress import ProgressDisplay
from adjepa_bench.utils.text import format_count

_MAX_CLUSTER_QUEUE_LENGTH = 256  # Each queued cell holds a thread and a lock file.


@dataclass
class Outcome:
    """What a sweep produced."""

    results: list[Result] = field(default_factory=list)  # of the requested cells, in order
    controls: list[Result] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def get_results_or_raise(self) -> list[Result]:
        """Return `results`. Raise `CellsFailed` if there are `failures`."""
        if self.failures:
            raise CellsFailed(self.failures, self.results)
        return self.results


def run(
    model: Any,
    task: str | Task | Iterable[str | Task] | None = None,
    *,
    suite: str | Iterable[str] | None = None,
    seed: int | Iterable[int] = 0,
    config: dict[str, Any] | None = None,
    grid: dict[str, Iterable[Any]] | None = None,
    eval_task: str | Task | Iterable[str | Task] | None = None,
    **options: Any,
) -> list[Result]:
    """Train and score models, as `adjepa-bench run` does.

    Args:
        model: A registered name, `package.module:Class`, `path/to/file.py:Class` or a
            `WorldModel` subclass, or a list of them.
        task: An id, `module:Id`, `file.py:Id` or a task from `get_task`, or a list of them.
            Default: `FourRooms-Distract-n30-v0`, unless `suite` is given.
        suite: The name of a suite whose tasks are added, or a list of them.
        seed: A seed or a list of seeds.
        config: Changes to the `Config` of each model.
        grid: A list of values for each `model.FIELD`, `task.KEYWORD` or `eval_task.KEYWORD`, such
            as `{"task.n_distractors": [0, 30]}`. Every combination runs.
        eval_task: Further tasks on which each trained model is scored, in the forms of `task`.
        **options: The command's other flags: `budget`, `batches`, `policy`, `dataset`, `log`,
            `out`, `device`, `threads`, `video_dir`, `controls`, `progress`, `jobs`, `precision`,
            `shard` and `scheduler`.

    Returns:
        One result for each requested cell, ordered by model, configuration, task, task settings
        and seed. Each is followed by those of its weights on the evaluation tasks.

    Raises:
        UsageError: An argument is invalid. No cell has run.
        CellsFailed: A cell failed. It is raised after all other cells have run.
    """
    grids = make_grids(grid, validate_config_changes(config))
    outcome = run_sweep(model, task, suite, eval_task, seed, grids, RunOptions.from_kwargs(options))
    return outcome.get_results_or_raise()


def run_sweep(
    model: Any,
    task: Any,
    suite: Any,
    eval_task: Any,
    seed: Any,
    grids: dict[str, Grid],
    options: RunOptions,
) -> Outcome:
    """Plan and run the cells of a request. `grids` is by scope, and the rest is as in `run`."""
    seeds, shard = resolve_seeds(seed), options.get_shard_slice()
    budget = join_budget_name(options.budget, options.batches)
    with pin_sources():
        models, config_count = resolve_models(model), grids["model"].point_count
        cells_per_task = count_variants(models, config_count) * len(seeds)
        tasks, eval_tasks = _expand_tasks(task, suite, eval_task, grids, options, cells_per_task)
        configs = list(grids["model"])
        # This ignores finished cells, so that a resumed sweep keeps its thread count.
        trained_models = [model for model in models if model.load().is_trained()]
        trained_count = count_variants(trained_models, config_count) * len(tasks) * len(seeds)
        options = replace(options, jobs=_get_job_count(options, trained_count))
        device, threads = options.device[0], options.threads
        if threads is None:
            threads = (
                1 if options.scheduler else get_default_thread_count(options.jobs or 1, device)
            )
        compute = Compute(device, options.precision, threads)
        cells = plan_cells(models, tasks, seeds, budget, configs, compute, options.controls)
        groups = add_eval_cells(cells, eval_tasks)[shard]
        for name in options.log:
            LOG_WRITERS[name].check_available()
        output_directory = ensure_writable_directory(options.out)
        cells = assign_model_names(list(chain(*groups)), output_directory)
        ProgressDisplay(0, options.progress).print_message(_format_cell_count(cells))
        return run_planned(cells, options)


def _expand_tasks(
    task: Any,
    suite: Any,
    eval_task: Any,
    grids: dict[str, Grid],
    options: RunOptions,
    cells_per_task: int,
) -> tuple[list[Task], list[Task]]:
    """Return the training tasks and the evaluation tasks, at each point of their grids."""
    tasks, eval_names = resolve_tasks(task, suite), as_list(eval_task)
    if grids["eval_task"].axes and not eval_names:
        raise UsageError("settings of eval_task are given, but no eval_task")
    eval_tasks = resolve_tasks(eval_names) if eval_names else []
    task_count = len(tasks) * grids["task"].point_count
    eval_count = len(eval_tasks) * grids["eval_task"].point_count
    check_cell_count(cells_per_task * task_count * (1 + eval_count))
    all_tasks = apply_video_dir(tasks + eval_tasks, options.video_dir)
    tasks, eval_tasks = all_tasks[: len(tasks)], all_tasks[len(tasks) :]
    tasks = apply_task_grid(tasks, grids["task"])
    return (
        [select_training_data(each, options.policy, options.dataset) for each in tasks],
        apply_task_grid(eval_tasks, grids["eval_task"]),
    )


def _format_cell_count(cells: list[PlannedCell]) -> str:
    requested_count = sum(planned.requested for planned in cells)
    text = format_count(len(cells), "cell")
    if control_count := len(cells) - requested_count:
        text += f": {requested_count} requested and {control_count} of the controls"
    return text


def _get_job_count(options: RunOptions, cell_count: int) -> int:
    if options.jobs is not None and options.jobs < 1:
        raise UsageError(f"jobs must be at least 1, not {options.jobs}")
    if not options.device or (options.scheduler and len(options.device) > 1):
        raise UsageError(f"expected one device, not {list(options.device)}")
    if options.scheduler:
        return 1
    validate_devices(options.device)
    return options.jobs or get_default_job_count(options.device, cell_count, options.threads or 1)


def run_planned(cells: list[PlannedCell], options: RunOptions) -> Outcome:
    """Run each of `cells` that is not finished in `options.out`, and plot the requested ones.

    A cell with an `eval_task` must follow its training cell, as in `add_eval_cells`.
    """
    output_directory = ensure_writable_directory(options.out)
    get_cache_directory()
    jobs = _create_jobs(cells, output_directory, options.log)
    pending = [job for job in jobs if job.output is None]
    display = ProgressDisplay(len(pending), options.progress)
    if finished_count := len(cells) - len(pending):
        display.print_message(f"{finished_count} of {len(cells)} cells were already finished")
    for job in jobs:
        job.log_stored_result()
    idle_workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def run_on_idle_worker(job: CellJob) -> None:
        worker = idle_workers.get()
        job.run(worker, display)
        idle_workers.put(worker)
        status = "failed" if isinstance(job.output, Failure) else "done"
        display.finish_cell(f"{status}: {job.planned.cell}")

    if pending:
        with ExitStack() as stack:
            workers = _start_workers(options, len(pending))
            for worker in workers:
                idle_workers.put(worker)
            for worker in set(workers):
                stack.enter_context(closing(worker))
            stack.enter_context(display.show_bars())
            # With one worker, joblib stays on this thread, which is where Ctrl-C is raised.
            parallel = joblib.Parallel(len(workers), backend="threading", batch_size=1)
            for needs_weights in (False, True):
                stage = (job for job in pending if bool(job.training_job) == needs_weights)
                parallel(map(joblib.delayed(run_on_idle_worker), stage))
    return _collect_outcome(jobs)


def _create_jobs(
    cells: list[PlannedCell], output_directory: Path, writer_names: tuple[str, ...]
) -> list[CellJob]:
    jobs: list[CellJob] = []
    for planned in cells:
        training_job = (jobs[-1].training_job or jobs[-1]) if planned.cell.eval_task else None
        names = writer_names if planned.requested else ()
        jobs.append(CellJob(planned, output_directory, training_job, names))
    return jobs


def _start_workers(options: RunOptions, cell_count: int) -> list[Worker]:
    if options.scheduler:
        cluster: Worker = Cluster(options.scheduler, forwards_points=bool(options.log))
        return [cluster] * min(cell_count, _MAX_CLUSTER_QUEUE_LENGTH)
    return create_workers(options.device, _get_job_count(options, cell_count), cell_count)


def _collect_outcome(jobs: list[CellJob]) -> Outcome:
    outcome, plotted = Outcome(), []
    for job in jobs:
        cell, output = job.planned.cell, job.output
        assert output is not None
        if isinstance(output, Failure):
            outcome.failures.append(f"{cell}: {output.message}")
        elif job.planned.requested:
            outcome.results.append(output)
            plotted.append((output, job.directory.path))
        else:
            outcome.controls.append(output)
        outcome.failures += [
            f"{cell}: cannot log to {log.writer_name}: {log.error}. Run again to log its result"
            for log in job.logs
            if log.error
        ]
    outcome.failures += save_score_plots(plotted, outcome.controls)
    return outcome
