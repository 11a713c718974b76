"""The output directory. A cell's files are committed atomically and are never overwritten."""

import glob
import re
import shutil
import unicodedata
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from adjepa_bench.errors import UsageError
from adjepa_bench.results.schema import RESULT_FILE, WEIGHTS_FILE, Result, read_record
from adjepa_bench.results.versions import matches_identity
from adjepa_bench.utils.files import write_atomic
from adjepa_bench.utils.hashing import hash_file, hash_json
from adjepa_bench.utils.locks import acquire_lock

TRAINED_SUFFIX = ".trained"  # of the file beside a checkpoint that holds the finished training


def slugify(name: str, *details: Any) -> str:
    """Return a safe file name for `name`, with a hash of `details` and of removed characters."""
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    slug = "-".join(re.findall(r"[A-Za-z0-9_]+", ascii_name))[:60]
    is_lossless = slug == name and not any(details)
    return slug if is_lossless else f"{slug or 'x'}-{hash_json([name, *details])[:6]}"


class ResultDirectory:
    """The directory of one cell.

    Args:
        out: The output directory.
        identity: The cell's `Result` fields, from `plan_cells`.
        frozen_weights: The SHA-256 of weights that were trained outside the harness.
    """

    def __init__(self, out: Path, identity: dict[str, Any], frozen_weights: str | None = None):
        self._identity = identity
        task, options = identity["task"], [identity["task_options"]]
        if eval_task := identity.get("eval_task"):
            task, options = f"{task}-to-{eval_task}", [*options, identity["eval_task_options"]]
        parts = (
            slugify(identity["model"], identity["config_changes"], "frozen" * bool(frozen_weights)),
            slugify(task, *options),
            slugify(f"{identity['budget']}-seed{identity['seed']}", frozen_weights),
        )
        self.path = out.joinpath(*parts)
        self._name = "--".join(parts)
        self._work_directory, self._superseded_directory = out / ".work", out / ".superseded"
        self.checkpoint_path = self._work_directory / f"{self._name}.checkpoint"
        self.traceback_path = self._work_directory / f"{self._name}.error.txt"

    def read_result(self) -> Result | None:
        """Return the stored result of any identity, or None if it or its weights are corrupt."""
        try:
            result = read_record(Result, self.path / RESULT_FILE)
            return result if hash_file(self.path / WEIGHTS_FILE) == result.weights_sha256 else None
        except UsageError, OSError:
            return None

    def read_finished_result(self, precision: str = "auto") -> Result | None:
        """Return the stored result if it has this cell's identity and `precision`."""
        result = self.read_result()
        return result if result and matches_identity(result, self._identity, precision) else None

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Wait for any other process that runs this cell, and remove a killed one's leftovers."""
        self._work_directory.mkdir(exist_ok=True)
        with acquire_lock(self._work_directory / f"{self._name}.lock", f"the cell {self.path}"):
            shutil.rmtree(self._work_directory / self._name, ignore_errors=True)
            for partial in self._work_directory.glob(f".{glob.escape(self._name)}.*.partial"):
                partial.unlink(missing_ok=True)
            yield

    def commit(self, files: dict[str, bytes]) -> Result:
        """Store `files`, and move any previous ones to `.superseded`. Requires the lock."""
        staging_directory = self._work_directory / self._name
        staging_directory.mkdir()
        try:
            for name in sorted(files, key=lambda name: name == RESULT_FILE):
                write_atomic(staging_directory / name, files[name])
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.exists():
                self._superseded_directory.mkdir(exist_ok=True)
                superseded_name = f"{self._name}--{uuid.uuid4().hex[:8]}"
                self.path.rename(self._superseded_directory / superseded_name)
            staging_directory.rename(self.path)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        remove_checkpoint(self.checkpoint_path)
        self.traceback_path.unlink(missing_ok=True)
        return read_record(Result, self.path / RESULT_FILE)


def remove_checkpoint(path: Path) -> None:
    """Delete a cell's checkpoint and the finished training beside it."""
    path.unlink(missing_ok=True)
    path.with_suffix(TRAINED_SUFFIX).unlink(missing_ok=True)
