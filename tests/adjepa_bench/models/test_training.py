import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from adjepa_bench import ModelError, WorldModel

COSINE = [math.cos(math.pi * step / 40) ** 2 for step in range(20)]


def make_scripted_class(losses, separations, selection="separation"):
    class Scripted(WorldModel):
        """Counts its steps. Each of the four validations reads a given loss and separation."""

        def __init__(self, spec):
            super().__init__(spec)
            self.selection, self.rates, self.gradients = selection, [], []
            self.weight = nn.Parameter(torch.zeros(()))
            self.register_buffer("steps", torch.tensor(0))

        def encode(self, obs, actions):
            return torch.ones(len(obs), 2)

        def predict(self, z, action):
            return z + action[:, None] * torch.tensor([separations[self.steps // 5 - 1], 0])

        def loss(self, batch):
            return 1000 * self.weight

        def validation_loss(self, batch):
            return torch.tensor(float(losses[self.steps // 5 - 1]))

        def make_optimizer(self):
            self.optimizer = super().make_optimizer()
            return self.optimizer

        def after_step(self):
            self.steps += 1
            self.rates.append(self.optimizer.param_groups[0]["lr"])
            self.gradients.append(float(self.weight.grad))

    return Scripted


def record_rates(optimizer):
    rates = []
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    return rates


@pytest.mark.parametrize(
    ("separations", "selection", "step", "collapsed"),
    [
        ([1, 1, 0, 1], "separation", 10, False),
        ([1, 1, 0, 1], "loss", 15, True),
        ([1, 1, 0, 1], "last", 20, False),
        ([1, 1e-4, 0, 1e-3], "separation", 20, True),
    ],
)
def test_checkpoints_are_selected_from_the_second_half(
    fit, separations, selection, step, collapsed
):
    model, run = fit(make_scripted_class([0, 2, 1, 3], separations, selection))
    assert (run.selected_step, int(model.steps), run.collapsed) == (step, step, collapsed)


def test_rate_follows_a_cosine_and_gradients_are_clipped(fit):
    model, _ = fit(make_scripted_class([1] * 4, [1] * 4))
    assert model.rates == pytest.approx([3e-4 * factor for factor in COSINE])
    assert model.gradients == pytest.approx([10] * 20)


@pytest.mark.parametrize("style", ["after_step", "returned", "assigned", "plateau"])
def test_own_schedule_replaces_the_cosine(fit, linear_model, style):
    def get_factor(step):
        return 1 if style == "plateau" else min(1, 0.01 + step / 4)

    class Scheduled(linear_model):
        def make_optimizer(self):
            self.optimizer = torch.optim.AdamW(self.parameters(), 1e-3)
            self.rates = record_rates(self.optimizer)
            if style == "returned":
                return [self.optimizer], [LambdaLR(self.optimizer, get_factor)]
            if style == "plateau":
                self.scheduler = ReduceLROnPlateau(self.optimizer)
            elif style == "after_step":
                self.scheduler = LambdaLR(self.optimizer, get_factor)
            else:
                self.after_step()
            return self.optimizer

        def after_step(self):
            if style == "assigned":
                self.optimizer.param_groups[0]["lr"] = 1e-3 * get_factor(len(self.rates))
            elif style == "plateau":
                self.scheduler.step(-len(self.rates))
            elif style == "after_step":
                self.scheduler.step()

    model, _ = fit(Scheduled)
    assert model.rates == pytest.approx([1e-3 * get_factor(step) for step in range(20)])


def test_two_optimizers_equal_one_with_two_groups(fit, linear_model):
    class OneOptimizer(linear_model):
        def make_optimizer(self):
            groups = [(self.encoder, 1e-1), (self.dynamics, 1e-2)]
            return torch.optim.SGD([{"params": m.parameters(), "lr": lr} for m, lr in groups])

    class TwoOptimizers(linear_model):
        def make_optimizer(self):
            groups = [(self.encoder, 1e-1), (self.dynamics, 1e-2)]
            return tuple(torch.optim.SGD(module.parameters(), lr) for module, lr in groups)

    expected, actual = (fit(cls)[0].state_dict() for cls in (OneOptimizer, TwoOptimizers))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("value", [None, (), "adam"])
def test_invalid_optimizer_is_refused(fit, linear_model, value):
    with pytest.raises(ModelError, match="make_optimizer must return"):
        fit(type("Invalid", (linear_model,), {"make_optimizer": lambda self: value}))


def test_nested_half_precision_state_gives_the_separation_of_its_features(fit, linear_model):
    class Nested(linear_model):
        def encode(self, obs, actions):
            return {"z": torch.ones(len(obs), 2, 1).bfloat16(), "hidden": (obs[:, -1],)}

        def predict(self, state, action):
            z = torch.stack([action == 0, action != 0], dim=1)[..., None].bfloat16()
            return state | {"z": z}

        def get_features(self, state):
            return state["z"]

        def loss(self, batch):
            return self.encoder.weight.square().sum()

    model, run = fit(Nested)
    count = model.spec.action_dim  # Only the pairs with action 0 differ, by a right angle.
    assert run.curve[-1]["separation"] == pytest.approx(2**0.5 * (count - 1) / math.comb(count, 2))


def test_frozen_submodule_keeps_its_mode_and_statistics(fit, linear_model):
    class WithBackbone(linear_model):
        def __init__(self, spec):
            super().__init__(spec)
            self.frozen = (
                nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()).requires_grad_(False).eval()
            )
            self.target = nn.BatchNorm1d(8).requires_grad_(False)  # as an EMA target is
            self.pretrained = nn.BatchNorm1d(8).eval()  # as `from_pretrained` returns it
            self.eval().train().eval()  # The harness checks a model before it trains it.

        def encode(self, obs, actions):
            assert not self.frozen[1].training
            return self.pretrained(self.target(self.frozen(super().encode(obs, actions))))

    model, _ = fit(WithBackbone)
    norms = model.frozen[0], model.target, model.pretrained
    assert [int(norm.num_batches_tracked) for norm in norms] == [0, 40, 40]
    assert not model.frozen[0].running_mean.any()
