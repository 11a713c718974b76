import pickle

import gymnasium as gym
import numpy as np
import pytest

from distractor_envs.dmc import compute_reacher_distance, solve_reacher_pose
from distractor_envs.regimes import REGIMES
from distractor_envs.rendering import import_suite

TASKS = {
    "CartpoleSwingup": "cartpole-swingup",
    "ReacherEasy": "reacher-easy",
    "CheetahRun": "cheetah-run",
    "WalkerWalk": "walker-walk",
    "FingerSpin": "finger-spin",
    "CupCatch": "ball_in_cup-catch",
}
ACTION_REPEATS = dict.fromkeys(TASKS, 4) | {"WalkerWalk": 2, "FingerSpin": 2}


def run_random_policy(name, regime, steps, seed=0, **env_kwargs):
    env = gym.make(f"DMC-{name}-{regime}-v0", **env_kwargs)
    env.reset(seed=seed)
    env.action_space.seed(seed)
    return [env.step(env.action_space.sample()) for _ in range(steps)]


def make_reference(name, env):
    """Return dm_control's own environment, at the state of `env`."""
    physics, reference = env.unwrapped.physics, import_suite().load(*TASKS[name].split("-"))
    reference.reset()
    reference.physics.model.geom_pos[:] = physics.model.geom_pos
    reference.physics.set_state(physics.get_state())
    reference.physics.data.qacc_warmstart[:] = physics.data.qacc_warmstart
    reference.physics.forward()
    return reference


@pytest.mark.parametrize("name", TASKS)
def test_physics_and_reward_equal_those_of_dm_control(name):
    env = gym.make(f"DMC-{name}-Clean-v0")
    # The ball starts in the cup, so that its sparse reward takes both values.
    env.reset(seed=0, options={"start": (0, 0, 0, 0.36)} if name == "CupCatch" else None)
    env.action_space.seed(0)
    physics, reference, rewards = env.unwrapped.physics, make_reference(name, env), set()
    for step in range(60):
        action = env.action_space.sample()
        if name == "CupCatch":  # Shakes the ball out.
            action[1] = (-1) ** (step // 2)
        reward = env.step(action)[1]
        expected = [np.float64(reference.step(action).reward) for _ in range(ACTION_REPEATS[name])]
        assert reward == sum(expected)
        np.testing.assert_array_equal(physics.get_state(), reference.physics.get_state())
        rewards.add(reward)
    assert len(rewards) > 1 or name in ("ReacherEasy", "FingerSpin")  # Tested separately.


def test_finger_is_rewarded_for_spinning_fast_in_one_direction():
    env, rewards = gym.make("DMC-FingerSpin-Clean-v0", action_repeat=1).unwrapped, set()
    env.reset(seed=0, options={"start": (-1.5, 0, 0)})
    reference = make_reference("FingerSpin", env)
    for physics in (env.physics, reference.physics):
        physics.model.jnt_stiffness[2], physics.model.qpos_spring[2] = 1, -8
        physics.forward()
    for _ in range(60):
        reward = env.step(np.zeros(2))[1]
        assert reward == reference.step(np.zeros(2)).reward
        rewards.add(reward)
    assert rewards == {0, 1}


def test_walker_frames_show_which_leg_is_bent():
    env, bent, straight = gym.make("DMC-WalkerWalk-Clean-v0"), (1.5, -1, 0), (0, 0, 0)
    for legs, is_left_bent in (((*bent, *straight), False), ((*straight, *bent), True)):
        frame = env.reset(seed=0, options={"start": (0, 0, 0, *legs)})[0]
        is_white = (frame > 100).all(axis=-1) & (np.ptp(frame, axis=-1) < 20)
        assert is_white.sum() > 10 and (is_white.nonzero()[1].mean() > 36) == is_left_bent


def test_finger_factors_are_equal_where_its_frames_are():
    env = gym.make("DMC-FingerSpin-Clean-v0")
    (frame, info), (turned_frame, turned_info), (_, other_info) = (
        env.reset(seed=0, options={"start": (-1.5, 0, 0.3 + turn)})
        for turn in (0, np.pi, np.pi / 2)
    )
    assert np.abs(frame.astype(int) - turned_frame).mean() < 0.1
    np.testing.assert_allclose(info["controllable"], turned_info["controllable"], atol=1e-6)
    assert np.abs(info["controllable"] - other_info["controllable"]).max() > 1


@pytest.mark.parametrize("name", TASKS)
def test_stock_quality_has_the_pixels_of_dm_control(name):
    env = gym.make(f"DMC-{name}-Clean-v0", render_quality="stock")
    env.reset(seed=0)
    for _ in range(2):  # Alternating calls check that the GL contexts are independent.
        frame = env.step(np.ones(env.action_space.shape))[0].astype(int)
        assert np.abs(frame - env.unwrapped.physics.render(64, 64, camera_id=0)).max() <= 2


@pytest.mark.parametrize("name", TASKS)
def test_physics_is_the_same_in_every_regime(name):
    clean, *others = (run_random_policy(name, regime.title(), 6) for regime in REGIMES)
    for other in others:
        for a, b in zip(clean, other, strict=True):
            assert a[1] == b[1] and np.array_equal(a[4]["controllable"], b[4]["controllable"])
            assert not np.array_equal(a[0], b[0])


@pytest.mark.parametrize("name", [name for name in TASKS if name != "WalkerWalk"])  # a white leg
def test_fast_and_video_frames_preserve_the_body_mask(name):
    def mask_body(step):
        return step[0][..., 0].astype(int) > step[0][..., 2] + 30  # orange, or the target's red

    for stock, fast, video in zip(
        run_random_policy(name, "Clean", 2, render_quality="stock"),
        run_random_policy(name, "Clean", 2),
        run_random_policy(name, "Video", 2),
        strict=True,
    ):
        assert (
            (mask_body(stock) & mask_body(fast)).sum()
            > 0.85 * (mask_body(stock) | mask_body(fast)).sum()
            > 20
        )
        assert mask_body(video)[mask_body(fast)].mean() > 0.95
        assert (video[0] != fast[0]).any(axis=-1).mean() > 0.4


@pytest.mark.parametrize("name", ["CartpoleSwingup", "ReacherEasy", "CheetahRun"])
def test_factors_are_continuous_when_an_angle_wraps(name):
    env = gym.make(f"DMC-{name}-Clean-v0", action_repeat=1)
    env.reset(seed=0)
    positions = [not n.endswith("velocity") for n in env.unwrapped.factor_names["controllable"]]
    assert "rootx" not in env.unwrapped.factor_names["controllable"]
    for _ in range(150):
        info = env.step(np.ones(env.action_space.shape, np.float32))[4]
        assert np.abs(info["delta_controllable"][positions]).max() < 0.5


@pytest.mark.parametrize("repeat", [100, 300])
def test_the_time_limit_truncates_within_1000_control_steps(repeat):
    steps = run_random_policy("CartpoleSwingup", "Clean", 1000 // repeat, action_repeat=repeat)
    assert [s[2:4] for s in steps] == [(False, False)] * (len(steps) - 1) + [(False, True)]


def test_reacher_distance_matches_the_simulator():
    env = gym.make("DMC-ReacherEasy-Clean-v0")
    for seed in range(5):
        info = env.reset(seed=seed)[1]
        expected = env.unwrapped.physics.finger_to_target_dist()
        assert compute_reacher_distance(info["controllable"], info["goal"]) == pytest.approx(
            expected, abs=1e-6
        )


def test_reacher_pose_reaches_the_goal_with_either_wrist_sign():
    env = gym.make("DMC-ReacherEasy-Occluded-v0")
    for seed, wrist_sign in enumerate([1, -1, 0.3, -2.5] * 3):
        expected = env.reset(seed=seed)[1]
        start = solve_reacher_pose(expected["goal"], wrist_sign)
        info = env.reset(seed=seed, options={"start": start})[1]
        assert env.unwrapped.physics.finger_to_target_dist() < 1e-6
        assert np.sign(info["controllable"][2]) == np.sign(wrist_sign)
        assert all(np.array_equal(info[name], expected[name]) for name in ("goal", "nuisance"))
        assert env.step(np.zeros(2))[1] == 4


@pytest.mark.parametrize(
    ("goal", "wrist_sign", "message"),
    [
        ((0.2, 0.2), 1, "0.2828 m from the shoulder"),
        ((0, 0.01), 1, "0.01 m from the shoulder"),
        ((0.1, np.nan), 1, "goal must be 2 finite numbers"),
        ((0.1, 0.1, 0), 1, "goal must be 2 finite numbers"),
        ((0.1, 0.1), np.nan, "wrist_sign"),
    ],
)
def test_unreachable_reacher_goal_is_rejected(goal, wrist_sign, message):
    with pytest.raises(ValueError, match=message):
        solve_reacher_pose(goal, wrist_sign)


@pytest.mark.parametrize(("name", "joint_count"), list(zip(TASKS, (2, 2, 9, 9, 3, 4), strict=True)))
def test_start_option_sets_joint_positions_with_zero_velocity(name, joint_count):
    env, start = gym.make(f"DMC-{name}-Clean-v0"), np.linspace(0.1, 0.4, joint_count)
    default_frame = env.reset(seed=0)[0]
    frame, info = env.reset(seed=0, options={"start": start.tolist()})
    assert np.array_equal(env.unwrapped.physics.data.qpos, start)
    assert not info["controllable"][-joint_count:].any() and (frame != default_frame).any()
    for invalid in (0.1, start[1:], np.nan * start, "upright", None):
        with pytest.raises(ValueError, match=f"start must be {joint_count} finite numbers"):
            env.reset(options={"start": invalid})
    if name != "CupCatch":  # Its joints have no limits.
        with pytest.raises(ValueError, match=r"start\[\d\] is 90, outside the range .* of joint"):
            env.reset(options={"start": np.full(joint_count, 90)})


def test_model_edits_apply_to_later_steps_and_to_copies():
    env = gym.make("DMC-CartpoleSwingup-Clean-v0")
    env.reset(seed=0, options={"start": (0, 1)})
    assert env.unwrapped.counterfactual([[0.0]]).any()
    env.unwrapped.physics.model.opt.gravity[:] = 0
    for target in (pickle.loads(pickle.dumps(env)), env):
        assert not target.step(np.zeros(1))[4]["delta_controllable"].any()
    assert gym.make("DMC-CartpoleSwingup-Clean-v0").unwrapped.physics.model.opt.gravity[2] == -9.81


def test_diverging_physics_raises_and_the_environment_remains_usable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo may write a log file.
    env = gym.make("DMC-CartpoleSwingup-Clean-v0")
    env.reset(seed=0)
    gravity = env.unwrapped.physics.model.opt.gravity
    gravity[2] = -1e20
    with pytest.raises(RuntimeError, match="mjWARN_BAD"):
        env.step(np.zeros(1))
    gravity[2] = -9.81
    assert np.abs(env.step(np.zeros(1))[4]["delta_controllable"]).max() < 0.1


def test_stock_quality_matches_dm_control_at_another_image_size():
    env = gym.make("DMC-ReacherEasy-Clean-v0", render_quality="stock", image_size=96)
    frame = env.reset(seed=0)[0].astype(int)
    assert np.abs(frame - env.unwrapped.physics.render(96, 96, camera_id=0)).max() <= 2


def test_occluder_trajectories_scale_with_image_size():
    small, large = (
        run_random_policy("ReacherEasy", "Occluded", 3, image_size=s)[-1][4] for s in (64, 128)
    )
    for name in ("nuisance", "delta_nuisance"):
        np.testing.assert_allclose(large[name], 2 * small[name], atol=0.1)


@pytest.mark.parametrize("size", [64, 128])
def test_occluded_fraction_matches_the_paper(size):
    clean, occluded = (
        gym.make(f"DMC-ReacherEasy-{regime}-v0", image_size=size)
        for regime in ("Clean", "Occluded")
    )
    fractions = [
        (clean.reset(seed=s)[0] != occluded.reset(seed=s)[0]).any(-1).mean() for s in range(30)
    ]
    assert np.mean(fractions) == pytest.approx(0.136, abs=0.01)
