"""The defining properties of `foreground`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from adjepa_baselines.foreground.dynamics import RecurrentDynamics
from adjepa_baselines.foreground.model import Foreground
from adjepa_baselines.foreground.slowness import SlownessLoss
from adjepa_bench import Batch, make_spec

FRAME_COUNT = Foreground.context + Foreground.horizon
VECTOR_SPACE = Box(-np.inf, np.inf, (3,), np.float32)
IMAGE_SPACE = Box(0, 255, (32, 32, 3), np.uint8)


def make_model(observation_space, **settings):
    torch.manual_seed(0)
    spec = replace(
        make_spec("Synthetic-Continuous-dw16-v0", "smoke"),
        observation_space=observation_space,
        action_space=Box(-1, 1, (1,), np.float32),
    )
    return Foreground(spec, Foreground.Config(features=8, memory=8, **settings))


def make_batch(obs, actions, progress=0.0):
    real = torch.ones(actions.shape[:2], dtype=torch.bool)
    return Batch(obs, actions, None, real, Foreground.context, progress)


def train_model(model, sample_windows, step_count=150):
    optimizer = model.make_optimizer()
    # As in the shared loop, the decay lets the moving statistics catch up with the weights.
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for step in range(step_count):
        optimizer.zero_grad()
        sum(model.loss(make_batch(*sample_windows(), step / step_count)).values()).backward()
        optimizer.step()
        scheduler.step()
    return model.eval()


def sample_confounded_vectors():
    """Entry 0 integrates the actions. Entries 1 and 2 rotate, and the policy reads entry 1."""
    angles = 2 * torch.pi * torch.rand(8, 1) + 1.5 * torch.arange(FRAME_COUNT)
    actions = 0.6 * angles[:, :-1].cos() + 0.8 * (torch.rand(8, FRAME_COUNT - 1) - 0.5)
    positions = torch.cat([torch.randn(8, 1), actions], dim=1).cumsum(1)
    return torch.stack([positions, angles.cos(), angles.sin()], dim=-1), actions[..., None]


@pytest.mark.parametrize("fit_policy", [True, False])
def test_filter_suppresses_confounder_only_if_policy_is_fitted(fit_policy):
    model = make_model(VECTOR_SPACE, fit_policy=fit_policy)
    train_model(model, sample_confounded_vectors)
    agent_gain, *distractor_gains = model.filter.gains
    assert agent_gain > 0.05  # The policy leaves 0.23 of the variance, and gains start at 0.
    assert (max(distractor_gains) < 0.5 * agent_gain) == fit_policy


def sample_frames():
    """The action sets a red square's next brightness. Green noise covers the whole frame."""
    actions = 2 * torch.rand(4, FRAME_COUNT, 1) - 1
    frames = torch.zeros(4, FRAME_COUNT, 32, 32, 3)
    frames[..., 1] = 255 * torch.rand(4, FRAME_COUNT, 32, 32)
    frames[:, :, :16, :16, 0] = 128 + 127 * actions[..., None]
    return frames.byte(), actions[:, 1:]


def test_pixel_filter_keeps_actuated_color_at_positions_that_never_showed_it():
    model = train_model(make_model(IMAGE_SPACE), sample_frames)
    frames = torch.zeros(3, 32, 32, 3, dtype=torch.uint8)
    frames[1, 24:, 24:, 0] = frames[2, 24:, 24:, 1] = 255
    black, red, green = model.filter(frames)
    assert (green - black).norm() < 0.2 * (red - black).norm()

    obs, actions = make_batch(*sample_frames()).history()
    assert (model.infer_actions(obs) - actions).square().mean() < 0.25 * actions.var()


def sample_delayed_frames():
    """An action sets green's next change, and red's change one step later, at half the size."""
    actions = 2 * torch.rand(4, FRAME_COUNT + 1, 1) - 1
    positions = actions.cumsum(1)[..., None]
    frames = torch.full((4, FRAME_COUNT, 32, 32, 3), 128.0)
    frames[:, :, :16, :16, 0] += 12 * positions[:, :-1]
    frames[:, :, 16:, :, 1] += 24 * positions[:, 1:]
    return frames.clamp(0, 255).byte(), actions[:, 2:]


@pytest.mark.parametrize(("filter_delay", "expected_channel"), [(0.0, 1), (1.0, 0)])
def test_filter_delay_selects_color_that_responds_late(filter_delay, expected_channel):
    model = make_model(IMAGE_SPACE, filter_delay=filter_delay)
    train_model(model, sample_delayed_frames)
    obs, _ = sample_delayed_frames()
    changes = model.filter(obs.flatten(0, 1)).view(4, FRAME_COUNT, 15, 15).diff(dim=1)
    red, green = changes[..., 0, 0].std(), changes[..., -1, -1].std()
    assert torch.stack([red, green]).argmax() == expected_channel


def test_erasure_hides_expected_fraction_at_every_position():
    model = make_model(Box(0, 255, (32, 38, 3), np.uint8))
    filtered = torch.rand(4000, 15 * 18)
    erased = model.filter.erase_regions(filtered, torch.tensor(0.2))
    is_erased = erased != filtered
    assert (is_erased.float().mean(0) - 0.2).abs().max() < 0.03
    assert (erased == filtered.mean(1, keepdim=True))[is_erased].all()


def test_slowness_finds_both_slow_sources_among_fast_ones():
    torch.manual_seed(0)
    encoder = torch.nn.Sequential(torch.nn.Linear(5, 2), torch.nn.BatchNorm1d(2, affine=False))
    loss, optimizer = SlownessLoss(2), torch.optim.Adam(encoder.parameters(), 0.01)
    steps = torch.tensor([0.05, 0.3, 2.0, 2.5, 3.0])
    for _ in range(400):
        sources = (2 * torch.pi * torch.rand(64, 1, 5) + steps * torch.arange(4)[:, None]).sin()
        features = encoder(sources.flatten(0, 1))
        optimizer.zero_grad()
        loss(features.view(64, 4, 2)).backward()
        optimizer.step()
    weights = torch.nn.functional.normalize(encoder[0].weight.detach(), dim=1)
    assert torch.linalg.svdvals(weights[:, :2]).min() > 0.9


@pytest.mark.parametrize("shape", [(36, 50, 3), (33, 35, 1)])
def test_forward_loss_and_estimator_do_not_train_encoder(shape):
    model = make_model(Box(0, 255, shape, np.uint8))
    obs = torch.randint(256, (4, FRAME_COUNT, *shape), dtype=torch.uint8)
    first = next(model.encoder.parameters())
    trained_by = {
        name
        for name, term in model.loss(make_batch(obs, torch.rand(4, FRAME_COUNT - 1, 1))).items()
        if torch.autograd.grad(term, first, retain_graph=True, allow_unused=True)[0] is not None
    }
    assert trained_by == {"anchor", "effect", "reconstruction", "inverse", "slowness"}


def test_predicted_memory_equals_next_encoded_memory():
    model = make_model(VECTOR_SPACE).eval()
    obs, actions = sample_confounded_vectors()
    predicted = model.predict(model.encode(obs[:, :-1], actions[:, :-1]), actions[:, -1])
    torch.testing.assert_close(predicted[:, 8:], model.encode(obs, actions)[:, 8:])


@pytest.mark.parametrize("step_count", [1, 3, 5])
def test_forward_loss_equals_error_of_separate_rollouts(step_count):
    torch.manual_seed(0)
    dynamics = RecurrentDynamics(4, 6, 2)
    features, actions = torch.randn(3, 6, 4), torch.randn(3, 5, 2)
    errors, start_memory = [], torch.zeros(3, 6)
    for start in range(5):
        predicted, memory = features[:, start], start_memory
        for time in range(start, min(start + step_count, 5)):
            predicted, memory = dynamics(predicted, memory, actions[:, time])
            errors.append(predicted - features[:, time + 1])
        _, start_memory = dynamics(features[:, start], start_memory, actions[:, start])
    expected = torch.stack(errors).square().mean()
    torch.testing.assert_close(dynamics.compute_loss(features, actions, step_count), expected)
