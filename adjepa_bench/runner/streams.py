"""One process for each GPU, which trains the captured cells of a sweep on separate streams.

Kernels of different processes take turns on a GPU, but those of one process's streams overlap.
Collection, checks and scoring hold the GIL, so they stay in the workers. A worker sends its model
here, and then resumes from the checkpoint that the training left. If anything fails here, that
checkpoint is unfinished or absent, and the worker trains the rest itself, with the same result.
"""

import functools
import io
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from typing import Any

import cloudpickle
import torch

from adjepa_bench.data.sampler import TrainingData
from adjepa_bench.errors import ModelError
from adjepa_bench.models.rng import RandomState, get_random_state, set_random_state
from adjepa_bench.models.run import Run
from adjepa_bench.models.step import TrainableModel
from adjepa_bench.models.training import run_loop
from adjepa_bench.runner.cell import Cell
from adjepa_bench.runner.compute import Compute
from adjepa_bench.runner.curves import report_point
from adjepa_bench.runner.processes import ChildProcess, call_remotely, serve_call
from adjepa_bench.utils.pinning import pin_sources
from adjepa_bench.utils.progress import ProgressCallback, ignore_progress

_STREAM_COUNT = 16  # torch's pool has 32 streams, and two cells must never share one
_GLOBAL_STATE_LOCK = threading.Lock()  # held by the thread that is running a model's Python code
_settings = ExitStack()  # in force until the server process exits


@dataclass(frozen=True)
class ServerAddress:
    """A local socket or named pipe, and the key that a client must prove."""

    path: str
    authkey: bytes


class TrainingServer:
    """The sweep's handle on the process of one GPU. Many threads may use it."""

    def __init__(self) -> None:
        # By default, CUDA multiplexes all streams onto 8 hardware queues.
        self._process = ChildProcess({"CUDA_DEVICE_MAX_CONNECTIONS": "32"})
        self._lock = threading.Lock()

    def get_address(self, compute: Compute) -> ServerAddress:
        """Return the server's address, after starting it if it is not running."""
        with self._lock:
            return self._process.call(ignore_progress, _get_address, compute.device)

    def close(self) -> None:
        """Kill the process."""
        self._process.close()


def train_on_server(
    address: ServerAddress,
    cell: Cell,
    report: ProgressCallback,
    model: TrainableModel,
    data: TrainingData,
    run: Run,
) -> None:
    """Run the captured loop on the server, which writes `run.checkpoint`. No argument changes."""
    try:
        job = io.BytesIO()
        settings = Run(run.seed, run.device, run.precision, run.checkpoint)
        contents = (model, data.copy_with_report(ignore_progress), settings)
        # Unlike pickle, torch.save keeps shared storages shared.
        torch.save((*contents, get_random_state(run.device)), job, pickle_module=cloudpickle)
        with Client(address.path, authkey=address.authkey) as connection:
            call_remotely(connection, report, _train, (cell, job.getvalue()))
    except ModelError:
        raise
    except Exception as error:
        warnings.warn(f"training in the worker, not on a shared stream: {error!r}", stacklevel=1)


def _get_address(device_name: str, report: ProgressCallback) -> ServerAddress:
    return _start_server(device_name)


@functools.cache
def _start_server(device_name: str) -> ServerAddress:
    compute, authkey = Compute(device_name), os.urandom(32)
    _settings.enter_context(compute.apply_settings())
    sys.setswitchinterval(2e-4)  # A thread needs the GIL for a moment between two replays.
    listener = Listener(backlog=128, authkey=authkey)
    pool = ThreadPoolExecutor(
        _STREAM_COUNT, initializer=_select_stream, initargs=(compute.get_torch_device(),)
    )

    def serve_client(connection: Any) -> None:
        with connection:
            serve_call(connection)

    def accept_clients() -> None:
        while True:
            with suppress(AuthenticationError, EOFError, OSError):
                pool.submit(serve_client, listener.accept())

    threading.Thread(target=accept_clients, daemon=True).start()
    return ServerAddress(str(listener.address), authkey)


def _select_stream(device: torch.device) -> None:
    torch.set_num_threads(1)
    if device.type == "cuda":
        with _GLOBAL_STATE_LOCK:
            torch.cuda.set_stream(torch.cuda.Stream(device))


def _train(cell: Cell, job: bytes, report: ProgressCallback) -> None:
    with pin_sources(cell.sources):
        with _GLOBAL_STATE_LOCK:
            cell.model.load()  # This imports the module that the pickle refers to.
            model, data, run, random_state = torch.load(io.BytesIO(job), weights_only=False)
        data = data.copy_with_report(report)
        run.on_point = functools.partial(report_point, report)
        data.open_splits()  # This reads files, so it does not need the lock.
        try:
            with _GLOBAL_STATE_LOCK:
                run.release_lock = _CellGenerators(random_state, run.device).release_lock
                run_loop(model, data, run, capture=True)
        except torch.AcceleratorError:
            os._exit(1)  # The CUDA context may be unusable. Each worker continues its own cell.


class _CellGenerators:
    """Makes the global generators one cell's, whenever its thread holds the lock."""

    def __init__(self, state: RandomState, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            # A graph keeps advancing the state object that was current when it was captured.
            self._default = torch.cuda.default_generators[torch.cuda.current_device()]
            self._generator = self._default.clone_state()
        self._activate()
        set_random_state(state, device)

    @contextmanager
    def release_lock(self) -> Iterator[None]:
        host = torch.device("cpu")
        host_state = get_random_state(host)
        _GLOBAL_STATE_LOCK.release()
        try:
            yield
        finally:
            _GLOBAL_STATE_LOCK.acquire()
            self._activate()
            set_random_state(host_state, host)

    def _activate(self) -> None:
        if self._device.type == "cuda":
            self._default.graphsafe_set_state(self._generator)
