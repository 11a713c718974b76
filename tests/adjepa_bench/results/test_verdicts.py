"""Each verdict, on a model that is built to have that fault."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from adjepa_bench import make_spec
from adjepa_bench.results.schema import Result, read_results
from adjepa_bench.results.score_specs import Missing
from adjepa_bench.results.verdicts import get_verdict
from adjepa_bench.scores.evaluate import evaluate
from tests.examples import faulty_models
from tests.examples.datasets import make_dataset

TASK = "Synthetic-Linear-dw16-v0"
ADDED_SCORES = ("effect_size", "spread", "leak_latent")


@pytest.fixture(scope="module")
def protocol_1_result(repository):
    return read_results(repository / "tests/adjepa_bench/runner/protocol_1/runs")[0]


@pytest.fixture(scope="module")
def get_result(protocol_1_result):
    """Scores a model, and puts the scores into a result, which is cheaper than running a cell."""
    dataset = make_dataset(TASK, decoder_steps=100)
    dataset = replace(dataset, task=replace(dataset.task, goal=None))

    @cache
    def score(name, has_counterfactuals=True):
        model = getattr(faulty_models, name)(make_spec(TASK, "smoke"))
        flags = dict.fromkeys(("has_counterfactuals", "has_foresee"), has_counterfactuals)
        data = replace(dataset, env_metadata=replace(dataset.env_metadata, **flags))
        evaluation = evaluate(model, data, torch.device("cpu"))
        reasons = {k: v.reason for k, v in evaluation.scores.items() if isinstance(v, Missing)}
        fields = {
            "schema_version": 2,
            "protocol_version": 2,
            "scores": evaluation.scores | dict.fromkeys(reasons),
            "reasons": reasons,
            "factor_scores": evaluation.factor_scores,
        }
        return Result(**protocol_1_result.model_dump() | fields)

    return score


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("Constant", "collapsed"),
        ("NearlyConstant", "collapsed"),
        ("DistractorsOnly", "holds only distractors"),
        ("ScrambledDistractors", "holds only distractors"),
        ("IgnoresActions", "sees the state but ignores actions"),
        ("Inverted", "wrong dynamics"),
        ("DoubledSteps", "wrong dynamics"),
        ("ShortSteps", "imprecise dynamics"),
        ("Drifting", "drifts"),
        ("SeesOneFactor", "sees part of the state"),
        ("Faultless", "no fault found"),
    ],
)
def test_verdict_names_the_fault(get_result, model, expected):
    result = get_result(model)
    verdict = get_verdict(result)
    assert verdict.name == expected, result.scores
    assert verdict.evidence.items() <= result.scores.items() and "sight" in verdict.evidence


def test_partial_sight_names_only_the_factor_that_is_not_seen(get_result):
    assert "least of c_1." in get_verdict(get_result("SeesOneFactor")).explanation


@pytest.mark.parametrize(
    ("model", "expected"), [("IgnoresActions", 0), ("Faultless", 1), ("ShortSteps", 0.4)]
)
def test_effect_size_is_the_ratio_of_the_step_lengths(get_result, model, expected):
    assert get_result(model).scores["effect_size"] == pytest.approx(expected, abs=0.05)


def test_leak_latent_is_the_fraction_of_the_features_that_distractors_cause(get_result):
    assert get_result("Faultless").scores["leak_latent"] == pytest.approx(0, abs=1e-6)
    scores = get_result("ScrambledDistractors").scores
    assert scores["leak_latent"] == pytest.approx(1, abs=0.15) and scores["reject_latent"] < 0.05
    assert get_result("Constant").scores["leak_latent"] is None


def test_spread_is_the_standard_deviation_over_the_rms(get_result):
    assert get_result("Constant").scores["spread"] == 0
    # Distractors that are uniform in [-1, 1] have a standard deviation of 3 ** -0.5.
    expected = 1e-3 * 3**-0.5 / 0.5
    assert get_result("NearlyConstant").scores["spread"] == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("model", ["Constant", "DistractorsOnly", "IgnoresActions", "Inverted"])
def test_result_without_the_diagnostic_scores_gets_the_same_verdict(get_result, model):
    content = get_result(model).model_dump()
    for field in ("scores", "reasons"):
        content[field] = {k: v for k, v in content[field].items() if k not in ADDED_SCORES}
    assert get_verdict(Result(**content)).name == get_verdict(get_result(model)).name


def test_dynamics_are_undetermined_without_counterfactuals(get_result):
    verdict = get_verdict(get_result("Inverted", has_counterfactuals=False))
    assert verdict.name == "undetermined" and "no counterfactual" in verdict.explanation


def test_protocol_1_result_is_undetermined(protocol_1_result):
    assert str(get_verdict(protocol_1_result)).startswith("undetermined. Protocol 1")


def test_verdicts_do_not_import_torch(python):
    code = "import sys, adjepa_bench.results.verdicts; print('torch' in sys.modules)"
    assert python(code).stdout == "False\n"
