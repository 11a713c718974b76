import errno
import fcntl
import re
import socket
import threading
import time

import pytest

from adjepa_bench.utils import locks
from adjepa_bench.utils.locks import acquire_lock, try_acquire_lock


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(locks, "SILENT_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)


def disable_flock(monkeypatch, code=errno.ENOSYS):
    def fail(*args):
        raise OSError(code, "flock is not supported")

    monkeypatch.setattr(fcntl, "flock", fail)


@pytest.mark.parametrize("error_code", [None, errno.ENOSYS, errno.ENOLCK])
def test_waiter_is_excluded_and_names_the_resource(error_code, tmp_path, monkeypatch, capsys):
    if error_code:
        disable_flock(monkeypatch, error_code)
    path, events = tmp_path / "cell.lock", []

    def wait():
        with acquire_lock(path, "cell \x1b[31m7"):
            events.append("waiter")

    with acquire_lock(path, "the first holder"):
        assert try_acquire_lock(path) is None
        thread = threading.Thread(target=wait)
        thread.start()
        time.sleep(1)  # longer than the lease, which a live holder renews
        events.append("holder")
    thread.join(10)
    assert events == ["holder", "waiter"]
    expected = f"Waiting for cell \\x1b[31m7: another process holds the lock {path}\n"
    assert capsys.readouterr().err == expected


def test_lock_of_dead_holder_on_another_host_is_recovered_without_flock(tmp_path, monkeypatch):
    disable_flock(monkeypatch)
    path, marker = tmp_path / "cell.lock", tmp_path / "cell.lock.lease"
    with acquire_lock(path, "the cell"):
        text = marker.read_text()
    foreign_text = re.sub(re.escape(socket.gethostname()), "another-host", text)
    assert foreign_text != text
    marker.write_text(foreign_text)
    assert try_acquire_lock(path) is None
    with acquire_lock(path, "the cell"):
        assert marker.read_text() != foreign_text


def test_lock_is_released_after_an_exception(tmp_path):
    with pytest.raises(KeyError), acquire_lock(tmp_path / "a.lock", "a"):
        raise KeyError
    lock = try_acquire_lock(tmp_path / "a.lock")
    assert lock is not None
    lock.release()
