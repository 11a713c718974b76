"""`sight`, `effect` and `overall`, on models whose scores are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score

import adjepa_bench
from adjepa_bench import WorldModel
from adjepa_bench.protocol import NULL_CONTROLS
from adjepa_bench.scores.plans import get_simulated_plans
from adjepa_bench.scores.ranking import compute_displacements
from tests.examples.datasets import make_dataset
from tests.examples.exact_models import MOVES, WALLS, Exact
from tests.examples.null_models import ActionSum, RandomOffsets

GRID, SYNTHETIC = "FourRooms-Distract-n30-v0", "Synthetic-Nonlinear-dw16-v0"
REACHER, FREEWAY = "DMC-ReacherEasy-Occluded-v0", "Freeway-RAM-fs4-v0"
EXACT = "exact_models.py:Exact"
SHORTCUTS = [
    "stale-frame",
    "null_models.py:ActionLog",
    "null_models.py:ActionSum",
    "null_models.py:FrameTimesAction",
    "null_models.py:PackedDigits",
    "null_models.py:RandomRecurrent",
]


@pytest.mark.parametrize(
    ("model", "task"),
    [*((model, SYNTHETIC) for model in SHORTCUTS), *((model, GRID) for model in SHORTCUTS[:2])],
)
def test_model_without_dynamics_sees_the_state_but_has_no_overall(score_ranking, model, task):
    scores = score_ranking(model, task).scores
    assert scores["sight"] > 0.6 and scores["overall"] <= 0.05


@pytest.mark.parametrize("task", [SYNTHETIC, REACHER, FREEWAY])
def test_only_the_oracle_control_has_overall(score_ranking, task):
    assert score_ranking("oracle", task).scores["overall"] >= 0.98
    for model in (
        "blind",
        "untrained",
        "null_models.py:PixelsAndActions",
    ):
        assert score_ranking(model, task).scores["overall"] <= 0.05, model


def test_random_dynamics_have_no_overall_on_average(score_ranking):
    """A single random draw can be partly right, and is then scored as partly right."""
    overalls = []
    for seed in range(3):
        torch.manual_seed(seed)
        model = RandomOffsets(adjepa_bench.make_spec(SYNTHETIC, "smoke"))
        overalls.append(score_ranking(model, SYNTHETIC).scores["overall"])
    assert np.mean(overalls) <= 0.05


def test_arbitrary_inferred_actions_are_replaced_by_resampled_ones(score_ranking):
    evaluation = score_ranking("null_models.py:RandomInference", SYNTHETIC)
    assert evaluation.scoring.decoder_actions == "resampled"
    assert evaluation.scores["overall"] <= 0.05


def test_decoder_fitted_with_executed_actions_learns_the_dynamics_for_stale_frame(get_result):
    result = get_result("stale-frame")
    assert result.scores["effect_executed"] > 0.3 and result.scores["effect"] < 0.05
    assert result.scores["sight_executed"] > result.scores["sight"]
    assert result.scoring.decoder_actions == "resampled"


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"action_count": 15},
        {"noise_count": 500},
        {"one_hot": True, "noise_count": 500},
        {"tile_count": 16},
    ],
    ids=str,
)
def test_exact_model_scores_one_whatever_else_its_features_hold(score_ranking, config):
    assert score_ranking(EXACT, **config).scores["overall"] >= 0.98


def test_few_informative_features_survive_the_reduction_of_thousands(score_ranking):
    assert score_ranking(EXACT, noise_count=3000).scores["sight"] >= 0.98


def test_effects_equal_r2_of_the_centered_outcomes_of_the_rules(score_ranking):
    """The inverted model's outcomes are computed here from the rules, with no decoder."""
    dataset = make_dataset(GRID)
    simulated, test = get_simulated_plans(dataset), dataset.get_split("test")
    std = dataset.get_split("decoder")["controllable"].reshape(-1, 2).std(0)

    def compute_outcomes(direction, horizon):
        starts = test["controllable"][simulated["episode"], simulated["time"]].astype(int)
        positions = starts[:, None].repeat(8, axis=1)
        for step in range(horizon):
            targets = positions + direction * MOVES.numpy()[simulated["plans"][:, :, step]]
            positions = np.where(
                WALLS.numpy()[targets[..., :1], targets[..., 1:]], positions, targets
            )
        return ((positions - positions.mean(1, keepdims=True)) / std).reshape(-1, 2)

    scores = score_ranking(EXACT, inverted=True).scores
    for horizon in (1, 4, 16):
        true, predicted = (compute_outcomes(direction, horizon) for direction in (1, -1))
        expected = r2_score(true, predicted, multioutput="variance_weighted")
        assert scores[f"effect_{horizon}"] == pytest.approx(expected, abs=0.02)
    assert scores["effect_1"] < -1 and scores["effect"] == scores["overall"] == 0


def test_factor_scores_separate_a_hidden_factor_from_an_ignored_action(score_ranking):
    class HidesColumn(Exact):
        def get_features(self, state):
            return state["position"][:, :1]

    class IgnoresVerticalMoves(Exact):
        def predict(self, z, action):
            return super().predict(z, action.where(action > 1, 4))

    spec = adjepa_bench.make_spec(GRID, "smoke")
    evaluation = score_ranking(HidesColumn(spec))
    row, column = (evaluation.factor_scores[name] for name in ("row", "column"))
    assert min(row.sight, row.effect) > 0.98 and max(column.sight, column.effect) < 0.1
    assert evaluation.scores["sight"] == pytest.approx(0.5, abs=0.1)
    row, column = score_ranking(IgnoresVerticalMoves(spec)).factor_scores.values()
    assert min(row.sight, column.sight) > 0.98 and row.effect < 0.05 < 0.5 < column.effect


def test_decoder_is_fitted_with_inferred_actions(score_ranking):
    class InfersMoves(ActionSum):
        def infer_actions(self, obs):
            indices = obs[:, :, 1].flatten(2).argmax(2).diff(dim=1)
            matches = indices[..., None] == MOVES @ torch.tensor([13, 1])
            return matches.float().argmax(2)

    evaluation = score_ranking(InfersMoves(adjepa_bench.make_spec(GRID, "smoke")))
    assert evaluation.scoring.decoder_actions == "inferred" and evaluation.scores["effect_1"] > 0.6


def test_decoder_windows_have_uniform_actions_in_the_padding_too(score_ranking):
    class RecordsActions(Exact):
        first_actions = []

        def encode(self, obs, actions):
            is_padding = (obs[:, 0] == obs[:, 1]).flatten(1).all(1)
            self.first_actions += actions[is_padding, 0].tolist()
            return super().encode(obs, actions)

    spec = adjepa_bench.make_spec(GRID, "smoke")
    score_ranking(RecordsActions(spec, Exact.Config(action_count=15)))
    # 100 decoder episodes have 15 padded windows each. Executed padding is always action 4.
    np.testing.assert_allclose(np.bincount(RecordsActions.first_actions)[:4], 300, atol=60)


def test_wrapping_factor_is_unwrapped_along_a_plan():
    rng = np.random.default_rng(0)
    starts, steps = rng.uniform(0, 172, (20, 2)), rng.uniform(-80, 80, (20, 8, 16, 2))
    paths = starts[:, None, None] + steps.cumsum(2)
    paths[..., 1] %= 172
    displacements = compute_displacements(torch.tensor(paths), torch.tensor(starts), (0, 172))
    np.testing.assert_allclose(displacements, steps.cumsum(2))


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_scores_that_do_not_apply_are_null_with_a_reason(get_result, examples):
    clean = get_result("action-only", "FourRooms-Distract-n0-v0")
    assert {"reject", "reject_state", "leak"} <= set(clean.reasons)
    assert clean.reasons["mpc"] == clean.reasons["mpc_latent"] == "this task has no goal"
    plain = get_result("models.py:Tiny", f"{examples}/envs.py:Walk-v0")
    assert plain.scores["sight"] > 0.9 and plain.scores["overall"] is None
    assert all("counterfactual" in plain.reasons[name] for name in ("overall", "effect", "leak"))

    one_step = get_result("oracle", f"{examples}/envs.py:BranchingWalk-v0")
    assert one_step.scores["overall"] > 0.98 and "twins" in one_step.reasons["leak"]
    assert one_step.scores["effect"] == one_step.scores["effect_1"]
    assert one_step.scoring.effect_horizons == [1] and "foresee" in one_step.reasons["effect_16"]


def test_trained_baseline_beats_every_null_control(tmp_path):
    task = adjepa_bench.get_task("Synthetic-Linear-dw2-v0")
    budget = replace(task.get_budget("smoke"), batches=300, goal_episodes=10)
    task = replace(task, budgets={"smoke": budget})
    options = {"budget": "smoke", "out": tmp_path, "controls": False, "jobs": 1, "threads": 1}
    trained, *controls = adjepa_bench.run(["anchored", *NULL_CONTROLS], task, **options)
    for name in ("overall", "control", "control_latent"):
        assert trained.scores[name] > max(control.scores[name] for control in controls) + 0.4


def test_supervised_control_learns_from_factors_that_no_other_model_gets(tmp_path):
    class RecordsFactors(WorldModel):
        def encode(self, obs, actions):
            return obs[:, 0]

        def predict(self, z, action):
            return z

        def fit(self, data, run):
            assert data.sample().controllable is None

    task = adjepa_bench.get_task("Synthetic-Linear-dw2-v0")
    task = replace(
        task, goal=None, budgets={"smoke": replace(task.get_budget("smoke"), batches=200)}
    )
    options = {"budget": "smoke", "out": tmp_path, "controls": False, "jobs": 1, "threads": 1}
    supervised, _ = adjepa_bench.run(["supervised", RecordsFactors], task, **options)
    assert supervised.scores["overall"] > 0.7
