"""The defining properties of `anchored`."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from adjepa_baselines.anchored.anchor import Anchor
from adjepa_baselines.anchored.model import Anchored
from adjepa_bench import Batch, make_spec

VECTORS = make_spec("Synthetic-Linear-dw2-v0", "smoke")
GRID = make_spec("FourRooms-Distract-n30-v0", "smoke")
PIXELS = replace(VECTORS, observation_space=Box(0, 255, (36, 50, 3), np.uint8))


def make_batch(obs, actions, context=1):
    return Batch(obs, actions, None, torch.ones(actions.shape, dtype=torch.bool), context, 0)


def make_model_and_batch(spec):
    torch.manual_seed(0)
    model, space = Anchored(spec), spec.observation_space
    space.seed(0)
    frames = model.context + model.horizon
    obs = torch.tensor(np.array([[space.sample() for _ in range(frames)] for _ in range(4)]))
    return model, make_batch(obs, torch.randint(5, (4, frames - 1)), model.context)


def compute_feature_gradient(anchor, n_distractors):
    """The anchor's gradient on the features of one FourRooms state, over all of its actions."""
    env = gym.make("FourRooms-Distract-n30-v0", n_distractors=n_distractors)
    pairs = [[env.reset(seed=0)[0], env.step(action)[0]] for action in range(5)]
    batch = make_batch(torch.tensor(np.array(pairs)), torch.arange(5)[:, None])
    features = torch.ones(8, requires_grad=True)
    loss = anchor(features.expand(5, 1, 8), GRID.action_vectors(batch.actions), batch)
    return torch.autograd.grad(1e6 * loss, features)[0]


@pytest.mark.parametrize("centered", [True, False])
def test_feature_gradient_ignores_distractors_only_if_centered(
    centered,
):
    torch.manual_seed(0)
    anchor = Anchor(GRID, 8, reach=1, centered=centered, standardized=True).eval()
    clean, distracted = (compute_feature_gradient(anchor, n) for n in (0, 30))
    assert clean.norm() > 0.01
    assert ((clean - distracted).norm() < 1e-3 * clean.norm()) == centered


def test_anchor_loss_is_invariant_to_entry_scale():
    torch.manual_seed(0)
    anchor = Anchor(VECTORS, 8, reach=1, centered=True, standardized=True)
    anchor.patterns.weight.data.zero_()
    features, actions = torch.zeros(64, 3, 8), torch.randint(5, (64, 3))
    vectors, obs = VECTORS.action_vectors(actions), torch.randn(64, 4, 64)
    obs[..., 32:] *= 100
    assert anchor(features, vectors, make_batch(obs, actions)).item() == pytest.approx(1, abs=0.01)
    obs[..., 32:] = 0
    loss = anchor.eval()(features, vectors, make_batch(obs, actions))
    assert loss.item() == pytest.approx(0.5, abs=0.01)


def test_anchor_variance_averages_calibration_batches_only():
    torch.manual_seed(0)
    anchor = Anchor(VECTORS, 8, reach=1, centered=True, standardized=True)
    actions = torch.randint(5, (4, 1))
    for progress, change in ((0.0, 1.0), (0.01, 3.0), (0.02, 100.0), (0.9, 100.0)):
        obs = torch.tensor([0, change])[:, None].expand(4, 2, 64)
        batch = replace(make_batch(obs, actions), progress=torch.tensor(progress))
        anchor(torch.zeros(4, 1, 8), VECTORS.action_vectors(actions), batch)
    torch.testing.assert_close(anchor.variance, torch.full((64,), (1 + 9) / 2))


@pytest.mark.parametrize(("spec", "expected"), [(GRID, False), (PIXELS, False), (VECTORS, True)])
def test_forward_loss_trains_encoder_only_on_float_observations(spec, expected):
    model, batch = make_model_and_batch(spec)
    terms = model.loss(batch)
    first = next(model.encoder.parameters())
    has_gradient = {
        name: bool(torch.autograd.grad(term, first, retain_graph=True)[0].any())
        for name, term in terms.items()
    }
    assert has_gradient == {"anchor": True, "inverse": True, "forward": expected}


def test_predicted_memory_equals_next_encoded_memory():
    model, batch = make_model_and_batch(PIXELS)
    obs, actions = batch.history()
    z = model.eval().encode(obs[:, :-1], actions[:, :-1])
    features = model.resolved_config.features
    predicted, encoded = model.predict(z, actions[:, -1]), model.encode(obs, actions)
    torch.testing.assert_close(predicted[:, features:], encoded[:, features:])


def test_fourrooms_latent_size_is_at_most_64():
    model, batch = make_model_and_batch(GRID)
    assert model.eval().encode(*batch.history()).shape[1] <= 64
