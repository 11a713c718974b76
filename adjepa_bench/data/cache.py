"""A size-limited cache of memory-mapped arrays that processes share.

An entry is a directory of `.npy` files and a manifest. A damaged entry is rebuilt. When a new entry
needs space, the least recently used entries that no process has open are evicted.
"""

import itertools
import json
import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from adjepa_bench.errors import UsageError
from adjepa_bench.tasks.episodes import Arrays
from adjepa_bench.utils.files import get_cache_directory, write_atomic
from adjepa_bench.utils.hashing import hash_json
from adjepa_bench.utils.locks import acquire_lock, is_in_use, mark_in_use, try_acquire_lock

LIMIT_VARIABLE = "ADJEPA_BENCH_CACHE_GB"
DEFAULT_LIMIT_GB = 50
_MANIFEST_NAME = "manifest.json"
_BLOCK_BYTES = 2**20
_SCAN_INTERVAL = 1e-3  # the fraction of the limit that is written between two scans, on average


def get_cached_arrays(
    key: dict[str, Any], row_count: int, produce: Callable[[], Iterable[Arrays]]
) -> Arrays:
    """Return the read-only arrays stored under `key`, producing them first if necessary.

    Args:
        key: JSON data that determines the arrays. `name` and `task` describe them in messages.
        row_count: The length of every array.
        produce: Yields the arrays in consecutive pieces along their first axis.

    Returns:
        Memory maps, which protect the entry from eviction for as long as they are referenced.

    Raises:
        UsageError: The entry does not fit in the size limit or on the disk.
    """
    limit_bytes = _get_limit_bytes()
    entry = get_cache_directory() / "arrays" / hash_json(key)
    entry.parent.mkdir(exist_ok=True)
    description = f"the cached {key['name']} data of {key['task']}"
    with acquire_lock(entry.with_suffix(".lock"), description):
        if not _is_intact(entry):
            shutil.rmtree(entry, ignore_errors=True)
            try:
                pieces = iter(produce())
                first = next(pieces)
                size = sum(values.nbytes // len(values) for values in first.values()) * row_count
                _reserve_space(entry, size, limit_bytes, description)
                _write_entry(entry, key, row_count, itertools.chain([first], pieces))
            except BaseException:
                shutil.rmtree(entry, ignore_errors=True)
                raise
        with suppress(PermissionError):  # The entry may belong to another user.
            os.utime(entry)  # Its modification time is the time of its last use.
        return {path.stem: _map_array(path) for path in entry.glob("*.npy")}


def _get_limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(text) > 0:
            return float(text) * 1e9
    raise UsageError(f"{LIMIT_VARIABLE} must be a positive number of gigabytes, not {text!r}")


def _map_array(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        mark_in_use(
            file
        )  # The map duplicates the descriptor, so the mark lasts as long as it does.
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        return np.memmap(file, dtype, "r", file.tell(), shape)


def _compute_checksums(entry: Path) -> dict[str, int]:
    checksums = {}
    for path in entry.glob("*.npy"):
        with path.open("rb") as file:
            checksum = 0
            while block := file.read(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
        checksums[path.stem] = checksum
    return checksums


def _get_file_stats(entry: Path) -> dict[str, list[int]]:
    stats = {path.stem: path.stat() for path in entry.glob("*.npy")}
    return {name: [s.st_size, s.st_mtime_ns, s.st_ctime_ns] for name, s in stats.items()}


def _write_manifest(entry: Path, key: dict[str, Any], checksums: dict[str, int]) -> None:
    manifest = {"key": key, "crc32": checksums, "stats": _get_file_stats(entry)}
    write_atomic(entry / _MANIFEST_NAME, json.dumps(manifest, indent=1))


def _is_intact(entry: Path) -> bool:
    """Return whether the entry is complete. It is read only if a file's size or times changed."""
    try:
        manifest = json.loads((entry / _MANIFEST_NAME).read_bytes())
        if manifest["stats"] == _get_file_stats(entry):
            return True
        if manifest["crc32"] != _compute_checksums(entry):
            return False
        with suppress(PermissionError):
            _write_manifest(entry, manifest["key"], manifest["crc32"])
    except OSError, ValueError, KeyError, TypeError:
        return False
    return True


def _write_entry(
    entry: Path, key: dict[str, Any], row_count: int, pieces: Iterable[Arrays]
) -> None:
    """Use plain writes, because a full disk kills a process that writes through a memory map."""
    entry.mkdir()
    with ExitStack() as stack:
        files: dict[str, BinaryIO] = {}
        layouts: dict[str, Any] = {}
        written_count = 0
        for piece in pieces:
            piece_layouts = {name: (v.dtype.str, v.shape[1:]) for name, v in piece.items()}
            if piece_layouts != (layouts := layouts or piece_layouts):
                raise UsageError(f"{key['task']}: arrays changed from {layouts} to {piece_layouts}")
            for name, values in piece.items():
                if name not in files:
                    files[name] = stack.enter_context((entry / f"{name}.npy").open("wb"))
                    _write_header(files[name], values.dtype, (row_count, *values.shape[1:]))
                files[name].write(np.ascontiguousarray(values).data)
            written_count += len(values)
        if written_count != row_count:
            raise ValueError(f"produce yielded {written_count} rows; row_count is {row_count}")
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())  # A cache hit trusts the contents without reading them.
    _write_manifest(entry, key, _compute_checksums(entry))  # An entry without it is incomplete.


def _write_header(file: BinaryIO, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    # Set the final size now, so that other processes count it against the limit.
    file.truncate(file.tell() + math.prod(shape) * dtype.itemsize)


def _reserve_space(new_entry: Path, size: int, limit_bytes: float, description: str) -> None:
    """Evict unused entries until `size` more bytes fit in the limit and on the disk."""
    directory = new_entry.parent
    if size > limit_bytes:
        raise UsageError(
            f"{description} needs {size / 1e9:.3g} GB, but the cache is limited to "
            f"{limit_bytes / 1e9:g} GB. Set {LIMIT_VARIABLE} higher"
        )
    free = shutil.disk_usage(directory).free
    # A scan for every small entry would take quadratic time. The name is a uniform hash.
    quantile = int(new_entry.name, 16) / 16 ** len(new_entry.name)
    if size <= min(free, quantile * _SCAN_INTERVAL * limit_bytes):
        return
    entries = _list_entries(directory)
    total = sum(entry_size for _, entry_size, _ in entries)
    if size > free + total:
        entries = []  # No eviction could make enough space.
    excess = max(total + size - limit_bytes, size - free)
    for _, entry_size, entry in sorted(entries):
        if excess > 0 and _try_evict(entry):
            excess, free = excess - entry_size, free + entry_size
    if size > free:
        raise UsageError(
            f"{description} needs {size / 1e9:.3g} GB, but {directory} has {free / 1e9:.3g} GB "
            "free. Set ADJEPA_BENCH_CACHE to a directory on a larger disk"
        )


def _list_entries(directory: Path) -> list[tuple[float, int, Path]]:
    """Return the time of last use, the size in bytes and the path of each entry."""
    entries = []
    for entry in directory.glob("[0-9a-f]" * 16):
        with suppress(OSError):  # Another process may be evicting it.
            size = sum(path.stat().st_size for path in entry.iterdir())
            entries.append((entry.stat().st_mtime, size, entry))
    return entries


def _try_evict(entry: Path) -> bool:
    with suppress(OSError), ExitStack() as stack:
        if lock := try_acquire_lock(entry.with_suffix(".lock")):
            stack.callback(lock.release)
            if not any(map(is_in_use, entry.glob("*.npy"))):
                shutil.rmtree(entry)
                return True
    return False
