"""One self-contained page that shows why a cell scored as it did."""

from pathlib import Path
from typing import Any

from adjepa_bench.errors import ModelError
from adjepa_bench.runner.compute import Compute, get_default_thread_count
from adjepa_bench.runner.workers import Failure, call_catching_errors
from adjepa_bench.tasks.base import Task
from adjepa_bench.tools.diagnosis import stored_cell
from adjepa_bench.tools.diagnosis.page import PAGE_HEADER, render_page
from adjepa_bench.utils.files import ensure_writable_directory, require_new_path, write_atomic
from adjepa_bench.utils.pinning import pin_sources
from adjepa_bench.utils.progress import ProgressDisplay

DIAGNOSIS_FILE = "diagnosis.html"


def diagnose(
    cell_directory: str | Path,
    *,
    model: Any = None,
    task: str | Task | None = None,
    eval_task: str | Task | None = None,
    config: dict[str, Any] | None = None,
    video_dir: str | Path | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: bool = False,
) -> Path:
    """Write `diagnosis.html` into a cell's directory, as `adjepa-bench diagnose` does.

    A result holds no local path. `model`, `task`, `eval_task`, `config` and `video_dir` supply
    those that the cell used, and must describe what it ran.

    Args:
        cell_directory: The directory that holds the cell's `result.json` and weights.
        model: `package.module:Class`, `path/to/file.py:Class` or a class. Default: the result's
            model, with a file name relative to the working directory.
        task: `module:Id`, `file.py:Id` or a task from `get_task`. Default: the result's task.
        eval_task: The same, for the task on which the cell was scored.
        config: The fields of the model's `Config` that were absolute paths.
        video_dir: The clips of a DMC task with video.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        threads: The number of CPU threads.
        progress: Whether to show progress on a terminal.

    Returns:
        The page's path. An earlier diagnosis there is replaced.

    Raises:
        UsageError: The directory holds no cell, or the model, the task or the protocol differs
            from the one that the cell ran.
        ModelError: The model raises an exception, or violates the interface.
    """
    directory = Path(cell_directory).expanduser()
    result = stored_cell.read_cell_result(directory)
    stored_cell.check_stored_cell(result, directory)
    path = ensure_writable_directory(directory) / DIAGNOSIS_FILE
    if not (path.is_file() and path.read_bytes().startswith(PAGE_HEADER.encode())):
        require_new_path(path)
    threads = get_default_thread_count(1, device) if threads is None else threads
    compute = Compute(device, "float32", threads)
    display = ProgressDisplay(1, progress)

    with pin_sources():
        reference = stored_cell.find_stored_model(result, model)
        tasks = stored_cell.find_stored_tasks(result, task, eval_task, video_dir)
        cell = stored_cell.plan_stored_cell(result, reference, tasks, config, compute)

        def render() -> str:
            with (
                display.show_bars(),
                display.track_cell(str(cell)) as report,
                stored_cell.open_stored_cell(cell, directory, report) as context,
            ):
                return render_page(result, context)

        page = call_catching_errors(render)
    if isinstance(page, Failure):
        raise ModelError(f"{cell}: {page.message}")
    write_atomic(path, page)
    return path
