import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from distractor_envs.four_rooms import compute_goal_distance

MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1), (0, 0)]
WALLS = np.ones((13, 13), bool)
WALLS[1:12, 1:12] = False
WALLS[:, 6] = WALLS[6, 1:6] = WALLS[7, 7:12] = True
WALLS[(3, 10, 6, 7), (6, 6, 2, 9)] = False


@given(
    st.integers(0, 2**32),
    st.lists(st.integers(0, 4), max_size=40),
    st.sampled_from(["roll", "correlated"]),
)
def test_steps_match_reference_implementation(seed, actions, motion):
    env = gym.make("FourRooms-Distract-n30-v0", motion=motion, terminate_on_goal=False)
    obs, info = env.reset(seed=seed)
    for action in actions:
        position, field = info["controllable"].astype(int), obs[3]
        move = (0, 0) if WALLS[tuple(position + MOVES[action])] else MOVES[action]
        obs, reward, _, _, info = env.step(action)
        assert np.array_equal(obs[0], WALLS)
        assert (
            np.argwhere(obs[1]).tolist()
            == [list(position + move)]
            == [info["controllable"].tolist()]
        )
        assert np.argwhere(obs[2]).tolist() == [info["goal"].tolist()]
        assert np.array_equal(obs[3], np.roll(field, (0, 1) if motion == "roll" else move, (0, 1)))
        assert np.array_equal(obs[3].ravel(), info["nuisance"]) and obs[3].sum() == 30
        assert reward == np.array_equal(obs[1], obs[2])


def test_starts_goals_and_noise_are_uniform_and_independent():
    envs = gym.make_vec("FourRooms-Noise-n30-v0", 5000)
    obs, _ = envs.reset(seed=0)
    after = envs.step(np.full(5000, 4))[0]
    assert (
        (~WALLS).sum() == 104 and not (obs[:, 1] & obs[:, 2]).any() and not obs[:, 1:3, WALLS].any()
    )
    for counts in (obs[:, 1, ~WALLS].sum(0), obs[:, 2, ~WALLS].sum(0), after[:, 3].sum(0).ravel()):
        assert stats.chisquare(counts).pvalue > 1e-3
    assert (after[:, 3].sum((1, 2)) == 30).all()
    overlap = obs[:, 3].reshape(5000, -1).T.astype(float) @ after[:, 3].reshape(5000, -1) / 5000
    assert np.abs(overlap - (30 / 169) ** 2).max() < 0.015


def test_reaching_the_goal_terminates():
    env = gym.make("FourRooms-Distract-n0-v0")
    env.reset(options={"start": (3, 5), "goal": (3, 6)})
    assert env.step(3)[1:4] == (1.0, True, False)


def test_start_option_preserves_goal_and_distractors():
    env = gym.make("FourRooms-Distract-n30-v0")
    default, moved = env.reset(seed=0)[0], env.reset(seed=0, options={"start": (1, 1)})[0]
    assert moved[1, 1, 1] and np.array_equal(default[2:], moved[2:])


def test_goal_distance_is_the_shortest_path():
    free = np.argwhere(~WALLS)
    expected = sparse.csgraph.shortest_path(np.abs(free[:, None] - free).sum(-1) == 1, method="D")
    perturbed = free + np.random.default_rng(0).uniform(-0.4, 0.4, free.shape)
    assert np.array_equal(compute_goal_distance(perturbed[:, None], free[None]), expected)


@pytest.mark.parametrize(
    ("position", "cause"),
    [((0, 0), "wall"), ((13, 1), "0 to 12"), ((1.5, 1), "integer"), (3, "row, column")],
)
def test_invalid_start_is_rejected(position, cause):
    with pytest.raises(ValueError, match=cause):
        gym.make("FourRooms-Distract-n0-v0").reset(options={"start": position})


@pytest.mark.parametrize(
    "env_kwargs", [{"n_distractors": 170}, {"n_distractors": -1}, {"motion": "spin"}]
)
def test_invalid_argument_is_rejected(env_kwargs):
    with pytest.raises(ValueError, match=next(iter(env_kwargs))):
        gym.make("FourRooms-Distract-n0-v0", **env_kwargs)
