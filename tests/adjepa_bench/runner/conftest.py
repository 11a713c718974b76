"""A task that is scored in a fraction of a second, and a model file to run on it."""

from dataclasses import replace
from pathlib import Path

import pytest

import adjepa_bench
from adjepa_bench.runner.plots import save_score_plots

MODEL_SOURCE = """
from pathlib import Path
import torch
from torch import nn
from adjepa_bench import WorldModel

class Model(WorldModel):
    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.encoder = nn.Linear(spec.observation_space.shape[0], {width})
        self.offset = nn.Linear(spec.action_dim, self.encoder.out_features)

    def encode(self, obs, actions):
        return self.encoder(obs[:, -1].to(self.encoder.weight.dtype))

    def predict(self, z, action):
        return z + self.offset(self.spec.action_vectors(action).to(z.dtype))

    def loss(self, batch):
        z, z_next = (self.encode(*batch.history(step)) for step in (0, 1))
        return (self.predict(z, batch.action()) - z_next).square().mean()
"""


@pytest.fixture(scope="session")
def tiny_task():
    task = adjepa_bench.get_task("Synthetic-Linear-dw2-v0")
    budget = replace(
        task.get_budget("smoke"), batches=5, decoder_steps=5, decoder_episodes=6, test_episodes=6
    )
    return replace(task, goal=None, budgets={"smoke": replace(budget, episode_steps=20)})


@pytest.fixture
def tiny_model(examples):
    return f"{examples}/models.py:Tiny"


@pytest.fixture
def fast_options(tmp_path, monkeypatch):
    """Options that `run` and `score` share. The working directory becomes an empty one."""
    monkeypatch.chdir(tmp_path)
    return {"budget": "smoke", "controls": False, "threads": 1, "device": "cpu"}


@pytest.fixture
def with_plots(monkeypatch):
    """Undoes the session's `skip_plots`."""
    monkeypatch.setattr("adjepa_bench.runner.sweep.save_score_plots", save_score_plots)


@pytest.fixture
def run_tiny(tiny_task, fast_options):
    def run(model, **options):
        return adjepa_bench.run(model, tiny_task, **fast_options | {"jobs": 1} | options)

    return run


@pytest.fixture
def write_model(fast_options):
    """Write a class `Model` whose latent size is the expression `width`, followed by `suffix`."""

    def write(path, width=2, suffix=""):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(MODEL_SOURCE.format(width=width) + suffix)
        return f"{path}:Model"

    return write
