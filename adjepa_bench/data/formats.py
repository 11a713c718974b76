"""Read the episodes of a `.npz` file or a Minari dataset, one at a time and as they were saved.

Nothing here unpickles data or runs code that a dataset names.
"""

import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import gymnasium as gym
import numpy as np
from gymnasium.error import DependencyNotInstalled

from adjepa_bench.errors import UsageError
from adjepa_bench.tasks.episodes import Arrays
from distractor_envs.checks import import_extra

MAX_EPISODE_COUNT = 1_000_000
MAX_ARRAY_BYTES = 100 * 10**9  # uncompressed
MAX_EPISODE_BYTES = 2 * 10**9
MINARI_ABOUT_KEY = "adjepa_bench"
_MAX_ABOUT_BYTES = 2**22
# zipfile raises RuntimeError for an encrypted file, and Minari asserts the types of its metadata.
_READ_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    AssertionError,
    zipfile.BadZipFile,
    zlib.error,
)
_LAYOUT = "observations [episodes, steps + 1, ...] and actions [episodes, steps, ...]"


@dataclass(frozen=True)
class DatasetReader:
    """An open dataset.

    Attributes:
        episodes: Yields each episode's `observations`, `actions` and, if stored, `rewards`.
        about: The description that `export` wrote. Empty for any other dataset.
        action_space: The space that the dataset declares, if its format has one.
    """

    episodes: Iterator[Arrays]
    about: dict[str, Any]
    action_space: Any = None


def get_minari_root() -> Path:
    """Return Minari's root directory. Minari's own `get_dataset_path` would create it."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))


def import_minari() -> Any:
    """Return the `minari` module, or raise `UsageError` if its extra is not installed."""
    try:
        import_extra("h5py", "minari")
        return import_extra("minari", "minari")
    except DependencyNotInstalled as error:
        raise UsageError(str(error)) from error


def resolve_dataset_path(name: str | Path) -> Path:
    """Return the absolute path of a file, a directory or a local Minari dataset's id."""
    for path in (Path(name).expanduser(), get_minari_root() / name):
        if path.exists():
            return path.resolve()
    raise UsageError(f"dataset {name}: no such file, directory or local Minari dataset")


@contextmanager
def open_dataset(path: Path) -> Iterator[DatasetReader]:
    """Open a dataset. A failure inside the block becomes a `UsageError` that names `path`."""
    try:
        with ExitStack() as stack:
            yield _open_minari(path, stack) if path.is_dir() else _open_npz(path, stack)
    except UsageError as error:
        raise UsageError(f"dataset {path}: {error}") from error
    except _READ_ERRORS as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"dataset {path} cannot be read: {cause}") from error


def _check_limit(description: str, value: int, limit: int) -> None:
    if value > limit:
        raise UsageError(f"{description} is {value:,}, which exceeds the limit of {limit:,}")


class _StoredArray:
    """An array of a `.npz` file, whose header is checked before any of its data is read."""

    def __init__(self, name: str, file: IO[bytes]):
        self._name, self._file = name, file
        npy = np.lib.format
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(file)
        self.byte_count = math.prod(self.shape) * self.dtype.itemsize
        if self.dtype.hasobject:
            raise UsageError(
                f"{name} is an array of pickled objects, which is never loaded. Pad the episodes "
                "to one length, and save the number of steps of each as lengths"
            )
        _check_limit(f"the size in bytes of {name}", self.byte_count, MAX_ARRAY_BYTES)

    def read_all(self) -> np.ndarray:
        return self._read(self.shape, self._name)

    def iter_rows(self) -> Iterator[np.ndarray]:
        if self._is_fortran:  # Its rows are interleaved in the file.
            yield from self._read(self.shape, f"{self._name}, which is in Fortran order,")
        else:
            for index in range(self.shape[0]):
                yield self._read(self.shape[1:], f"{self._name} of episode {index}")

    def _read(self, shape: tuple[int, ...], description: str) -> np.ndarray:
        byte_count = math.prod(shape) * self.dtype.itemsize
        _check_limit(f"the size in bytes of {description}", byte_count, MAX_EPISODE_BYTES)
        if len(content := self._file.read(byte_count)) < byte_count:
            raise UsageError(f"the file is truncated in {description}")
        values = np.frombuffer(content, self.dtype)
        return values.reshape(shape, order="F" if self._is_fortran else "C")


def _open_npz(path: Path, stack: ExitStack) -> DatasetReader:
    if not zipfile.is_zipfile(path):
        raise UsageError("expected a complete .npz file, or a Minari dataset's directory")
    archive = stack.enter_context(zipfile.ZipFile(path))
    names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

    def open_array(name: str) -> _StoredArray:
        return _StoredArray(name, stack.enter_context(archive.open(f"{name}.npy")))

    for name in ("observations", "actions"):
        if name not in names:
            raise UsageError(f"it has no array {name!r}, only {names[:20]}. Expected {_LAYOUT}")
    optional_names = ("rewards", "lengths" if "lengths" in names else "terminated")
    arrays = {n: open_array(n) for n in ("observations", "actions", *optional_names) if n in names}
    for name, array in arrays.items():
        if len(array.shape) < (1 if name == "lengths" else 2):
            raise UsageError(f"{name} has shape {array.shape}. Expected {_LAYOUT}")
        if array.shape[0] != (episode_count := arrays["observations"].shape[0]):
            raise UsageError(
                f"{name} has {array.shape[0]} episodes, but observations has {episode_count}"
            )
        if array.dtype.kind not in "biuf":
            raise UsageError(f"{name} has dtype {array.dtype}; expected numbers")
    _check_limit("the number of episodes", episode_count, MAX_EPISODE_COUNT)

    about: Any = {}
    if "about" in names:
        with suppress(ValueError):  # A user's own array of that name is ignored.
            if (array := open_array("about")).byte_count <= _MAX_ABOUT_BYTES:
                about = json.loads(str(array.read_all()))
    return DatasetReader(_iter_npz_episodes(arrays), about if isinstance(about, dict) else {})


def _iter_npz_episodes(arrays: dict[str, _StoredArray]) -> Iterator[Arrays]:
    step_count = arrays["actions"].shape[1]
    all_rows = zip(*(array.iter_rows() for array in arrays.values()), strict=True)
    for index, rows in enumerate(all_rows):
        episode = dict(zip(arrays, rows, strict=True))
        length: Any = step_count
        if "lengths" in episode:
            length = episode.pop("lengths")
            if length.size != 1 or length.item() not in range(1, step_count + 1):
                raise UsageError(
                    f"episode {index}: lengths is {length}; expected an integer from 1 to "
                    f"{step_count}, the number of stored actions"
                )
            length = int(length.item())
        elif "terminated" in episode and (terminated := episode.pop("terminated")).any():
            length = int(np.flatnonzero(terminated)[0]) + 1
        # Every array loses the same number of padding rows, so that a missing row stays missing.
        padding_count = step_count - length
        yield {name: v[: max(len(v) - padding_count, 0)] for name, v in episode.items()}


def _open_minari(path: Path, stack: ExitStack) -> DatasetReader:
    data_directory = path / "data" if (path / "data").is_dir() else path
    if not (data_directory / "metadata.json").is_file():
        raise UsageError("the directory is not a Minari dataset: it has no data/metadata.json")
    import_minari()
    from minari.dataset.minari_storage import MinariStorage

    metadata = MinariStorage.read_raw_metadata(data_directory)
    for name in ("observation_space", "action_space"):
        if name not in metadata:  # Minari would import and run the environment that it names.
            raise UsageError(f"its metadata.json has no {name}")
    try:
        storage = MinariStorage.read(data_directory)
    except ImportError as error:  # The arrow and parquet formats need pyarrow.
        raise UsageError(str(error)) from error
    space = storage.observation_space
    if not isinstance(space, gym.spaces.Box):
        raise UsageError(f"observations must be a Box, not {space}")
    _check_limit("the number of episodes", storage.total_episodes, MAX_EPISODE_COUNT)
    byte_count = int(storage.total_steps) * space.low.nbytes
    _check_limit("the size in bytes of observations", byte_count, MAX_ARRAY_BYTES)

    def iter_episodes() -> Any:
        for episode in storage.get_episodes(range(storage.total_episodes)):
            yield {n: np.asarray(episode[n]) for n in ("observations", "actions", "rewards")}

    episodes = iter_episodes()
    stack.callback(episodes.close)
    return DatasetReader(episodes, metadata.get(MINARI_ABOUT_KEY, {}), storage.action_space)
