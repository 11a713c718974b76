"""Score one model on one dataset's held-out episodes."""

import importlib
import math
import pkgutil
from dataclasses import dataclass
from pathlib import Path

import torch

from adjepa_bench.data.dataset import Dataset
from adjepa_bench.errors import ModelError, UsageError
from adjepa_bench.models.base import WorldModel
from adjepa_bench.results.schema import FactorScores, Scoring
from adjepa_bench.results.score_specs import SCORE_SPECS, Scores
from adjepa_bench.scores.context import NO_COUNTERFACTUALS, SCORE_FUNCTIONS, ScoringContext
from adjepa_bench.scores.contract import check_model_contract
from adjepa_bench.scores.decoder import Decoder
from adjepa_bench.scores.mpc import score_planning
from adjepa_bench.scores.oracle import Oracle, make_evaluator
from adjepa_bench.scores.plans import get_effect_horizons
from adjepa_bench.scores.ranking import score_ranking


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    latent_size: int  # the number of features
    factor_scores: dict[str, FactorScores]
    scoring: Scoring
    decoder: Decoder | None  # None for wide features, whose decoder also needs their reduction


def evaluate(
    model: WorldModel,
    dataset: Dataset,
    device: torch.device,
    ranking_only: bool = False,
    eval_dataset: Dataset | None = None,
) -> Evaluation:
    """Compute every score, or with `ranking_only` just `overall`, `control` and their parts.

    With `eval_dataset`, the decoders and the probes are fitted on `dataset` and applied to it.

    Raises:
        ModelError: If `model` breaks its contract, or a score overflows.
    """
    scored = eval_dataset or dataset
    if isinstance(model, Oracle) and not scored.env_metadata.has_counterfactuals:
        raise UsageError(f"oracle cannot run on {scored.task.id}: {NO_COUNTERFACTUALS.reason}")
    check_model_contract(model, dataset, device)
    evaluator = make_evaluator(model, device)
    context = ScoringContext(evaluator, dataset)
    if eval_dataset:
        context = ScoringContext(evaluator, eval_dataset, context)

    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):  # Each registers its scores.
        importlib.import_module(f"{__package__}.{module.name}")
    functions = [score_ranking, score_planning] if ranking_only else SCORE_FUNCTIONS
    scores: Scores = {}
    for index, function in enumerate(functions):
        dataset.report("scoring", index, len(functions))
        scores |= function(context)
    evaluator.check_finite()
    for name, value in scores.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise ModelError(
                f"{name} overflowed: the model's features or predictions are too large"
            )

    return Evaluation(
        {name: scores[name] for name in SCORE_SPECS if name in scores} | scores,
        evaluator.feature_count,
        context.factor_scores,
        Scoring(
            decoder_actions="resampled" if context.inferred_actions is None else "inferred",
            effect_horizons=list(get_effect_horizons(scored)),
        ),
        context.decoder if context.reducer.is_identity else None,
    )
