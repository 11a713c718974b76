"""`strength`, and the regimes that edit the scene."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from scipy.spatial.transform import Rotation

from distractor_envs.regimes import REGIMES
from distractor_envs.wrappers import AddOccluders, AddVideo

DISTRACTED_REGIMES = [regime.title() for regime in REGIMES if regime != "clean"]


def record_episode(env_id, step_count, seed=0, action=0.5, **env_kwargs):
    """Return the frames as integers, and the nuisance factors."""
    env = gym.make(env_id, **env_kwargs)
    actions = np.full((step_count, *env.action_space.shape), action)
    results = [env.reset(seed=seed), *map(env.step, actions)]
    return np.array([r[0] for r in results], int), np.array([r[-1]["nuisance"] for r in results])


def sample_start_factors(env_id, **env_kwargs):
    return gym.make_vec(env_id, 60, image_size=32, **env_kwargs).reset(seed=0)[1]["nuisance"]


def mask_green(frames):
    return frames[..., 1] > np.maximum(frames[..., 0], frames[..., 2]) + 40


def mask_orange(frames):
    return frames[..., 0] > np.maximum(frames[..., 1], frames[..., 2]) + 30


@pytest.mark.parametrize("regime", DISTRACTED_REGIMES)
def test_strength_runs_from_clean_through_the_default_to_stronger(regime):
    env_id = f"DMC-CartpoleSwingup-{regime}-v0"
    clean = record_episode("DMC-CartpoleSwingup-Clean-v0", 3)
    zero, half, one, three = (record_episode(env_id, 3, strength=s) for s in (0, 0.5, 1, 3))
    assert data_equivalence(zero, clean, exact=True)
    assert data_equivalence(one, record_episode(env_id, 3), exact=True)
    distances = [np.abs(frames - clean[0]).mean() for frames, _ in (half, one, three)]
    assert 0 < distances[0] < distances[1]
    assert distances[1] < distances[2] or regime in ("Video", "Combined")  # The clip gets faster.


@pytest.mark.parametrize(("strength", "count"), [(0.02, 0), (0.3, 5), (2.5, 40)])
def test_strength_multiplies_the_occluder_count(strength, count):
    env_id = "DMC-ReacherEasy-Occluded-v0"
    actual, expected = (
        record_episode(env_id, 1, **kwargs)
        for kwargs in ({"strength": strength}, {"n_occluders": count})
    )
    assert data_equivalence(actual, expected, exact=True)


@pytest.mark.parametrize("name", ["ReacherEasy", "CupCatch"])
def test_video_strength_is_its_opacity_and_then_its_speed(name):
    clean = record_episode(f"DMC-{name}-Clean-v0", 6)[0]
    (faint, _), (full, factors), (_, fast_factors) = (
        record_episode(f"DMC-{name}-Video-v0", 6, strength=s) for s in (0.25, 1, 1.5)
    )
    assert np.abs(faint - (0.75 * clean + 0.25 * full)).max() <= 1.5
    assert np.array_equal(fast_factors[:5], factors[[0, 1, 3, 4, 6]])


@pytest.mark.parametrize(
    ("env_kwargs", "message"),
    [
        *(({"strength": s}, "strength must be .* from 0 to 10") for s in (-1, 10.5, np.nan, "1")),
        ({"strength": 2, "n_occluders": 600}, r"n_occluders \* strength .* not 1200"),
        ({"dynamic": "no"}, "dynamic must be one of"),
    ],
)
def test_invalid_regime_option_is_rejected(env_kwargs, message):
    with pytest.raises(ValueError, match=message):
        gym.make("DMC-ReacherEasy-Occluded-v0", **env_kwargs)


@pytest.mark.parametrize("env_kwargs", [{"strength": 2}, {"dynamic": False}])
def test_snapshot_of_other_regime_options_is_rejected(env_kwargs):
    env = gym.make("DMC-ReacherEasy-Camera-v0").unwrapped
    env.reset(seed=0)
    with pytest.raises(ValueError, match="snapshot"):
        gym.make("DMC-ReacherEasy-Camera-v0", **env_kwargs).unwrapped.restore(env.snapshot())


@pytest.mark.parametrize("regime", ["Camera", "Color", "Combined", "Decoy"])
def test_distractors_move_and_do_not_depend_on_the_action(regime):
    (_, left), (_, right) = (
        record_episode(f"DMC-CupCatch-{regime}-v0", 3, action=action) for action in (-1, 1)
    )
    assert np.array_equal(left, right) and np.diff(left, axis=0).any(axis=1).all()


@pytest.mark.parametrize(("regime", "factor_count"), [("Clean", 0), ("Camera", 4)])
def test_wrappers_append_to_the_factors_of_a_regime(regime, factor_count):
    env = AddOccluders(AddVideo(gym.make(f"DMC-ReacherEasy-{regime}-v0")), count=1)
    assert len(env.reset(seed=0)[1]["nuisance"]) == factor_count + 48 + 2
    assert env.factor_periods["nuisance"].tolist() == [0] * (factor_count + 48) + [64, 64]


def test_static_camera_and_colors_keep_their_start_values():
    static, dynamic = (
        record_episode("DMC-FingerSpin-Combined-v0", 3, dynamic=flag)[1] for flag in (False, True)
    )
    assert np.array_equal(static[0], dynamic[0])
    is_constant = (static == static[0]).all(axis=0)
    assert is_constant[48:].all() and not is_constant[:48].all()  # The video comes first.


@pytest.mark.parametrize(("name", "max_polar"), [("FingerSpin", 1), ("CartpoleSwingup", 0)])
def test_camera_poses_fill_their_range_and_stay_above_the_horizon(name, max_polar):
    scale = 0.2
    angle = scale * np.pi / 2
    low = np.array([-angle, -angle, -angle, -0.5 * scale])
    high = np.array([angle, max_polar * angle, angle, 1.5 * scale])
    starts = (sample_start_factors(f"DMC-{name}-Camera-v0", strength=2) - low) / (high - low)
    assert (starts.min(axis=0) < 0.15).all() and (starts.max(axis=0) > 0.85).all()
    path = record_episode(f"DMC-{name}-Camera-v0", 80, strength=2, action_repeat=1, image_size=32)[
        1
    ]
    fractions = np.r_[starts, (path - low) / (high - low)]
    assert np.abs(fractions - 0.5).max() == pytest.approx(0.5, abs=1e-5)
    speeds = np.abs(np.diff(path, axis=0)).max(axis=0)
    assert speeds[2] <= scale * np.pi / 50 + 1e-6 and speeds[3] <= 0.4 * scale / 4 + 1e-6


@pytest.mark.parametrize(
    ("name", "polar"), [("FingerSpin", np.arctan(2)), ("WalkerWalk", np.pi / 3)]
)
def test_camera_labels_reproduce_the_frame(name, polar):
    (_, frame), (_, factors) = record_episode(f"DMC-{name}-Camera-v0", 1, strength=2)
    env = gym.make(f"DMC-{name}-Clean-v0").unwrapped
    env.reset(seed=0)
    model = env.physics.model
    azimuth, polar_offset, roll, distance = factors.astype(float)
    rotation = Rotation.from_euler("ZXZ", [azimuth, polar + polar_offset, roll])
    axis, stock_axis = (r.apply([0, 0, 1]) for r in (rotation, Rotation.from_euler("x", polar)))
    shift = np.linalg.norm(model.cam_poscom0[0]) * ((1 + distance) * axis - stock_axis)
    # A fixed camera reads the first two fields, and a tracking one the last two.
    model.cam_pos[0] += shift
    model.cam_quat[0] = rotation.as_quat(scalar_first=True)
    model.cam_poscom0[0] += shift
    model.cam_mat0[0] = rotation.as_matrix().ravel()
    assert np.abs(env.step(np.full(env.action_space.shape, 0.5))[0] - frame).mean() < 0.05


def test_color_labels_reproduce_the_frame_and_stay_in_range():
    env_id = "DMC-FingerSpin-Color-v0"
    (_, frame), (_, factors) = record_episode(env_id, 1, strength=3)
    env = gym.make("DMC-FingerSpin-Clean-v0").unwrapped
    env.reset(seed=0)
    colors, stock = env.physics.named.model.mat_rgba, []
    for name, value in zip(
        gym.make(env_id).unwrapped.factor_names["nuisance"], factors, strict=True
    ):
        _, material, channel = name.split("_")
        stock.append(colors[material, channel])
        colors[material, channel] = value
    assert np.abs(env.step(np.full(2, 0.5))[0] - frame).max() <= 1

    starts = sample_start_factors(env_id, strength=3)
    np.testing.assert_allclose(starts.min(axis=0), np.subtract(stock, 0.3).clip(0, 1), atol=0.06)
    np.testing.assert_allclose(starts.max(axis=0), np.add(stock, 0.3).clip(0, 1), atol=0.06)
    path = record_episode(env_id, 40, strength=3, action_repeat=1, image_size=32)[1]
    assert np.abs(path - stock).max() <= 0.3 + 1e-6
    assert np.diff(path, axis=0).std() == pytest.approx(0.03 * 0.3, rel=0.15)


@pytest.mark.parametrize(
    "name", ["CartpoleSwingup", "ReacherEasy", "CheetahRun", "WalkerWalk", "FingerSpin", "CupCatch"]
)
def test_decoy_is_green_and_behind_the_agent(name):
    clean, decoy = (
        record_episode(f"DMC-{name}-{regime}-v0", 4, image_size=128)[0]
        for regime in ("Clean", "Decoy")
    )
    assert not mask_green(clean).any() and (mask_green(decoy).sum(axis=(1, 2)) > 30).all()
    assert not mask_green(decoy)[mask_orange(clean)].any()


def test_decoy_labels_locate_its_body():
    env = gym.make("DMC-ReacherEasy-Decoy-v0", image_size=128)
    pixels_per_meter = 64 / (0.745 * np.tan(np.pi / 8))  # from 0.745 m, with a 45 degree view
    for seed in range(4):
        frame, info = env.reset(seed=seed)
        shoulder_sin, shoulder_cos = info["nuisance"][:2]
        x, y = 0.06 + np.linspace(0.02, 0.11, 10) * np.array([[shoulder_cos], [shoulder_sin]])
        rows, columns = (64 + pixels_per_meter * np.array([-y, x])).astype(int)
        upper_arm = frame[rows, columns].astype(int)
        assert mask_green(upper_arm).any() and (upper_arm[:, :2].max(axis=1) > 120).all()
