"""Progress bars on standard error."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from adjepa_bench.utils.text import escape_control_characters

ProgressCallback = Callable[[str, int, int], None]  # stage, completed count, total count

_MIN_LOGGED_STEP_COUNT = 1000


def ignore_progress(stage: str, done: int, total: int) -> None:
    """A `ProgressCallback` that does nothing."""


class ProgressDisplay:
    """One bar for the sweep and one for each running cell.

    If standard error is not a terminal, it gets a line for every tenth of a long training instead.

    Args:
        cells: The number of cells in the sweep.
        shown: Whether to print anything.
    """

    def __init__(self, cells: int, shown: bool):
        self._console = Console(stderr=True, quiet=not shown, highlight=False, soft_wrap=True)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not (shown and self._console.is_terminal),
        )
        self._sweep_bar = self._progress.add_task("cells", total=cells, visible=cells > 1)

    def show_bars(self) -> AbstractContextManager[object]:
        """Return a context manager within which the bars are drawn."""
        return self._progress

    @contextmanager
    def track_cell(self, title: str) -> Iterator[ProgressCallback]:
        """Add a bar for one cell, and yield the callback that updates it."""
        bar = self._progress.add_task("", visible=False)
        current_stage, logged_tenths = "", 0

        def report(stage: str, done: int, total: int) -> None:
            nonlocal current_stage, logged_tenths
            if stage != current_stage:
                current_stage = stage
                description = escape_control_characters(f"{title}: {stage}")
                self._progress.reset(bar, total=total, description=description, visible=True)
            self._progress.update(bar, completed=done)
            is_logged = stage == "training" and total >= _MIN_LOGGED_STEP_COUNT
            if self._progress.disable and is_logged and 10 * done // total > logged_tenths:
                logged_tenths = 10 * done // total
                task = next(task for task in self._progress.tasks if task.id == bar)
                remaining = f", {task.time_remaining:.0f} s left" if task.time_remaining else ""
                self.print_message(f"{title}: {stage} {done}/{total}{remaining}")

        try:
            yield report
        finally:
            self._progress.remove_task(bar)

    def finish_cell(self, message: str) -> None:
        """Advance the sweep's bar, and print `message`."""
        self._progress.advance(self._sweep_bar)
        self.print_message(message)

    def print_message(self, message: str) -> None:
        """Print `message` as plain text on one line."""
        self._console.print(escape_control_characters(message), markup=False, emoji=False)
