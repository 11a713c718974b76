"""The contract of a user's environment, and the adapter that makes ordinary wrappers keep it."""

import random
from collections import deque
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec

import adjepa_bench
from adjepa_bench import UsageError, get_task
from adjepa_bench.protocol import get_episode_seeds
from adjepa_bench.tasks.inspection import inspect_environment
from tests.examples import datasets


class Point(gym.Env):
    """A position that the action moves, and a drifting value."""

    observation_space = gym.spaces.Box(-1000, 1000, (2,), np.float32)
    action_space = gym.spaces.Box(-0.25, 0.5, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.sample_state(), 0
        return self.move(np.zeros(2))

    def sample_state(self):
        return self.np_random.normal(size=2)

    def step(self, action):
        self.time += 1
        observation, info = self.move(np.array([self.get_velocity(action)[0], 0.1]))
        return observation, 0.0, False, False, info

    def get_velocity(self, actions):
        return np.asarray(actions, float)

    def counterfactual(self, actions):
        return self.get_velocity(actions)

    def foresee(self, plans):
        return self.state[0] + self.get_velocity(plans).cumsum(axis=1)

    def get_observation(self):
        return self.state.astype(np.float32)

    def move(self, delta):
        self.state = self.state + delta
        info = {"controllable": self.state[:1], "nuisance": self.state[1:]}
        info |= {"delta_controllable": delta[:1], "delta_nuisance": delta[1:]}
        return self.get_observation(), info


class DiscretePoint(Point):
    action_space, noop_action = gym.spaces.Discrete(3), 1

    def get_velocity(self, actions):
        return np.asarray(actions, float)[..., None] - 1


class Circle(Point):
    def move(self, delta):
        observation, info = super().move(delta)
        return observation, info | {"controllable": info["controllable"] % 2}


class RotateActions(gym.ActionWrapper):
    def action(self, action):
        return (action + 2) % 3


class DelayActions(gym.ActionWrapper):
    def reset(self, **kwargs):
        self.queue = deque([1])
        return super().reset(**kwargs)

    def action(self, action):
        self.queue.append(action)
        return self.queue.popleft()


class HalveInStep(gym.Wrapper):
    def step(self, action):
        return super().step(action / 2)


class RepeatInStep(gym.Wrapper):
    def step(self, action):
        super().step(action)
        return super().step(action)


def derive(base=Point, **attributes):
    return type("Derived", (base,), attributes)


def rescale(env, low=-1, high=1):
    return wrappers.RescaleAction(env, np.float32(low), np.float32(high))


@pytest.fixture
def make_task(monkeypatch, request):
    def make_task(creator):
        # The argument gives each test's environment its own identity.
        spec = EnvSpec("Case-v0", lambda name: creator(), kwargs={"name": request.node.name})
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return get_task(spec.id)

    return make_task


make_dataset = partial(datasets.make_dataset, test_episodes=3, episode_steps=12)


WRAPPED = {  # the environment, and its outermost no-op
    "plain": (Point, [0]),
    "rescale": (lambda: rescale(Point()), [-1 / 3]),
    "rescale twice": (lambda: rescale(rescale(Point()), 0, 9), [3]),
    "declared no-op": (lambda: rescale(derive(noop_action=[0.35])()), [0.6]),
    "clip": (lambda: wrappers.ClipAction(Point()), [0]),
    "discretize": (lambda: wrappers.DiscretizeAction(Point(), 5), 1),
    "custom": (lambda: RotateActions(DiscretePoint()), 2),
    "repeat": (lambda: rescale(wrappers.RepeatAction(Point(), 3)), [-1 / 3]),
    "skip": (lambda: wrappers.MaxAndSkipObservation(DiscretePoint(), 4), 1),
    "repeat with a time limit": (
        lambda: wrappers.RepeatAction(wrappers.TimeLimit(DiscretePoint(), 100), 3),
        1,
    ),
    "sticky": (lambda: wrappers.StickyAction(DiscretePoint(), 0.5), 1),
    "delay": (lambda: DelayActions(DiscretePoint()), 1),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_counterfactual_foresee_and_noop_take_outermost_actions(name, make_task):
    creator, expected_noop = WRAPPED[name]
    task = make_task(creator)
    env_metadata, env = inspect_environment(task), task.make_env("test")
    assert env_metadata.has_foresee
    np.testing.assert_allclose(env_metadata.noop_action, expected_noop, atol=1e-5)

    env.action_space.seed(0)
    plans = np.array([[env.action_space.sample() for _ in range(4)] for _ in range(3)])
    start = env.reset(seed=5)[1]["controllable"]
    deltas = env.get_wrapper_attr("counterfactual")(plans[:, 0])
    paths = env.get_wrapper_attr("foresee")(plans)
    for plan, delta, path in zip(plans, deltas, paths, strict=True):
        reference = creator()
        reference.reset(seed=5)
        expected = [reference.step(action)[4]["controllable"] for action in plan]
        np.testing.assert_allclose(path, expected, atol=1e-6)
        np.testing.assert_allclose(delta, expected[0] - start, atol=1e-6)
    np.testing.assert_allclose(env.step(plans[0, 0])[4]["delta_controllable"], deltas[0], atol=1e-6)


def test_exact_model_scores_one_under_rescale_action(make_task, tmp_path):
    class Exact(adjepa_bench.WorldModel):
        def encode(self, obs, actions):
            return obs[:, -1, :1].float()

        def predict(self, z, action):
            return z + 0.375 * action + 0.125

    task = make_task(lambda: rescale(Point()))
    options = {"budget": "smoke", "out": tmp_path, "controls": False, "progress": False}
    assert adjepa_bench.run(Exact, task, threads=1, **options)[0].scores["effect"] > 0.98


def move_during_counterfactual(self, actions):
    self.state = self.state + 1
    return np.asarray(actions)


UINT8_SPACE = gym.spaces.Box(0, 255, (2,), np.uint8)
BROKEN = {
    "flat counterfactual": (
        derive(counterfactual=lambda self, actions: actions[:, 0]),
        r"counterfactual returned shape \(2,\).*expected \(2, 1\)",
    ),
    "transposed counterfactual": (
        derive(counterfactual=lambda self, actions: actions.T),
        r"counterfactual returned shape \(1, 2\)",
    ),
    "flat foresee": (
        derive(foresee=lambda self, plans: plans[..., 0]),
        r"foresee returned shape \(2, 16\).*expected \(2, 16, 1\)",
    ),
    "scaled counterfactual": (
        derive(counterfactual=lambda self, actions: 1.01 * actions),
        "counterfactual gives",
    ),
    "mutating counterfactual": (
        derive(counterfactual=move_during_counterfactual),
        "counterfactual changed the rest",
    ),
    "failing counterfactual": (
        derive(counterfactual=lambda self, actions: 1 / 0),
        "ZeroDivisionError",
    ),
    "action changed in step": (lambda: HalveInStep(Point()), "gymnasium.ActionWrapper"),
    "action repeated in step": (lambda: RepeatInStep(Point()), "gymnasium.wrappers.RepeatAction"),
    "undeclared period": (Circle, "declare factor_periods"),
    "negative period": (derive(factor_periods={"controllable": -1}), "factor_periods"),
    "too many names": (derive(factor_names={"controllable": ("x", "y")}), "1 distinct names"),
    "unseeded generator": (
        derive(sample_state=lambda self: np.random.default_rng().normal(size=2)),
        "same reset seed",
    ),
    "torch generator": (
        derive(sample_state=lambda self: torch.randn(2).numpy()),
        "same reset seed",
    ),
    "state across episodes": (lambda: wrappers.NormalizeObservation(Point()), "same reset seed"),
    "floats under uint8": (
        derive(observation_space=UINT8_SPACE, get_observation=lambda self: np.full(2, 0.5)),
        "value 0.5.*uint8",
    ),
    "overflow under uint8": (
        derive(observation_space=UINT8_SPACE, get_observation=lambda self: np.array([1, 256])),
        r"observation\[1\] is 256.*0 to 255",
    ),
    "broadcastable shape": (derive(get_observation=lambda self: np.zeros(1)), r"shape \(1,\)"),
    "NaN": (derive(get_observation=lambda self: np.full(2, np.nan)), "is nan"),
    "no-op outside the space": (derive(DiscretePoint, noop_action=3), "noop_action is 3"),
    "unbounded actions": (derive(action_space=gym.spaces.Box(0, np.inf, (1,))), "bounded float"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_contract_is_refused_with_its_cause(name, make_task):
    creator, cause = BROKEN[name]
    with pytest.raises(UsageError, match=f"^Case-v0: .*{cause}"):
        inspect_environment(make_task(creator))


def test_declared_names_and_periods_are_reported(make_task):
    declarations = {
        "factor_periods": {"controllable": [2]},
        "factor_names": {"controllable": ["x"]},
    }
    env_metadata = inspect_environment(make_task(derive(Circle, **declarations)))
    assert (env_metadata.factor_names, env_metadata.periods) == (("x",), (2,))


def test_foresee_that_disagrees_with_later_steps_is_not_used(make_task):
    def foresee(self, plans):
        return self.state[0] + plans  # correct for the first step only

    env_metadata = inspect_environment(make_task(derive(foresee=foresee)))
    assert env_metadata.has_counterfactuals and not env_metadata.has_foresee


@pytest.mark.parametrize(
    ("method", "cause"),
    [("get_observation", "allows -1000.0 to 1000.0"), ("counterfactual", "counterfactual gives")],
)
def test_fault_in_a_rare_state_is_refused_during_collection(method, cause, make_task):
    def fail_rarely(self, *args):
        is_rare = self.np_random_seed == get_episode_seeds(0, "test")[2] and self.time == 5
        return getattr(DiscretePoint, method)(self, *args) + 5000 * is_rare

    dataset = make_dataset(make_task(derive(DiscretePoint, **{method: fail_rarely})))
    with pytest.raises(UsageError, match=cause):
        dataset.get_split("test")


def test_global_generators_are_repeatable_and_left_unchanged(make_task, tmp_path, monkeypatch):
    def sample_state(self):
        return np.array([np.random.normal(), random.random()])

    task, starts = make_task(derive(sample_state=sample_state)), []
    for seed in (1, 2):
        monkeypatch.setenv("ADJEPA_BENCH_CACHE", str(tmp_path / str(seed)))
        np.random.seed(seed), random.seed(seed)
        starts.append(make_dataset(task).get_split("test")["observations"][:, 0])
        assert np.random.normal() == np.random.RandomState(seed).normal()
        assert random.random() == random.Random(seed).random()
    np.testing.assert_array_equal(*starts)
    assert len(np.unique(starts[0])) == starts[0].size


def make_image_env(shape, high=255):
    pixels = np.random.default_rng(0).integers(high, size=shape, dtype=np.uint8, endpoint=True)
    space = gym.spaces.Box(0, high, shape, np.uint8)
    return derive(observation_space=space, get_observation=lambda self: pixels), pixels


@pytest.mark.parametrize(
    ("shape", "get_planes"),
    [
        ((32, 40), lambda image: [image]),
        ((32, 40, 3), lambda image: [image[..., c] for c in range(3)]),
        ((3, 32, 40), list),
        ((6, 32, 32), list),
        ((2, 32, 40, 3), lambda image: [frame[..., c] for frame in image for c in range(3)]),
        ((2, 3, 32, 40), lambda image: [plane for frame in image for plane in frame]),
    ],
)
def test_image_layouts_are_presented_channels_last(shape, get_planes, make_task):
    creator, pixels = make_image_env(shape)
    task, expected = make_task(creator), np.dstack(get_planes(pixels))
    spec = adjepa_bench.make_spec(task)
    assert spec.pixels and spec.observation_space.shape == expected.shape
    assert spec.budget == get_task("DMC-ReacherEasy-Clean-v0").get_budget("quick")
    observations = make_dataset(task).get_split("test")["observations"]
    np.testing.assert_array_equal(observations[1, 2], expected, strict=True)


@pytest.mark.parametrize(("shape", "high"), [((4, 13, 13), 255), ((128,), 255), ((32, 32, 8), 1)])
def test_grids_and_byte_vectors_are_not_images(shape, high, make_task):
    spec = adjepa_bench.make_spec(make_task(make_image_env(shape, high)[0]))
    assert not spec.pixels and spec.observation_space.shape == shape
