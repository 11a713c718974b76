"""The command that explains a cell's scores."""

from pathlib import Path
from typing import Any

from tyro.conf import Positional

from adjepa_bench.cli.flags import ScopedFlags, get_only_point, parse_model_grid, parse_task_grid
from adjepa_bench.utils.text import escape_control_characters


def diagnose(
    cell_directory: Positional[Path],
    model: str | None = None,
    task: str | None = None,
    eval_task: str | None = None,
    video_dir: Path | None = None,
    device: str = "auto",
    threads: int | None = None,
    scoped_flags: ScopedFlags = (),
) -> None:
    """Print a cell's verdict, and write diagnosis.html into its directory.

    A setting that was an absolute path is not stored. Give it again as --model.NAME or --task.NAME.

    Args:
        cell_directory: Such as runs/centered/FourRooms-Distract-n30-v0/quick-seed0.
        model: path/to/file.py:Class, if the model's file is not in the working directory.
        task: file.py:Id or module:Id, for your own environment.
        eval_task: The same, for the task on which the cell was scored.
        video_dir: The clips that the cell ran with.
        device: auto, cpu, mps, cuda or cuda:N.
        threads: The number of CPU threads.
    """
    from adjepa_bench.results.verdicts import get_verdict
    from adjepa_bench.tasks.registry import get_task
    from adjepa_bench.tools import diagnosis
    from adjepa_bench.tools.diagnosis.stored_cell import find_stored_model, read_cell_result

    result = read_cell_result(cell_directory.expanduser())
    print(f"{result.label}: {get_verdict(result)}", flush=True)
    models = [find_stored_model(result, model).load()] if scoped_flags else []
    tasks: dict[str, Any] = {"task": task, "eval_task": eval_task}
    for scope, name in tasks.items():
        if settings := get_only_point(parse_task_grid(scoped_flags, scope)):
            tasks[scope] = get_task(name or getattr(result, scope) or result.task, **settings)
    path = diagnosis.diagnose(
        cell_directory,
        model=model,
        **tasks,
        config=get_only_point(parse_model_grid(models, scoped_flags)),
        video_dir=video_dir,
        device=device,
        threads=threads,
        progress=True,
    )
    print(f"Wrote {escape_control_characters(str(path))}")
