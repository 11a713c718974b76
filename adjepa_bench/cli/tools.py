"""The commands that scaffold and check a model, and that preview and export a task."""

import shlex
import sys
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from adjepa_bench.cli.flags import ScopedFlags, parse_model_flags
from adjepa_bench.protocol import BudgetName
from adjepa_bench.utils.text import escape_control_characters


def new(name: Positional[str]) -> None:
    """Write a short, working model file to start from.

    Args:
        name: Such as my-model, which gives class MyModel in my_model.py.
    """
    from adjepa_bench.tools.scaffold import write_model_file

    reference = write_model_file(name)
    print(f"Wrote {reference.rpartition(':')[0]}. Next:")
    for command in ("check", "run --model"):
        print(f"  adjepa-bench {command} {shlex.quote(reference)}")


def check(
    model: Positional[str],
    task: tuple[str, ...] = (),
    device: str = "auto",
    scoped_flags: ScopedFlags = (),
) -> None:
    """Test a model against the interface, in seconds.

    Args:
        model: A registered name, package.module:Class or path/to/file.py:Class.
        task: Default: one task with discrete actions and one with continuous ones.
        device: auto, cpu, mps, cuda or cuda:N.
    """
    from adjepa_bench.tools import model_checker

    results = model_checker.check(
        model, task, config=parse_model_flags([model], scoped_flags), device=device
    )
    for task_id in dict.fromkeys(result.task for result in results):
        print(task_id)
        for result in (result for result in results if result.task == task_id):
            if result.problem:
                problem = escape_control_characters(result.problem)
                print(f"  FAIL  {result.check}: {problem}")
                print(f"        To fix it: {result.remedy}")
            else:
                print(f"  ok    {result.check}")
    if any(result.problem for result in results):
        sys.exit(1)


def show(
    task: Positional[str],
    out: Path | None = None,
    seed: int = 0,
    steps: int = 30,
    video_dir: Path | None = None,
) -> None:
    """Draw a task, clean beside distracted, under the same actions.

    Args:
        task: An id, module:Id or file.py:Id.
        out: A .gif of every step, or a .png of the last. Default: a GIF named after the task.
        seed: Selects the episode and the actions.
        steps: The number of actions.
        video_dir: Clips for a DMC task with video.
    """
    from adjepa_bench.results.store import slugify
    from adjepa_bench.runner.plan import resolve_seeds, resolve_tasks
    from adjepa_bench.tools import preview

    (selected_task,) = resolve_tasks(task, None, video_dir)
    out = out or Path(f"{slugify(selected_task.id)}.gif")
    preview.show(selected_task, out, resolve_seeds(seed)[0], steps)
    print(f"Wrote {out}")


def export(
    task: Positional[str],
    out: Path,
    format: Literal["npz", "minari"] = "npz",
    split: Literal["train", "validation"] = "train",
    budget: BudgetName = "quick",
    seed: int = 0,
    video_dir: Path | None = None,
    policy: str | None = None,
) -> None:
    """Write a task's training data, to train elsewhere.

    Args:
        task: An id, module:Id or file.py:Id.
        out: A new .npz file, or for Minari a new directory named like my-data-v0.
        format: minari needs the extra of that name.
        split: The episodes for scoring are not exported.
        budget: Sets the number of episodes.
        seed: Selects the episodes.
        video_dir: Clips for a DMC task with video.
        policy: uniform, smooth, expert, mixed, confounded or file.py:Class. Default: the task's.
    """
    from adjepa_bench.tools import export as exporting

    path = exporting.export(
        task,
        out,
        format=format,
        split=split,
        budget=budget,
        seed=seed,
        video_dir=video_dir,
        policy=policy,
    )
    print(f"Wrote {path}")
