"""The commands that train, score and list."""

import json as json_module
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from adjepa_bench.cli.flags import (
    ScopedFlags,
    check_scopes,
    format_task_help,
    get_only_point,
    parse_model_grid,
    parse_task_grid,
)
from adjepa_bench.protocol import CONTROLS
from adjepa_bench.runner.options import RunOptions, ScoreOptions
from adjepa_bench.utils.text import escape_control_characters

if TYPE_CHECKING:
    from adjepa_bench.runner.sweep import Outcome

_UNPREFIXED = tyro.conf.arg(name="")
_RUN_DEFAULTS, _SCORE_DEFAULTS = RunOptions(), ScoreOptions()


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect standard output, of C code too, so that it carries only the results."""
    sys.stdout.flush()
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)


def _print_outcome(outcome: Outcome, as_json: bool, all_scores: bool, out: Path) -> None:
    from adjepa_bench.report.table import print_results

    if as_json:
        print(json_module.dumps([result.model_dump() for result in outcome.results], indent=1))
    elif outcome.results or not outcome.failures:
        print_results(outcome.results + outcome.controls, all_scores)
        directory = escape_control_characters(str(out))
        print(f"Results, weights, curves and plots are in {directory}", file=sys.stderr)
    outcome.get_results_or_raise()


def run(
    model: tuple[str, ...] = (),
    task: tuple[str, ...] = (),
    suite: tuple[str, ...] = (),
    eval_task: tuple[str, ...] = (),
    seed: tuple[int, ...] = (0,),
    options: Annotated[RunOptions, _UNPREFIXED] = _RUN_DEFAULTS,
    json: bool = False,
    all_scores: bool = False,
    scoped_flags: ScopedFlags = (),
) -> None:
    """Train models and score them beside the controls.

    Flags such as --model.latent-dim 128 and --task.n-distractors 0 10 30 change the model and the
    task, and several values make a grid. --model.help and --task.help list them.

    Args:
        model: Registered names, package.module:Class or path/to/file.py:Class.
        task: Ids, or module:Id or file.py:Id for your own. Default: FourRooms-Distract-n30-v0.
        suite: Suites whose tasks to add. `list` shows them.
        eval_task: Also score each trained model on these tasks, which have the same spaces.
            --eval-task.NAME changes their settings.
        seed: Each seed selects the episodes and the initial weights of one cell.
        json: Print the results as a JSON list, and nothing else, on standard output.
        all_scores: Print every score, not only the headline scores.
    """
    from adjepa_bench.runner.sweep import run_sweep

    if "--task.help" in scoped_flags:
        print(format_task_help(task, suite))
        return
    if "--eval-task.help" in scoped_flags:
        print(format_task_help(eval_task, None, "--eval-task."))
        return
    with redirect_stdout_to_stderr():
        grids = {scope: parse_task_grid(scoped_flags, scope) for scope in ("task", "eval_task")}
        grids["model"] = parse_model_grid(model, scoped_flags)
        outcome = run_sweep(model, task, suite, eval_task, seed, grids, options)
    _print_outcome(outcome, json, all_scores, options.out)


def score(
    model: str,
    weights: Path | None = None,
    task: str = "FourRooms-Distract-n30-v0",
    seed: int = 0,
    options: Annotated[ScoreOptions, _UNPREFIXED] = _SCORE_DEFAULTS,
    json: bool = False,
    all_scores: bool = False,
    scoped_flags: ScopedFlags = (),
) -> None:
    """Score trained weights, with no training.

    --model.NAME and --task.NAME take one value each.

    Args:
        model: A registered name, package.module:Class or path/to/file.py:Class.
        weights: A safetensors file, or a cell's directory. Omit it if the class loads its own.
        task: An id, module:Id or file.py:Id.
        seed: Selects the episodes.
        json: Print the result in a JSON list, and nothing else, on standard output.
        all_scores: Print every score, not only the headline scores.
    """
    from adjepa_bench.runner.pretrained import score_frozen
    from adjepa_bench.runner.task_settings import apply_task_grid
    from adjepa_bench.tasks.registry import get_task

    if "--task.help" in scoped_flags:
        print(format_task_help(task, None))
        return
    with redirect_stdout_to_stderr():
        check_scopes(scoped_flags, "model", "task")
        config = get_only_point(parse_model_grid([model], scoped_flags))
        tasks = apply_task_grid([get_task(task)], parse_task_grid(scoped_flags))
        outcome = score_frozen(model, tasks, weights, seed, config, options)
    _print_outcome(outcome, json, all_scores, options.out)


def list_all(json: bool = False) -> None:
    """List the models, tasks and suites.

    Args:
        json: Print them as JSON.
    """
    from adjepa_bench.models.registry import list_models
    from adjepa_bench.tasks.registry import SUITES, list_tasks

    models = [name for name in list_models() if name not in CONTROLS]
    if json:
        listing = {"models": models, "controls": CONTROLS, "tasks": list_tasks(), "suites": SUITES}
        print(json_module.dumps(listing, indent=1))
        return
    print(f"Models:   {', '.join(models)}\nControls: {', '.join(CONTROLS)}\nTasks:")
    for task in list_tasks():
        suites = [name for name, members in SUITES.items() if task in members]
        print(f"  {task:<36} in suite {', '.join(suites)}")
