import pytest
import torch
from torch import nn

from adjepa_bench import Run, Spec, TrainingData, WorldModel, get_task
from adjepa_bench.data.dataset import Dataset
from adjepa_bench.models.checkpoints import Checkpoint
from adjepa_bench.tasks.inspection import inspect_environment


@pytest.fixture(scope="session")
def linear_model():
    """A base class that trains in milliseconds, and draws random numbers as it does."""

    class LinearModel(WorldModel):
        selection = "last"

        def __init__(self, spec, config=None):
            super().__init__(spec, config)
            self.encoder = nn.Linear(spec.observation_space.shape[0], 8)
            self.dynamics = nn.Linear(8 + spec.action_dim, 8)

        def encode(self, obs, actions):
            return self.encoder(obs[:, -1])

        def predict(self, z, action):
            return self.dynamics(torch.cat([z, self.spec.action_vectors(action)], dim=1))

        def loss(self, batch):
            z, target = (self.encode(*batch.history(step)) for step in (0, 1))
            prediction = self.predict(z + 0.1 * torch.randn_like(z), batch.action(0))
            return (prediction - target.detach()).square().mean()

    return LinearModel


@pytest.fixture(scope="session")
def set_up_training():
    """Return (model, data, run) for a model class on the `smoke` budget of 20 batches."""

    def set_up(model_class, checkpoint=None, on_step=None, task_id="Synthetic-Linear-dw2-v0"):
        def report(stage, done, total):
            if on_step and stage == "training":
                on_step(done)

        task = get_task(task_id)
        dataset = Dataset(task, inspect_environment(task), task.get_budget("smoke"), 0, report)
        torch.manual_seed(0)
        model = model_class(Spec.of(task, dataset.env_metadata, dataset.budget))
        run = Run(0, torch.device("cpu"), checkpoint=checkpoint and Checkpoint(checkpoint, "same"))
        data = TrainingData(dataset, model.context, model.uses_reward, run.device, True)
        return model, data, run

    return set_up


@pytest.fixture(scope="session")
def fit(set_up_training):
    """Return a trained model and its `Run`. It takes the arguments of `set_up_training`."""

    def fit_model(*args, **kwargs):
        model, data, run = set_up_training(*args, **kwargs)
        model.fit(data, run)
        return model, run

    return fit_model
