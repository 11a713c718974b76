import errno
import fcntl
import os
import shutil
import subprocess
import sys
import zlib
from unittest import mock

import numpy as np
import pytest

from adjepa_bench import UsageError
from adjepa_bench.data import cache
from adjepa_bench.data.cache import get_cached_arrays

ROW_COUNT = 100_000  # of one byte each; the limit holds three such entries


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ADJEPA_BENCH_CACHE", str(tmp_path))
    monkeypatch.setenv("ADJEPA_BENCH_CACHE_GB", "0.00035")
    return tmp_path / "arrays"


@pytest.fixture
def misses():
    return []


@pytest.fixture
def open_entry(misses, cache_directory):
    def open_entry(value, row_count=ROW_COUNT):
        def produce():
            misses.append(value)
            for size in (row_count - 7, 7):
                yield {"values": np.full(size, value, np.uint8)}

        for entry in cache_directory.glob("*/"):  # File times are too coarse to order fast calls.
            os.utime(entry, (entry.stat().st_mtime - 1,) * 2)
        key = {"name": "test", "task": "Task-v0", "value": value}
        values = np.asarray(get_cached_arrays(key, row_count, produce)["values"])
        assert values.shape == (row_count,) and (values == value).all()
        return values

    return open_entry


def test_least_recently_used_entry_is_evicted(open_entry, misses, cache_directory):
    for value in (1, 2, 3, 1, 4, 1, 3, 2):
        open_entry(value)
        assert sum(path.stat().st_size for path in cache_directory.rglob("*.*")) <= 350_000
    assert misses == [1, 2, 3, 4, 2]


def test_entry_is_kept_while_a_view_of_it_is_referenced(open_entry, misses):
    view = open_entry(1)[10:]
    for value in (2, 3, 4, 5, 1):
        open_entry(value)
    assert misses == [1, 2, 3, 4, 5]
    del view
    for value in (6, 7, 8, 1):
        open_entry(value)
    assert misses[5:] == [6, 7, 8, 1]


def test_entry_is_kept_until_the_process_that_uses_it_dies(open_entry, misses, cache_directory):
    open_entry(1)
    (path,) = cache_directory.glob("*/values.npy")
    code = f"""
from adjepa_bench.utils.locks import mark_in_use
mark_in_use(file := open({str(path)!r}, "rb"))
print(flush=True)
input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        assert process.stdout.readline()
        for value in (2, 3, 4):
            open_entry(value)
        assert path.exists()
        process.kill()
    open_entry(5)
    assert not path.exists()


def test_without_flock_only_entries_unused_for_a_day_are_evicted(
    open_entry, cache_directory, monkeypatch
):
    def fail(*args):
        raise OSError(errno.ENOSYS, "flock is not supported")

    monkeypatch.setattr(fcntl, "flock", fail)
    for value in range(4):
        open_entry(value)
    entries = list(cache_directory.glob("*/"))
    assert len(entries) == 4
    os.utime(entries[0], (1000, 1000))
    open_entry(4)
    assert [entry.exists() for entry in entries] == [False, True, True, True]


def test_hit_reads_the_data_only_after_a_file_has_changed(
    open_entry, misses, cache_directory, monkeypatch
):
    open_entry(1)
    (path,) = cache_directory.glob("*/values.npy")
    os.utime(path, (1000, 1000))  # as copying the cache would
    open_entry(1)
    with monkeypatch.context() as patch:
        patch.setattr(zlib, "crc32", lambda *args: pytest.fail("the hit computed a checksum"))
        open_entry(1)
    assert misses == [1]
    path.write_bytes(path.read_bytes()[:-1] + b"\x09")
    open_entry(1)
    assert misses == [1, 1]


def test_entry_larger_than_the_limit_is_refused_and_evicts_nothing(open_entry, misses):
    open_entry(1)
    with pytest.raises(UsageError, match=r"needs 0\.0004 GB.*ADJEPA_BENCH_CACHE_GB"):
        open_entry(2, row_count=400_000)
    open_entry(1)
    assert misses == [1, 2]


def test_small_entries_seldom_scan_the_cache_and_stay_near_its_limit(
    open_entry, cache_directory, monkeypatch
):
    monkeypatch.setattr(cache, "_SCAN_INTERVAL", 0.1)  # 7 entries, of the 65 that fit
    with mock.patch.object(cache, "_list_entries", wraps=cache._list_entries) as scan:
        for value in range(120):
            open_entry(value, row_count=5000)
    assert 8 <= scan.call_count <= 30
    assert 50 <= len(list(cache_directory.glob("*/"))) <= 90


def test_full_disk_evicts_entries_or_names_the_setting(open_entry, misses, monkeypatch):
    open_entry(1)
    usage = shutil.disk_usage(".")._replace(free=50_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    open_entry(2)
    with pytest.raises(UsageError, match="Set ADJEPA_BENCH_CACHE to"):
        open_entry(3, row_count=200_000)
    open_entry(2)
    open_entry(1)
    assert misses == [1, 2, 3, 1]


@pytest.mark.parametrize("limit", ["0", "-1", "nan", "50GB"])
def test_invalid_limit_is_refused(open_entry, monkeypatch, limit):
    monkeypatch.setenv("ADJEPA_BENCH_CACHE_GB", limit)
    with pytest.raises(UsageError, match="positive number of gigabytes"):
        open_entry(1)
