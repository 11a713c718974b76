"""The sweep's side of one cell: find its stored weights, run it on a worker, store and log it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from adjepa_bench.results.schema import Result
from adjepa_bench.results.store import ResultDirectory
from adjepa_bench.results.versions import matches_identity
from adjepa_bench.runner.cell_log import CellLog
from adjepa_bench.runner.curves import Point, receive_points
from adjepa_bench.runner.plan import PlannedCell, is_same_training
from adjepa_bench.runner.trained import TrainedModel
from adjepa_bench.runner.workers import Failure, Worker, call_catching_errors
from adjepa_bench.utils.files import write_atomic
from adjepa_bench.utils.progress import ProgressDisplay


class CellJob:
    """A planned cell and its directory.

    Args:
        planned: The cell.
        output_directory: The sweep's.
        training_job: For a cell with an `eval_task`, the job whose weights it scores.
        writer_names: The `LOG_WRITERS` that receive its curve and its scores.

    Attributes:
        output: The stored result if the cell is finished, and otherwise None until `run`.
    """

    def __init__(
        self,
        planned: PlannedCell,
        output_directory: Path,
        training_job: CellJob | None,
        writer_names: Sequence[str],
    ):
        self.planned, self.training_job = planned, training_job
        self.directory = ResultDirectory(output_directory, planned.identity)
        self.logs = [
            CellLog(name, planned.cell, output_directory, self.directory.path)
            for name in dict.fromkeys(writer_names)
        ]
        stored = self.directory.read_result()
        self.output: Result | Failure | None = stored if self._is_finished(stored) else None

    def run(self, worker: Worker, display: ProgressDisplay) -> None:
        """Set `output`. A `training_job` must have its own by now."""
        self.output = call_catching_errors(self._lock_and_run, worker, display)

    def log_stored_result(self) -> None:
        """Log a finished cell, if an earlier run did not."""
        if self.logs and isinstance(self.output, Result):
            with self.directory.acquire_lock():
                for log in self.logs:
                    log.finish(self.output)

    def _is_finished(self, stored: Result | None) -> bool:
        cell = self.planned.cell
        if not stored or (self.training_job and not self.training_job._has_weights_of(stored)):
            return False
        return matches_identity(stored, cell.identity, cell.compute.precision)

    def _has_weights_of(self, other: Result | None) -> bool:
        own = self.output
        return isinstance(own, Result) and bool(
            other and other.weights_sha256 == own.weights_sha256
        )

    def _read_trained_model(self) -> TrainedModel | None:
        with self.directory.acquire_lock():  # Another process could be replacing the files.
            stored = self.directory.read_result()
            if stored and self._has_weights_of(stored):
                return TrainedModel.from_result(stored, self.directory.path)
        return None

    def _lock_and_run(self, worker: Worker, display: ProgressDisplay) -> Result | Failure:
        trained = self.training_job._read_trained_model() if self.training_job else None
        if self.training_job and not trained:
            return Failure("the cell of its training task has no result")
        with self.directory.acquire_lock():
            output = None
            try:
                return (output := self._run_and_commit(trained, worker, display))
            finally:
                for log in self.logs:
                    log.finish(output if isinstance(output, Result) else None)

    def _run_and_commit(
        self, trained: TrainedModel | None, worker: Worker, display: ProgressDisplay
    ) -> Result | Failure:
        cell, directory = self.planned.cell, self.directory
        if stored := directory.read_result():
            if self._is_finished(stored):
                return stored  # Another process finished it while this one waited for the lock.
            has_weights = stored.training.loop in ("shared", "own")
            if not trained and has_weights and is_same_training(stored, self.planned):
                trained = TrainedModel.from_result(stored, directory.path)
                display.print_message(f"scoring stored weights: {cell}")
        with display.track_cell(str(cell)) as report:
            report = receive_points(report, self._add_point)
            files = worker.run(replace(cell, trained=trained), directory.checkpoint_path, report)
        if not isinstance(files, Failure):
            return directory.commit(files)
        if not files.traceback:
            return files
        write_atomic(directory.traceback_path, files.traceback)
        return Failure(f"{files.message}. The traceback is in {directory.traceback_path}")

    def _add_point(self, index: int, point: Point) -> None:
        for log in self.logs:
            log.add_point(index, point)
