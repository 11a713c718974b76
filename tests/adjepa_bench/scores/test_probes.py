"""The paper's scores, and `leak`."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import scale

import adjepa_bench
from adjepa_bench.scores import probes

EXACT = "exact_models.py:Exact"


def test_action_only_control_passes_only_the_papers_probes(get_result):
    result = get_result("action-only")
    scores = result.scores
    assert scores["recover"] == pytest.approx(0.81, abs=0.02)
    assert abs(scores["reject"]) < 0.01 and abs(scores["excess"]) < 0.01
    assert scores["effect"] == pytest.approx(0, abs=1e-6) and scores["overall"] == 0
    assert scores["leak"] is None and "hardly varies" in result.reasons["leak"]


def test_freeway_action_floor_is_near_the_papers():
    task = adjepa_bench.get_task("Freeway-RAM-fs4-v0")
    budget = task.get_budget("quick")
    env, rng = task.make_env("test"), np.random.default_rng(0)
    actions, deltas = rng.integers(3, size=(6, budget.episode_steps)), []
    for seed, plan in enumerate(actions):
        env.reset(seed=seed)
        deltas += [env.step(action)[4]["delta_controllable"][0] for action in plan]
    design = np.eye(3)[actions.ravel()]
    assert Ridge().fit(design, deltas).score(design, deltas) == pytest.approx(0.757, abs=0.03)


def test_untrained_control_passes_the_probes_and_has_high_leak(get_result):
    scores = get_result("untrained").scores
    assert scores["overall"] <= 0.05
    assert scores["recover"] > 0.75 and scores["reject"] < 0.01 and scores["leak"] > 0.8


@pytest.mark.parametrize("model", [EXACT, "oracle"])
def test_exact_dynamics_have_the_known_probe_scores(get_result, model):
    scores = get_result(model).scores
    assert min(scores["overall"], scores["steering_centered"]) >= 0.98
    assert scores["leak"] < 1e-6 and scores["rollout_error"] < 0.05
    assert max(abs(scores["steering_random"]), abs(scores["steering_permuted"])) < 0.06
    assert scores["recover_centered"] == pytest.approx(0.96, abs=0.01)
    assert scores["recover_latent"] > 0.999


def test_distractors_times_the_action_pass_reject_and_fail_leak(get_result):
    scores = get_result(EXACT, leaky=True).scores
    assert max(scores["reject_centered"], scores["reject_state_centered"]) < 0.01
    assert scores["leak"] > 0.9


@pytest.mark.parametrize("factor", [1000.0, 0.001])
def test_feature_scale_changes_no_score(get_result, factor):
    scaled, plain = get_result(EXACT, leaky=True, scale=factor), get_result(EXACT, leaky=True)
    assert scaled.reasons == plain.reasons
    for name in plain.scores.keys() - plain.reasons.keys():
        assert scaled.scores[name] == pytest.approx(plain.scores[name], abs=1e-3, rel=1e-3), name


def test_wide_features_keep_their_probe_scores_and_distances(get_result):
    wide, plain = get_result(EXACT, leaky=True, tile_count=4), get_result(EXACT, leaky=True)
    assert wide.latent_size == 4 * 384
    for name in ("sight", "recover", "recover_latent", "leak", "separation"):
        assert wide.scores[name] == pytest.approx(plain.scores[name], abs=0.03), name


def test_probe_equals_scikit_learn_with_folds_split_by_episode(monkeypatch):
    rng, episode = np.random.default_rng(0), np.arange(600) // 20
    x = rng.normal(size=(600, 12)) * rng.uniform(0.1, 9, 12) + rng.normal(size=(30, 12))[episode]
    y = (x @ rng.normal(size=(12, 3)) + 9 * rng.normal(size=(600, 3))) * [1, 100, 0.01]
    monkeypatch.setattr(probes, "PENALTIES", (0.1,))
    folds = PredefinedSplit(episode % 5)
    expected = r2_score(scale(y), cross_val_predict(Ridge(0.1 * 480), scale(x), scale(y), cv=folds))
    features, targets = (torch.tensor(np.hstack([values, np.ones((600, 1))])) for values in (x, y))
    assert probes.compute_ridge_r2(features, {"y": targets}, episode)["y"] == pytest.approx(
        expected
    )


def test_probe_gains_nothing_by_identifying_episodes():
    episode = np.arange(600) // 20
    labels = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))[episode]
    assert probes.compute_ridge_r2(torch.eye(30)[episode], {"y": labels}, episode)["y"] <= 0
