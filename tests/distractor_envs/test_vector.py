import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from distractor_envs import FAMILIES

ARRAY_ENVS = [(env_id, {}) for env_id in FAMILIES["fourrooms"] + FAMILIES["synthetic"]] + [
    ("Synthetic-Continuous-dw16-v0", {"correlated": True, "nuisance_noise": 0.3, "goal": None})
]
DMC_IDS = [
    "DMC-CartpoleSwingup-Combined-v0",
    "DMC-ReacherEasy-Correlated-v0",
    "DMC-WalkerWalk-Decoy-v0",
]


def assert_equal(actual, expected):
    assert data_equivalence(actual, expected, exact=True)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("env_id", "env_kwargs"), ARRAY_ENVS + [(env_id, {}) for env_id in DMC_IDS]
)
def test_native_equals_single_environments(env_id, env_kwargs, mode):
    env_count, episode_steps = (3, 3) if env_id in DMC_IDS else (12, 11)
    env_kwargs = {"episode_steps": episode_steps, **env_kwargs}
    native = gym.make_vec(env_id, env_count, autoreset_mode=mode.value, **env_kwargs)
    singles = gym.make_vec(env_id, env_count, "sync", {"autoreset_mode": mode}, **env_kwargs)
    assert not isinstance(native, SyncVectorEnv) and native.metadata["autoreset_mode"] is mode
    # Adjacent to the goal, so that episodes end at different times.
    options = {"start": (1, 1), "goal": (1, 2)} if "FourRooms" in env_id else {"nuisance_seed": 3}
    assert_equal(native.reset(seed=7, options=options), singles.reset(seed=7, options=options))
    assert native.np_random_seed == singles.np_random_seed == tuple(range(7, 7 + env_count))
    native.action_space.seed(0)
    terminations = truncations = 0
    for _ in range(4 * episode_steps - 4):
        actions = native.action_space.sample()
        step = native.step(actions)
        assert_equal(step, singles.step(actions))
        terminations, truncations = terminations + step[2].sum(), truncations + step[3].sum()
        if mode is AutoresetMode.DISABLED and (ended := step[2] | step[3]).any():
            assert_equal(*(envs.reset(options={"reset_mask": ended}) for envs in (native, singles)))
    assert truncations >= 2 * env_count and (terminations or "FourRooms" not in env_id)
    candidates = native.action_space.sample()[:4]
    assert_equal(
        native.counterfactual(candidates), np.stack(singles.call("counterfactual", candidates))
    )
    plans = np.stack([candidates, candidates[::-1]])
    assert_equal(native.foresee(plans), np.stack(singles.call("foresee", plans)))
    assert [rng.random() for rng in native.np_random] == [rng.random() for rng in singles.np_random]


@pytest.mark.parametrize("env_id", DMC_IDS)
def test_masked_reset_with_individual_seeds_equals_single_environments(env_id):
    native, singles = (gym.make_vec(env_id, 3, mode) for mode in (None, "sync"))
    native.action_space.seed(0)
    actions, results = native.action_space.sample(), []
    for envs in (native, singles):
        envs.reset(seed=[5, 3, 9])
        envs.step(actions)
        options = {"reset_mask": np.array([False, True, False])}
        results.append([envs.reset(seed=[0, 1, 2], options=options), envs.step(actions)])
        assert envs.np_random_seed == (5, 1, 9)
    assert_equal(*results)


def test_unseeded_reset_reports_the_seeds_that_reproduce_it():
    envs = gym.make_vec("FourRooms-Distract-n30-v0", 3)
    expected = envs.reset()
    assert_equal(envs.reset(seed=envs.np_random_seed), expected)


@pytest.mark.parametrize("env_id", ["FourRooms-Noise-n30-v0", "DMC-ReacherEasy-Video-v0"])
def test_restore_and_pickle_preserve_pending_autoreset_and_rng_state(env_id):
    envs, other = (gym.make_vec(env_id, 3, max_episode_steps=2) for _ in range(2))
    envs.reset(seed=0)
    envs.action_space.seed(0)
    actions = envs.action_space.sample()
    envs.step(actions)
    assert envs.step(actions)[3].all()
    snapshot, unpickled = envs.snapshot(), pickle.loads(pickle.dumps(envs))
    expected_steps = [envs.step(actions) for _ in range(5)]
    assert_equal([unpickled.step(actions) for _ in range(5)], expected_steps)
    for target in (envs, other):
        target.restore(snapshot)
        assert_equal([target.step(actions) for _ in range(5)], expected_steps)


def test_render_equals_single_environments():
    pair = [
        gym.make_vec("FourRooms-Distract-n10-v0", 2, mode, render_mode="rgb_array")
        for mode in (None, "sync")
    ]
    for envs in pair:
        envs.reset(seed=0)
    assert_equal(*(envs.render() for envs in pair))


def test_invalid_input_error_names_the_cause():
    envs = gym.make_vec("FourRooms-Distract-n0-v0", 2, autoreset_mode="Disabled", episode_steps=1)
    envs.reset(seed=0)
    for actions, cause in (([0, 5], "outside"), ([0], "1 actions"), ([0.0, 1.0], "float")):
        with pytest.raises(ValueError, match=cause):
            envs.step(actions)
    envs.step([0, 0])
    with pytest.raises(gym.error.ResetNeeded):
        envs.step([0, 0])
