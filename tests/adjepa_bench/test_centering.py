import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from adjepa_bench import candidate_actions, center
from adjepa_bench.centering import compute_action_separation, propose_actions

BOX = gym.spaces.Box(np.float32([-1, 0]), np.float32([1, 4]))
seeds = st.integers(0, 2**31)


def parts(seed, action_dim):
    """A random g(z, a), a random and much larger h(z), and latents."""
    torch.manual_seed(seed)
    a, b, c = (torch.randn(n, 6, dtype=torch.float64) for n in (4, action_dim, 4))
    return (
        lambda z, action: (z @ a).tanh() * (action.double().view(len(z), -1) @ b).sin(),
        lambda z: 100 * (z @ c).exp().log1p(),
        torch.randn(7, 4, dtype=torch.float64),
    )


@given(seeds, st.integers(2, 9))
def test_proposition_1_the_common_mode_cancels_exactly(seed, count):
    g, h, z = parts(seed, 1)
    action = torch.randint(count, (7,))
    expected = g(z, action) - sum(g(z, torch.full((7,), a)) for a in range(count)) / count
    channel = center(lambda z, a: g(z, a) + h(z), gym.spaces.Discrete(count))
    torch.testing.assert_close(channel(z, action), expected, atol=1e-10, rtol=0)


@given(seeds, st.integers(1, 20))
def test_proposition_2_any_sample_cancels_it_and_shifts_all_actions_alike(seed, count):
    g, h, z = parts(seed, 2)
    sample, first, second = torch.randn(count, 2), torch.rand(7, 2), torch.rand(7, 2)
    channel = center(lambda z, a: g(z, a) + h(z), BOX, sample)
    expected = g(z, first) - sum(g(z, a.expand(7, 2)) for a in sample) / count
    torch.testing.assert_close(channel(z, first), expected, atol=1e-10, rtol=0)
    torch.testing.assert_close(channel(z, first) - channel(z, second), g(z, first) - g(z, second))


def test_proposition_2_the_sampling_error_falls_as_one_over_root_k():
    g, _, z = parts(0, 2)

    def error(count):
        draws = [center(g, BOX, torch.randn(count, 2))(z, torch.zeros(7, 2)) for _ in range(300)]
        return torch.stack(draws).std(0).mean()

    assert error(4) / error(64) == pytest.approx(4, rel=0.1)


def test_centers_in_float32_and_keeps_gradients():
    z = torch.ones(2, 3, requires_grad=True)
    u = center(lambda z, a: (z * a[:, None]).bfloat16(), gym.spaces.Discrete(2, start=3))(
        z, torch.tensor([3, 4])
    )
    assert u.dtype == torch.float32 and u.tolist() == [[-0.5] * 3, [0.5] * 3]
    assert torch.autograd.grad(u.sum(), z)[0].tolist() == u.tolist()


def test_fixed_candidates_are_inside_the_box_and_average_to_its_centre():
    candidates = candidate_actions(BOX)
    assert len(candidates) == 16 and all(BOX.contains(a.numpy()) for a in candidates)
    torch.testing.assert_close(candidates.mean(0), torch.tensor([0.0, 2.0]))


def test_the_proposal_is_the_executed_action_7_replayed_and_8_perturbed():
    torch.manual_seed(0)
    low, high, replay = torch.tensor(BOX.low), torch.tensor(BOX.high), torch.rand(5, 2)
    executed = torch.tensor([[0.0, 2.0]]).expand(2000, 2)
    proposal = propose_actions(executed, replay, low, high)
    assert proposal.shape == (2000, 16, 2) and torch.equal(proposal[:, 0], executed)
    assert torch.equal(proposal[:, 1:8].flatten(0, 1).unique(dim=0), replay.unique(dim=0))
    np.testing.assert_allclose(proposal[:, 8:].std((0, 1)), [0.3, 0.6], rtol=0.03)
    assert (proposal >= low).all() and (proposal <= high).all()


@given(seeds, st.sampled_from([1e-4, 1.0]))
def test_separation_is_the_mean_pairwise_distance(seed, spread):
    random = np.random.default_rng(seed)
    predictions = random.normal(size=(3, 1, 16)) + spread * random.normal(size=(3, 5, 16))
    unit = predictions / np.linalg.norm(predictions, axis=-1, keepdims=True)
    expected = np.mean([pdist(rows) for rows in unit])
    assert compute_action_separation(torch.tensor(predictions)) == pytest.approx(expected, rel=1e-2)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="bounded Box"):
        center(lambda z, a: z, gym.spaces.Box(-np.inf, np.inf, (1,)))
    with pytest.raises(ValueError, match=r"shape \(3, 2\)"):
        center(lambda z, a: z, BOX)(torch.zeros(3, 4), torch.zeros(3))
