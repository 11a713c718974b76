"""Compare two models task by task, on the seeds that both have."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from adjepa_bench.errors import UsageError, make_unknown_name_error
from adjepa_bench.protocol import PROTOCOL_VERSION
from adjepa_bench.results.names import select_model_results
from adjepa_bench.results.schema import (
    Result,
    check_no_duplicates,
    format_settings,
    read_result_files,
)
from adjepa_bench.results.score_specs import is_lower_better
from adjepa_bench.results.statistics import Interval, compute_student_interval
from adjepa_bench.results.versions import find_mixed_model_versions, get_task_version

_Pair = tuple[Result, Result]


@dataclass(frozen=True)
class Difference:
    """One score of models A and B on one task.

    Attributes:
        task: The task's id.
        budget: The budget's name.
        score: The score's name.
        seeds: The paired seeds.
        a: A's mean over them.
        b: B's mean over them.
        difference: `a - b`.
        interval: The 95% confidence interval of `difference`; None for one seed.
        verdict: What the interval shows, in words.
        note: Any protocol, task version, task setting or precision that sets this row apart.
    """

    task: str
    budget: str
    score: str
    seeds: tuple[int, ...]
    a: float
    b: float
    difference: float
    interval: Interval | None
    verdict: str
    note: str = ""


def compare(
    a: str | Path,
    b: str | Path,
    *,
    out: str | Path = "runs",
    scores: tuple[str, ...] = ("overall", "mpc"),
) -> list[Difference]:
    """Compare two models on paired seeds.

    Only results of the same protocol, task version and data are paired. Seeds that were trained at
    different precisions get separate rows.

    Args:
        a: A model as `run` takes it or labels it, or a path that holds one model's results.
        b: The other model.
        out: The output directory in which to find models by name.
        scores: The names of the scores to compare.

    Returns:
        One difference for each task, budget and score.

    Raises:
        UsageError: A model or score is unknown, nothing can be paired, or one model's results are
            of several versions of it.
    """
    a_results, b_results = (_read_model_results(model, Path(out).expanduser()) for model in (a, b))
    b_by_data = {_get_data_key(result): result for result in b_results}
    pairs = [
        (result, b_by_data[key])
        for result in sorted(a_results, key=lambda r: (r.task, r.budget, r.seed))
        if (key := _get_data_key(result)) in b_by_data
    ]
    if not pairs:
        raise UsageError(
            f"{a} and {b} share no task, budget and seed under one protocol and task version, so "
            "nothing can be paired. `run` scores stored weights under the current protocol"
        )
    for results in zip(*pairs, strict=True):
        for problem in find_mixed_model_versions(results):
            raise UsageError(f"{problem}. Run them all again")
    known_scores = dict.fromkeys(name for result in a_results for name in result.scores)
    for score in scores:
        if score not in known_scores:
            raise make_unknown_name_error("score", score, known_scores)

    rows: dict[tuple[str, str, str], list[_Pair]] = defaultdict(list)
    for pair in pairs:
        rows[pair[0].task, pair[0].budget, ", ".join(_list_notes(pair, pairs))].append(pair)
    differences = (
        _compute_difference(row, score, note)
        for (*_, note), row in rows.items()
        for score in scores
    )
    return list(filter(None, differences))


def _read_model_results(model: str | Path, output_directory: Path) -> list[Result]:
    """Read the results of `model` in `output_directory`, or else those at the path `model`."""
    stored = read_result_files([output_directory]) if output_directory.exists() else []
    selected = select_model_results(str(model), stored)
    if not selected and not Path(model).expanduser().exists():
        labels = dict.fromkeys(result.label for _, result in stored)
        raise make_unknown_name_error(f"model in {output_directory}:", str(model), labels)
    selected = selected or read_result_files([model])
    if len(labels := dict.fromkeys(result.label for _, result in selected)) != 1:
        raise UsageError(
            f"{model} must hold results of one model, not of {sorted(labels) or 'none'}"
        )
    check_no_duplicates(selected)
    return [result for _, result in selected]


def _get_data_key(result: Result) -> Hashable:
    """A fingerprint covers a task, its settings, the budget's sizes and the seed."""
    fingerprints = result.data_fingerprint, result.eval_data_fingerprint
    return fingerprints, result.budget, result.protocol_version, get_task_version(result)


def _list_notes(pair: _Pair, all_pairs: list[_Pair]) -> Iterator[str]:
    result = pair[0]
    same_task = [other for other in all_pairs if other[0].task == result.task]
    if result.protocol_version != PROTOCOL_VERSION:
        yield f"protocol {result.protocol_version}"
    if any(get_task_version(other) != get_task_version(result) for other, _ in same_task):
        yield f"task version {get_task_version(result)}"
    if any(other.task_options != result.task_options for other, _ in same_task):
        yield f"settings {json.dumps(result.task_options, sort_keys=True)}"
    if result.eval_task:
        yield f"scored on {format_settings(result.eval_task, result.eval_task_options)}"
    if len({side.training_precision for other in same_task for side in other} - {None}) > 1:
        for name, side in zip("AB", pair, strict=True):
            if side.training_precision:
                yield f"{name} {side.training_precision}"


def _compute_difference(pairs: list[_Pair], score: str, note: str) -> Difference | None:
    values = {
        a.seed: (a_value, b_value)
        for a, b in pairs
        if (a_value := a.scores.get(score)) is not None
        and (b_value := b.scores.get(score)) is not None
    }
    if not values:
        return None
    interval = compute_student_interval([a - b for a, b in values.values()])
    a_mean, b_mean = map(fmean, zip(*values.values(), strict=True))
    return Difference(
        task=pairs[0][0].task,
        budget=pairs[0][0].budget,
        score=score,
        seeds=tuple(values),
        a=a_mean,
        b=b_mean,
        difference=a_mean - b_mean,
        interval=interval,
        verdict=_get_verdict(score, interval),
        note=note,
    )


def _get_verdict(score: str, interval: Interval | None) -> str:
    if interval is None:
        return "one seed cannot tell"
    if interval[0] <= 0 <= interval[1]:
        return "within noise"
    return "A is better" if (interval[0] > 0) != is_lower_better(score) else "B is better"
