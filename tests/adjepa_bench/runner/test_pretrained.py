"""`score` and `load_model`."""

import contextlib
import runpy
from pathlib import Path

import pytest
import torch

import adjepa_bench
from adjepa_bench import ModelError


@pytest.fixture
def model_class(write_model):
    write_model("mine.py")
    return runpy.run_path("mine.py")["Model"]


@pytest.fixture
def spec(tiny_task):
    return adjepa_bench.make_spec(tiny_task, "smoke")


@pytest.fixture
def score_tiny(tiny_task, fast_options):
    return lambda model, **options: adjepa_bench.score(model, tiny_task, **fast_options | options)


def test_saved_weights_score_as_in_training_by_name_and_as_an_object(
    run_tiny, score_tiny, tiny_task
):
    (trained,) = run_tiny("centered", config={"latent_dim": 8})
    (directory,) = Path("runs").glob("centered*/*/*")
    frozen = score_tiny("centered", weights=directory)
    assert frozen.scores == trained.scores and frozen.training.loop == "elsewhere"
    model = adjepa_bench.load_model("centered", directory, tiny_task, budget="smoke")
    assert score_tiny(model).scores == trained.scores
    assert {result.label for result in adjepa_bench.read_results("runs")} == {
        "centered (latent_dim=8)",
        "centered (latent_dim=8, frozen)",
    }


def test_score_command_reports_unusable_weights(cli, run_tiny):
    run_tiny("centered", config={"latent_dim": 2})
    (directory,) = Path("runs").glob("centered*/*/*")
    torch.save({}, "pickled.pt")
    for arguments, cause in (
        ([], "give its weights"),
        (["--weights", "pickled.pt"], "safetensors"),
        (["--weights", directory], "does not fit"),
    ):
        completed = cli("score", "--model", "centered", "--budget", "smoke", *arguments)
        assert completed.status == 2 and cause in completed.err


def test_scoring_an_object_changes_neither_it_nor_the_random_state(model_class, spec, score_tiny):
    model = model_class(spec)
    model.offset.eval()
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    random_state = torch.get_rng_state()
    contexts = (contextlib.nullcontext(), torch.inference_mode(), torch.autocast("cpu"))
    results = []
    for context in contexts:
        with context:
            results.append(score_tiny(model))
    assert results[0].scores == results[1].scores == results[2].scores
    assert model.training and model.encoder.training and not model.offset.training
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)


def test_object_whose_saved_weights_score_differently_is_refused(model_class, spec, score_tiny):
    class Scaled(model_class):
        gain = 1.0

        def predict(self, z, action):
            return self.gain * z

    model = Scaled(spec)
    model.gain = 2.0
    with pytest.raises(ModelError, match="predict differs after saving and loading"):
        score_tiny(model)
    assert not adjepa_bench.read_results("runs")


def test_objects_that_cannot_be_rebuilt_are_scored_as_they_are(model_class, spec, score_tiny):
    class Sliced(model_class):
        def __init__(self, spec, config=None, width=1):
            super().__init__(spec, config)
            self.width = width

        def get_features(self, state):
            return state[:, : self.width]

    resized = model_class(spec)
    resized.encoder = torch.nn.Linear(resized.encoder.in_features, 3)
    resized.offset = torch.nn.Linear(spec.action_dim, 3)
    assert [score_tiny(m).latent_size for m in (Sliced(spec, width=2), resized)] == [2, 3]


def test_object_keeps_its_dtype(model_class, spec, score_tiny):
    model = model_class(spec).to(torch.bfloat16)
    assert score_tiny(model).latent_size == 2 and model.encoder.weight.dtype == torch.bfloat16


def test_class_that_loads_its_own_weights_needs_none(model_class, spec, score_tiny):
    source = model_class(spec)

    class Pretrained(adjepa_bench.WorldModel):
        def __init__(self, spec, config=None):
            super().__init__(spec, config)
            self.network = model_class(spec)
            self.network.load_state_dict(source.state_dict())

        def encode(self, obs, actions):
            return self.network.encode(obs, actions)

        def predict(self, z, action):
            return self.network.predict(z, action)

    assert score_tiny(Pretrained).scores == score_tiny(source).scores
