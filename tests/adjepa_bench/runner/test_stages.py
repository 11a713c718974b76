"""Training and scoring are separate stages, and the saved weights are what is scored."""

import json
import shutil
from pathlib import Path

import pytest

import adjepa_bench
from adjepa_baselines.jepa_variants import Centered
from adjepa_bench import CellsFailed
from adjepa_bench.protocol import PROTOCOL_VERSION

TASK = "Synthetic-Linear-dw2-v0"
RELEASED_PROJECT = Path(__file__).with_name("protocol_1")
RELEASED_CENTERED_SOURCE = "7586a3a31afe11b6"


def test_released_results_of_a_users_model_are_scored_without_training(fast_options):
    shutil.copytree(RELEASED_PROJECT, ".", dirs_exist_ok=True)
    (directory,) = Path("runs").glob("*-Linear-*/*/*")
    old_files = {path.name: path.read_bytes() for path in directory.iterdir()}
    (old,) = adjepa_bench.read_results(directory)

    (new,) = adjepa_bench.run("linear.py:Linear", TASK, **fast_options)
    assert not Path("trained").exists()
    assert (old.protocol_version, new.protocol_version) == (1, PROTOCOL_VERSION)
    assert (new.training, new.seconds.train) == (old.training, old.seconds.train)
    assert (new.training_hardware or new.hardware) == old.hardware
    assert new.scores["separation"] == pytest.approx(old.scores["separation"], rel=1e-4)
    for name in ("weights.safetensors", "curve.csv"):
        assert (directory / name).read_bytes() == old_files[name]
    (superseded,) = Path("runs/.superseded").iterdir()
    assert {path.name: path.read_bytes() for path in superseded.iterdir()} == old_files

    with pytest.raises(CellsFailed, match="differs after saving and loading"):
        adjepa_bench.run("linear.py:UnsavedGain", TASK, **fast_options)


@pytest.mark.parametrize(
    ("changes", "is_trained_again"),
    [
        ({}, False),
        ({"model_source": "0123456789abcdef"}, True),
        ({"data_fingerprint": "0123456789abcdef"}, True),
    ],
)
def test_released_result_of_a_baseline_is_reused_if_it_is_of_version_1(
    run_tiny, monkeypatch, changes, is_trained_again
):
    (expected,) = run_tiny("centered", config={"latent_dim": 2})
    (path,) = Path("runs").rglob("result.json")
    released = json.loads(next(RELEASED_PROJECT.rglob("result.json")).read_text())
    content = {name: expected.model_dump()[name] for name in released}
    content |= {"schema_version": 1, "protocol_version": 1}
    path.write_text(json.dumps(content | {"model_source": RELEASED_CENTERED_SOURCE} | changes))
    steps = []
    monkeypatch.setattr(Centered, "after_step", lambda self: steps.append(1))
    (result,) = run_tiny("centered", config={"latent_dim": 2})
    assert bool(steps) == is_trained_again and result.model_source == "v1"
    assert is_trained_again or result.scores == expected.scores


def test_failure_during_scoring_does_not_repeat_a_models_own_training(write_model, run_tiny):
    suffix = """
    def fit(self, data, run):
        data.sample()
        run.log(1, loss=0.25)
        with Path("fits").open("a") as file:
            file.write("x")

    def project(self, z):
        if not Path("repaired").exists():
            raise MemoryError
        return z
"""
    model = write_model("mine.py", 2, suffix)
    with pytest.raises(CellsFailed, match="MemoryError"):
        run_tiny(model)
    Path("repaired").touch()
    assert run_tiny(model)[0].training.batches == 1 and Path("fits").read_text() == "x"
    assert next(Path("runs").rglob("curve.csv")).read_text().split() == ["step,loss", "1,0.25"]
    assert not list(Path("runs").rglob("*.trained"))


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("self.gain = 2.0", "predict differs after saving and loading"),
        ("self.register_buffer('extra', torch.ones(1))", "cannot load the saved weights"),
    ],
)
def test_learned_values_that_do_not_reload_are_refused(write_model, run_tiny, statement, cause):
    suffix = f"""
    gain = 1.0
    def predict(self, z, action): return self.gain * z
    def fit(self, data, run): {statement}
"""
    with pytest.raises(CellsFailed, match=f"{cause}.*register_buffer"):
        run_tiny(write_model("mine.py", 2, suffix))
    assert not adjepa_bench.read_results("runs")


def test_batch_dependent_model_is_refused_before_training(write_model, run_tiny):
    suffix = """
    def predict(self, z, action): return z.roll(-1, 0)
    def after_step(self): Path("trained").touch()
"""
    with pytest.raises(CellsFailed, match="other rows of its batch"):
        run_tiny(write_model("mine.py", 2, suffix))
    assert not Path("trained").exists()


def test_only_the_supervised_control_receives_factors(run_tiny):
    class Subclass(adjepa_bench.models.registry.find_model("supervised").load()):
        def fit(self, data, run):
            assert data.sample().controllable is None

    assert [result.training.batches for result in run_tiny(["supervised", Subclass])] == [5, 1]
