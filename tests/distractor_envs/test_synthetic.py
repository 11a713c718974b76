import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import distractor_envs  # noqa: F401


def sample_transitions(env_id, count=2000, **env_kwargs):
    envs = gym.make_vec(env_id, count, **env_kwargs)
    _, before = envs.reset(seed=0)
    envs.action_space.seed(0)
    actions = envs.action_space.sample()
    obs, reward, _, _, after = envs.step(actions)
    return before, actions, obs, reward, after


def fit_least_squares(x, y):
    weights = np.linalg.lstsq(x.astype(float), y)[0]
    return weights, y - x @ weights


def test_linear_mixing_is_orthonormal_and_nonlinear_mixing_is_not_linear():
    *_, obs, _, info = sample_transitions("Synthetic-Linear-dw8-v0")
    factors = np.hstack([info["controllable"], info["nuisance"]])
    mixing, residual = fit_least_squares(factors, obs)
    np.testing.assert_allclose(mixing @ mixing.T, np.eye(10), atol=1e-5)
    assert np.abs(residual).max() < 1e-5
    assert (
        fit_least_squares(factors, sample_transitions("Synthetic-Nonlinear-dw8-v0")[2])[1].std()
        > 0.01
    )


@pytest.mark.parametrize("env_id", ["Synthetic-Linear-dw16-v0", "Synthetic-Continuous-dw16-v0"])
def test_c_takes_clipped_steps_and_w_rotates(env_id):
    before, actions, _, reward, after = sample_transitions(env_id)
    steps = (
        actions
        if actions.ndim == 2
        else np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])[actions]
    )
    expected = (before["controllable"] + 0.3 * steps).clip(-1, 1)
    np.testing.assert_allclose(after["controllable"], expected, atol=1e-6)
    np.testing.assert_allclose(reward, -np.linalg.norm(expected - 0.6, axis=1), atol=1e-6)
    rotation, residual = fit_least_squares(before["nuisance"], after["nuisance"])
    eigenvalues = np.linalg.eigvals(rotation)
    assert np.abs(residual).max() < 1e-5 and np.allclose(np.abs(eigenvalues), 1)
    assert (np.abs(np.abs(np.angle(eigenvalues)) - 0.35) <= 0.15).all()


def test_correlated_adds_an_offset_for_each_action():
    _, actions, *_, correlated = sample_transitions("Synthetic-Correlated-dw16-v0")
    default = sample_transitions("Synthetic-Linear-dw16-v0")[4]
    offsets, residual = fit_least_squares(
        np.eye(5)[actions], correlated["nuisance"] - default["nuisance"]
    )
    assert np.abs(residual).max() < 1e-5 and offsets.std() == pytest.approx(0.15, abs=0.03)


def test_noise_is_gaussian():
    noisy, default = (
        sample_transitions("Synthetic-Linear-dw4-v0", nuisance_noise=s)[4] for s in (0.5, 0)
    )
    assert (
        stats.kstest((noisy["nuisance"] - default["nuisance"]).ravel() / 0.5, "norm").pvalue > 1e-3
    )


@pytest.mark.parametrize("speed", [0, 0.5])
def test_speed_scales_the_angle_of_rotation(speed):
    def measure_angles(**env_kwargs):
        before, *_, after = sample_transitions("Synthetic-Linear-dw4-v0", 9, **env_kwargs)
        start, end = (info["nuisance"].copy().view(np.complex64) for info in (before, after))
        return np.angle(end / start)

    np.testing.assert_allclose(
        measure_angles(nuisance_speed=speed), speed * measure_angles(), atol=1e-5
    )


def test_structure_seed_changes_mixing_but_not_factors():
    first, second = (
        sample_transitions("Synthetic-Linear-dw4-v0", 5, structure_seed=s) for s in (0, 1)
    )
    assert np.array_equal(first[0]["nuisance"], second[0]["nuisance"])
    assert not np.allclose(first[2], second[2])


@pytest.mark.parametrize(
    "env_kwargs",
    [{"nuisance_dim": 3}, {"nuisance_dim": 64}, {"nuisance_noise": -1}, {"goal": (2, 0)}],
)
def test_invalid_argument_is_rejected(env_kwargs):
    with pytest.raises(ValueError, match=next(iter(env_kwargs))):
        gym.make("Synthetic-Linear-dw2-v0", **env_kwargs)
