import itertools

import numpy as np
import pytest
from PIL import Image

from adjepa_bench import UsageError, get_task
from adjepa_bench.data import collect
from adjepa_bench.data.sources import select_training_data
from adjepa_bench.protocol import SPLITS, get_episode_seeds
from adjepa_bench.tasks.episodes import record_episodes
from adjepa_bench.tasks.factors import FACTORS
from tests.examples.datasets import make_dataset

GRID, CONTINUOUS = "FourRooms-Distract-n30-v0", "Synthetic-Continuous-dw16-v0"
FREEWAY, REACHER = "Freeway-RAM-fs4-v0", "DMC-ReacherEasy-Occluded-v0"


@pytest.mark.parametrize("name", [GRID, CONTINUOUS, FREEWAY, REACHER, "envs.py:Walk-v0"])
def test_every_stored_episode_replays_exactly(name, examples, monkeypatch):
    monkeypatch.chdir(examples)
    data = make_dataset(name, **({"test_episodes": 2} if name in (FREEWAY, REACHER) else {}))
    episodes, env = data.get_split("test"), data.task.make_env("test")
    for index, length in list(enumerate(episodes.lengths))[
        :: 7 if name in (GRID, CONTINUOUS) else 1
    ]:
        observation, info = env.reset(seed=get_episode_seeds(0, "test")[index])
        for t in range(length + 1):
            assert episodes["observations"].dtype == observation.dtype
            np.testing.assert_array_equal(episodes["observations"][index, t], observation)
            for factor in FACTORS:
                np.testing.assert_array_equal(episodes[factor][index, t], np.float32(info[factor]))
            if t < length:
                observation, reward, ended, _, info = env.step(episodes["actions"][index, t])
                assert episodes["rewards"][index, t] == np.float32(reward)
        assert ended or length == data.budget.episode_steps
        assert not episodes["observations"][index, length + 1 :].any()
    if "Walk" in name:
        assert episodes.lengths.min() == 1 and episodes.lengths.max() == 50


def test_episodes_collected_in_several_uneven_batches_keep_their_order():
    data = make_dataset(GRID, train_episodes=1001)
    starts, env = data.get_split("train")["observations"][:, 0], data.task.make_env("train")
    assert len(starts) == 1001
    for index in (0, 333, 334, 1000):
        np.testing.assert_array_equal(
            starts[index], env.reset(seed=get_episode_seeds(0, "train")[index])[0]
        )


def test_the_policy_is_uniform_and_episodes_continue_past_the_goal():
    train = make_dataset(GRID).get_split("train")
    assert set(train.arrays) == {
        "observations",
        "controllable",
        "actions",
        "rewards",
        "terminated",
        "lengths",
    }
    assert (train.lengths == 50).all() and train["rewards"][:, :-1].any()
    np.testing.assert_allclose(np.bincount(train["actions"].ravel()) / 2000, 0.2, atol=0.03)


@pytest.mark.parametrize("name", [GRID, FREEWAY])
def test_splits_and_seeds_share_no_episode_and_no_traffic(name):
    for a, b in itertools.combinations(
        [get_episode_seeds(s, split) for s in (0, 1) for split in SPLITS], 2
    ):
        assert a.stop <= b.start or b.stop <= a.start
    data = make_dataset(name, **({"episode_steps": 20} if name == FREEWAY else {}))
    scenes = []
    for split in ("train", "validation", "decoder", "test"):
        frames = data.get_split(split)["observations"]
        frames = frames[:, :, 3] if name == GRID else frames[:, :, :, 22:]  # the distractors alone
        scenes.append({frame.tobytes() for episode in frames for frame in episode})
    assert not any(a & b for a, b in itertools.combinations(scenes, 2))


def test_training_and_scoring_see_different_clips():
    task = get_task("DMC-ReacherEasy-Video-v0")
    thumbnails = {}
    for split in ("train", "validation", "decoder", "test", "goal"):
        thumbnails[split] = task.make_env(split).reset(seed=0)[1]["nuisance"].tobytes()
    assert thumbnails["train"] == thumbnails["validation"] != thumbnails["test"]
    assert thumbnails["decoder"] == thumbnails["test"] == thumbnails["goal"]


def test_the_fingerprint_depends_on_task_settings_budget_and_seed():
    others = [
        make_dataset(GRID, seed=1),
        make_dataset("FourRooms-Noise-n30-v0"),
        make_dataset(GRID, batches=21),
    ]
    others.append(make_dataset(get_task(GRID, n_distractors=5)))
    assert make_dataset(GRID).fingerprint == make_dataset(GRID).fingerprint
    assert len({data.fingerprint for data in [make_dataset(GRID), *others]}) == 5


@pytest.mark.parametrize("split", ["twin", "train"])
def test_parallel_collection_equals_serial_collection(split, monkeypatch):
    task = select_training_data(get_task("DMC-CheetahRun-Video-v0"), "mixed")
    data = make_dataset(task, train_episodes=3, test_episodes=3, episode_steps=4)
    arguments = (data.task, data.env_metadata, split)
    request = collect.make_episode_request(data.task, data.env_metadata, data.budget, 0, split)
    serial = list(collect.collect_episodes(*arguments, request))
    monkeypatch.setattr(collect, "MIN_STEPS_PER_PROCESS", 1)
    monkeypatch.setattr(collect, "iter_episodes", None)  # This process must not collect.
    parallel = list(collect.collect_episodes(*arguments, request, core_count=2))
    assert [len(piece["lengths"]) for piece in parallel] == [2, 1]
    for name in serial[0]:
        actual, expected = (np.concatenate([p[name] for p in run]) for run in (parallel, serial))
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_overlay_regimes_share_one_rendering_and_equal_real_episodes(tmp_path, monkeypatch):
    monkeypatch.setenv("ADJEPA_BENCH_CACHE", str(tmp_path))
    rendered, iter_episodes = [], collect.iter_episodes

    def record_call(task, split, *args):
        rendered.append((task.id, split))
        return iter_episodes(task, split, *args)

    monkeypatch.setattr(collect, "iter_episodes", record_call)
    tasks = [get_task(REACHER, n_occluders=count) for count in (3, 40)]
    for task in [*tasks, get_task("DMC-ReacherEasy-Correlated-v0")]:
        data = make_dataset(task, test_episodes=2, episode_steps=3)
        for split in ("test", "twin"):
            request = collect.make_episode_request(task, data.env_metadata, data.budget, 0, split)
            expected, actual = record_episodes(task.make_env(split), request), data.get_split(split)
            assert actual.arrays.keys() == expected.keys()
            for name, values in expected.items():
                np.testing.assert_array_equal(actual[name], values, strict=True)
    assert rendered == [("DMC-ReacherEasy-Clean-v0", "test")]


def test_clips_edited_after_inspection_are_refused(tmp_path):
    def write_clip(name, intensity):
        (tmp_path / name).mkdir(exist_ok=True)
        for index in range(2):
            Image.new("RGB", (64, 64), (intensity, index, 0)).save(tmp_path / name / f"{index}.png")

    write_clip("a", 10), write_clip("b", 20)
    task = get_task("DMC-CheetahRun-Video-v0", video_dir=tmp_path)
    data = make_dataset(task, validation_episodes=1, episode_steps=2)
    assert data.get_split("validation").lengths.tolist() == [2]
    write_clip("a", 30)
    with pytest.raises(UsageError, match="video_dir changed"):
        data.get_split("train")
