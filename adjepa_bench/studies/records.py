"""Store the studies' results. They include no weights, so they can be committed."""

import uuid
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from adjepa_bench.models.registry import find_model
from adjepa_bench.protocol import PROTOCOL_VERSION
from adjepa_bench.results.schema import RESULT_FILE, Record, Result, read_record
from adjepa_bench.results.store import slugify
from adjepa_bench.studies.design import Arm
from adjepa_bench.tasks.fingerprint import compute_fingerprint
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.utils.files import ensure_writable_directory, write_atomic

# Prefixes of the scores that read no decoder, and so are the same under protocols 1 and 2.
_PROTOCOL_1_VALID_PREFIXES = ("recover", "reject", "excess", "separation", "leak", "loss_picks")
# Protocol 1 rescaled the prediction in `standard`'s own channel; it is now the raw change.
_PROTOCOL_1_STANDARD_VALID_SUFFIXES = ("_centered", "_latent", "separation", "leak", "_collapsed")


class _Extras(Record):
    schema_version: Literal[1] = 1
    scores: dict[str, float]


@dataclass(frozen=True)
class StudyRecord:
    result: Result
    scores: dict[str, float | None]  # the result's scores and the extras that are still valid


class StudyRecords:
    """The records of one budget, in `directory/results`."""

    def __init__(self, directory: Path, budget: str):
        self.budget, self._directory = budget, directory / "results"
        self._fingerprints: dict[str, str] = {}

    def read(self, arm: Arm, seed: int) -> StudyRecord | None:
        """Return the record, or None if there is none of the current model, task and budget."""
        result_path, extras_path = self._get_paths(arm, seed)
        if not result_path.exists():
            return None
        result = read_record(Result, result_path)
        is_current_model = _is_current_source(arm.model, result.model_source)
        if not is_current_model or result.data_fingerprint != self._compute_fingerprint(
            arm, result
        ):
            return None
        extras = read_record(_Extras, extras_path).scores if extras_path.exists() else {}
        scores = (result.scores | extras).items()
        return StudyRecord(result, {k: v for k, v in scores if _is_score_valid(result, k)})

    def write(self, arm: Arm, result: Result, extras: dict[str, float]) -> Path | None:
        """Store a record.

        Returns:
            The directory to which the previous record of this arm and seed was moved, if any.
        """
        result_path, extras_path = self._get_paths(arm, result.seed)
        superseded_directory = None
        if result_path.exists():
            name = f"{result_path.name.removesuffix(f'.{RESULT_FILE}')}--{uuid.uuid4().hex[:8]}"
            superseded_directory = ensure_writable_directory(self._directory / ".superseded" / name)
            for path in filter(Path.exists, (result_path, extras_path)):
                path.rename(superseded_directory / path.name)
        ensure_writable_directory(self._directory)
        # The result is written last, because its presence marks the record as complete.
        extras_path.unlink(missing_ok=True)
        if extras:
            write_atomic(extras_path, _Extras(scores=extras).model_dump_json(indent=1) + "\n")
        write_atomic(result_path, result.to_json())
        return superseded_directory

    def _compute_fingerprint(self, arm: Arm, result: Result) -> str:
        """Return the current fingerprint, which covers the task's version and the budget."""
        key = repr([arm.task, arm.env_kwargs, arm.paper_batches, result.task_options, result.seed])
        if key not in self._fingerprints:
            task = arm.make_task()
            action_space = task.action_space or inspect_environment(task).action_space
            self._fingerprints[key] = compute_fingerprint(
                task, result.task_options, action_space, task.get_budget(self.budget), result.seed
            )
        return self._fingerprints[key]

    def _get_paths(self, arm: Arm, seed: int) -> tuple[Path, Path]:
        details = [arm.config, arm.env_kwargs, *[arm.precision] * (arm.precision != "auto")]
        stem = slugify(f"{arm.model}-{arm.task}-{self.budget}-seed{seed}", *details)
        return self._directory / f"{stem}.{RESULT_FILE}", self._directory / f"{stem}.extras.json"


@cache
def _is_current_source(model: str, model_source: str) -> bool:
    return find_model(model).matches_source(model_source)


def _is_score_valid(result: Result, name: str) -> bool:
    """Return whether the current protocol measures `name` as `result`'s protocol did."""
    if result.protocol_version != 1:
        return result.protocol_version == PROTOCOL_VERSION
    if result.model == "standard":
        return name.startswith(_PROTOCOL_1_VALID_PREFIXES) and name.endswith(
            _PROTOCOL_1_STANDARD_VALID_SUFFIXES
        )
    return name.startswith(_PROTOCOL_1_VALID_PREFIXES)
