"""A verdict in plain words, from a result's stored scores. This module does not import torch."""

from dataclasses import dataclass
from typing import Literal

from adjepa_bench.results.schema import Result
from adjepa_bench.results.score_specs import EFFECT_HORIZONS
from adjepa_bench.utils.text import escape_control_characters

VerdictName = Literal[
    "collapsed",
    "holds only distractors",
    "sees the state but ignores actions",
    "wrong dynamics",
    "drifts",
    "sees part of the state",
    "imprecise dynamics",
    "no fault found",
    "undetermined",
]

# docs/diagnosis.md lists these rules.
_MIN_SIGHT, _FULL_SIGHT = 0.2, 0.9
_MIN_FACTOR_SIGHT = 0.5
_MIN_SPREAD = 0.01
_MIN_LATENT_LEAK, _MIN_NUISANCE_R2 = 0.25, 0.1
_MIN_EFFECT_FRACTION = 0.5  # of `sight`, which roughly bounds the effect that can be decoded
_MIN_EFFECT_SIZE = 0.25
_NO_EFFECT_TOLERANCE = 0.05  # for results without `effect_size`
_MIN_RETAINED_FRACTION = 0.7  # of `effect_1`, at the longest horizon
_FULL_EFFECT_FRACTION = 0.8  # of `sight`
_MIN_CONTROL = 0.5
_MAX_LISTED_FACTOR_COUNT = 3

_EFFECT_NAMES = tuple(f"effect_{horizon}" for horizon in EFFECT_HORIZONS)


@dataclass(frozen=True)
class Verdict:
    """The first fault that a result's scores show. `str` gives it on one line.

    Attributes:
        name: The fault, `"no fault found"` or `"undetermined"`.
        explanation: What the scores say, in a few sentences.
        evidence: The scores that the rule read, by name.
    """

    name: VerdictName
    explanation: str
    evidence: dict[str, float]

    def __str__(self) -> str:
        scores = ", ".join(f"{name} {value:z.2f}" for name, value in self.evidence.items())
        return f"{self.name}. {self.explanation}" + f" ({scores})" * bool(scores)


def get_verdict(result: Result) -> Verdict:
    """Name a model's first fault, checking its features, then one step, then long rollouts.

    Args:
        result: A result of any protocol. Only its stored scores are read.

    Returns:
        The verdict. It is `"undetermined"` if a score that the rules need is missing.
    """
    if result.protocol_version < 2:
        explanation = "Protocol 1 has no sight or effect. Run the cell again to score its weights."
        return _make_verdict(result, "undetermined", explanation)
    if (sight := result.scores["sight"]) is None:
        return _make_verdict(result, "undetermined", _explain_missing(result, "sight"))
    factor_sights = [scores.sight or 0 for scores in result.factor_scores.values()]
    if sight < _MIN_SIGHT and max(factor_sights, default=0) < _MIN_FACTOR_SIGHT:
        return _classify_features(result)
    if result.scores["effect"] is None:
        explanation = f"{_describe_sight(result, sight)} {_explain_missing(result, 'effect')}"
        name: VerdictName = "sees part of the state" if sight < _FULL_SIGHT else "undetermined"
        return _make_verdict(result, name, explanation, "sight")
    return _classify_dynamics(result, sight)


def _classify_features(result: Result) -> Verdict:
    """Return the verdict on features from which the state cannot be decoded."""
    names = ("spread", "leak_latent", "reject_latent")
    spread, leak, nuisance_r2 = (result.scores[name] for name in names)
    if spread is not None and spread < _MIN_SPREAD:
        explanation = "The features are nearly the same for every observation."
        return _make_verdict(result, "collapsed", explanation, "sight", "spread")
    if (leak or 0) >= _MIN_LATENT_LEAK or (nuisance_r2 or 0) >= _MIN_NUISANCE_R2:
        explanation = "The features follow the distractors, and the decoder finds no state in them."
        return _make_verdict(result, "holds only distractors", explanation, "sight", *names)
    explanation = "The features vary, but" if spread else "In the features,"
    explanation += " the scores find neither the state nor the distractors."
    if (result.scores["sight_executed"] or 0) >= _MIN_SIGHT:
        explanation += " What they show of the state depends on the executed actions."
    return _make_verdict(result, "collapsed", explanation, "sight", "sight_executed", *names)


def _classify_dynamics(result: Result, sight: float) -> Verdict:
    """Return the verdict on a model that sees at least part of the state."""
    effects = [value for name in _EFFECT_NAMES if (value := result.scores[name]) is not None]
    effect, size = result.scores["effect"] or 0, result.scores["effect_size"]
    is_partial, threshold = sight < _FULL_SIGHT, _MIN_EFFECT_FRACTION * max(sight, _MIN_SIGHT)

    def conclude(name: VerdictName, explanation: str, *score_names: str) -> Verdict:
        explanation = f"{_describe_sight(result, sight)} {explanation}"
        return _make_verdict(result, name, explanation, "sight", *_EFFECT_NAMES, *score_names)

    # The first step may move only factors that the model does not see, such as velocities.
    if (max(effects) if is_partial else effects[0]) < threshold:
        if size is None:
            ignores_actions = max(map(abs, effects)) < _NO_EFFECT_TOLERANCE
        else:
            ignores_actions = size < _MIN_EFFECT_SIZE and max(effects) < threshold
        if ignores_actions:
            explanation = "The predicted state is nearly the same for every action."
            return conclude("sees the state but ignores actions", explanation, "effect_size")
        explanation = "The predicted effects of actions do not match the true ones."
        return conclude("wrong dynamics", explanation, "effect_size")
    if effects[0] >= threshold and effects[-1] < _MIN_RETAINED_FRACTION * effects[0]:
        return conclude("drifts", "The first step is predicted much better than a long rollout.")
    if effect < _FULL_EFFECT_FRACTION * sight:
        name: VerdictName = "sees part of the state" if is_partial else "imprecise dynamics"
        return conclude(name, "The predicted effects are only partly right.", "effect")
    if is_partial:
        return conclude("sees part of the state", "The dynamics are about as good as that allows.")

    explanation = "The predicted effects of actions match the true ones."
    if len(effects) == 1:
        explanation += " Only one horizon was scored, so drift is not ruled out."
    if (control := result.scores["control"]) is not None and control < _MIN_CONTROL:
        explanation += " Planning nevertheless succeeds far less often than on the true dynamics."
    return conclude("no fault found", explanation, "control")


def _describe_sight(result: Result, sight: float) -> str:
    if sight >= _FULL_SIGHT:
        return "The features hold the state."
    sights = sorted((s.sight, n) for n, s in result.factor_scores.items() if s.sight is not None)
    names = [name for value, name in sights[:_MAX_LISTED_FACTOR_COUNT] if value < _FULL_SIGHT]
    suffix = f", and least of {', '.join(names)}" if names and len(sights) > 1 else ""
    return f"The features hold only part of the state{suffix}."


def _explain_missing(result: Result, name: str) -> str:
    return f"There is no {name}: {result.reasons.get(name, 'the result does not list it')}."


def _make_verdict(
    result: Result, name: VerdictName, explanation: str, *score_names: str
) -> Verdict:
    evidence = {key: value for key in score_names if (value := result.scores[key]) is not None}
    return Verdict(name, escape_control_characters(explanation), evidence)
