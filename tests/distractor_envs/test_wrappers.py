import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env, data_equivalence

from distractor_envs.wrappers import AddOccluders, AddVideo, bluish


class DotEnv(gym.Env):
    """A user's environment: a black dot on white, with no factor info."""

    def __init__(self, shape=(40, 48, 3), action_space=None):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = action_space or gym.spaces.Box(-2, 2, (2,))

    def reset(self, *, seed=None, options=None):
        assert not options
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        frame = np.full(self.observation_space.shape, 255, np.uint8)
        frame[:4, :4] = 0
        return frame, 0.0, False, False, {}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrapper", [AddOccluders, AddVideo])
@pytest.mark.parametrize("shape", [(40, 48, 3), (40, 48, 1), (40, 48)])
def test_wrapped_environments_are_valid_and_have_twins(wrapper, shape):
    env = wrapper(DotEnv(shape))
    first, twin = (
        env.reset(seed=0, options=o)[1]["nuisance"] for o in (None, {"nuisance_seed": 1})
    )
    assert first.shape == (len(env.factor_names["nuisance"]),) and not np.array_equal(first, twin)
    assert env.reset(seed=0)[0] in env.observation_space


def test_factors_equal_the_drawn_occluder_positions():
    env = AddOccluders(DotEnv(), count=5, size=3)
    env.reset(seed=0)
    for _ in range(40):
        frame, *_, info = env.step(np.zeros(2))
        expected = np.zeros((40, 48), bool)
        for x, y in info["nuisance"].reshape(-1, 2).astype(int):
            expected |= np.roll(np.pad(np.ones((3, 3), bool), ((0, 37), (0, 45))), (y, x), (0, 1))
        assert np.array_equal((frame != DotEnv().step(0)[0]).any(-1), expected)
        np.testing.assert_allclose(np.hypot(*info["delta_nuisance"].reshape(-1, 2).T), 2, atol=0.02)


@pytest.mark.parametrize(
    ("space", "action", "move"),
    [(None, np.array([2.0, -1.0]), [2, -1]), (gym.spaces.Discrete(4), 1, [0, 2])],
)
def test_correlated_occluders_move_by_the_action(space, action, move):
    env = AddOccluders(DotEnv(action_space=space), count=2, correlated=True)
    env.reset(seed=0)
    assert env.step(action)[4]["delta_nuisance"].tolist() == move * 2


@pytest.mark.filterwarnings("ignore")
def test_overlays_stack_on_an_environment_with_factors_and_restore():
    env = AddOccluders(AddVideo(gym.make("Freeway-RAM-fs4-v0")), count=2)
    check_env(env)
    assert len(env.reset(seed=0)[1]["nuisance"]) == len(env.factor_names["nuisance"]) == 10 + 16 + 4
    assert env.factor_periods["controllable"] == 172
    assert env.factor_periods["nuisance"].tolist() == [160] * 10 + [0] * 16 + [64] * 4
    snapshot, expected_steps = env.snapshot(), [env.step(1), env.reset()]
    env.restore(pickle.loads(pickle.dumps(snapshot)))
    assert data_equivalence([env.step(1), env.reset()], expected_steps, exact=True)


@pytest.mark.parametrize("wrapper", [AddOccluders, AddVideo])
def test_restore_returns_the_observation_through_intermediate_wrappers(wrapper):
    inner = gym.make("Freeway-RAM-fs4-v0", render_mode="rgb_array")
    env = wrapper(gym.wrappers.ResizeObservation(inner, (40, 48)))
    with pytest.raises(gym.error.ResetNeeded):
        env.snapshot()
    env.reset(seed=0)
    observation, snapshot = env.step(1)[0], env.snapshot()
    expected = observation.copy()
    for _ in range(2):
        observation.fill(0)
        env.reset(seed=1)
        observation = env.restore(snapshot)
        assert np.array_equal(observation, expected)
        assert np.array_equal(env.render(), np.dstack([expected] * 3))
    with pytest.raises(ValueError, match="snapshot has settings"):
        AddOccluders(inner, count=3).restore(snapshot)


@pytest.mark.parametrize("wrapper", [AddOccluders, AddVideo])
def test_render_shows_the_overlay(wrapper):
    env = wrapper(gym.make("DMC-ReacherEasy-Clean-v0", render_mode="rgb_array"))
    observation = env.reset(seed=0)[0]
    assert np.array_equal(env.render(), observation) and (observation != env.env.render()).any()

    env = wrapper(gym.make("DMC-ReacherEasy-Clean-v0", render_mode="rgb_array_list"))
    observations = [env.reset(seed=0)[0], env.step(np.ones(2))[0]]
    assert np.array_equal(env.render(), observations) and env.render() == []
    observations = [env.step(np.ones(2))[0] for _ in range(3)]
    assert np.array_equal(env.render(), observations)


@pytest.mark.parametrize("video_kwargs", [{}, {"background": bluish, "video_split": "test"}])
def test_spec_json_pickle_and_deepcopy_reproduce_the_environment(video_kwargs):
    env = AddVideo(gym.make("DMC-ReacherEasy-Clean-v0"), **video_kwargs)
    env = AddOccluders(env, count=np.int64(3), speed=np.float32(1), correlated=True)
    recreated = gym.make(EnvSpec.from_json(env.spec.to_json()))
    assert data_equivalence(recreated.reset(seed=0), env.reset(seed=0), exact=True)
    copies = recreated, copy.deepcopy(env), pickle.loads(pickle.dumps(env))
    expected = env.step(np.ones(2))
    assert all(data_equivalence(other.step(np.ones(2)), expected, exact=True) for other in copies)


def test_background_mask_selects_the_replaced_pixels():
    frame = AddVideo(DotEnv(), background=lambda frame: frame[..., 0] == 0).reset(seed=0)[0]
    assert frame[:4, :4].any() and (frame[4:] == 255).all()
    assert bluish(np.array([[[1, 2, 3], [3, 2, 1]]])).tolist() == [[True, False]]


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="uint8 frames"):
        AddOccluders(gym.make("Synthetic-Linear-dw2-v0"))
    for name, value in {"count": 1025, "size": 41, "speed": 20}.items():
        with pytest.raises(ValueError, match=f"{name} must be"):
            AddOccluders(DotEnv(), **{name: value})
    with pytest.raises(ValueError, match="background must be a function"):
        AddVideo(DotEnv(), background="blue")
