"""New distractors and families, defined as a contributor would define them."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from distractor_envs import FAMILIES, register_family
from distractor_envs.dynamics import Dynamics, DynamicsEnv
from distractor_envs.overlays import Overlay
from distractor_envs.regimes import REGIMES, Regime
from distractor_envs.replay import make_episode_overlay
from distractor_envs.rng import draw_uniform
from distractor_envs.vector import DynamicsVectorEnv


class Scanline(Overlay):
    """A white row that moves down by one pixel on each step."""

    factor_names = ("scanline_y",)

    def __init__(self, height):
        self.factor_period = height

    def create_state(self, key):
        return int(draw_uniform(key, 1)[0] * self.factor_period)

    def advance_state(self, state, action):
        return (state + 1) % self.factor_period

    def get_factors(self, state):
        return np.array([state])

    def draw_frame(self, state, frame):
        frame = frame.copy()
        frame[state] = 255
        return frame


class Ring(Dynamics):
    """An agent on a ring of 8 cells, and a counter that it does not control."""

    observation_space = gym.spaces.Box(0, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(3)
    factor_names = {"controllable": ("cell",), "nuisance": ("counter",)}
    noop_action, episode_steps, settings = 1, 20, ("Ring",)

    def __init__(self, factor_periods):
        self.factor_periods = factor_periods

    def create_states(self, keys, options):
        agent, counter = np.floor(8 * draw_uniform(keys[..., None], 1)).swapaxes(0, 1)
        return {"agent": agent, "counter": counter}

    def move_agent(self, agent, action):
        return (agent + np.expand_dims(action, -1) - 1) % 8

    def get_controllable(self, agent):
        return agent

    def advance_state(self, state, action):
        return {"agent": self.move_agent(state["agent"], action), "counter": state["counter"] + 10}

    def compute_outcome(self, state):
        return state["agent"][..., 0] == 0, np.zeros(state["agent"].shape[:-1], bool)

    def get_observation(self, state):
        return np.concatenate([state["agent"], state["counter"]], axis=-1, dtype=np.float32)

    def get_factors(self, state):
        return {"controllable": state["agent"], "nuisance": state["counter"]}

    def render_frame(self, state):
        return np.full((8, 8, 3), 32 * state["agent"], np.uint8)


class RingEnv(DynamicsEnv):
    dynamics_class = Ring


class RingVectorEnv(DynamicsVectorEnv):
    dynamics_class = Ring


@pytest.fixture
def ring_id():
    kwargs = {"factor_periods": {"controllable": 8, "nuisance": [0]}}
    register_family("ring", {"Ring-v0": kwargs}, RingEnv, RingVectorEnv)
    yield "Ring-v0"
    del FAMILIES["ring"], gym.registry["Ring-v0"]


def test_one_class_and_one_row_add_a_distractor(monkeypatch):
    regime = Regime(lambda shape, space, options: Scanline(shape[0]))
    monkeypatch.setitem(REGIMES, "scanline", regime)
    env_id, kwargs = "DMC-ReacherEasy-Clean-v0", {"regime": "scanline", "image_size": 32}
    env, envs = gym.make(env_id, **kwargs), gym.make_vec(env_id, 1, **kwargs)
    frames = [env.reset(seed=0)[0]]
    envs.reset(seed=0)
    for _ in range(33):
        frame, *_, info = env.step(np.zeros(2))
        assert (frame[int(info["nuisance"][0])] == 255).all() and info["delta_nuisance"] == [1]
        assert np.array_equal(envs.step(np.zeros((1, 2)))[0][0], frame)
        frames.append(frame)
    overlay = make_episode_overlay(env_id, **kwargs)
    clean_frame = gym.make(overlay.clean_env_id, **overlay.clean_env_kwargs).reset(seed=0)[0]
    assert np.array_equal(overlay.apply([clean_frame] * 34, np.zeros((33, 2)), 0)[0], frames)


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_registered_family_has_single_and_vector_environments_with_wrapped_deltas(ring_id):
    assert FAMILIES["ring"] == (ring_id,)
    native, singles = (gym.make_vec(ring_id, 4, mode) for mode in (None, "sync"))
    assert isinstance(native, RingVectorEnv)
    assert data_equivalence(native.reset(seed=0), singles.reset(seed=0), exact=True)
    for _ in range(9):
        step = native.step([2] * 4)
        assert data_equivalence(step, singles.step([2] * 4), exact=True)
        assert (step[4]["delta_controllable"] == 1).all() and (
            step[4]["delta_nuisance"] == 10
        ).all()
        for deltas in (native.counterfactual([0, 1, 2]), singles.call("counterfactual", [0, 1, 2])):
            assert np.array_equal(deltas, [[[-1], [0], [1]]] * 4)


def test_duplicate_family_or_id_is_rejected(ring_id):
    with pytest.raises(ValueError, match="family 'ring' is already registered"):
        register_family("ring", {}, RingEnv)
    with pytest.raises(ValueError, match="Ring-v0"):
        register_family("other", {ring_id: {}}, RingEnv)


@pytest.mark.parametrize(
    "periods",
    [8, {"cell": 8}, *({"nuisance": p} for p in (-1, np.inf, np.nan, "8", None, [8, 8], [-8]))],
)
@pytest.mark.parametrize("env_class", [RingEnv, RingVectorEnv])
def test_invalid_factor_periods_are_rejected(env_class, periods):
    with pytest.raises(ValueError, match="factor_periods"):
        env_class(factor_periods=periods).reset()
