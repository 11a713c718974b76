"""The error of an open-loop rollout along the executed actions."""

import numpy as np
from torch import Tensor

from adjepa_bench.results.score_specs import Missing, Scores
from adjepa_bench.scores.context import ScoringContext, register_scores
from adjepa_bench.scores.transitions import TransitionIndex

_STEP_COUNT = 5


@register_scores
def score_rollout(context: ScoringContext) -> Scores:
    """Return the RMS error, in standard units, of the state decoded five steps ahead."""
    evaluator, decoder = context.evaluator, context.decoder
    rows = TransitionIndex.of(context.test_rows.episodes, ahead=_STEP_COUNT)
    if not len(rows) or not len(decoder.units.varying_columns):
        return {"rollout_error": Missing(f"no episode moves for {_STEP_COUNT} steps")}

    def predict(indices: np.ndarray) -> dict[str, Tensor]:
        state = evaluator.encode_rows(rows[indices])
        features = evaluator.predict_executed(rows[indices], state, _STEP_COUNT)
        return {"decoded": decoder.decode_standardized(context.reducer(features))}

    true = decoder.units(rows.get("controllable", _STEP_COUNT).to(context.device))
    errors = evaluator.map_batches(predict, rows)["decoded"] - true
    return {"rollout_error": float(errors.cpu().double().square().mean().sqrt())}
