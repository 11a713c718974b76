from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from adjepa_baselines.raw_dynamics import RawDynamics
from adjepa_bench import Batch, make_spec

SPEC = make_spec("Synthetic-Linear-dw2-v0", "smoke")


def test_vector_latent_is_standardized_observation():
    torch.manual_seed(0)
    model, obs = RawDynamics(SPEC), 3 + 5 * torch.randn(50, 1, 64)
    model.encode(obs, None)
    expected = (obs - obs.mean(0)) / obs.std(0, correction=0)
    torch.testing.assert_close(model.eval().encode(obs, None), expected[:, 0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(64, 64, 3), (64, 64, 1), (224, 40, 4)])
def test_pixel_latent_is_bounded_and_predict_shifts_frames(shape):
    model = RawDynamics(replace(SPEC, observation_space=Box(0, 255, shape, np.uint8))).eval()
    obs = torch.randint(256, (2, 4, *shape), dtype=torch.uint8)
    z, next_z = model.encode(obs[:, :3], None), model.encode(obs[:, 1:], None)
    assert 512 < z.shape[1] <= 1024
    known = 2 * z.shape[1] // 3
    torch.testing.assert_close(model.predict(z, torch.tensor([0, 1]))[:, :known], next_z[:, :known])


def test_training_learns_effect_of_each_action():
    torch.manual_seed(0)
    model = RawDynamics(SPEC, RawDynamics.Config(rollout=1))
    effects, actions = torch.randn(5, 64), torch.arange(5).repeat(8)[:, None]
    optimizer = model.make_optimizer()

    def sample_batch():
        obs = torch.randn(40, 1, 64)
        obs = torch.cat([obs, obs + effects[actions]], dim=1)
        return Batch(obs, actions, None, actions >= 0, 1, 0.0)

    for _ in range(60):
        optimizer.zero_grad()
        model.loss(sample_batch())["forward"].backward()
        optimizer.step()
    batch = sample_batch()
    z, next_z = (model.eval().encode(*batch.history(step)) for step in (0, 1))
    error = (model.predict(z, batch.action()) - next_z).square().mean()
    assert error < 0.1 * (z - next_z).square().mean()
