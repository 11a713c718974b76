"""Log a cell from the sweep's own process, once, however often it is interrupted or repeated."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from adjepa_bench.errors import UsageError
from adjepa_bench.results.schema import CURVE_FILE, Record, Result, read_record
from adjepa_bench.results.store import slugify
from adjepa_bench.runner.cell import Cell
from adjepa_bench.runner.curves import Point, parse_curve
from adjepa_bench.runner.log_writers import LOG_WRITERS, LogTarget, LogWriter
from adjepa_bench.utils.files import write_atomic
from adjepa_bench.utils.hashing import hash_json

LOG_DIRECTORY = "logs"  # in the output directory
_CONFIG_FIELDS = (
    "model",
    "config",
    "task",
    "task_options",
    "eval_task",
    "eval_task_options",
    "budget",
    "seed",
)


class _LogState(Record):
    run_id: str
    cell_key: str  # a hash of the cell's identity
    result_key: str | None = None  # a hash of its weights and scores, once they are logged


class CellLog:
    """One cell in one of `LOG_WRITERS`, which is opened on first use.

    No method raises, because a failure to log must not lose any training.

    Attributes:
        error: The first exception, after which nothing more is written.
    """

    def __init__(self, writer_name: str, cell: Cell, output_directory: Path, cell_directory: Path):
        self.writer_name, self._cell, self._cell_directory = writer_name, cell, cell_directory
        self.error: Exception | None = None
        self._log_directory = output_directory / LOG_DIRECTORY
        self._cell_path = cell_directory.relative_to(output_directory)
        state_name = "--".join([writer_name, *self._cell_path.parts])
        self._state_path = self._log_directory / ".state" / state_name
        self._writer: LogWriter | None = None
        self._point_count = 0

    def add_point(self, index: int, point: Point) -> None:
        """Write the next point of the curve. A resumed or retried cell repeats earlier ones."""
        if index == self._point_count and not self.error:
            with self._record_error():
                self._get_writer().write_point(index, point)
                self._point_count += 1

    def finish(self, result: Result | None) -> None:
        """Write the rest of the curve and the scores, unless `result` is None, and close."""
        with self._record_error():
            if result is None or self.error:
                return self._close(is_complete=False)
            result_key = hash_json([result.weights_sha256, result.scores])
            state = self._read_state()
            if not self._writer and state and state.result_key == result_key:
                return
            curve_path = self._cell_directory / CURVE_FILE
            if curve_path.exists() and not result.eval_task:  # Its training cell has the curve.
                for index, point in enumerate(parse_curve(curve_path.read_bytes().decode())):
                    self.add_point(index, point)
            scores = {name: value for name, value in result.scores.items() if value is not None}
            self._get_writer().write_scores(scores, result.training.batches)
            self._close(is_complete=not self.error)
            if not self.error:
                self._write_state(self._state.model_copy(update={"result_key": result_key}))

    @contextmanager
    def _record_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error
            with suppress(Exception):
                self._close(is_complete=False)

    def _close(self, is_complete: bool) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close(is_complete)

    def _get_writer(self) -> LogWriter:
        if self.error:
            raise self.error
        if not self._writer:
            cell, state = self._cell, self._read_state()
            behavior = str(cell.identity["model_behavior"])
            key = hash_json([cell.identity | {"model_behavior": behavior}, cell.compute.precision])
            if not state or state.cell_key != key or state.result_key:
                state = _LogState(run_id=uuid.uuid4().hex[:16], cell_key=key)
            self._write_state(state)
            config = {name: cell.identity[name] for name in _CONFIG_FIELDS if name in cell.identity}
            names = f"{cell}, {cell.budget}", self._get_group_name()
            target = LogTarget(self._log_directory, self._cell_path, state.run_id, *names, config)
            self._writer = LOG_WRITERS[self.writer_name](target)
        return self._writer

    def _get_group_name(self) -> str:
        """Return a short name that only the cell's other seeds share."""
        identity = self._cell.identity
        name = f"{identity['model']}-{identity['task']}"
        return slugify(
            name, *self._cell_path.parts[:2], identity["budget"], identity["model_source"]
        )

    def _read_state(self) -> _LogState | None:
        with suppress(UsageError):
            return read_record(_LogState, self._state_path)
        return None

    def _write_state(self, state: _LogState) -> None:
        self._state = state
        self._state_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(self._state_path, state.model_dump_json())
