"""A child process that runs functions on request, and exits when its parent does."""

import os
import pickle
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle
from joblib.externals.loky.backend import get_context
from joblib.externals.loky.backend.utils import kill_process_tree

from adjepa_bench.utils.progress import ProgressCallback

_POLL_SECONDS = 0.5
_REPORTS_PER_STAGE = 100


class ProcessDiedError(Exception):
    """The process at the other end of a connection exited before it sent a result."""


class ChildProcess:
    """Runs one call at a time. After it dies, the next call starts another process.

    It is spawned, because a forked child hangs on its parent's GL context.
    """

    def __init__(self, environment: dict[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._process: Any = None
        self._is_closed = False
        self._lock = threading.Lock()

    def start(self) -> None:
        """Start the process, unless it is running. Raise `ProcessDiedError` after `close`."""
        with self._lock:
            if self._is_closed:
                raise ProcessDiedError
            if self._process is not None and self._process.is_alive():
                return
            context = get_context("loky")
            self._connection, child_connection = context.Pipe()
            liveness_reader, self._liveness_writer = context.Pipe(duplex=False)
            with child_connection, liveness_reader:
                arguments = (child_connection, liveness_reader)
                process = context.Process(target=_serve, args=arguments, env=self._environment)
                process.start()
            self._process = process

    def call(self, report: ProgressCallback, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args, report)`, computed in the child.

        Raises:
            ProcessDiedError: The child exited.
        """
        self.start()
        process = self._process
        try:
            return call_remotely(self._connection, report, function, args, process.is_alive)
        except ProcessDiedError:
            self._kill()
            raise

    def close(self) -> None:
        """Kill the process and its descendants."""
        self._is_closed = True
        self._kill()

    def _kill(self) -> None:
        with self._lock:
            if self._process is not None and self._process.is_alive():
                kill_process_tree(self._process)


def call_remotely(
    connection: Any,
    report: ProgressCallback,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    is_alive: Callable[[], bool] = lambda: True,
) -> Any:
    """Send a call to `serve_call`, forward its progress to `report`, and return its result.

    Raises:
        ProcessDiedError: The connection closed, or `is_alive` returned false.
        Exception: Whatever the call raised.
    """
    request = cloudpickle.dumps((function, args))
    with suppress(OSError):  # `_receive` reports a closed connection.
        connection.send_bytes(request)
    while True:
        kind, value = _receive(connection, is_alive)
        if kind == "result":
            return value
        if kind == "error":
            raise value
        report(*value)


def serve_call(connection: Any) -> None:
    """Run one call from `call_remotely`. Raise `EOFError` if the caller closed the connection."""

    def send(kind: str, value: Any) -> None:
        connection.send_bytes(cloudpickle.dumps((kind, value)))

    def report(stage: str, done: int, total: int) -> None:
        if done % max(total // _REPORTS_PER_STAGE, 1) == 0:
            send("progress", (stage, done, total))

    request = connection.recv_bytes()
    try:
        function, args = pickle.loads(request)
        send("result", function(*args, report))
    except Exception as error:
        send("error", error)


def _receive(connection: Any, is_alive: Callable[[], bool]) -> Any:
    try:
        # A process that the peer forked can keep the connection open after the peer has died.
        while not connection.poll(_POLL_SECONDS):
            if not is_alive():
                raise EOFError
        message = connection.recv_bytes()
    except (EOFError, OSError) as error:
        raise ProcessDiedError from error
    return pickle.loads(message)


def _serve(connection: Any, liveness_reader: Any) -> None:
    os.dup2(2, 1)  # A model's output must not end up in the parent's JSON.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its children itself.

    def exit_with_parent() -> None:
        # The pipe closes with the parent. On Windows, getppid() would not change.
        with suppress(EOFError, OSError):
            liveness_reader.recv_bytes()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            serve_call(connection)
