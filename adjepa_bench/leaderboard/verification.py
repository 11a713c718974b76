"""Rescore the results of many entries in parallel, and record those that are confirmed."""

import secrets
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import joblib
from joblib.externals.loky import BrokenProcessPool

from adjepa_bench.errors import ModelError, UsageError
from adjepa_bench.leaderboard.entries import (
    RESCORED_FILE,
    Entry,
    RescoringRecord,
    RescoringRecords,
)
from adjepa_bench.leaderboard.rescoring import RescoringJob, rescore_result
from adjepa_bench.models.registry import list_models
from adjepa_bench.protocol import MAX_SEED, PROTOCOL_VERSION
from adjepa_bench.runner.compute import Compute
from adjepa_bench.utils.files import write_atomic
from adjepa_bench.utils.hashing import hash_file
from adjepa_bench.utils.imports import split_reference
from adjepa_bench.utils.progress import ProgressDisplay

_MAX_THREADS = 64

_Outcome = RescoringRecord | list[str]


@dataclass(frozen=True)
class RescoringSummary:
    confirmed_count: int
    earlier_protocol_count: int  # results that the current scoring cannot recompute
    problems: list[str]  # each as "path: field: cause"


def rescore_entries(
    entries: list[Entry],
    weights: Path,
    model: str | None = None,
    device: str = "auto",
    jobs: int = 1,
    skip_verified: bool = False,
) -> RescoringSummary:
    """Rescore each result of the current protocol. This runs the models' code.

    An entry's `rescored.json` is updated after each result: a confirmed result gains a record and
    a refuted one loses it. The records of all other results are kept.

    Args:
        entries: Entries that satisfy the rules.
        weights: A weights file, or a directory in which to find each by its hash.
        model: The model's code as `module:Class` or `file.py:Class`, if it is not registered.
        device: The device on which to score.
        jobs: The number of worker processes, each with one thread. With 1, results are rescored
            in this process, each with the thread count that it was scored with.
        skip_verified: Skip the results that already have a matching record.

    Raises:
        UsageError: If an argument is invalid, or a model or a weights file cannot be found.
            Nothing has been rescored.
        ModelError: If a worker process dies.
    """
    if jobs < 1:
        raise UsageError(f"jobs must be at least 1, not {jobs}")
    if model and len(entries) > 1:
        raise UsageError("--model needs the directory of one entry, not of several")
    Compute(device).get_torch_device()
    results = [(entry, file_name) for entry in entries for file_name in entry.results]
    current = [(e, n) for e, n in results if e.results[n].protocol_version == PROTOCOL_VERSION]
    targets = [(e, n) for e, n in current if not (skip_verified and e.is_verified(n))]

    records_by_directory = {entry.directory: dict(entry.rescoring_records) for entry in entries}
    problems: list[str] = []
    confirmed_count, progress = 0, ProgressDisplay(len(targets), shown=True)
    for index, outcome in _run_jobs(_plan_jobs(targets, weights, model, device, jobs), jobs):
        entry, file_name = targets[index]
        records, path = records_by_directory[entry.directory], entry.directory / file_name
        if isinstance(outcome, RescoringRecord):
            records[file_name] = outcome
            confirmed_count += 1
            message = f"confirmed: {path}"
        else:
            records.pop(file_name, None)
            problems += [f"{path}: {problem}" for problem in outcome]
            message = f"refuted: {path}: {outcome[0]}"  # The full list may be hours away.
        content = RescoringRecords(results=dict(sorted(records.items())))
        write_atomic(entry.directory / RESCORED_FILE, content.model_dump_json(indent=1) + "\n")
        progress.print_message(message)
    return RescoringSummary(confirmed_count, len(results) - len(current), sorted(problems))


def _plan_jobs(
    targets: list[tuple[Entry, str]], weights: Path, model: str | None, device: str, jobs: int
) -> list[RescoringJob]:
    if not targets:
        return []
    registered_models, paths_by_hash = list_models(), _hash_weights_files(weights)
    # No submitter can have trained on this seed. Sharing it lets all results share its episodes.
    fresh_seed = MAX_SEED - secrets.randbelow(2**31)
    planned_jobs = []
    for entry, file_name in targets:
        result = entry.results[file_name]
        # A result file must not choose what is imported, beyond the installed models.
        if not model and result.model not in registered_models:
            raise UsageError(
                f"{entry.directory}: {result.model!r} is not a registered model. Pass that "
                "directory, and the model's code as --model"
            )
        if (weights_path := paths_by_hash.get(result.weights_sha256)) is None:
            raise UsageError(
                f"{entry.directory / file_name}: weights_sha256: no file in {weights} has this "
                "hash. Set --weights"
            )
        thread_count = min(max(result.hardware.threads, 1), _MAX_THREADS) if jobs == 1 else 1
        # Paths are absolute, because a reused worker keeps its first working directory.
        reference = ":".join(filter(None, split_reference(model or result.model)))
        planned_jobs.append(
            RescoringJob(result, reference, weights_path, device, thread_count, fresh_seed)
        )
    return planned_jobs


def _hash_weights_files(weights: Path) -> dict[str, Path]:
    weights = weights.expanduser().absolute()
    if not weights.exists():
        raise UsageError(f"--weights: no such file or directory: {weights}")
    paths = [weights] if weights.is_file() else sorted(weights.rglob("*.safetensors"))
    return {hash_file(path): path for path in paths}


def _run_jobs(jobs: list[RescoringJob], process_count: int) -> Iterator[tuple[int, _Outcome]]:
    """Yield each job's index and outcome as it finishes."""
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        parallel = joblib.Parallel(
            min(process_count, max(len(jobs), 1)), return_as="generator_unordered", batch_size=1
        )
    try:
        with warnings.catch_warnings():
            # loky replaces a worker whose memory grew, as it does on pixels. No job is lost.
            warnings.filterwarnings("ignore", "A worker stopped while some jobs")
            yield from parallel(joblib.delayed(_run_job)(*item) for item in enumerate(jobs))
    except BrokenProcessPool as error:
        raise ModelError(
            "a worker process died, perhaps out of memory. Confirmed results are recorded: "
            "continue with --skip-verified and a lower --jobs"
        ) from error


def _run_job(index: int, job: RescoringJob) -> tuple[int, _Outcome]:
    return index, rescore_result(job)
