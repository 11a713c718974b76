"""File locks that exclude other processes and threads, and that report long waits."""

import errno
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

if sys.platform != "win32":
    import fcntl

SILENT_WAIT_SECONDS = 5.0
LEASE_SECONDS = 60.0
_ASSUMED_USE_SECONDS = 24 * 3600
_FLOCK_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}


@contextmanager
def acquire_lock(path: str | Path, description: str) -> Iterator[None]:
    """Hold an exclusive lock, waiting while another live process or thread holds it.

    The lock of a dead holder is always recovered: at once where the file system supports `flock`,
    and otherwise after `LEASE_SECONDS`. The lock is not reentrant.

    Args:
        path: The lock file. Its directory must exist.
        description: What the lock protects, as a noun phrase. A wait longer than
            `SILENT_WAIT_SECONDS` prints "Waiting for DESCRIPTION ..." to standard error.

    Raises:
        OSError: The lock file cannot be created.
    """
    lock = try_acquire_lock(path, timeout=SILENT_WAIT_SECONDS)
    if lock is None:
        message = f"Waiting for {description}: another process holds the lock {path}"
        printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)
        print(printable, file=sys.stderr, flush=True)
        lock = _acquire(path, timeout=-1)
    try:
        yield
    finally:
        lock.release()


def try_acquire_lock(path: str | Path, timeout: float = 0) -> BaseFileLock | None:
    """Return the lock, which the caller must `release`, or None after `timeout` seconds."""
    try:
        return _acquire(path, timeout)
    except Timeout:
        return None


def mark_in_use(file: BinaryIO) -> None:
    """Take a shared lock that lasts until `file` and every memory map of it are closed."""
    if sys.platform != "win32":  # Windows itself refuses to delete a mapped file.
        _try_flock(file, fcntl.LOCK_SH)


def is_in_use(path: Path) -> bool:
    """Return whether any process holds `mark_in_use` on the file at `path`.

    Without `flock`, a file counts as in use for a day after its directory was last modified.
    """
    if sys.platform == "win32":
        return False
    try:
        with path.open("r+b") as file:  # NFS needs write access for an exclusive lock.
            if _try_flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
                return False
    except BlockingIOError:
        return True
    return time.time() - path.parent.stat().st_mtime < _ASSUMED_USE_SECONDS


def _try_flock(file: BinaryIO, operation: int) -> bool:
    """Call `flock`. Return False if the file system does not support it."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        return False
    return True


def _acquire(path: str | Path, timeout: float) -> BaseFileLock:
    # filelock's own fallback is a marker file that never expires if its holder dies on another
    # host. A lease is renewed by its holder, so it expires with the holder.
    lock: BaseFileLock = FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        lock = SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, thread_local=False)
        lock.acquire(timeout)
    return lock
