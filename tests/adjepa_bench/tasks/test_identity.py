import json
import pickle
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from adjepa_bench import UsageError, get_task
from adjepa_bench.tasks.identity import describe_value
from adjepa_bench.tasks.inspection import inspect_environment, pin_task
from tests.examples import datasets

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")

# The gain is read from a file that no import reveals.
CONFIGURED_WALK = """
import pathlib

def make_walk(unused=None):
    gain = float(pathlib.Path(__file__).with_name("gain.txt").read_text())
    return gym.wrappers.TransformObservation(Walk(), lambda obs: gain * obs, None)

class Settings:
    def __init__(self):
        self.names, self.space = {"a", "b", "c", "d"}, gym.spaces.Discrete(3)

gym.register("Configured-v0", make_walk, kwargs={"unused": [Settings(), lambda x: x, np.tanh]})
"""


@pytest.fixture
def write_env(examples, tmp_path):
    def write_env(directory="v1", gain=1.0, edit=("", "")):
        (tmp_path / directory).mkdir(exist_ok=True)
        (tmp_path / directory / "gain.txt").write_text(str(gain))
        source = (examples / "envs.py").read_text() + CONFIGURED_WALK
        assert edit[0] in source
        (tmp_path / directory / "walk.py").write_text(source.replace(*edit))
        return f"{tmp_path / directory / 'walk.py'}:Configured-v0"

    return write_env


def get_identity(reference, **env_kwargs):
    return inspect_environment(get_task(reference, **env_kwargs)).options["source"]


make_dataset = partial(datasets.make_dataset, train_episodes=3, test_episodes=3)


def test_identity_depends_on_path_code_arguments_and_behavior(write_env):
    original = get_identity(write_env())
    others = [
        get_identity(write_env("v2")),
        get_identity(write_env(gain=0.999)),
        get_identity(write_env(edit=("class Settings:", "UNUSED = 1\nclass Settings:"))),
        get_identity(write_env(), unused=np.arange(5000)),
        get_identity(write_env(), unused=lambda: 1),
    ]
    assert len({original, *others}) == 6
    assert get_identity(write_env()) == original


def test_identity_is_the_same_in_another_process(write_env, python):
    reference = write_env()
    code = f"""
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.tasks.registry import get_task
print(inspect_environment(get_task({reference!r})).options["source"])"""
    done = python(code, PYTHONHASHSEED="123")
    assert done.stdout.strip() == get_identity(reference), done.stderr


def test_comment_edit_reuses_the_cached_episodes(write_env, tmp_path, monkeypatch):
    monkeypatch.setenv("ADJEPA_BENCH_CACHE", str(tmp_path / "cache"))
    for line in ("import pathlib", "# a comment\nimport pathlib"):
        make_dataset(get_task(write_env(edit=("import pathlib", line)))).get_split("train")
    assert len(list(tmp_path.glob("cache/arrays/*/"))) == 1


def test_identity_depends_on_registered_wrapper_arguments(write_env, monkeypatch):
    registration = get_task(write_env()).get_registration()
    identities = []
    for maximum in (5.0, 6.0, 5.0):  # No reward reaches either.
        wrapper = gym.wrappers.ClipReward.wrapper_spec(min_reward=0.0, max_reward=maximum)
        walk_class = registration.entry_point.__globals__["Walk"]
        spec = gym.envs.registration.EnvSpec("Clip-v0", walk_class, additional_wrappers=(wrapper,))
        monkeypatch.setitem(gym.registry, spec.id, spec)
        identities.append(get_identity(spec.id))
    assert identities[0] == identities[2] != identities[1]


def test_two_files_that_register_one_id_stay_distinct(write_env):
    first, second = get_task(write_env("v1", gain=1)), get_task(write_env("v2", gain=0.5))
    observations = [
        make_dataset(task).get_split("train")["observations"] for task in (first, second)
    ]
    assert observations[0].any()
    np.testing.assert_array_equal(observations[0] / 2, observations[1])


def test_edited_configuration_file_is_collected_anew(write_env):
    before = make_dataset(get_task(write_env())).get_split("train")["observations"]
    after = make_dataset(get_task(write_env(gain=0))).get_split("train")["observations"]
    assert before.any() and not after.any()


def test_pinned_task_refuses_a_change_and_caches_nothing_from_it(write_env):
    task = pickle.loads(pickle.dumps(pin_task(get_task(write_env()))))
    dataset = make_dataset(task)
    write_env(gain=0.5)
    with pytest.raises(UsageError, match=r"changed after this run started.*observations"):
        inspect_environment(task)
    with pytest.raises(UsageError, match="changed after this run started"):
        dataset.get_split("test")
    write_env()
    episodes = make_dataset(task).get_split("test")
    np.testing.assert_allclose(episodes["observations"][..., :1], episodes["controllable"])


def test_change_during_collection_is_refused(write_env):
    dataset = make_dataset(get_task(write_env()))
    with pytest.raises(UsageError, match="changed after this run started"):
        replace(dataset, report=lambda *_: write_env(gain=0.5)).get_split("train")


def test_values_are_described_by_content():
    def make_values():
        def make_closure(factor):
            return lambda x: factor * x

        large, cycle = np.zeros(5000), []
        large[2500] = 1  # `repr` omits the middle of a large array.
        cycle.append(cycle)
        return [
            *(np.zeros(5000), large, np.zeros(5000, np.float32), np.float32(2), cycle),
            *(make_closure(1), make_closure(2), lambda x: x + 1, lambda x: x + 2),
            *(lambda x: np.sin(x), lambda x: np.cos(x), np.sin, np.cos),
            *(partial(max, 1), partial(max, 2), {1: "a"}, {"1": "a"}, Path("a"), range(3)),
            *(gym.spaces.Discrete(2), gym.spaces.Discrete(3), object(), np.dtype("f4")),
        ]

    first, second = ([json.dumps(describe_value(v)) for v in make_values()] for _ in range(2))
    assert first == second and len(set(first)) == len(first)
