"""The sections that plot the decoded state and the predicted effects against the true ones."""

import numpy as np
import torch
from torch import Tensor

from adjepa_bench.centering import subtract_mean
from adjepa_bench.results.schema import Result
from adjepa_bench.results.score_specs import EFFECT_HORIZONS, Missing
from adjepa_bench.scores.context import (
    CONSTANT_STATE,
    NO_COUNTERFACTUALS,
    NO_EFFECT,
    ScoringContext,
)
from adjepa_bench.scores.ranking import (
    PlanEffects,
    compute_displacements,
    compute_r2,
    predict_decoded_paths,
)
from adjepa_bench.scores.transitions import TransitionIndex
from adjepa_bench.tools.diagnosis.figures import (
    Chart,
    Figure,
    Section,
    Series,
    format_score_or_missing,
    make_chart,
    make_identity_chart,
)

_ROW_COUNT = 256  # test rows in each chart
_MAX_CHART_COUNT = 64  # in a section
_MAX_POINT_COUNT = 1000  # in a chart
_COLOR_COUNT = 6  # the template's classes factor-0 to factor-5
_MIN_ROLLOUT_COUNT = 32
_MIN_PLOTTED_R2 = -1.0


def sample_rows(rows: TransitionIndex, count: int) -> TransitionIndex:
    """Return at most `count` of `rows`, the same ones on every call."""
    return rows[np.sort(np.random.default_rng(0).permutation(len(rows))[:count])]


def plot_decoded_state(result: Result, context: ScoringContext) -> Section:
    rows, names = (
        sample_rows(context.test_rows, _ROW_COUNT),
        context.dataset.env_metadata.factor_names,
    )
    true, decoded = rows.get("controllable"), context.decoder.decode(context.encode(rows)).cpu()
    sights = [result.factor_scores[name].sight for name in names]
    # A constant factor has no sight, and is the first to be left out.
    by_sight = np.argsort([np.inf if sight is None else sight for sight in sights], kind="stable")
    charts = [
        make_identity_chart(
            names[column],
            [Series(true[:, column], decoded[:, column], "points")],
            "true",
            "decoded",
            f"sight {format_score_or_missing(sights[column])}",
        )
        for column in sorted(by_sight[:_MAX_CHART_COUNT])
    ]
    description = (
        f"Each point is one of {len(rows)} test observations. The points lie on the diagonal if "
        "the features hold a factor, and on a horizontal line if they do not."
    )
    if len(charts) < len(names):
        description += f" These are the {len(charts)} of {len(names)} factors with the least sight."
    return Section(description, [Figure(charts=charts)])


def plot_action_effects(context: ScoringContext) -> Section | Missing:
    env_metadata, columns = context.dataset.env_metadata, context.decoder.units.varying_columns
    if not env_metadata.has_counterfactuals:
        return NO_COUNTERFACTUALS
    if not len(columns):
        return CONSTANT_STATE
    predicted, true = _compute_action_effects(context, sample_rows(context.test_rows, _ROW_COUNT))
    names = [env_metadata.factor_names[column] for column in columns.tolist()]
    is_discrete = context.evaluator.model.spec.discrete
    charts = [
        make_identity_chart(
            f"action {index}" if is_discrete else f"action dimension {index}",
            _make_factor_series(true[:, index], predicted[:, index], names),
            "true effect",
            "predicted effect",
            "R² "
            + format_score_or_missing(
                compute_r2((predicted - true)[:, index], true[:, index], NO_EFFECT)[0]
            ),
        )
        for index in range(min(true.shape[1], _MAX_CHART_COUNT))
    ]
    definition = (
        "An action's effect is the next state under it, less the mean over all actions."
        if is_discrete
        else "A dimension's effect is the slope of the next state along it, fitted in each state "
        f"on the {len(context.evaluator.candidates)} candidate actions."
    )
    description = (
        f"{definition} Each point is one factor in one test state, in standard deviations. A "
        "horizontal line means that the action is ignored; any other departure from the diagonal "
        "means wrong dynamics, or a factor that is not seen."
    )
    if len(charts) < true.shape[1]:
        description += f" These are the first {len(charts)} of {true.shape[1]} dimensions."
    return Section(description, [Figure(charts=charts)])


def _compute_action_effects(context: ScoringContext, rows: TransitionIndex) -> list[Tensor]:
    """Return the predicted and the true effects: [N, actions or dimensions, varying factors]."""
    candidates, starts = context.evaluator.candidates, rows.get("controllable")
    plans = candidates.expand(len(rows), *candidates.shape)[:, :, None]
    true_paths = (starts[:, None] + rows.get("counterfactuals"))[:, :, None]
    (predicted_paths,) = predict_decoded_paths(context, [context.decoder], rows, plans, true_paths)
    effects = []
    for paths in (predicted_paths, true_paths.to(context.device)):
        moves = compute_displacements(paths, starts, context.dataset.env_metadata.periods)
        effects.append(subtract_mean(context.decoder.units.scale_differences(moves))[:, :, 0].cpu())
    if context.evaluator.model.spec.discrete:
        return effects
    regression = torch.linalg.pinv((candidates - candidates.mean(0)).float(), rtol=1e-5)
    return [regression @ values for values in effects]


def _make_factor_series(x: Tensor, y: Tensor, names: list[str]) -> list[Series]:
    """Return the points [N, C] with a color for each factor, or in one color if there are many."""
    if len(names) <= _COLOR_COUNT:
        return [
            Series(x[:, column], y[:, column], "points", f"factor-{column}", name)
            for column, name in enumerate(names)
        ]
    indices = np.random.default_rng(0).permutation(x.numel())[:_MAX_POINT_COUNT].tolist()
    return [Series(x.flatten()[indices], y.flatten()[indices], "points")]


def plot_horizon_errors(context: ScoringContext, effects: PlanEffects | None) -> Section | Missing:
    if not len(context.decoder.units.varying_columns):
        return CONSTANT_STATE
    figures = [Figure(charts=[_make_rollout_error_chart(context)])]
    description = (
        "The first chart has the RMS error of open-loop rollouts along the executed actions, in "
        "standard deviations. Step 0 is the decoder's own error."
    )
    r2_values = (
        [effects.compute_r2(h + 1)[0] for h in range(effects.true.shape[2])] if effects else []
    )
    r2_by_step = {h + 1: r2 for h, r2 in enumerate(r2_values) if not isinstance(r2, Missing)}
    if r2_by_step:
        steps, values = list(r2_by_step), np.maximum(list(r2_by_step.values()), _MIN_PLOTTED_R2)
        series = [
            Series([0, steps[-1]], [0, 0], "dashed", "reference", "no effect predicted"),
            Series(steps, values, label="model"),
            Series(steps, values, "points"),
        ]
        note = f"floored at {_MIN_PLOTTED_R2:g}" * (min(r2_by_step.values()) < _MIN_PLOTTED_R2)
        figures.append(Figure(charts=[make_chart("effect", series, "step", "R²", note, [1])]))
        description += (
            " The second has the R² of the random plans' effects, whose values at steps "
            f"{', '.join(str(h) for h in EFFECT_HORIZONS if h in steps)} give the effect score."
        )
    return Section(description, figures)


def _make_rollout_error_chart(context: ScoringContext) -> Chart:
    episodes, units = context.test_rows.episodes, context.decoder.units
    horizon = max(EFFECT_HORIZONS)
    while horizon > 1 and len(TransitionIndex.of(episodes, horizon)) < _MIN_ROLLOUT_COUNT:
        horizon -= 1
    rows = sample_rows(TransitionIndex.of(episodes, horizon), _ROW_COUNT)
    predicted, true = (
        units(paths.to(context.device)).cpu()
        for paths in predict_executed_paths(context, rows, horizon)
    )
    model_error, static_error = (
        (paths - true).double().square().mean((0, 2)).sqrt()
        for paths in (predicted, predicted[:, :1])
    )
    steps = np.arange(horizon + 1)
    series = [
        Series(steps, static_error, "dashed", "reference", "no change predicted"),
        Series(steps, model_error, label="model"),
    ]
    return make_chart("state", series, "step", "RMS error", y_values=[0, 0.1])


def predict_executed_paths(
    context: ScoringContext, rows: TransitionIndex, horizon: int
) -> tuple[Tensor, Tensor]:
    """Return the decoded and the true state along the executed actions: [N, 1 + horizon, C]."""
    actions = torch.stack([rows.get("actions", step) for step in range(horizon)], dim=1)
    true = torch.stack([rows.get("controllable", step) for step in range(horizon + 1)], dim=1)
    decoder = context.decoder
    (paths,) = predict_decoded_paths(context, [decoder], rows, actions[:, None], true[:, None, 1:])
    start = decoder.decode(context.encode(rows))
    return torch.cat([start[:, None], paths[:, 0]], dim=1).cpu(), true
