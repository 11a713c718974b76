"""Atomic writes, and checks on the paths that users give for output."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs

from adjepa_bench.errors import UsageError


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success, so a crash leaves no partial file.

    Raises:
        OSError: The write fails. Its `filename` is `path`.
    """
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial_path.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes | str) -> None:
    """Replace the file at `path` with `content` atomically. Text is encoded as UTF-8."""
    with open_atomic(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def require_new_path(path: str | Path) -> Path:
    """Return `path` with `~` expanded, after creating its directory.

    Raises:
        UsageError: `path` exists, or its directory is not writable.
    """
    path = Path(path).expanduser()
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists. Remove it, or choose another name")
    return ensure_writable_directory(path.parent) / path.name


def ensure_writable_directory(directory: str | Path) -> Path:
    """Create `directory` if it is missing, and return it with `~` expanded.

    Raises:
        UsageError: It is not writable.
    """
    directory = Path(directory).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UsageError(f"cannot write to the directory {directory}: {error.strerror}") from error
    return directory


def get_cache_directory() -> Path:
    """Return the directory in `ADJEPA_BENCH_CACHE`, or else the user's cache directory."""
    configured = os.environ.get("ADJEPA_BENCH_CACHE")
    return ensure_writable_directory(configured or platformdirs.user_cache_path("adjepa-bench"))
