from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from adjepa_baselines.prior_work.repo import RePo
from adjepa_baselines.prior_work.rssm import Dreamer
from adjepa_baselines.prior_work.tia import TIA
from adjepa_bench import Batch, make_spec

DISCRETE = replace(
    make_spec("Synthetic-Linear-dw2-v0", "smoke"),
    observation_space=Box(-np.inf, np.inf, (16,), np.float32),
    action_space=Discrete(4),
)
CONTINUOUS = replace(DISCRETE, action_space=Box(np.float32([0, -3]), np.float32([4, 1])))


def sample_actions(spec, *shape):
    if spec.discrete:
        return torch.randint(4, shape)
    return torch.tensor(spec.action_space.low) + 4 * torch.rand(*shape, 2)


@pytest.mark.parametrize("spec", [DISCRETE, CONTINUOUS], ids=["discrete", "continuous"])
def test_trained_filter_recovers_executed_actions(spec):
    torch.manual_seed(0)
    model, effects = Dreamer(spec), torch.randn(spec.action_dim, 16)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)

    def sample_windows(window_count, frame_count):
        """Each frame is a linear function of the action before it."""
        actions = sample_actions(spec, window_count, frame_count)
        return spec.action_vectors(actions) @ effects, actions[:, 1:]

    for _ in range(60):
        obs, actions = sample_windows(16, 3)
        batch = Batch(obs, actions, None, torch.ones(16, 2, dtype=torch.bool), 1, 1.0)
        optimizer.zero_grad()
        sum(model.loss(batch).values()).backward()
        optimizer.step()
    obs, actions = sample_windows(40, model.context)
    inferred = model.eval().infer_actions(obs)
    if spec.discrete:
        assert (inferred == actions).float().mean() > 0.9
    else:
        assert (inferred - actions).square().mean() < 0.5 * actions.var((0, 1)).mean()


@pytest.mark.parametrize("spec", [DISCRETE, CONTINUOUS], ids=["discrete", "continuous"])
@pytest.mark.parametrize(
    ("model_class", "config"), [(Dreamer, {}), (RePo, {}), (TIA, {}), (TIA, {"centered": True})]
)
def test_inferred_actions_are_valid_repeatable_and_row_independent(model_class, config, spec):
    torch.manual_seed(0)
    model = model_class(spec, model_class.Config(**config)).eval()
    with torch.inference_mode():
        obs = torch.randn(4, model.context, 16)
        inferred = model.infer_actions(obs)
    assert inferred.shape == (4, model.context - 1, *spec.action_space.shape)
    assert inferred.numpy().dtype == spec.action_space.dtype
    assert all(action in spec.action_space for action in inferred.flatten(0, 1).numpy())
    assert torch.equal(model.infer_actions(obs), inferred)
    other_rows = torch.cat([obs[:1], 10 * torch.randn(3, model.context, 16)])
    assert torch.equal(model.infer_actions(other_rows)[0], inferred[0])
    assert all(parameter.grad is None for parameter in model.parameters())
