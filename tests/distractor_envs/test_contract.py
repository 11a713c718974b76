"""The interface that every registered id implements."""

import copy
import pickle

import cv2
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env, data_equivalence

import distractor_envs

FACTORS = ("controllable", "nuisance", "delta_controllable", "delta_nuisance")
pytestmark = pytest.mark.filterwarnings("ignore:.*Box observation space m.*infinity")


@pytest.fixture(scope="module", params=distractor_envs.IDS)
def env_id(request):
    return request.param


@pytest.fixture(scope="module")
def env_pair(env_id):
    """Two instances that all tests of one id share, because construction dominates their cost."""
    return [make_env(env_id, render_mode="rgb_array") for _ in range(2)]


@pytest.fixture
def step_count(env_id):
    """A DMC task's regimes have equal physics, so only the clean one needs many steps."""
    return 2 if env_id.startswith("DMC") and "Clean" not in env_id else 8


def make_env(env_id, **env_kwargs):
    if env_id.startswith("FourRooms"):
        env_kwargs["terminate_on_goal"] = False
    return gym.make(env_id, **env_kwargs)


def sample_actions(env, count, seed=0):
    env.action_space.seed(seed)
    return [env.action_space.sample() for _ in range(count)]


def is_equal(a, b):
    return data_equivalence(a, b, exact=True)


def get_nuisance_period(env_id):
    has_occluders = env_id.startswith("DMC") and ("Occluded" in env_id or "Correlated" in env_id)
    return 160 if "Freeway" in env_id else 64 if has_occluders else 0


def test_passes_gymnasium_env_checker(env_pair):
    check_env(env_pair[0].unwrapped)


def test_factors_are_named_float32_vectors_with_consistent_deltas(env_id, env_pair, step_count):
    env = env_pair[0]
    _, before = env.reset(seed=1)
    assert not before["delta_controllable"].any() and not before["delta_nuisance"].any()
    periods = env.unwrapped.factor_periods
    assert np.all(periods.get("nuisance", 0) == get_nuisance_period(env_id))
    assert periods.get("controllable", 0) == (172 if "Freeway" in env_id else 0)
    for action in sample_actions(env, 3 * step_count):
        info = env.step(action)[4]
        for name in FACTORS:
            names = env.unwrapped.factor_names[name.removeprefix("delta_")]
            assert info[name].dtype == np.float32 and info[name].shape == (len(set(names)),)
        assert np.array_equal(
            info["delta_controllable"], info["controllable"] - before["controllable"]
        )
        residual = before["nuisance"] + info["delta_nuisance"] - info["nuisance"]
        if period := get_nuisance_period(env_id):
            assert (np.abs(info["delta_nuisance"]) <= 8).all()
            residual %= period
        np.testing.assert_allclose(residual, 0, atol=1e-6)
        before = info


def test_seed_determines_episode_independently_of_history(env_id, env_pair, step_count):
    used, fresh = env_pair[0], make_env(env_id)
    with pytest.raises(gym.error.ResetNeeded):
        fresh.unwrapped.snapshot()
    used.reset(seed=9)
    for action in sample_actions(used, step_count):
        used.step(action)
    assert is_equal(used.reset(seed=np.int64(3)), fresh.reset(seed=3))
    assert all(is_equal(used.step(a), fresh.step(a)) for a in sample_actions(used, step_count))
    assert not is_equal(used.reset(seed=3)[0], fresh.reset(seed=4)[0])


def test_restore_is_exact_in_another_instance_and_after_truncation(env_id, step_count):
    replay_count = 3 * step_count - 3
    env, other = (
        make_env(env_id, episode_steps=step_count + replay_count, render_mode="rgb_array").unwrapped
        for _ in range(2)
    )
    env.reset(seed=0)
    for action in sample_actions(env, step_count):
        observation = env.step(action)[0]
    rendered, snapshot = env.render(), pickle.loads(pickle.dumps(env.snapshot()))
    actions = sample_actions(env, replay_count, seed=1)
    expected_steps = [env.step(action) for action in actions] + [env.reset()]
    assert [step[3] for step in expected_steps[:-1]] == [False] * (replay_count - 1) + [True]
    assert not any(step[2] for step in expected_steps[:-1])

    for target in (env, other):  # `other` was never reset.
        assert is_equal(target.restore(snapshot), observation)
        assert is_equal(target.render(), rendered)
        assert is_equal(
            [target.step(action) for action in actions] + [target.reset()], expected_steps
        )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize(
    "copied_id",
    [
        "FourRooms-Noise-n30-v0",
        "Synthetic-Continuous-dw16-v0",
        "DMC-ReacherEasy-Correlated-v0",
        "DMC-CheetahRun-Combined-v0",
        "DMC-FingerSpin-Decoy-v0",
        "Freeway-RAM-fs4-v0",
        "Pong-RAM-fs4-v0",
    ],
)
def test_copies_continue_exactly_and_independently(copied_id, duplicate):
    env = make_env(copied_id)
    copied_before_reset = duplicate(env)
    actions = sample_actions(env, 8)
    trajectory = [env.reset(seed=1), *map(env.step, actions)]
    assert is_equal(
        [copied_before_reset.reset(seed=1), *map(copied_before_reset.step, actions)], trajectory
    )
    copied = duplicate(env)
    expected = [*map(env.step, actions), env.reset(), env.step(actions[0])]
    assert is_equal([*map(copied.step, actions), copied.reset(), copied.step(actions[0])], expected)


@pytest.mark.parametrize(
    "pixel_id",
    [
        "DMC-CartpoleSwingup-Combined-v0",
        "DMC-WalkerWalk-Decoy-v0",
        "Freeway-RAM-fs4-v0",
        "Boxing-RAM-fs4-v0",
    ],
)
def test_image_size_changes_only_the_resolution(pixel_id):
    default = gym.make(pixel_id)
    expected, expected_info = default.reset(seed=0)
    for size in (32, 100):
        env = gym.make(pixel_id, image_size=size)
        frame, info = env.reset(seed=0)
        assert frame.shape[:2] == (size, size) and frame in env.observation_space
        assert is_equal(info["controllable"], expected_info["controllable"])
        actual_thumbnail, expected_thumbnail = (
            cv2.resize(f, (16, 16), interpolation=cv2.INTER_AREA) for f in (frame, expected)
        )
        assert np.corrcoef(actual_thumbnail.ravel(), expected_thumbnail.ravel())[0, 1] > 0.95
    with pytest.raises(ValueError, match="snapshot"):
        env.unwrapped.restore(default.unwrapped.snapshot())
    for size in (31, 513, 64.0, (64, 64)):
        with pytest.raises(ValueError, match="image_size must be an integer from 32 to 512"):
            gym.make(pixel_id, image_size=size)


def test_counterfactuals_equal_real_steps_and_preserve_state(env_pair, step_count):
    env, reference_env = env_pair
    env.reset(seed=2), reference_env.reset(seed=2)
    candidates = sample_actions(env, 3, seed=1)
    for action in sample_actions(env, step_count):
        predicted, snapshot = env.unwrapped.counterfactual(candidates), env.unwrapped.snapshot()
        assert predicted.dtype == np.float32
        assert is_equal(env.step(action), reference_env.step(action))
        after = env.unwrapped.snapshot()
        for candidate, delta in zip(candidates, predicted, strict=True):
            env.unwrapped.restore(snapshot)
            np.testing.assert_array_equal(env.step(candidate)[4]["delta_controllable"], delta)
        env.unwrapped.restore(after)


def test_foresee_equals_real_steps(env_pair, step_count):
    env = env_pair[0]
    env.reset(seed=2)
    plan = sample_actions(env, step_count)
    path = env.unwrapped.foresee([plan[::-1], plan])[1]
    np.testing.assert_array_equal(path, [env.step(action)[4]["controllable"] for action in plan])


def test_twins_share_the_controllable_start_and_not_the_distractors(env_id, env_pair):
    env = env_pair[0]
    plain = env.reset(seed=4)[1]
    first, again, second = (env.reset(seed=4, options={"nuisance_seed": k})[1] for k in (1, 1, 2))
    assert is_equal(first, again)
    assert is_equal(plain["controllable"], first["controllable"])
    assert is_equal(plain.get("goal"), first.get("goal"))
    if "Clean" not in env_id and "-n0-" not in env_id:
        assert len({info["nuisance"].tobytes() for info in (plain, first, second)}) == 3


def test_outputs_are_writable_copies_that_torch_accepts(env_pair):
    env, reference_env = env_pair
    observation, info = env.reset(seed=0)
    reference_env.reset(seed=0)
    for action in sample_actions(env, 2):
        rendered = env.render()
        assert rendered.dtype == np.uint8 and rendered.shape[2] == 3 and rendered.std() > 0
        for array in (observation, rendered, *info.values()):
            torch.from_numpy(array).fill_(7)
        observation, *_, info = step = env.step(action)
        assert is_equal(step, reference_env.step(action))


def test_invalid_input_error_names_the_cause(env_id, env_pair):
    env = env_pair[0].unwrapped
    env.reset(seed=0)
    space, ones = env.action_space, np.ones(env.action_space.shape)
    invalid_actions = (1.1 * ones, np.nan * ones, np.ones(9))
    if isinstance(space, gym.spaces.Discrete):
        invalid_actions = (-1, int(space.n), 1.5, [1], None)
    for action in invalid_actions:
        with pytest.raises(ValueError, match="action"):
            env.step(action)
    with pytest.raises(ValueError, match="nuisance_sed"):
        env.reset(options={"nuisance_sed": 1})
    with pytest.raises(ValueError, match="episode_steps"):
        gym.make(env_id, episode_steps=0)
    with pytest.raises(TypeError, match="no_such_keyword"):
        gym.make(env_id, no_such_keyword=1)
    other_env = gym.make("FourRooms-Distract-n0-v0", n_distractors=1)
    other_env.reset()
    with pytest.raises(ValueError, match="snapshot"):
        env.unwrapped.restore(other_env.unwrapped.snapshot())


def test_import_loads_no_simulator_and_every_family_resolves_by_prefix(python):
    process = python("""
import sys, gymnasium as gym
for name in ("FourRooms-Distract-n30-v0", "Synthetic-Linear-dw2-v0"):
    gym.make("distractor_envs:" + name).reset()
assert not {"torch", "mujoco", "ale_py", "cv2", "adjepa_bench"} & set(sys.modules)
for name in sys.modules["distractor_envs"].IDS:
    if not name.startswith("DMC") or "Cartpole" in name:  # The ids of a family share their code.
        gym.make("distractor_envs:" + name).reset()
""")
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr
