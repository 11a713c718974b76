"""What can be tested of CUDA graph capture without a GPU. benchmarks/gpu.py has the rest."""

import random
from dataclasses import replace

import pytest
import torch
from torch.optim.lr_scheduler import StepLR

from adjepa_baselines.jepa_variants import Gated
from adjepa_bench import ModelError, list_models
from adjepa_bench.models.capture import check_capture, requests_capture
from adjepa_bench.models.registry import find_model
from adjepa_bench.models.step import TrainingStep
from adjepa_bench.models.training import run_loop

TRAINED_MODELS = [
    name for name in list_models(adapters=False) if find_model(name).load().is_trained()
]


@pytest.mark.parametrize("name", TRAINED_MODELS)
def test_every_trained_model_can_be_captured(set_up_training, name):
    model, data, run = set_up_training(
        find_model(name).load(), task_id="Synthetic-Continuous-dw16-v0"
    )
    model.batch_size = 4
    assert requests_capture(model)
    check_capture(model, data, run)


def test_static_step_equals_the_eager_step(set_up_training, linear_model):
    class Ramped(linear_model):
        capturable, learning_rate = True, 0.01

        def loss(self, batch):
            assert (batch.progress.dtype, batch.progress.shape) == (torch.float32, ())
            return {"ramped": batch.progress * super().loss(batch)}

    def train(capture):
        model, data, run = set_up_training(Ramped)
        run_loop(model, data, run, capture)
        return model.state_dict(), run.curve

    torch.testing.assert_close(train(True), train(False), atol=1e-6, rtol=1e-5)


def test_static_step_reads_nothing_on_the_host(set_up_training, linear_model):
    """A tensor on `meta` has no values, so any read raises an error."""

    class Capturable(linear_model):
        capturable = True

        def make_optimizer(self):  # No fused optimizer runs on meta.
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            optimizer.step = lambda: None
            return optimizer

    model, data, _ = set_up_training(Capturable)
    data._device = meta = torch.device("meta")
    step = TrainingStep(model.to(meta), lambda: torch.autocast("cpu", enabled=False))
    step.make_static(meta)
    sampler = data.make_device_sampler(1, None, 2)
    sampler.load_indices(2)
    step(sampler.gather_batch())
    assert step.pop_loss_sums()["loss"].is_meta and model.encoder.weight.grad.is_meta


def test_subclass_in_another_package_must_request_capture_itself(set_up_training):
    class Inheriting(Gated):
        def loss(self, batch):
            return super().loss(replace(batch, progress=float(batch.progress)))

    class Declaring(Inheriting):
        capturable = True

    model, data, run = set_up_training(Inheriting)
    assert model.capturable and not requests_capture(model)
    check_capture(model, data, run)
    with pytest.raises(ModelError, match=r"test_capture.py:\d+ moves data"):
        check_capture(*set_up_training(Declaring))


def increment(model, batch):
    model.count += 1
    return 2 if model.count > 1000 else 1  # No operator differs in the first steps.


def rebind_buffer(model, batch):
    model.average = 0.9 * model.average + 0.1
    return model.average


def rebind_data(model, batch):
    model.average.data = 0.9 * model.average + 0.1
    return model.average


def decay_rate(model, batch):
    model.optimizer.param_groups[0]["lr"] *= 0.9
    return 1


@pytest.mark.parametrize(
    ("get_weight", "message"),
    [
        (increment, "changes model.count"),
        (rebind_buffer, "changes model._buffers.average"),
        (rebind_data, "changes model._buffers.average"),
        (decay_rate, "sets the learning rate"),
        (lambda model, batch: random.random() > 1e-9, "python random state"),
        (lambda model, batch: random.SystemRandom().random(), "consecutive steps differ"),
        (lambda model, batch: min(batch.progress, 0.5), "moves data"),
        (lambda model, batch: batch.progress.tolist(), "moves data"),
        (lambda model, batch: batch.actions[batch.real].sum(), "moves data"),
        (lambda model, batch: torch.tensor([1.0, 2.0]).sum(), "moves data"),
    ],
)
def test_frozen_python_value_is_named(set_up_training, linear_model, get_weight, message):
    class Unsafe(linear_model):
        capturable, count = True, 0

        def __init__(self, spec):
            super().__init__(spec)
            self.register_buffer("average", torch.zeros(()))

        def make_optimizer(self):
            self.optimizer = super().make_optimizer()
            return self.optimizer

        def loss(self, batch):
            return super().loss(batch) * get_weight(self, batch)

    with pytest.raises(ModelError, match=message):
        check_capture(*set_up_training(Unsafe))


def test_own_scheduler_prevents_capture(set_up_training, linear_model):
    class Scheduled(linear_model):
        capturable = True

        def make_optimizer(self):
            return (optimizer := super().make_optimizer()), StepLR(optimizer, 1000)

    with pytest.raises(ModelError, match="scheduler"):
        check_capture(*set_up_training(Scheduled))


def test_check_changes_neither_the_model_nor_the_random_state(set_up_training, linear_model):
    class OneHot(linear_model):
        capturable = True

        def predict(self, z, action):
            vectors = torch.nn.functional.one_hot(action, self.spec.action_dim)
            return self.dynamics(torch.cat([z, vectors], dim=1))

    def train(check):
        model, data, run = set_up_training(OneHot)
        check(model, data, run)
        model.fit(data, run)
        return model.state_dict()

    torch.testing.assert_close(train(check_capture), train(lambda *_: None), atol=0, rtol=0)
