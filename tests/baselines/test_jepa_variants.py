import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cosine
from scipy.special import log_softmax
from torch import nn
from torch.nn import functional as F

from adjepa_baselines import losses
from adjepa_baselines.gate import Gate
from adjepa_baselines.jepa_variants import Centered, Gated, Noncentered, Residual, Standard
from adjepa_bench import Batch, candidate_actions, make_spec
from adjepa_bench.centering import propose_actions
from adjepa_bench.networks import PixelEncoder

DISCRETE, CONTINUOUS = (
    make_spec(f"Synthetic-{kind}-dw16-v0", "smoke") for kind in ("Linear", "Continuous")
)
seeds = st.integers(0, 2**31)


def make_model(variant, spec=DISCRETE, seed=0, **config):
    torch.manual_seed(seed)
    return variant(spec, variant.Config(latent_dim=8, **config))


def make_batch(progress=0.0):
    return Batch(
        torch.randn(6, 4, 64), torch.randint(5, (6, 3)), None, torch.ones(6, 3).bool(), 1, progress
    )


@given(seeds)
def test_losses_match_reference_formulas(seed):
    rng = np.random.default_rng(seed)
    predictions, target = rng.normal(size=(9, 5, 7)), rng.normal(size=(9, 7))
    executed, z = rng.integers(5, size=9), rng.normal(0.3, rng.uniform(0.2, 2, 7), (9, 7))
    cosines = np.array(
        [[1 - cosine(p, t) for p in row] for row, t in zip(predictions, target, strict=True)]
    )
    column = torch.tensor(executed)
    similarity, _ = losses.compare_predictions(
        torch.zeros(9, 7), torch.tensor(predictions), torch.tensor(target), column
    )
    covariance = np.cov(z.T)
    regularizer = (
        np.mean(z.mean(0) ** 2)
        + np.maximum(1 - np.sqrt(z.var(0, ddof=1) + 1e-4), 0).mean()
        + np.sum(covariance[~np.eye(7, dtype=bool)] ** 2) / 7
    )
    pairs = [
        (
            losses.compute_prediction_loss(similarity, column),
            np.mean(2 - 2 * cosines[range(9), executed]),
        ),
        (
            losses.compute_action_loss(similarity, column, 0.1),
            -log_softmax(cosines / 0.1, 1)[range(9), executed].mean(),
        ),
        (losses.compute_offset_loss(torch.tensor(z)), np.mean(np.linalg.norm(z, axis=1) ** 2)),
        (losses.compute_anti_collapse_loss(torch.tensor(z)), regularizer),
    ]
    for fast, expected in pairs:
        assert float(fast) == pytest.approx(expected, rel=1e-4)


@given(seeds)
def test_compare_predictions_matches_autograd(seed):
    torch.manual_seed(seed)
    passive, offsets = inputs = torch.randn(4, 7), torch.randn(4, 5, 7)
    target, executed = torch.randn(4, 7), torch.randint(5, (4,))
    weights = torch.randn(4, 5), torch.randn(4, 7)
    for tensor in inputs:
        tensor.requires_grad_()
    actual = losses.compare_predictions(passive, offsets, target, executed)
    cosines = F.cosine_similarity(passive[:, None] + offsets, target[:, None], dim=-1)
    expected = cosines, offsets[range(4), executed]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, inputs, weights) for x in (actual, expected))
    )


@pytest.mark.parametrize("variant", [Standard, Residual, Noncentered, Centered, Gated])
def test_objective_is_open_loop_rollout_against_target_encoder(variant):
    model, batch = make_model(variant), make_batch()
    for parameter in model.encoder.parameters():
        parameter.data += 0.01
    z, errors = model.encode(*batch.history()), []
    for step in range(3):
        target = model.target(batch.history(step + 1)[0])
        offsets = model.predict_offsets(z, torch.arange(5)[None], None)
        prediction = model.predict_passive(z) + offsets[range(6), batch.action(step)]
        errors.append(2 - 2 * F.cosine_similarity(prediction, target).mean())
        z = model.predict(z, batch.action(step))
    terms = model.loss(batch)
    torch.testing.assert_close(terms["prediction"], torch.stack(errors).mean())
    sum(terms.values()).backward()
    assert all(
        (p.grad is None) == name.startswith("target") for name, p in model.named_parameters()
    )


@pytest.mark.parametrize("spec", [DISCRETE, CONTINUOUS])
@pytest.mark.parametrize("variant", [Noncentered, Centered, Gated])
@given(seeds)
def test_only_centering_cancels_common_mode_offset(spec, variant, seed):
    model, z = make_model(variant, spec, seed).eval(), torch.randn(3, 8)
    candidates = candidate_actions(spec.action_space)
    actions = candidates.expand(3, *candidates.shape)
    before = model.channel(z, actions)
    model.delta.register_forward_hook(lambda _, inputs, delta: delta + inputs[0].exp()[:, None])
    after = model.channel(z, actions)
    if variant is Noncentered:
        torch.testing.assert_close(after, before + z.exp()[:, None])
    else:
        torch.testing.assert_close(after, before)
        assert after.mean(1).abs().max() < 1e-5 < after.abs().max()


@given(seeds, st.floats(0.05, 20))
def test_encoded_latent_is_fixed_point_of_projection_and_norm_matching(seed, length):
    model = make_model(Standard, seed=seed)
    nn.init.uniform_(model.encoder[-1].weight, 0.5, 1.5)
    nn.init.uniform_(model.encoder[-1].bias, -0.4, 0.4)
    z = model.encode(100 * torch.randn(6, 1, 64), None)
    model.predictor.register_forward_hook(lambda *_: length * z[:, None].expand(6, 5, 8))
    torch.testing.assert_close(model.predict(z, torch.randint(5, (6,))), z)
    torch.testing.assert_close(model.project(z), z, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("scale", [0.5, 1, 2])
def test_standard_channel_is_raw_prediction_minus_latent(scale):
    model, z, changes = make_model(Standard), torch.randn(6, 8), torch.randn(6, 5, 8)
    model.predictor.register_forward_hook(lambda *_: scale * (z[:, None] + changes))
    expected = (scale - 1) * z[:, None] + scale * changes
    torch.testing.assert_close(model.channel(z, torch.arange(5).expand(6, 5)), expected)


@pytest.mark.parametrize("variant", [Centered, Gated])
@pytest.mark.parametrize("count", [2, 4, 16])
def test_continuous_channel_has_same_scale_in_evaluation_and_training(variant, count):
    model, rows = make_model(variant, CONTINUOUS, candidates=count), 20_000
    mixing = torch.randn(2, 8)
    model.delta.forward = lambda z, actions, average=False: actions @ mixing
    z, action = torch.randn(1, 8), torch.tensor([[0.3, -0.2]])  # too central to be clipped
    replay, bound = torch.rand(10 * rows, 2) * 2 - 1, torch.ones(2)
    proposals = propose_actions(action.expand(rows, 2), replay, -bound, bound, count)
    trained = model.predict_offsets(z.expand(rows, 8), proposals, None)[:, 0].mean(0)
    evaluated = model.channel(z, action[:, None])[0, 0]
    assert (evaluated - trained).norm() < 0.05 * trained.norm()


def test_target_encoder_ema_decay_is_0_996():
    model = make_model(Centered)
    before = [p.clone() for p in model.target.parameters()]
    with torch.no_grad():
        for parameter in model.encoder.parameters():
            parameter += 1
        model.after_step()
    for old, new in zip(before, model.target.parameters(), strict=True):
        torch.testing.assert_close(new, old + 0.004)


def test_gate_starts_open_and_penalty_ramps_in_after_warm_up():
    model, z = make_model(Gated), torch.randn(6, 8)
    full = 1e-5 * model.gate(z).abs().sum(1).mean().item()
    assert model.gate(z).min() > 0.85
    penalties = [
        model.compute_extra_losses(z, make_batch(p))["gate"].item() for p in (0, 0.2, 0.3, 0.4, 0.9)
    ]
    assert penalties == pytest.approx([0, 0, full / 2, full, full])


def test_hard_concrete_penalty_is_expected_number_of_open_gates():
    torch.manual_seed(0)
    gate, z = Gate(8, hard_concrete=True), torch.randn(1, 8).expand(20_000, 8)
    gate.logits[-1].bias.data[:] = torch.linspace(-3, 1, 8)
    assert gate.compute_penalty(z).item() == pytest.approx(
        (gate(z) > 0).sum(1).float().mean().item(), abs=0.03
    )


@pytest.mark.parametrize(("budget", "features"), [("paper", 16 * 16 * 64), ("quick", 4 * 4 * 64)])
def test_only_paper_budget_uses_full_resolution_cnn(budget, features):
    model = Centered(make_spec("Freeway-RAM-fs4-v0", budget))
    (encoder,) = (module for module in model.encoder.modules() if isinstance(module, PixelEncoder))
    assert encoder.head[0].in_features == features and model.context == 3
    assert model.encode(torch.zeros(2, 3, 64, 64, 1, dtype=torch.uint8), None).shape == (2, 64)
