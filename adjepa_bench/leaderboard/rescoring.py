"""Recompute one result from its model's code and weights, and report every difference."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from adjepa_bench.leaderboard.entries import RescoringRecord, hash_result
from adjepa_bench.models.config import get_config_changes, redact_paths, serialize_config
from adjepa_bench.models.registry import find_model
from adjepa_bench.results.schema import FactorScores, Result
from adjepa_bench.results.score_specs import Missing, Score, get_score_spec
from adjepa_bench.runner.cell import Cell, check_context
from adjepa_bench.runner.compute import Compute
from adjepa_bench.runner.pretrained import load_verified_model
from adjepa_bench.runner.scoring import get_library_versions
from adjepa_bench.runner.seeding import set_global_seeds
from adjepa_bench.runner.workers import Failure, call_catching_errors
from adjepa_bench.scores.evaluate import evaluate
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.tasks.registry import TASKS
from adjepa_bench.utils.pinning import pin_sources

# Rounding differs between machines, and pixels differ between renderers.
_SAME_MACHINE_TOLERANCE = 1e-4
_OTHER_MACHINE_TOLERANCE = 0.02
_OTHER_RENDERER_TOLERANCE = 0.05
# Planning scores count successes, and a decoder fitted on other pixels moves single factors most.
_NOISY_SCORE_TOLERANCE = 0.15
_RANKING_FIELDS = ("scores.overall", "scores.sight", "scores.effect")
_MAX_FRESH_OVERALL_DROP = 0.1
# One seed can drop that far by sampling error. A model that memorized its episodes drops on all.
_MAX_FRESH_SEED_COUNT = 3


@dataclass(frozen=True)
class RescoringJob:
    """The inputs for rescoring one result. It can be sent to another process."""

    result: Result
    model: str  # a registered name, module:Class or file.py:Class
    weights_path: Path
    device: str
    thread_count: int
    fresh_seed: int


def rescore_result(job: RescoringJob) -> RescoringRecord | list[str]:
    """Score the weights on the result's own episodes, and then on fresh ones.

    This runs the model's code.

    Returns:
        A record if the result is confirmed, or else each problem as "field: cause". An exception
        in the model's code counts as a problem.
    """
    with pin_sources():  # The code that is hashed must be the code that runs.
        outcome = call_catching_errors(_rescore, job)
    return [outcome.message] if isinstance(outcome, Failure) else outcome


def _rescore(job: RescoringJob) -> RescoringRecord | list[str]:
    result, task = job.result, TASKS[job.result.task]
    compute = Compute(job.device, result.hardware.precision, job.thread_count)
    device, env_metadata = compute.get_torch_device(), inspect_environment(task)
    cell = Cell(find_model(job.model), task, result.budget, result.seed)

    with compute.apply_settings():
        dataset = cell.make_dataset(env_metadata)
        model = load_verified_model(job.model, job.weights_path, dataset, device)
        check_context(model)
        set_global_seeds(cell.seed)
        evaluation = evaluate(model, dataset, device)
        overall = _get_value(evaluation.scores["overall"])
        min_fresh_overall = (overall or 0) - _MAX_FRESH_OVERALL_DROP
        for fresh_seed in range(job.fresh_seed, job.fresh_seed - _MAX_FRESH_SEED_COUNT, -1):
            fresh_cell = replace(cell, task=replace(task, goal=None), seed=fresh_seed)
            set_global_seeds(fresh_seed)
            fresh = evaluate(
                model, fresh_cell.make_dataset(env_metadata), device, ranking_only=True
            )
            fresh_overall = _get_value(fresh.scores["overall"])
            if generalizes := (fresh_overall or 0) >= min_fresh_overall:
                break

    measured_fields = {
        "model_source": cell.model.get_source(),
        "config": redact_paths(serialize_config(model.config)),
        "config_changes": redact_paths(get_config_changes(type(model), model.config)),
        "uses_reward": bool(model.uses_reward),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "latent_size": evaluation.latent_size,
        "scoring": evaluation.scoring,
    }
    problems = [
        f"{name}: the file has {getattr(result, name)}, but the loaded model has {value}"
        for name, value in measured_fields.items()
        if value != getattr(result, name)
    ]
    machine = compute.get_hardware(), get_library_versions(env_metadata)
    # A result claims nothing about a score that was added later. `verify` requires the ranked ones.
    claimed = {name: score for name, score in evaluation.scores.items() if name in result.scores}
    problems += compare_scores(
        _flatten_scores(result.scores, result.factor_scores),
        _flatten_scores(claimed, evaluation.factor_scores),
        is_same_machine=machine == (result.hardware, result.versions),
        has_pixels=task.pixels,
    )
    if not generalizes:
        problems.append(
            f"scores.overall: falls from {overall} to {fresh_overall} on the fresh episodes of "
            f"seed {fresh_seed}, and by over {_MAX_FRESH_OVERALL_DROP} on every other seed tried"
        )
    return problems or RescoringRecord(
        result_sha256=hash_result(result),
        overall=overall,
        fresh_seed=fresh_seed,
        fresh_overall=fresh_overall,
    )


def _get_value(score: Score | None) -> float | None:
    return None if isinstance(score, Missing) else score


def _flatten_scores(
    scores: Mapping[str, Score | None], factor_scores: Mapping[str, FactorScores]
) -> dict[str, float | None]:
    """Return every score by its field path in the result file."""
    return {f"scores.{name}": _get_value(score) for name, score in scores.items()} | {
        f"factor_scores.{factor}.{name}": value
        for factor, values in factor_scores.items()
        for name, value in values
    }


def compare_scores(
    stored_scores: dict[str, float | None],
    measured_scores: dict[str, float | None],
    is_same_machine: bool,
    has_pixels: bool,
) -> Iterator[str]:
    """Yield a problem for each field that differs by more than its tolerance."""
    for field in measured_scores | stored_scores:
        stored, measured = stored_scores.get(field), measured_scores.get(field)
        spec = get_score_spec(field.removeprefix("scores."))
        if is_same_machine:
            tolerance = _SAME_MACHINE_TOLERANCE
        elif (spec and spec.planning) or (has_pixels and field not in _RANKING_FIELDS):
            tolerance = _NOISY_SCORE_TOLERANCE
        else:
            tolerance = _OTHER_RENDERER_TOLERANCE if has_pixels else _OTHER_MACHINE_TOLERANCE
        if stored is None or measured is None:
            differs = stored != measured
        else:
            differs = abs(stored - measured) > tolerance * max(1, abs(measured))
        if differs:
            yield f"{field}: the file has {stored}, but the weights score {measured}"
