"""How much of the centered channel changes when only the distractors do."""

import numpy as np
from torch import Tensor

from adjepa_bench.centering import subtract_mean
from adjepa_bench.data.dataset import Episodes
from adjepa_bench.protocol import MAX_CONTEXT
from adjepa_bench.results.score_specs import Missing, Score, Scores
from adjepa_bench.scores.context import NO_COUNTERFACTUALS, ScoringContext, register_scores
from adjepa_bench.scores.transitions import TransitionIndex

_MIN_ROW_COUNT = 50
_MIN_RELATIVE_VARIANCE = 1e-4  # of the channel's mean square
_ROUNDING_TOLERANCE = 1e-12  # of the prediction's mean square


@register_scores
def score_leak(context: ScoringContext) -> Scores:
    return {"leak": _compute_leak(context)}


def _compute_leak(context: ScoringContext) -> Score:
    if isinstance(matches := find_twin_rows(context), Missing):
        return matches
    (test_indices, twin_rows), evaluator = matches, context.evaluator

    def predict(indices: np.ndarray) -> dict[str, Tensor]:
        batch = twin_rows[indices]
        reduced = context.reducer(
            evaluator.predict_all_actions(batch, evaluator.encode_rows(batch))
        )
        return {"channel": subtract_mean(context.reducer.get_isometric_part(reduced))}

    candidates = context.predictions["candidates"]
    predictions = context.reducer.get_isometric_part(candidates)[test_indices.tolist()]
    noise_floor = _ROUNDING_TOLERANCE * predictions.square().mean()
    channel = subtract_mean(predictions)
    twin_channel = evaluator.map_batches(predict, twin_rows, len(evaluator.candidates))["channel"]
    variance = float(sum(each.var(0, correction=0).mean() for each in (channel, twin_channel))) / 2
    if variance <= max(_MIN_RELATIVE_VARIANCE * channel.square().mean(), noise_floor):
        return Missing("the channel hardly varies with the state")
    return float(twin_channel.sub_(channel).square_().mean()) / 2 / variance


def find_twin_rows(context: ScoringContext) -> tuple[np.ndarray, TransitionIndex] | Missing:
    """Return the indices of the test rows that have a twin, and those twins."""
    dataset, rows = context.dataset, context.test_rows
    if not dataset.env_metadata.has_counterfactuals:
        return NO_COUNTERFACTUALS
    if not dataset.env_metadata.has_twins:
        return Missing("the environment refuses the reset option nuisance_seed, so it has no twins")
    twins = dataset.get_split("twin")
    if np.array_equal(twins["nuisance"], rows.episodes["nuisance"]):
        return Missing("nuisance_seed changes no distractor, so there are no twins")
    indices = np.flatnonzero(_find_matching_rows(rows, twins, dataset.task.twin_keys))
    if len(indices) < _MIN_ROW_COUNT:
        return Missing("too few twin rows agree on the controllable state")
    return indices, TransitionIndex(twins, rows.episode[indices], rows.time[indices])


def _find_matching_rows(
    rows: TransitionIndex, twins: Episodes, keys: tuple[str, ...]
) -> np.ndarray:
    """Return where the twin matched over the last 16 steps and has the same counterfactuals."""

    def find_differences(name: str) -> np.ndarray:
        unequal = rows.episodes[name] != twins[name]
        return unequal.reshape(*unequal.shape[:2], -1).any(axis=2)

    differs = np.any([find_differences(name) for name in ("controllable", *keys)], axis=0)
    recent_times = (rows.time[:, None] - np.arange(MAX_CONTEXT)).clip(min=0)
    return (
        ~differs[rows.episode[:, None], recent_times].any(axis=1)
        & ~find_differences("counterfactuals")[rows.episode, rows.time]
        & (rows.time < twins.lengths[rows.episode])
    )
