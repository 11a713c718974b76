"""Training on one task and scoring on others, and selecting the training data."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import adjepa_bench
from adjepa_bench import UsageError, get_task
from adjepa_bench.data.dataset import Dataset
from adjepa_bench.runner import cell, sweep
from adjepa_bench.scores.probes import ProbeData, compute_ridge_r2
from adjepa_bench.tasks.inspection import inspect_environment

# Its features are the agent's position, displaced by the number of distractor cells.
COUNTING_MODEL = """
import torch
from adjepa_bench import WorldModel

class Model(WorldModel):
    def encode(self, obs, actions):
        frame, axis = obs[:, -1].float(), torch.arange(13.0)
        position = torch.stack([frame[:, 1].sum(2) @ axis, frame[:, 1].sum(1) @ axis], dim=1)
        return position + frame[:, 3].sum((1, 2))[:, None] / 10

    def predict(self, z, action):
        return z
"""


def make_four_rooms(distractor_count):
    task = get_task(f"FourRooms-Distract-n{distractor_count}-v0")
    budget = replace(task.get_budget("smoke"), decoder_steps=100, episode_steps=10)
    return replace(task, goal=None, budgets={"smoke": budget})


def test_decoder_and_probes_are_fitted_on_the_training_task(fast_options):
    Path("counting.py").write_text(COUNTING_MODEL)
    n10, n30 = make_four_rooms(10), make_four_rooms(30)
    models = ["counting.py:Model", "oracle"]
    own, shifted, _, oracle = adjepa_bench.run(models, n10, eval_task=[n10, n30], **fast_options)
    assert (own.eval_task, shifted.task, shifted.eval_task) == (None, n10.id, n30.id)

    # Twenty more distractors move both decoded coordinates by 2 cells.
    dataset = Dataset(n30, inspect_environment(n30), n30.get_budget("smoke"), seed=0)
    variances = dataset.get_split("test")["controllable"][:, :-1].var(axis=(0, 1))
    expected = 1 - np.mean(2**2 / variances)
    assert own.scores["sight"] > 0.99 and oracle.scores["overall"] > 0.98
    assert shifted.scores["recover_latent"] == pytest.approx(expected, abs=0.01)
    assert shifted.scores["sight"] == pytest.approx(expected, abs=0.08)


def test_task_without_a_shift_gives_the_training_tasks_scores(tiny_task, tiny_model, fast_options):
    budgets = {"smoke": replace(tiny_task.get_budget("smoke"), goal_episodes=3)}
    task = replace(get_task(tiny_task.id), budgets=budgets)
    grid = {"eval_task.nuisance_dim": [2, 4]}
    own, same, other = adjepa_bench.run(tiny_model, task, eval_task=task, grid=grid, **fast_options)
    assert same.eval_task_options == {"nuisance_dim": 2} and own.scores["mpc"] is not None
    assert same.scores == pytest.approx(own.scores, abs=1e-6)
    assert other.scores["recover"] != pytest.approx(own.scores["recover"], abs=1e-3)
    assert "another number" in other.reasons["reject"]


def test_shifted_probe_agrees_with_scikit_learn():
    rng, episode = np.random.default_rng(0), np.arange(2000) // 10
    weights, x = rng.normal(size=(4, 1)), rng.normal(size=(2000, 4))
    shifted_x = 2 * rng.normal(size=x.shape) + 1
    y, shifted_y = x @ weights, shifted_x @ (weights + 0.3)
    expected = r2_score(shifted_y, LinearRegression().fit(x, y).predict(shifted_x))
    data = ProbeData(torch.tensor(shifted_x), {"y": torch.tensor(shifted_y)}, episode)
    scores = compute_ridge_r2(torch.tensor(x), {"y": torch.tensor(y)}, episode, data)
    assert scores["y"] == pytest.approx(expected, abs=1e-4) and expected < 0.9


def test_stored_weights_are_reused_until_they_change(run_tiny, tiny_task, tiny_model, monkeypatch):
    eval_task = get_task(tiny_task, nuisance_speed=3.0)
    models = [tiny_model, "blind"]
    trained = run_tiny(models, precision="float32")
    with monkeypatch.context() as patch:
        patch.setattr(cell, "fit", None)
        results = run_tiny(models, eval_task=eval_task)
    assert results[::2] == trained
    assert [r.weights_sha256 for r in results[1::2]] == [r.weights_sha256 for r in trained]
    notes = [row.note for row in adjepa_bench.compare(*models, scores=("sight",))]
    assert sorted(notes) == ["", f"scored on {tiny_task.id} (nuisance_speed=3.0)"]

    (retrained,) = run_tiny(tiny_model, precision="bfloat16")
    shifted = run_tiny(tiny_model, eval_task=eval_task)[1]
    assert shifted.weights_sha256 == retrained.weights_sha256 != trained[0].weights_sha256


def test_shard_keeps_a_cell_with_its_evaluations(cli, tiny_task, monkeypatch):
    monkeypatch.setattr(sweep, "resolve_tasks", lambda *_: [tiny_task])
    flags = "--eval-task any --eval-task.nuisance-speed 2 3 --seed 0 1 --shard 1/2 --json"
    completed = cli(*f"run --model blind --budget smoke --no-controls --threads 1 {flags}".split())
    assert [(r["seed"], r["eval_task_options"]) for r in completed.json()] == [
        (1, options) for options in ({}, {"nuisance_speed": 2.0}, {"nuisance_speed": 3.0})
    ]


def test_failed_training_fails_its_evaluations(run_tiny, tiny_task, examples):
    with pytest.raises(adjepa_bench.CellsFailed, match=r"scored on .*training task has no result"):
        run_tiny(f"{examples}/models.py:Raises", eval_task=get_task(tiny_task, nuisance_dim=4))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eval_task": "FourRooms-Distract-n0-v0"}, "must have the observation space"),
        ({"eval_task": "Synthetic-Continuous-dw16-v0"}, "must have the action space"),
        ({"grid": {"eval_task.nuisance_dim": [4]}}, "but no eval_task"),
        ({"policy": "smoth"}, "smooth"),
        ({"policy": "smooth", "dataset": "data.npz"}, "only one"),
    ],
)
def test_invalid_request_is_refused_before_training(run_tiny, options, cause):
    with pytest.raises(UsageError, match=cause):
        run_tiny("centered", **options)
    assert not list(Path().iterdir())


def test_exported_dataset_trains_the_same_weights(run_tiny, tiny_task, tiny_model):
    path = adjepa_bench.export(tiny_task, "data.npz", budget="smoke")
    (expected,), (result,) = run_tiny(tiny_model), run_tiny(tiny_model, dataset=path)
    assert (result.weights_sha256, result.scores) == (expected.weights_sha256, expected.scores)
    assert result.task_options.keys() == {"dataset_sha256"}


def test_policy_changes_only_the_training_data(run_tiny, tiny_task, tiny_model):
    models = [tiny_model, "blind"]
    uniform, smooth = (run_tiny(models, policy=p, eval_task=tiny_task) for p in (None, "smooth"))
    assert [result.task_options for result in smooth] == [{"policy": "smooth"}] * 2
    assert smooth[0].weights_sha256 != uniform[0].weights_sha256
    assert smooth[1].scores == uniform[1].scores
