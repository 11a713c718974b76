"""Run a cell in this process, or in a subprocess whose death fails only that cell."""

import functools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from adjepa_bench.errors import ModelError, UsageError
from adjepa_bench.models.capture import are_graphs_enabled
from adjepa_bench.models.training import remote_loop
from adjepa_bench.runner.cell import Cell, Files, run_cell
from adjepa_bench.runner.compute import Compute
from adjepa_bench.runner.processes import ChildProcess, ProcessDiedError
from adjepa_bench.runner.streams import ServerAddress, TrainingServer, train_on_server
from adjepa_bench.utils.progress import ProgressCallback

_LIBRARY_DIRECTORIES = {"site-packages", "adjepa_bench"}


@dataclass(frozen=True)
class Failure:
    """An exception as text. `traceback` is empty where the message is enough."""

    message: str
    traceback: str = ""


def format_failure(error: BaseException) -> Failure:
    """Describe `error`, with the innermost line of the user's code if it is unexpected."""
    if isinstance(error, ModelError | UsageError | NotImplementedError):
        return Failure(str(error))
    if isinstance(error, OSError) and error.strerror:
        return Failure(": ".join(filter(None, (error.strerror, str(error.filename or "")))))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if _LIBRARY_DIRECTORIES.isdisjoint(Path(frame.filename).parts)
    ]
    location = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return Failure(
        f"{type(error).__name__}: {error}{location}", "".join(traceback.format_exception(error))
    )


def call_catching_errors(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, or a `Failure` if it raises `Exception` or `SystemExit`.

    `KeyboardInterrupt` propagates.
    """
    try:
        return function(*args)
    except (Exception, SystemExit) as error:
        return format_failure(error)


class Worker(Protocol):
    """Runs one cell at a time."""

    def run(self, cell: Cell, checkpoint: Path, report: ProgressCallback) -> Files | Failure: ...

    def close(self) -> None: ...


class InProcessWorker:
    """Runs cells in the calling thread."""

    def run(self, cell: Cell, checkpoint: Path, report: ProgressCallback) -> Files | Failure:
        return call_catching_errors(run_cell, cell, checkpoint, report)

    def close(self) -> None:
        pass


class SubprocessWorker:
    """Runs cells in a process of its own: a shared pool fails every cell when one process dies.

    Args:
        device: Replaces each cell's device, if it is given.
        server: Trains the captured cells, if it is given. Closing any of its workers closes it.
    """

    def __init__(self, device: str | None = None, server: TrainingServer | None = None) -> None:
        self._process, self._device, self._server = ChildProcess(), device, server

    def run(self, cell: Cell, checkpoint: Path, report: ProgressCallback) -> Files | Failure:
        if self._device:
            cell = replace(cell, compute=replace(cell.compute, device=self._device))
        try:
            self._process.start()  # Its imports overlap with the server's.
            address = self._server.get_address(cell.compute) if self._server else None
            return self._process.call(report, _run_in_subprocess, cell, checkpoint, address)
        except ProcessDiedError:
            return Failure("its worker process died, perhaps out of memory. Run again to resume it")

    def close(self) -> None:
        self._process.close()
        if self._server:
            self._server.close()


def create_workers(devices: Sequence[str], job_count: int, cell_count: int) -> list[Worker]:
    """Return the workers of a local sweep. Run each from its own thread, and close them all.

    Args:
        devices: The workers are assigned to these in turn.
        job_count: The maximum number of cells that run at once.
        cell_count: The number of cells that are left to run.
    """
    if job_count == 1 or not cell_count:
        return [InProcessWorker()]
    worker_count = min(job_count, cell_count)
    servers = {
        device: TrainingServer()
        for device in devices
        if worker_count > len(devices)
        and Compute(device).get_torch_device().type == "cuda"
        and are_graphs_enabled()
    }
    assigned = (devices[index % len(devices)] for index in range(worker_count))
    return [SubprocessWorker(device, servers.get(device)) for device in assigned]


def _run_in_subprocess(
    cell: Cell, checkpoint: Path, address: ServerAddress | None, report: ProgressCallback
) -> Files | Failure:
    remote_loop.set(functools.partial(train_on_server, address, cell, report) if address else None)
    return call_catching_errors(run_cell, cell, checkpoint, report)
