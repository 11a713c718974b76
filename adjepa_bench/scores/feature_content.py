"""Whether the features vary at all, and how much of their variation the distractors cause."""

import math

import numpy as np

from adjepa_bench.results.score_specs import Missing, Score, Scores
from adjepa_bench.scores.context import ScoringContext, register_scores
from adjepa_bench.scores.leak import find_twin_rows

_MAX_ROW_COUNT = 512  # of the twins
_MIN_SPREAD = 1e-5  # less is float32 rounding


@register_scores
def score_feature_content(context: ScoringContext) -> Scores:
    features = context.reducer.get_isometric_part(context.features).cpu().double()
    variance, mean_square = features.var(0, correction=0).sum(), features.square().mean(0).sum()
    spread = min(float((variance / mean_square).sqrt()), 1.0) if mean_square else 0.0
    if spread < _MIN_SPREAD:
        return {"spread": spread, "leak_latent": Missing("the features are constant")}
    return {"spread": spread, "leak_latent": _compute_latent_leak(context, float(variance))}


def _compute_latent_leak(context: ScoringContext, variance: float) -> Score:
    """Return half the mean squared distance between twins' features, over `variance`."""
    if isinstance(matches := find_twin_rows(context), Missing):
        return matches
    test_indices, twin_rows = matches
    kept = np.arange(0, len(test_indices), math.ceil(len(test_indices) / _MAX_ROW_COUNT))
    differences = context.encode(twin_rows[kept]) - context.features[test_indices[kept].tolist()]
    distances = context.reducer.get_isometric_part(differences).cpu().double().square().sum(1)
    return float(distances.mean()) / 2 / variance
