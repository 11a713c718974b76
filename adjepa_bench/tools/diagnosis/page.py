"""Compute the sections of a diagnosis, and render them as HTML."""

import math
from collections.abc import Callable
from functools import partial

from adjepa_bench.report.templating import render_template
from adjepa_bench.results.schema import Result
from adjepa_bench.results.score_specs import HEADLINE, SCORE_SPECS, Missing
from adjepa_bench.results.verdicts import get_verdict
from adjepa_bench.runner.workers import Failure, call_catching_errors
from adjepa_bench.scores.context import ScoringContext
from adjepa_bench.scores.plans import get_effect_horizons
from adjepa_bench.scores.ranking import PlanEffects, predict_plan_effects
from adjepa_bench.tools.diagnosis import accuracy, animations, figures, sensitivity

PAGE_HEADER = "<!doctype html>\n<!-- Written by adjepa-bench diagnose. -->\n"
_SCORE_TOLERANCE = 0.05  # Rounding and renderers differ between machines.

_SectionMaker = Callable[[], figures.Section | Missing]


def render_page(result: Result, context: ScoringContext) -> str:
    """Return the page of `result`, whose model and data are those of `context`."""
    context.dataset.report("fitting the decoder", 0, 1)
    (effects,) = predict_plan_effects(context, [context.decoder])
    makers: dict[str, _SectionMaker] = {
        "Decoded state": partial(accuracy.plot_decoded_state, result, context),
        "Effect of each action": partial(accuracy.plot_action_effects, context),
        "Error against horizon": partial(accuracy.plot_horizon_errors, context, effects),
        "Rollouts": partial(_try_section, animations.animate_rollouts, context),
        "Planning": partial(_try_section, animations.animate_planner, context),
        "What the features respond to": partial(
            _try_section, sensitivity.plot_sensitivity, context
        ),
    }
    sections = {}
    for index, (title, make_section) in enumerate(makers.items()):
        context.dataset.report("drawing", index, len(makers))
        sections[title] = make_section()

    verdict = get_verdict(result)
    variables = {
        "result": result,
        "verdict": verdict,
        "headline": [name for name in HEADLINE if name not in verdict.evidence],
        "specs": SCORE_SPECS,
        "mismatches": _find_mismatches(result, context, effects),
        "sections": sections,
        "figures": figures,
    }
    package = "adjepa_bench.tools.diagnosis"
    return PAGE_HEADER + render_template("diagnosis.html.j2", variables, package)


def _try_section(
    make_section: Callable[[ScoringContext], figures.Section | Missing], context: ScoringContext
) -> figures.Section | Missing:
    """Return the section, or its error.

    These sections ask what no score does: that a user's environment render, and that a model
    encode an observation that its environment cannot produce.
    """
    section = call_catching_errors(make_section, context)
    return Missing(f"it failed with {section.message}") if isinstance(section, Failure) else section


def _find_mismatches(
    result: Result, context: ScoringContext, effects: PlanEffects | None
) -> dict[str, float]:
    """Return each recomputed `effect_H` that differs from the stored one."""
    mismatches = {}
    for horizon in get_effect_horizons(context.dataset):
        name, value = f"effect_{horizon}", effects and effects.compute_r2(horizon)[0]
        if not isinstance(value, float) or (stored := result.scores[name]) is None:
            continue
        if not math.isclose(value, stored, rel_tol=_SCORE_TOLERANCE, abs_tol=_SCORE_TOLERANCE):
            mismatches[name] = value
    return mismatches
