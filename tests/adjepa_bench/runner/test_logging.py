"""`--log`, read back with the real libraries. W&B is offline."""

import sys
from pathlib import Path

import numpy as np
import pytest

import adjepa_bench
from adjepa_bench import CellsFailed, UsageError
from tests.examples.logs import read_curve, read_tensorboard, read_wandb

FAILS_AFTER_STEP_12 = """
    def loss(self, batch, loss=loss):
        if batch.progress > 0.6 and Path("fault").exists():
            raise RuntimeError("fault")
        return loss(self, batch)
"""


@pytest.fixture(autouse=True)
def offline_wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / ".wandb-home"))
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def test_resumed_cell_is_logged_once_and_trains_the_same_weights(run_tiny, write_model):
    model = write_model("mine.py", 2, FAILS_AFTER_STEP_12)
    options = {"batches": 20, "log": ["tensorboard", "wandb"]}
    Path("fault").touch()
    with pytest.raises(CellsFailed, match="fault"):
        run_tiny(model, **options)
    (event_directory,) = Path("runs/logs/tensorboard").glob("*/*/*")
    assert [step for step, _ in read_tensorboard(event_directory)["train/loss"]] == [5, 10]
    (first_path,) = Path("runs/logs/wandb").glob("offline-run-*/*.wandb")
    first = read_wandb(first_path)
    assert [row["step"] for row in first.rows] == [5, 10] and first.exit_code == 1
    first_path.unlink()

    Path("fault").unlink()
    (result,) = run_tiny(model, **options)
    log_files = set(Path("runs/logs").rglob("*"))
    assert run_tiny(model, **options) == [result] and set(Path("runs/logs").rglob("*")) == log_files
    assert run_tiny(model, batches=20, out="unlogged")[0].weights_sha256 == result.weights_sha256

    scalars = read_tensorboard(event_directory)
    (second,) = map(read_wandb, Path("runs/logs/wandb").glob("offline-run-*/*.wandb"))
    for name in ("loss", "validation_loss", "separation"):
        expected = read_curve(Path("runs", *event_directory.parts[-3:]), name)
        np.testing.assert_allclose(scalars[f"train/{name}"], expected, rtol=1e-6)
        assert [(row["step"], row[f"train/{name}"]) for row in second.rows] == expected
    assert scalars["scores/sight"] == [(20, pytest.approx(result.scores["sight"]))]
    assert second.summary["scores/sight"] == result.scores["sight"] and second.exit_code == 0
    assert (second.record.run_id, second.config["budget"]) == (first.record.run_id, "smoke-20")


def test_finished_cell_and_its_evaluation_are_logged_later(run_tiny, tiny_task, examples):
    model = f"{examples}/models.py:OwnLoop"
    run_tiny(model)
    eval_task = adjepa_bench.get_task(tiny_task, nuisance_dim=4)
    _, shifted = run_tiny(model, eval_task=eval_task, log="tensorboard")
    own_scalars, shifted_scalars = map(
        read_tensorboard, sorted(Path("runs/logs/tensorboard").glob("*/*/*"))
    )
    assert [step for step, _ in own_scalars["train/loss"]] == [1, 2, 3, 4, 5]
    assert shifted_scalars["scores/sight"] == [(5, pytest.approx(shifted.scores["sight"]))]
    assert "train/loss" not in shifted_scalars


def test_failure_to_log_keeps_the_result(run_tiny, tiny_model):
    Path("runs/logs").mkdir(parents=True)
    Path("runs/logs/tensorboard").touch()
    with pytest.raises(CellsFailed, match="cannot log to tensorboard") as failure:
        run_tiny(tiny_model, log="tensorboard")
    Path("runs/logs/tensorboard").unlink()
    assert run_tiny(tiny_model, log="tensorboard") == failure.value.results
    (directory,) = Path("runs/logs/tensorboard").glob("*/*/*")
    assert {"train/separation", "scores/overall"} <= read_tensorboard(directory).keys()


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_missing_library_is_reported_before_training(run_tiny, monkeypatch, name):
    with monkeypatch.context() as patch, pytest.raises(UsageError, match=rf'install ".\[{name}]"'):
        patch.setitem(sys.modules, name, None)
        run_tiny("centered", log=name)
    assert not list(Path().iterdir())
