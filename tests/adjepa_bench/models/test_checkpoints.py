"""An interrupted training ends with the weights of an uninterrupted one."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR

from adjepa_baselines.jepa_variants import Centered
from adjepa_bench.models.training import run_loop


def interrupt_at_13(step):
    if step == 13:
        raise InterruptedError


@pytest.fixture
def resume(set_up_training, tmp_path):
    """Assert that resuming is exact, and return the first step that ran after the interruption."""

    def train(make_class, name, on_step, capture, **options):
        random.seed(0)
        np.random.seed(0)
        model, data, run = set_up_training(make_class(), tmp_path / name, on_step, **options)
        model.selection = "last"
        run_loop(model.train(), data, run, capture)
        return model.state_dict(), run.curve

    def compare(make_class, capture=False, **options):
        steps = []
        with pytest.raises(InterruptedError):
            train(make_class, "interrupted", interrupt_at_13, capture, **options)
        actual = train(make_class, "interrupted", steps.append, capture, **options)
        expected = train(make_class, "uninterrupted", None, capture, **options)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
        return steps[0]

    return compare


def test_convolutional_model_resumes(resume):
    assert resume(lambda: Centered, task_id="DMC-ReacherEasy-Occluded-v0") == 11


def test_static_step_resumes(resume, linear_model):
    assert resume(lambda: linear_model, capture=True) == 11


def test_two_optimizers_and_a_scheduler_resume(resume, linear_model):
    class Scheduled(linear_model):
        def make_optimizer(self):
            adam = torch.optim.Adam(self.encoder.parameters())
            self.scheduler = OneCycleLR(adam, 0.1, total_steps=21)  # It also changes the betas.
            return adam, torch.optim.SGD(self.dynamics.parameters(), 0.1, momentum=0.9)

        def after_step(self):
            self.scheduler.step()

    assert resume(lambda: Scheduled) == 11


def increment(model):
    model.count += 1
    return model.count


def increment_in_dict(model):
    model.counts["steps"][0] += 1
    return model.counts["steps"][0]


def increment_in_class(model):
    type(model).shared_count += 1
    return model.shared_count


@pytest.mark.parametrize(
    ("get_value", "first_step"),
    [
        (increment, 11),
        (increment_in_dict, 11),
        (lambda model: random.random() + np.random.rand(), 11),
        (lambda model: model.history.append(0) or len(model.history), 1),
        (lambda model: model.plain_tensor.add_(1).clone(), 1),
        (lambda model: model.rng.random(), 1),
        (lambda model: next(model.iterator), 1),
        (increment_in_class, 1),
        ("closure", 1),
    ],
)
def test_python_state_is_restored_or_the_cell_restarts(resume, linear_model, get_value, first_step):
    def make_class():  # A new class for each run, as a new process would import.
        counter = itertools.count()

        class Stateful(linear_model):
            shared_count = 0

            def __init__(self, spec):
                super().__init__(spec)
                self.count, self.counts, self.history = 0, {"steps": [0]}, []
                self.plain_tensor, self.rng = torch.zeros(()), np.random.default_rng(0)
                self.iterator = iter(range(100))

            def loss(self, batch):
                return super().loss(batch) * get_value(self)

        class WithClosure(linear_model):
            def loss(self, batch):
                return super().loss(batch) * next(counter)

        return WithClosure if get_value == "closure" else Stateful

    assert resume(make_class) == first_step
