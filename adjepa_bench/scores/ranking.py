"""The scores that rank: `sight`, `effect` and their product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from adjepa_bench.centering import subtract_mean
from adjepa_bench.results.schema import FactorScores
from adjepa_bench.results.score_specs import (
    EFFECT_HORIZONS,
    Missing,
    Score,
    Scores,
    compute_effect,
    compute_overall,
)
from adjepa_bench.scores.context import (
    CONSTANT_STATE,
    NO_COUNTERFACTUALS,
    NO_EFFECT,
    ScoringContext,
    register_scores,
)
from adjepa_bench.scores.decoder import Decoder
from adjepa_bench.scores.plans import get_effect_horizons, get_simulated_plans
from adjepa_bench.scores.transitions import TransitionIndex

_NO_FORESEE = Missing("the environment has no foresee(plans) method, so `effect` is `effect_1`")
_MIN_VARIANCE = 1e-10  # in standard units; less is float32 rounding


@dataclass(frozen=True)
class PlanEffects:
    """The plans' outcomes in standard units, less their mean over a start's plans: [S, P, H, C]."""

    predicted: Tensor
    true: Tensor

    def compute_r2(self, horizon: int) -> list[Score]:
        """Return the R² at step `horizon`, pooled over the factors and then for each."""
        predicted, true = self.predicted[:, :, horizon - 1], self.true[:, :, horizon - 1]
        return compute_r2(predicted - true, true, NO_EFFECT)

    def compute_size(self, horizon: int) -> Score:
        """Return the RMS of the predicted effects at step `horizon`, over that of the true ones."""
        predicted, true = self.predicted[:, :, horizon - 1], self.true[:, :, horizon - 1]
        (ratio, *_) = _compute_mean_square_ratios(predicted, true, NO_EFFECT)
        return ratio if isinstance(ratio, Missing) else math.sqrt(ratio)


def score_ranking(context: ScoringContext) -> Scores:
    """Return `overall` and its parts, without fitting the executed decoder."""
    (effects,) = predict_plan_effects(context, [context.decoder])
    scores, context.factor_scores = _score_decoder(context, context.decoder, effects)
    return scores


@register_scores
def score_both_decoders(context: ScoringContext) -> Scores:
    """Return `score_ranking`, and what the model reaches if the decoder may learn the dynamics."""
    decoders = list(dict.fromkeys([context.decoder, context.executed_decoder]))
    effects = predict_plan_effects(context, decoders)
    outcomes = [_score_decoder(context, *pair) for pair in zip(decoders, effects, strict=True)]
    (scores, context.factor_scores), (executed, _) = outcomes[0], outcomes[-1]
    return scores | {f"{name}_executed": executed[name] for name in ("sight", "effect")}


def _score_decoder(
    context: ScoringContext, decoder: Decoder, plan_effects: PlanEffects | None
) -> tuple[Scores, dict[str, FactorScores]]:
    """Return the pooled scores, and those of each factor."""
    state = decoder.units(context.get_recorded("controllable"))
    errors = decoder.decode_standardized(context.features) - state
    sight = compute_r2(errors, state - state.mean(0), CONSTANT_STATE)

    missing: Score = _NO_FORESEE if plan_effects else NO_COUNTERFACTUALS
    effects = {horizon: [missing] * len(sight) for horizon in EFFECT_HORIZONS}
    if plan_effects:
        effects |= {h: plan_effects.compute_r2(h) for h in get_effect_horizons(context.dataset)}
    effect = [compute_effect(list(values)) for values in zip(*effects.values(), strict=True)]

    scores = {f"effect_{horizon}": values[0] for horizon, values in effects.items()}
    scores |= {
        "overall": compute_overall(effect[0], sight[0]),
        "effect": effect[0],
        "effect_size": plan_effects.compute_size(1) if plan_effects else missing,
        "sight": sight[0],
    }
    names = context.dataset.env_metadata.factor_names
    factor_scores = dict.fromkeys(names, FactorScores(sight=None, effect=None))
    for column, *values in zip(
        decoder.units.varying_columns.tolist(), sight[1:], effect[1:], strict=True
    ):
        factor_sight, factor_effect = (None if isinstance(v, Missing) else v for v in values)
        factor_scores[names[column]] = FactorScores(sight=factor_sight, effect=factor_effect)
    return scores, factor_scores


def predict_plan_effects(
    context: ScoringContext, decoders: list[Decoder]
) -> Sequence[PlanEffects | None]:
    """Roll the model along the plans once, and read the rollouts with each of `decoders`.

    Each entry is None if the environment has no counterfactuals.
    """
    if not get_effect_horizons(context.dataset):
        return [None] * len(decoders)
    simulated = get_simulated_plans(context.dataset)
    rows = TransitionIndex(context.test_rows.episodes, simulated["episode"], simulated["time"])
    plans, true_paths = (torch.tensor(simulated[name]) for name in ("plans", "paths"))
    periods, starts = context.dataset.env_metadata.periods, rows.get("controllable")

    def center(paths: Tensor) -> Tensor:
        displacements = compute_displacements(paths.to(context.device), starts, periods)
        return subtract_mean(context.decoder.units.scale_differences(displacements))

    true = center(true_paths)
    predicted_paths = predict_decoded_paths(context, decoders, rows, plans, true_paths)
    return [PlanEffects(center(paths), true) for paths in predicted_paths]


def predict_decoded_paths(
    context: ScoringContext,
    decoders: list[Decoder],
    rows: TransitionIndex,
    plans: Tensor,
    true_paths: Tensor,
) -> tuple[Tensor, ...]:
    """Return each decoder's `controllable` [N, P, H, C] along `plans` [N, P, H, ...] from `rows`.

    Only the oracle reads `true_paths` [N, P, H, C].
    """
    evaluator = context.evaluator

    def decode(features: Tensor, start_rows: Tensor) -> Tensor:
        reduced = context.reducer(features)
        return torch.stack([decoder.decode(reduced) for decoder in decoders], dim=1)

    def predict(indices: np.ndarray) -> dict[str, Tensor]:
        state = evaluator.encode_rows(rows[indices])
        return {
            "paths": evaluator.predict_paths(state, plans[indices], decode, true_paths[indices])
        }

    return evaluator.map_batches(predict, rows, plans.shape[1])["paths"].unbind(-2)


def compute_displacements(paths: Tensor, starts: Tensor, periods: tuple[float, ...]) -> Tensor:
    """Return `paths` [S, P, H, C] less `starts` [S, C], unwrapped where a factor has a period."""
    displacements = paths - starts.to(paths)[:, None, None]
    for column, period in enumerate(periods):
        if period:
            values = displacements[..., column]
            steps = values.diff(dim=2, prepend=torch.zeros_like(values[..., :1]))
            values -= period * (steps / period).round().cumsum(dim=2)
    return displacements


def compute_r2(errors: Tensor, targets: Tensor, missing: Missing) -> list[Score]:
    """Return the R² pooled over the columns, then that of each. `targets` [..., C] are centered."""
    ratios = _compute_mean_square_ratios(errors, targets, missing)
    return [ratio if isinstance(ratio, Missing) else 1 - ratio for ratio in ratios]


def _compute_mean_square_ratios(values: Tensor, targets: Tensor, missing: Missing) -> list[Score]:
    """Return the mean square of `values` over that of `targets`: pooled, then for each column."""
    pairs = [
        tensor.flatten(0, -2).cpu().double().square().mean(0).tolist()
        for tensor in (values, targets)
    ]
    return [
        mean_square / variance if variance > _MIN_VARIANCE else missing
        for mean_square, variance in [tuple(map(sum, pairs)), *zip(*pairs, strict=True)]
    ]
