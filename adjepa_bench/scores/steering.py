"""Appendix G: shift the features along a channel, and compare the decoded move with the truth."""

import torch
from torch import Tensor
from torch.nn import functional as F

from adjepa_bench.results.score_specs import SCORE_SPECS, Missing, Scores
from adjepa_bench.scores.context import (
    NO_COUNTERFACTUALS,
    NO_EFFECT,
    ScoringContext,
    register_scores,
)
from adjepa_bench.scores.reduction import MAX_UNREDUCED_COUNT

_NAMES = [name for name in SCORE_SPECS if name.startswith("steering")]
_TOO_WIDE = Missing(f"project(z) is applied to at most {MAX_UNREDUCED_COUNT} features")


@register_scores
def score_steering(context: ScoringContext) -> Scores:
    evaluator, decoder = context.evaluator, context.decoder
    if not context.dataset.env_metadata.has_counterfactuals:
        return dict.fromkeys(_NAMES, NO_COUNTERFACTUALS)
    if evaluator.model.overrides("project") and not context.reducer.is_identity:
        return dict.fromkeys(_NAMES, _TOO_WIDE)
    mean_delta = context.get_recorded("counterfactuals").mean(1)
    effects = decoder.units.scale_differences(
        context.get_recorded("delta_controllable", 1) - mean_delta
    )
    if not effects.any():
        return dict.fromkeys(_NAMES, NO_EFFECT)
    has_effect = effects.norm(dim=1) > 1e-4 * effects.norm(dim=1).mean()
    features, effects = context.features[has_effect], effects[has_effect]
    channel, centered, predicted = (
        context.predictions[name][has_effect] for name in ("channel", "centered", "executed")
    )
    start = decoder.decode_standardized(evaluator.project(features))

    def compute_cosine(shift: Tensor, targets: Tensor = effects) -> float:
        moves = decoder.decode_standardized(evaluator.project(features + shift)) - start
        return float(F.cosine_similarity(moves, targets).mean())

    generator = torch.Generator().manual_seed(context.dataset.seed)
    random_directions = F.normalize(torch.randn(features.shape, generator=generator), dim=1)
    order = torch.randperm(len(features), generator=generator)
    permuted_indices = order.roll(1)[order.argsort()]  # one cycle, so no row keeps its own target
    change = predicted - features
    return {
        "steering": compute_cosine(channel),
        "steering_centered": compute_cosine(centered),
        "steering_random": compute_cosine(
            random_directions.to(channel) * channel.norm(dim=1, keepdim=True)
        ),
        "steering_permuted": compute_cosine(channel, effects[permuted_indices]),
        "steering_global": compute_cosine(change - change.mean(0)),
    }
