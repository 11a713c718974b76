"""The table of scores, and the formulas of those that derive from other scores."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Literal


@dataclass(frozen=True)
class Missing:
    """A score that does not apply. It is stored as null, with this reason."""

    reason: str


Score = float | Missing
Scores = dict[str, Score]
Range = tuple[float, float]

_UNIT: Range = (0, 1)
_R2: Range = (-math.inf, 1)
_COSINE: Range = (-1, 1)
_NON_NEGATIVE: Range = (0, math.inf)
_UNBOUNDED: Range = (-math.inf, math.inf)

EFFECT_HORIZONS = (1, 4, 16)


@dataclass(frozen=True)
class ScoreSpec:
    name: str
    range: Range
    direction: Literal["higher", "lower", "none"]  # which is better; "none" for a reference
    description: str
    headline: bool = False  # shown in the default table
    planning: bool = False  # measured on the goal episodes


def _make_planning_spec(name: str, description: str, reference: bool = False) -> ScoreSpec:
    return ScoreSpec(name, _UNIT, "none" if reference else "higher", description, planning=True)


_SPECS = (
    ScoreSpec("overall", _UNIT, "higher", "`effect` times `sight` floored at 0", headline=True),
    ScoreSpec("effect", _UNIT, "higher", "Mean of `effect_H`, each floored at 0", headline=True),
    ScoreSpec("sight", _R2, "higher", "Held-out R² of the decoded state", headline=True),
    ScoreSpec(
        "control",
        _UNBOUNDED,
        "higher",
        "`mpc`, scaled so that `mpc_random` is 0 and `mpc_oracle` is 1",
        headline=True,
        planning=True,
    ),
    ScoreSpec(
        "mpc",
        _UNIT,
        "higher",
        "Success rate of planning on the decoded state",
        headline=True,
        planning=True,
    ),
    ScoreSpec("recover", _R2, "higher", "Probe: channel to `delta_controllable`", headline=True),
    ScoreSpec("reject", _R2, "lower", "Probe: channel to `delta_nuisance`", headline=True),
    ScoreSpec(
        "separation",
        _NON_NEGATIVE,
        "higher",
        "Mean distance between the unit-length predictions for different actions",
        headline=True,
    ),
    *(
        ScoreSpec(f"effect_{h}", _R2, "higher", f"R² of the plans' decoded effects at step {h}")
        for h in EFFECT_HORIZONS
    ),
    ScoreSpec("effect_size", _NON_NEGATIVE, "none", "RMS of predicted over true effects at step 1"),
    ScoreSpec("sight_executed", _R2, "none", "`sight`, decoder fitted with executed actions"),
    ScoreSpec("effect_executed", _UNIT, "none", "`effect`, decoder fitted with executed actions"),
    ScoreSpec("leak", _NON_NEGATIVE, "lower", "Fraction of the channel that distractors change"),
    ScoreSpec("leak_latent", _NON_NEGATIVE, "none", "`leak` of the features themselves"),
    ScoreSpec("spread", _UNIT, "none", "Standard deviation of the features, over their RMS"),
    _make_planning_spec("mpc_random", "Success rate of the uniform policy", reference=True),
    _make_planning_spec("mpc_oracle", "`mpc` on the true dynamics", reference=True),
    _make_planning_spec("mpc_latent", "Success rate of planning towards a goal window's features"),
    _make_planning_spec("mpc_latent_oracle", "`mpc_latent` on the true state", reference=True),
    ScoreSpec(
        "control_latent",
        _UNBOUNDED,
        "higher",
        "`mpc_latent`, scaled so that `mpc_random` is 0 and `mpc_latent_oracle` is 1",
        planning=True,
    ),
    ScoreSpec("reject_state", _R2, "lower", "Probe: channel to `nuisance`"),
    ScoreSpec("excess", _R2, "higher", "`recover`, with the action regressed out of the target"),
    ScoreSpec("recover_centered", _R2, "higher", "`recover` from the centered prediction"),
    ScoreSpec("reject_centered", _R2, "lower", "`reject` from the centered prediction"),
    ScoreSpec("reject_state_centered", _R2, "lower", "`reject_state` from the centered prediction"),
    ScoreSpec("recover_latent", _R2, "higher", "Probe: features to `controllable`"),
    # The features may hold the distractors, as long as the channel does not.
    ScoreSpec("reject_latent", _R2, "none", "Probe: features to `nuisance`"),
    ScoreSpec("rollout_error", _NON_NEGATIVE, "lower", "RMS error of the state 5 steps ahead"),
    ScoreSpec("steering", _COSINE, "higher", "Cosine of a push along the channel with the effect"),
    ScoreSpec("steering_centered", _COSINE, "higher", "`steering` along the centered prediction"),
    ScoreSpec("steering_random", _COSINE, "none", "`steering` along a random direction"),
    ScoreSpec("steering_permuted", _COSINE, "none", "`steering` against another row's effect"),
    ScoreSpec("steering_global", _COSINE, "none", "`steering` along the globally centered change"),
)
SCORE_SPECS = {spec.name: spec for spec in _SPECS}
HEADLINE = tuple(spec.name for spec in _SPECS if spec.headline)

# Each normalized planning score, with its success rate and its two references.
CONTROL_TERMS = {
    "control": ("mpc", "mpc_random", "mpc_oracle"),
    "control_latent": ("mpc_latent", "mpc_random", "mpc_latent_oracle"),
}


def get_score_spec(name: str) -> ScoreSpec | None:
    """Return the spec of `name`. A name such as `mpc_within_0.02` has the spec of `mpc`."""
    return SCORE_SPECS.get(name.partition("_within_")[0])


def is_lower_better(name: str) -> bool:
    spec = get_score_spec(name)
    return spec is not None and spec.direction == "lower"


def compute_effect(effects_by_horizon: list[Score]) -> Score:
    """Return the mean over the horizons that apply, each floored at 0."""
    values = [max(value, 0.0) for value in effects_by_horizon if not isinstance(value, Missing)]
    return fmean(values) if values else effects_by_horizon[0]


def compute_overall(effect: Score, sight: Score) -> Score:
    if isinstance(effect, Missing):
        return effect
    return sight if isinstance(sight, Missing) else max(effect, 0.0) * max(sight, 0.0)


def compute_control(success_rate: float, random_rate: float, oracle_rate: float) -> Score:
    if oracle_rate <= random_rate:
        return Missing("the true dynamics do no better than a random policy on these episodes")
    return (success_rate - random_rate) / (oracle_rate - random_rate)
