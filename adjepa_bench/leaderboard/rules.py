"""Validate entries without running any submitted code."""

import math
from collections.abc import Iterator

from adjepa_bench.leaderboard.entries import CARD_FILE, Card, Entry
from adjepa_bench.leaderboard.protocols import RULES_BY_PROTOCOL, ProtocolRules
from adjepa_bench.protocol import LEADERBOARD_SEEDS
from adjepa_bench.results.schema import Result, split_budget_name
from adjepa_bench.results.score_specs import Missing
from adjepa_bench.results.versions import find_mixed_model_versions, find_mixed_settings

_RANGE_TOLERANCE = 1e-6  # Scores are computed in float32.
_DERIVED_TOLERANCE = 1e-9


def find_entry_problems(entry: Entry) -> Iterator[str]:
    """Yield each rule violation of `entry` as "path: field: cause"."""
    for file_name, result in entry.results.items():
        for problem in find_result_problems(result, entry.card):
            yield f"{entry.directory / file_name}: {problem}"
    for problem in find_mixed_version_problems(list(entry.results.values())):
        yield f"{entry.directory}: {problem}"
    hashes = {file_name: result.weights_sha256 for file_name, result in entry.results.items()}
    if mismatches := sorted(hashes.items() ^ entry.card.weights_sha256.items()):
        yield f"{entry.directory / CARD_FILE}: weights_sha256: does not match {mismatches[0][0]}"


def find_result_problems(result: Result, card: Card) -> Iterator[str]:
    """Yield each violation of the rules of `result`'s own protocol as "field: cause"."""
    rules = RULES_BY_PROTOCOL.get(result.protocol_version)
    if rules is None:
        yield f"protocol_version: {result.protocol_version} is not in {list(RULES_BY_PROTOCOL)}"
        return
    if not rules.has_task(result.task):
        yield f"task: {result.task!r} is not a built-in task, so it has no board"
    elif result.seed not in LEADERBOARD_SEEDS:
        yield f"seed: the boards use seeds {LEADERBOARD_SEEDS}, not {result.seed}"
    elif split_budget_name(result.budget)[1]:
        yield f"budget: {result.budget} was set with --batches, so it has no board"
    elif result.eval_task or result.eval_task_options or result.eval_data_fingerprint:
        yield "eval_task: a result that was scored on another task has no board"
    else:
        yield from _find_cell_problems(result, rules)
    if result.uses_reward and not card.uses_reward:
        yield "uses_reward: the model uses reward, but its card says that it does not"
    if (result.model in rules.controls) != (card.name.casefold() in rules.controls):
        yield f"model: {card.name!r} and {result.model!r} must both name a control, or neither"


def find_mixed_version_problems(results: list[Result]) -> Iterator[str]:
    """Yield a problem for each board row that would combine several models or versions."""
    if len(models := sorted({result.model for result in results})) > 1:
        yield f"model: an entry holds one model, not {models}"
    yield from find_mixed_model_versions(results)
    # Protocol 1 allowed seeds of different precisions. Its archive labels such rows.
    yield from find_mixed_settings([result for result in results if result.protocol_version > 1])


def _find_cell_problems(result: Result, rules: ProtocolRules) -> Iterator[str]:
    cell = rules.get_cell_spec(result.task, result.budget, result.seed)
    if result.task_options != cell.task_options:
        yield f"task_options: {result.task_options} is not the task's standard {cell.task_options}"
    elif result.task_version != cell.task_version:
        yield f"task_version: expected {cell.task_version}, not {result.task_version}"
    elif result.data_fingerprint != cell.data_fingerprint:
        yield f"data_fingerprint: expected {cell.data_fingerprint} for this task, budget and seed"
    if result.training.batches > cell.max_batches:
        yield f"training.batches: {result.training.batches} exceeds the budget, {cell.max_batches}"
    yield from _find_score_problems(result, rules, cell.has_goal)


def _find_score_problems(result: Result, rules: ProtocolRules, has_goal: bool) -> Iterator[str]:
    for name in rules.listed_scores:
        if name not in result.scores:
            yield f"scores.{name} is missing"
    scores = {name: value for name, value in result.scores.items() if value is not None}
    for name, value in scores.items():
        if (bounds := rules.get_score_range(name)) is None:
            yield f"scores.{name}: protocol {result.protocol_version} has no such score"
        elif not _is_in_range(value, *bounds):
            yield f"scores.{name}: {value} is outside the range {bounds[0]} to {bounds[1]}"
    for factor, factor_scores in result.factor_scores.items():
        for name, value in factor_scores:
            if value is not None and not _is_in_range(value, -math.inf, 1):
                yield f"factor_scores.{factor}.{name}: {value} is above 1"

    if absent := [name for name in rules.list_required_scores(has_goal) if name not in scores]:
        yield f"scores.{absent[0]}: has no value, although it applies to {result.task}"
        return
    for derived in rules.derive_scores(scores, has_goal):
        actual = scores.get(derived.name)
        if isinstance(derived.value, Missing):
            if actual is not None:
                yield f"scores.{derived.name} is {actual}; expected null"
        elif actual is None or not math.isclose(actual, derived.value, abs_tol=_DERIVED_TOLERANCE):
            yield f"scores.{derived.name} is {actual}; expected {derived.formula} = {derived.value}"


def _is_in_range(value: float, low: float, high: float) -> bool:
    return low - _RANGE_TOLERANCE <= value <= high + _RANGE_TOLERANCE
