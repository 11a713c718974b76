import gymnasium as gym
import numpy as np
import pytest

from distractor_envs.replay import make_episode_overlay


def record_episode(env, actions, seed, options=None):
    results = [env.reset(seed=seed, options=options), *map(env.step, actions)]
    return np.stack([result[0] for result in results]), [result[-1] for result in results]


@pytest.mark.parametrize(
    ("env_id", "env_kwargs"),
    [
        ("DMC-CheetahRun-Correlated-v0", {"video_split": "test"}),
        ("DMC-ReacherEasy-Occluded-v0", {"n_occluders": 64, "action_repeat": 2}),
        ("DMC-CartpoleSwingup-Occluded-v0", {"n_occluders": 0}),
        ("DMC-FingerSpin-Occluded-v0", {"strength": 2.3}),
        ("DMC-CupCatch-Combined-v0", {"strength": 0}),
        ("DMC-CartpoleSwingup-Video-v0", {"regime": "occluded", "image_size": 48}),
        ("DMC-ReacherEasy-Clean-v0", {}),
    ],
)
def test_overlaid_clean_episode_equals_the_distracted_episode(env_id, env_kwargs):
    overlay, env = make_episode_overlay(env_id, **env_kwargs), gym.make(env_id, **env_kwargs)
    actions = np.random.default_rng(0).uniform(-1, 1, (10, *env.action_space.shape))
    clean_env = gym.make(overlay.clean_env_id, **overlay.clean_env_kwargs)
    clean_frames, _ = record_episode(clean_env, actions, seed=5)
    for nuisance_seed in (None, 0):
        expected_frames, infos = record_episode(env, actions, 5, {"nuisance_seed": nuisance_seed})
        frames, factors = overlay.apply(clean_frames, actions, 5, nuisance_seed)
        np.testing.assert_array_equal(frames, expected_frames, strict=True)
        for name in ("nuisance", "delta_nuisance"):
            expected = np.stack([info[name] for info in infos])
            np.testing.assert_array_equal(factors[name], expected, strict=True)


def test_regimes_and_occluder_counts_share_one_clean_environment():
    for regime, count in (("Clean", 16), ("Occluded", 4), ("Correlated", 64)):
        overlay = make_episode_overlay(
            f"DMC-CheetahRun-{regime}-v0", n_occluders=count, video_split="test", action_repeat=2
        )
        assert overlay.clean_env_id == "DMC-CheetahRun-Clean-v0"
        assert overlay.clean_env_kwargs == {"action_repeat": 2}


@pytest.mark.parametrize(
    "env_id",
    ["DMC-CheetahRun-Video-v0", "DMC-CheetahRun-Decoy-v0", "Freeway-RAM-fs4-v0", "Custom-v0"],
)
def test_other_environments_have_no_episode_overlay(env_id):
    assert make_episode_overlay(env_id) is None


def test_mismatched_episode_is_rejected():
    overlay = make_episode_overlay("DMC-ReacherEasy-Occluded-v0")
    frames, actions = np.zeros((4, 64, 64, 3), np.uint8), np.zeros((3, 2))
    for invalid_frames in (frames[1:], frames[:, :32], frames.astype(float)):
        with pytest.raises(ValueError, match=r"expected uint8 \(4, 64, 64, 3\)"):
            overlay.apply(invalid_frames, actions, 0)
    with pytest.raises(ValueError, match="seed"):
        overlay.apply(frames, actions, None)
