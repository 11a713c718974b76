"""The defining properties of each re-implemented method."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from safetensors.torch import save_file
from torch import distributions

from adjepa_baselines.prior_work.lewm import LeWM, compute_sigreg
from adjepa_baselines.prior_work.multistep_inverse import MultistepInverse
from adjepa_baselines.prior_work.reconstruction import (
    ObservationDecoder,
    compute_reconstruction_loss,
    make_target_transform,
)
from adjepa_baselines.prior_work.recurrent import compute_kl_loss
from adjepa_baselines.prior_work.repo import RePo
from adjepa_baselines.prior_work.rssm import Dreamer
from adjepa_baselines.prior_work.smwm import SMWM
from adjepa_baselines.prior_work.state_space import BELIEF_DIM, compute_kl, parameterize_normal
from adjepa_baselines.prior_work.tia import TIA
from adjepa_bench import Batch, check, load_model, make_spec

SPEC = make_spec("Synthetic-Linear-dw2-v0", "smoke")


def make_model_and_batch(model_class, **config):
    torch.manual_seed(0)
    model = model_class(SPEC, model_class.Config(**config))
    steps = model.context - 1 + model.horizon
    obs, actions = torch.randn(8, steps + 1, 64, requires_grad=True), torch.randint(5, (8, steps))
    return model, Batch(
        obs, actions, torch.randn(8, steps), torch.ones(8, steps).bool(), model.context, 0
    )


def get_trained_modules(model, term):
    """Return the top-level submodules of `model` that `term` trains."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(term, parameters, allow_unused=True, retain_graph=True)
    return {
        n.split(".")[0] for n, g in zip(names, gradients, strict=True) if g is not None and g.any()
    }


def get_frames_with_gradient(batch, term):
    (gradient,) = torch.autograd.grad(term, batch.obs, retain_graph=True)
    return gradient.flatten(2).any(2).any(0).tolist()


def test_sigreg_matches_known_values():
    torch.manual_seed(0)
    assert compute_sigreg(torch.randn(20, 256, 32), 128).item() == pytest.approx(1.05, abs=0.08)
    assert compute_sigreg(torch.zeros(1, 100, 32), 8).item() == pytest.approx(40.2, abs=0.1)


@pytest.mark.parametrize("window_count", [16, 64, 128])
def test_lewm_penalizes_collapse_equally_at_every_batch_size(window_count):
    model, _ = make_model_and_batch(LeWM)
    obs, actions = torch.zeros(window_count, 4, 64), torch.zeros(window_count, 3).long()
    batch = Batch(obs, actions, None, actions == 0, 1, 0.0)
    assert model.loss(batch)["sigreg"].item() == pytest.approx(0.09 * 0.402 * 128, rel=0.01)


@pytest.mark.parametrize("model_class", [LeWM, SMWM])
def test_forward_loss_has_no_stop_gradient(model_class):
    model, batch = make_model_and_batch(model_class)
    assert all(get_frames_with_gradient(batch, model.eval().loss(batch)["forward"]))


def test_smwm_predicts_action_from_both_encoded_latents():
    model, batch = make_model_and_batch(SMWM, inverse_weight=3.0)
    model.eval()  # In training, the batch norm ties the frames together.
    pair = torch.cat([model.encode(*batch.history(step)) for step in (0, 1)], dim=1)
    expected = -model.inverse(pair).log_softmax(1)[range(8), batch.action(0)].mean()
    torch.testing.assert_close(model.loss(batch)["inverse"], 3 * expected)


def test_multistep_inverse_predicts_first_action_at_every_distance():
    model, batch = make_model_and_batch(MultistepInverse)
    terms = model.eval().loss(batch)
    assert get_frames_with_gradient(batch, terms["inverse"]) == [True] * 5
    assert get_frames_with_gradient(batch, terms["forward"]) == [True] * 4 + [False]
    for step, changes_loss in ((2, False), (0, True)):
        batch.actions[:, step] = (batch.actions[:, step] + 1) % 5
        assert (model.loss(batch)["inverse"] != terms["inverse"]) == changes_loss


def test_gaussian_terms_match_closed_forms():
    q, p = (parameterize_normal(torch.randn(4, 60)) for _ in range(2))
    squared_error = q.scale.square() + (q.loc - p.loc).square()
    expected = (p.scale / q.scale).log() + squared_error / (2 * p.scale.square()) - 0.5
    torch.testing.assert_close(compute_kl(q, p), expected.sum(1))
    x, y = torch.randn(2, 4, 9, 3)
    nll = distributions.Normal(y, 1).log_prob(y) - distributions.Normal(x, 1).log_prob(y)
    torch.testing.assert_close(compute_reconstruction_loss(x, y), nll.sum((1, 2)).mean())


def test_rssm_uses_whole_window_and_predicts_filtered_belief():
    model, batch = make_model_and_batch(Dreamer)
    obs, actions = batch.history()
    z = model.eval().encode(obs[:, :-1], actions[:, :-1])
    after = model.encode(obs, actions)
    torch.testing.assert_close(
        model.predict(z, actions[:, -1])[:, :BELIEF_DIM], after[:, :BELIEF_DIM]
    )
    assert (
        get_frames_with_gradient(batch, after.sum())
        == [True] * model.context + [False] * model.horizon
    )
    assert get_trained_modules(model, model.loss(batch)["reconstruction"]) == {
        "encoder",
        "dynamics",
        "decoder",
    }


@pytest.mark.parametrize(("bound", "direction"), [(0.0, 1), (1000.0, -1)])
def test_repo_beta_increases_only_while_kl_exceeds_bound(bound, direction):
    model, batch = make_model_and_batch(RePo, kl_bound=bound)
    before, optimizer = model.log_beta.item(), model.make_optimizer()
    terms = model.loss(batch)
    assert get_trained_modules(model, terms["dual"]) == {
        "log_beta"
    } and "log_beta" not in get_trained_modules(model, terms["kl"])
    sum(terms.values()).backward()
    optimizer.step()
    assert (model.log_beta.item() - before) * direction > 0


def test_reward_loss_ignores_padding():
    model, batch = make_model_and_batch(RePo)
    batch.real[:, 0] = False
    before = model.eval().loss(batch)["reward"]
    batch.rewards[:, 0] = 100
    assert model.loss(batch)["reward"] == before


@pytest.mark.parametrize(("logit", "fraction"), [(30.0, 1.0), (-30.0, 0.0), (0.0, 0.5)])
def test_tia_mask_mixes_both_images(logit, fraction):
    model, _ = make_model_and_batch(TIA)
    for decoder in (model.task_decoder, model.distractor_decoder):
        decoder.heads[1].weight.data[:], decoder.heads[1].bias.data[:] = 0, logit / 2
    task, other = torch.randn(2, 3, 230)
    task_image, distractor_image = model.task_decoder(task)[0], model.distractor_decoder(other)[0]
    torch.testing.assert_close(
        model.decode_composite(task, other),
        fraction * task_image + (1 - fraction) * distractor_image,
    )


@pytest.mark.parametrize("shape", [(64, 64, 3), (84, 40, 1)])
def test_pixel_target_is_frame_in_patches(shape):
    spec = replace(SPEC, observation_space=Box(0, 255, shape, np.uint8))
    frames = torch.randint(256, (2, *shape), dtype=torch.uint8)
    target = make_target_transform(spec)(frames)
    assert target.shape == ObservationDecoder(spec)(torch.zeros(2, 230))[0].shape
    second = frames[:, :8, 8:16].permute(0, 3, 1, 2).flatten(2) / 127.5 - 1
    torch.testing.assert_close(target[:, 1], second)


def test_tia_adversary_minimizes_loss_that_distractor_model_maximizes():
    model, batch = make_model_and_batch(TIA, adversarial_weight=2.0)
    terms = model.loss(batch)
    torch.testing.assert_close(terms["adversarial"], -2 * terms["adversary"])
    assert get_trained_modules(model, terms["adversary"]) == {"adversary"}
    assert get_trained_modules(model, terms["adversarial"]) == {"encoder", "distractor"}
    assert get_trained_modules(model, terms["reward"]) == {"encoder", "dynamics", "reward"}


@pytest.mark.parametrize("model_class", [RePo, TIA])
def test_centered_prior_averages_to_passive_head(model_class):
    model, _ = make_model_and_batch(model_class, centered=True)
    z = torch.randn(3, 230)
    states = torch.stack(
        [model.predict(z, torch.full((3,), a))[:, BELIEF_DIM:] for a in range(5)], 1
    )
    passive = model.dynamics.passive(z)
    torch.testing.assert_close(states.mean(1), passive)
    channel = model.channel(z, torch.arange(5).expand(3, 5))
    torch.testing.assert_close(channel[..., BELIEF_DIM:], states - passive[:, None])


def test_centered_prior_passes_model_checks():
    """`repo` and `tia` share this prior, and every method that reads it."""
    assert not any(result.problem for result in check(RePo, config={"centered": True}))


def test_vector_targets_are_standardized_by_all_training_batches():
    targets = make_target_transform(SPEC)
    batches = [5 * torch.randn(32, 64) + mean for mean in (0, 8)]
    for each in batches:
        targets(each)
    targets.eval()
    variance, mean = torch.var_mean(
        torch.cat([targets(each) for each in batches]), dim=0, correction=0
    )
    torch.testing.assert_close(mean, torch.zeros_like(mean), atol=1e-4, rtol=0)
    torch.testing.assert_close(variance, torch.ones_like(mean), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("progress", "nats"), [(0, 0), (0.25, 0.75), (0.5, 3), (1, 3)])
def test_kl_term_is_ramped_in_and_floored(progress, nats):
    batch = replace(make_model_and_batch(Dreamer)[1], progress=progress)
    same = parameterize_normal(torch.randn(*batch.real.shape, 60))
    assert compute_kl_loss(same, same, batch).item() == pytest.approx(nats)


@pytest.mark.parametrize(("name", "model_class"), [("lewm", LeWM), ("smwm", SMWM)])
def test_version_1_weights_load_with_their_own_latent_size(name, model_class, tmp_path):
    saved, batch = make_model_and_batch(model_class, latent_dim=64)
    header = json.dumps({"format_version": 1, "model": name, "config_changes": {}})
    save_file(saved.state_dict(), tmp_path / "weights.safetensors", {"adjepa_bench": header})
    loaded = load_model(name, tmp_path, "Synthetic-Linear-dw2-v0")
    assert torch.equal(loaded.encode(*batch.history()), saved.eval().encode(*batch.history()))
    assert model_class.Config().latent_dim == 192
