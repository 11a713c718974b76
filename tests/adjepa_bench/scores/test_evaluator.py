"""What the harness gives a model during scoring, and what it accepts back."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import adjepa_bench
from adjepa_bench import ModelError, WorldModel
from adjepa_bench.scores.evaluator import ModelEvaluator
from adjepa_bench.scores.transitions import TransitionIndex
from tests.examples.exact_models import Exact

GRID = "FourRooms-Distract-n30-v0"


@given(st.integers(0, 2**31), st.integers(1, 300), st.integers(1, 50))
def test_batches_cover_each_row_once_and_hold_no_nearby_time_steps(seed, step_count, max_size):
    rng = np.random.default_rng(seed)
    is_chosen = rng.random((5, step_count)) < rng.random()
    is_chosen[0, 0] = True
    rows = TransitionIndex(None, *is_chosen.nonzero())
    batches = list(rows.iterate_batches(max_size))
    assert sorted(np.concatenate(batches)) == list(range(len(rows)))
    for batch in batches:
        positions = np.sort(1000 * rows.episode[batch] + rows.time[batch])
        assert len(batch) <= max_size and (np.diff(positions) > 32).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_state_is_returned_in_its_own_dtype_and_shape(score_ranking, dtype):
    class Tokens(Exact):
        def encode(self, obs, actions):
            return [super().encode(obs, actions)["position"].to(dtype)[:, :, None]]

        def predict(self, z, action):
            assert z[0].dtype == dtype and z[0].shape == (len(action), 2, 1)
            position = z[0][..., 0].long()
            target = position + self.moves[action]
            z[0][..., 0] = position.where(self.walls[*target.T, None], target)  # in place
            return z

        get_features = WorldModel.get_features

    assert score_ranking(Tokens(adjepa_bench.make_spec(GRID, "smoke"))).scores["overall"] >= 0.98


class Base(WorldModel):
    context = 2

    def encode(self, obs, actions):
        return obs[:, -1, 3].flatten(1).float()

    def predict(self, z, action):
        return z


def test_inferred_actions_may_equal_float64_bounds_rounded_to_float32():
    class Constant(Base):
        def infer_actions(self, obs):
            return obs[:, 1:]

    spec = replace(adjepa_bench.make_spec(GRID, "smoke"), action_space=Box(-0.4, 0.4, (2,), float))
    evaluator = ModelEvaluator(Constant(spec), torch.device("cpu"))
    bounds = torch.tensor([-0.4, 0.4]).expand(3, 2, 2)
    assert torch.equal(evaluator.infer_actions(bounds), bounds[:, 1:])
    with pytest.raises(ModelError, match="outside Box"):
        evaluator.infer_actions(1.001 * bounds)


def roll_rows(shift):
    return lambda self, z, action: z.roll(shift, 0)


def add_previous_call(self, z, action):
    self.previous = z + 0.01 * getattr(self, "previous", z).mean(0)
    return self.previous


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        ("predict", roll_rows(-1), "predict changes with the other rows"),
        ("predict", roll_rows(2), "predict changes with the other rows"),
        ("predict", lambda self, z, a: z - 0.01 * z.mean(0), "predict changes with the other rows"),
        ("predict", lambda self, z, a: F.batch_norm(z, None, None, training=True), "running stat"),
        ("predict", lambda self, z, a: z / len(z), "predict changes with the other rows"),
        ("predict", lambda self, z, a: z + torch.arange(len(z))[:, None], "the other rows"),
        ("predict", lambda self, z, a: z + 0.01 * torch.randn_like(z), "differs between two calls"),
        ("predict", add_previous_call, "predict differs between two calls"),
        ("predict", lambda self, z, a: z.squeeze(), r"predict returned shape \[169\]"),
        ("predict", lambda self, z, a: (z, z), "predict returned tuple"),
        ("predict", lambda self, z, a: z / 0, "predict returned NaN"),
        ("encode", lambda self, obs, a: obs[:, 0], "encode must return a float tensor"),
        ("encode", lambda self, obs, a: obs.numpy(), "encode returned ndarray"),
        ("encode", lambda self, obs, a: torch.zeros(len(obs), 2**18 + 1), "Define get_features"),
        ("get_features", lambda self, state: state[:, :0], "returned 0 values"),
        ("infer_actions", lambda self, obs: torch.full((len(obs), 1), 5), "outside Discrete"),
        ("infer_actions", lambda self, obs: torch.full((len(obs), 1), 0.5), "outside Discrete"),
        ("infer_actions", lambda self, obs: torch.zeros(len(obs)), "infer_actions returned shape"),
        ("infer_actions", lambda self, obs: torch.randint(5, (len(obs), 1)), "between two calls"),
    ],
)
def test_contract_violation_is_refused_before_scoring(score_ranking, method, function, message):
    model = type("Faulty", (Base,), {method: function})(adjepa_bench.make_spec(GRID, "smoke"))
    with pytest.raises(ModelError, match=message):
        score_ranking(model)
