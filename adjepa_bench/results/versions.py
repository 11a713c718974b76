"""Decide whether results are of the same model, task and precision."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from adjepa_bench.results.schema import Result


def get_task_version(result: Result) -> int:
    """Return `task_version`. Schema 1 results and users' environments count as version 1."""
    return result.task_version or 1


def find_mixed_model_versions(results: Sequence[Result]) -> Iterator[str]:
    """Yield "field: cause" for each label, budget and protocol with several model versions."""
    rows: dict[tuple[str, str, int], list[Result]] = defaultdict(list)
    for result in results:
        rows[result.label, result.budget, result.protocol_version].append(result)
    for (label, budget, _), row in rows.items():
        cause = f"{label}'s {budget} results are of different versions of it"
        # A model is built from its task's spaces, so behaviors compare only within a task.
        behaviors = [(r.task_key, r.model_behavior) for r in row if r.model_behavior]
        references = dict(behaviors)
        if len({result.model_source for result in row}) > 1:
            yield f"model_source: {cause}"
        elif not all(behavior.matches(references[task]) for task, behavior in behaviors):
            yield f"model_behavior: {cause}"


def find_mixed_settings(results: Sequence[Result]) -> Iterator[str]:
    """Yield "field: cause" for each task whose seeds differ in precision or in task version."""
    rows: dict[tuple[str, str, str, int], list[Result]] = defaultdict(list)
    for result in results:
        rows[result.label, result.task, result.budget, result.protocol_version].append(result)
    for (label, task, budget, _), row in rows.items():
        subject = f"{label}'s {budget} seeds on {task}"
        if len({result.training_precision for result in row} - {None}) > 1:
            yield f"hardware.precision: {subject} mix bfloat16 and float32; set --precision"
        if len(versions := sorted(set(map(get_task_version, row)))) > 1:
            yield f"task_version: {subject} mix versions {versions}"


def matches_identity(result: Result, identity: dict[str, Any], precision: str = "auto") -> bool:
    """Return whether `result` has the fields of `identity` and was trained at `precision`."""

    def matches(name: str, expected: Any) -> bool:
        stored = getattr(result, name)
        if name == "task_version":
            return get_task_version(result) == (expected or 1)
        if name == "model_behavior":  # which schema 1 lacks
            return not stored or not expected or stored.matches(expected)
        if name == "config":  # A field can be added to a model's Config within one version.
            return all(stored[key] == expected[key] for key in stored.keys() & expected.keys())
        return stored == expected

    is_same_precision = precision == "auto" or result.training_precision in (None, precision)
    return is_same_precision and all(matches(*item) for item in identity.items())
