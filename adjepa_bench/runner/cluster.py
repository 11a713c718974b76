"""Run cells on a Dask cluster. Each cell carries the users' code, and returns its files."""

import concurrent.futures
import logging
import pickle
import queue
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from gymnasium.error import DependencyNotInstalled

from adjepa_bench.errors import UsageError
from adjepa_bench.results.store import remove_checkpoint
from adjepa_bench.runner.cell import Cell, run_cell
from adjepa_bench.runner.curves import POINT_STAGE_PREFIX
from adjepa_bench.runner.scoring import Files
from adjepa_bench.runner.workers import Failure, call_catching_errors
from adjepa_bench.utils.files import get_cache_directory
from adjepa_bench.utils.locks import acquire_lock
from adjepa_bench.utils.progress import ProgressCallback
from distractor_envs.checks import import_extra

_CONNECT_TIMEOUT_SECONDS = 8
_STATUS_TIMEOUT_SECONDS = 4
_POLL_INTERVAL_SECONDS = 2
STALL_TIMEOUT_SECONDS = 600  # long enough for a batch system to start the workers
_MAX_ATTEMPTS = 2  # Dask's default of 4 lets one cell kill four workers.
_WORKERS_DIED = Failure(
    f"its worker died {_MAX_ATTEMPTS} times, perhaps out of memory. Run again to retry it"
)


class Cluster:
    """A `Worker` that several threads may use concurrently.

    Args:
        address: The scheduler's address.
        forwards_points: Whether a cell's curve is sent to its `report` during training.

    Raises:
        UsageError: Dask is not installed, or the scheduler does not respond.
    """

    def __init__(self, address: str, forwards_points: bool = False):
        try:
            self._distributed = import_extra("distributed", "cluster")
            self._client = self._distributed.Client(
                address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        except DependencyNotInstalled as error:
            raise UsageError(str(error)) from error
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot reach a Dask scheduler at {address}: {error}") from error
        self._address = address
        self._failure: Failure | None = None  # once set, of every remaining cell
        self._is_closed = threading.Event()
        self._point_queues: dict[str, queue.SimpleQueue[str]] = {}  # by the id of a running cell
        self._topic = f"adjepa-bench-{uuid.uuid4().hex}" if forwards_points else None
        if self._topic:
            self._client.subscribe_topic(self._topic, self._queue_point)
        # Dask logs a traceback for each lost connection. `run` reports the cause instead.
        self._logger = logging.getLogger("distributed")
        self._previous_log_level = self._logger.level
        self._logger.setLevel(logging.CRITICAL + 1)
        threading.Thread(target=self._monitor_workers, daemon=True).start()

    def run(self, cell: Cell, checkpoint: Path, report: ProgressCallback) -> Files | Failure:
        """Run `cell` on any worker. That worker keeps the checkpoint in its own cache."""
        if self._failure:
            return self._failure
        cell_id = uuid.uuid4().hex
        # Bytes, so that the scheduler does not unpickle the cell and import the user's code.
        arguments = pickle.dumps(cell), checkpoint.name, cell_id, self._topic
        points = self._point_queues[cell_id] = queue.SimpleQueue()
        try:
            future = self._client.submit(_run_remote_cell, *arguments, pure=False)
            while not self._failure:
                while not points.empty():
                    report(points.get(), 0, 1)
                with suppress(TimeoutError):
                    return future.result(timeout=_POLL_INTERVAL_SECONDS)
        except self._distributed.KilledWorker:
            return _WORKERS_DIED
        except Exception as error:
            is_cancelled = isinstance(error, concurrent.futures.CancelledError)
            if self._client.status == "running" and not is_cancelled:
                raise
            self._failure = Failure(
                f"lost the connection to the Dask scheduler at {self._address}. Restart it, and "
                "run again to resume"
            )
        finally:
            del self._point_queues[cell_id]
        return self._failure

    def _queue_point(self, event: tuple[float, Any]) -> None:
        """This runs in the client's event loop, which writing a log would block."""
        cell_id, stage = event[1]
        if points := self._point_queues.get(cell_id):
            points.put(stage)

    def close(self) -> None:
        """Disconnect, which cancels the cells that have not finished."""
        self._is_closed.set()
        with suppress(OSError):
            self._client.close(timeout=_STATUS_TIMEOUT_SECONDS)
        self._logger.setLevel(self._previous_log_level)

    def _monitor_workers(self) -> None:
        """Report each reason for a stall once, and fail the sweep at `STALL_TIMEOUT_SECONDS`."""
        reported, last_active_time = None, time.monotonic()
        while not self._is_closed.wait(_POLL_INTERVAL_SECONDS) and not self._failure:
            reason = self._get_stall_reason()
            if reason is None:
                last_active_time = time.monotonic()
            elif time.monotonic() - last_active_time > STALL_TIMEOUT_SECONDS:
                self._failure = Failure(f"no progress for {STALL_TIMEOUT_SECONDS} s: {reason}")
            elif reason != reported and not self._is_closed.is_set():
                print(f"Waiting up to {STALL_TIMEOUT_SECONDS} s: {reason}", file=sys.stderr)
            reported = reason

    def _get_stall_reason(self) -> str | None:
        scheduler = f"the Dask scheduler at {self._address}"
        try:
            status: dict[str, Any] = self._client.sync(
                self._client.scheduler.identity,
                n_workers=-1,
                callback_timeout=_STATUS_TIMEOUT_SECONDS,
            )
        except Exception:
            return f"{scheduler} does not respond"
        workers = status["workers"].values()
        if not workers:
            return f"{scheduler} has no worker. Start one with `dask worker`"
        for worker in workers:  # A paused worker still finishes the cell that it has started.
            if worker["status"] == "running" or worker["metrics"]["task_counts"].get("executing"):
                return None
        return (
            f"every worker of {scheduler} is paused at its memory limit. Start the workers with "
            "--memory-limit 0"
        )


def _run_remote_cell(
    pickled_cell: bytes, checkpoint_name: str, cell_id: str, topic: str | None
) -> Files | Failure:
    # The count is kept on the scheduler, where it outlives a worker that the cell kills.
    distributed = import_extra("distributed", "cluster")
    client, key = distributed.get_client(), ["adjepa-bench", cell_id]
    attempt_count = client.get_metadata(key, 0)
    if attempt_count >= _MAX_ATTEMPTS:
        return _WORKERS_DIED
    client.set_metadata(key, attempt_count + 1)
    worker = distributed.get_worker()

    def report(stage: str, done: int, total: int) -> None:
        if topic and stage.startswith(POINT_STAGE_PREFIX):
            worker.log_event(topic, (cell_id, stage))

    return call_catching_errors(_run_with_local_checkpoint, pickled_cell, checkpoint_name, report)


def _run_with_local_checkpoint(
    pickled_cell: bytes, checkpoint_name: str, report: ProgressCallback
) -> Files:
    cell = pickle.loads(pickled_cell)
    checkpoint = get_cache_directory() / "checkpoints" / checkpoint_name
    checkpoint.parent.mkdir(exist_ok=True)
    with acquire_lock(checkpoint.with_suffix(".lock"), f"the checkpoint of {cell}"):
        files = run_cell(cell, checkpoint, report)
        remove_checkpoint(checkpoint)
    return files
