import json
import zipfile
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import adjepa_bench
from adjepa_bench import UsageError, get_task
from adjepa_bench.data.conversion import EpisodeConverter
from adjepa_bench.data.sampler import TrainingData
from adjepa_bench.data.sources import select_training_data
from tests.examples.datasets import make_dataset
from tests.examples.models import Tiny

GRID, CONTINUOUS = "FourRooms-Distract-n30-v0", "Synthetic-Continuous-dw16-v0"
NAMES = ("observations", "actions", "rewards", "terminated", "lengths")
CPU = torch.device("cpu")


def get_arrays(name, split="train", count=4):
    episodes = make_dataset(name).get_split(split)
    return {key: episodes[key][:count].copy() for key in NAMES}


def set_entry(values, index, value):
    values = values.astype(np.result_type(values, np.array(value)))
    values[index] = value
    return values


@pytest.fixture
def open_arrays(tmp_path):
    """Saves arrays, and returns the `Dataset` that trains on them. None omits an array."""

    def save_and_open(name, arrays, seed=0, **budget_changes):
        path = tmp_path / "data.npz"
        np.savez(path, **{key: values for key, values in arrays.items() if values is not None})
        task = select_training_data(get_task(name), dataset=path)
        return make_dataset(task, seed=seed, **budget_changes)

    return save_and_open


@pytest.mark.parametrize(
    ("name", "policy", "out"),
    [(CONTINUOUS, None, "a.npz"), (GRID, "smooth", "a.npz"), ("envs.py:Walk-v0", None, "a-v0")],
)
def test_export_trains_to_the_same_scores(name, policy, out, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(examples)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    task = get_task(name)
    budget = replace(
        task.get_budget("smoke"), batches=5, decoder_steps=5, decoder_episodes=8, test_episodes=8
    )
    task, is_npz = replace(task, goal=None, budgets={"smoke": budget}), out.endswith(".npz")
    format = "npz" if is_npz else "minari"
    path = adjepa_bench.export(task, tmp_path / out, format=format, budget="smoke", policy=policy)
    options = {"budget": "smoke", "out": tmp_path / "runs", "controls": False, "progress": False}
    (expected,) = adjepa_bench.run(Tiny, task, policy=policy, threads=1, **options)
    (actual,) = adjepa_bench.run(Tiny, task, dataset=path if is_npz else out, threads=1, **options)
    assert actual.scores == expected.scores and actual.training == expected.training
    assert actual.weights_sha256 == expected.weights_sha256 and actual.training.batches == 5
    assert actual.data_fingerprint != expected.data_fingerprint
    assert len(actual.task_options.pop("dataset_sha256")) == 64
    assert actual.task_options == expected.task_options


@pytest.mark.parametrize(
    ("name", "key", "convert"),
    [
        (GRID, "observations", np.float64),
        (GRID, "observations", np.bool_),
        (GRID, "observations", np.asfortranarray),
        (GRID, "actions", np.uint8),
        (GRID, "actions", lambda values: np.float32(values)[..., None]),
        (GRID, "rewards", lambda values: np.int64(values)[..., None]),
        (GRID, "lengths", np.float64),
        (GRID, "lengths", lambda _: None),
        (GRID, "about", lambda _: np.array([{"a": 1}])),
        (GRID, "controllable", lambda _: np.ones((4, 51, 2))),
        (CONTINUOUS, "observations", lambda values: values.astype(">f8")),
        (CONTINUOUS, "actions", np.float64),
    ],
)
def test_other_dtypes_and_layouts_are_the_same_dataset(name, key, convert, open_arrays):
    arrays = get_arrays(name)
    data = open_arrays(name, arrays | {key: convert(arrays.get(key))})
    train = data.get_split("train")
    assert set(train.arrays) == {"observations", "actions", "rewards", "lengths"}
    for array_name, values in train.arrays.items():
        np.testing.assert_array_equal(values, arrays[array_name], strict=True)
    assert data.fingerprint == open_arrays(name, arrays).fingerprint


def test_hash_covers_every_used_value_and_no_padding(open_arrays):
    arrays = get_arrays(CONTINUOUS) | {"lengths": np.array([50, 7, 1, 50])}
    expected = open_arrays(CONTINUOUS, arrays).fingerprint
    for key, last_row in (("observations", 7), ("actions", 6), ("rewards", 6)):
        used = set_entry(arrays[key], (1, last_row), 0.5)
        assert open_arrays(CONTINUOUS, arrays | {key: used}).fingerprint != expected
        padded = set_entry(arrays[key], (1, last_row + 1), np.nan)
        assert open_arrays(CONTINUOUS, arrays | {key: padded}).fingerprint == expected
    terminated = np.arange(1, 51) == arrays["lengths"][:, None]
    unsized = arrays | {"lengths": None, "terminated": terminated}
    assert open_arrays(CONTINUOUS, unsized).fingerprint == expected


@pytest.mark.parametrize(
    ("shape", "convert"),
    [
        ((32, 40, 3), lambda frames: frames.transpose(0, 3, 1, 2)),
        ((32, 40, 1), lambda frames: frames[..., 0]),
    ],
)
def test_images_are_converted_to_channels_last(shape, convert):
    converter = EpisodeConverter(gym.spaces.Box(0, 255, shape, np.uint8), gym.spaces.Discrete(2))
    frames = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    episode = {"observations": convert(frames), "actions": np.zeros(1)}
    np.testing.assert_array_equal(converter.convert_episode(episode)["observations"], frames)
    with pytest.raises(UsageError, match=r"observations: .* uint8 cannot represent"):
        converter.convert_episode(episode | {"observations": frames / 255})


@pytest.mark.parametrize(
    ("name", "key", "convert", "message"),
    [
        (GRID, "observations", lambda v: v[:, 1:], "episode 0: observations has 50 rows.* 51"),
        (GRID, "observations", lambda v: v[:, :, :3], r"episode 0: observations.*\(4, 13, 13\)"),
        (GRID, "observations", lambda v: set_entry(v, (2, 9), 255), "episode 2: observations"),
        (GRID, "observations", lambda v: v[:3], "actions has 4 episodes, but observations has 3"),
        (GRID, "observations", lambda v: None, "no array 'observations'"),
        (GRID, "actions", lambda v: set_entry(v, (3, 8), 5), "episode 3: actions is 5 at step 8"),
        (GRID, "actions", lambda v: set_entry(v, (1, 2), 0.5), "episode 1: actions is 0.5"),
        (GRID, "actions", lambda v: np.eye(5)[v], r"episode 0: actions has shape \(5,\)"),
        (GRID, "actions", lambda v: v.ravel(), r"actions has shape \(200,\). Expected"),
        (GRID, "actions", lambda v: v.astype(str), "actions has dtype <U"),
        (GRID, "actions", lambda v: np.array([v[0], v[1, :3]], object), "actions .* pickled"),
        (GRID, "rewards", lambda v: v[:, 1:], "episode 0: rewards has 49 rows"),
        (GRID, "rewards", lambda v: set_entry(v, (2, 4), 1e99), "episode 2: rewards is too large"),
        (GRID, "lengths", lambda v: set_entry(v, 1, 51), "episode 1: lengths is 51"),
        (GRID, "lengths", lambda v: set_entry(v, 3, 0), "episode 3: lengths is 0"),
        (CONTINUOUS, "actions", lambda v: set_entry(v, (2, 5, 1), 1.1), "episode 2: actions"),
        (
            CONTINUOUS,
            "observations",
            lambda v: set_entry(v, (3, 50, 1), np.nan),
            "episode 3: observations is NaN or infinite at step 50",
        ),
    ],
)
def test_invalid_array_is_refused_by_name(name, key, convert, message, open_arrays):
    arrays = get_arrays(name)
    with pytest.raises(UsageError, match=f"data.npz: .*{message}"):
        open_arrays(name, arrays | {key: convert(arrays[key])})


def test_unreadable_file_is_refused(tmp_path, open_arrays):
    def write_headers(shape):
        with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
            for name in ("observations", "actions"):
                with archive.open(f"{name}.npy", "w") as file:
                    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)

    def assert_refused(message, path=tmp_path / "data.npz"):
        with pytest.raises(UsageError, match=message):
            select_training_data(get_task(GRID), dataset=path)

    assert_refused("no such file")
    assert_refused("not a Minari dataset", tmp_path)
    open_arrays(GRID, get_arrays(GRID))
    content = (tmp_path / "data.npz").read_bytes()
    (tmp_path / "data.npz").write_bytes(content[:5000])
    assert_refused("expected a complete .npz file")
    (tmp_path / "data.npz").write_bytes(
        content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]
    )
    assert_refused("cannot be read: .*CRC")
    for shape, message in {
        (0, 5): "no episodes",
        (2, 5): "truncated in observations of episode 0",
        (10**6, 10**6): "size in bytes of observations is .* exceeds the limit",
        (1, 10**10): "observations of episode 0 is .* exceeds the limit",
        (10**7, 2): "number of episodes .* exceeds the limit",
    }.items():
        write_headers(shape)
        assert_refused(message)


def test_minari_dataset_is_checked_and_has_the_hash_of_the_same_npz(tmp_path, open_arrays):
    arrays, env_metadata = get_arrays(GRID), make_dataset(GRID).env_metadata

    def open_minari(name, action_space=env_metadata.action_space, last_count=51):
        (path := tmp_path / name / "data").mkdir(parents=True)
        storage = MinariStorage.new(path, env_metadata.observation_space, action_space)
        storage.update_episodes(
            EpisodeBuffer(
                observations=arrays["observations"][index, : last_count if index == 3 else None],
                actions=arrays["actions"][index],
                rewards=arrays["rewards"][index],
                terminations=arrays["terminated"][index],
                truncations=arrays["terminated"][index],
            )
            for index in range(4)
        )
        return make_dataset(select_training_data(get_task(GRID), dataset=path.parent))

    assert open_minari("valid-v0").fingerprint == open_arrays(GRID, arrays).fingerprint
    with pytest.raises(UsageError, match=r"action_space is Discrete\(6\)"):
        open_minari("space-v0", gym.spaces.Discrete(6))
    with pytest.raises(UsageError, match="episode 3: observations has 50 rows"):
        open_minari("short-v0", last_count=50)
    (tmp_path / "valid-v0/data/metadata.json").write_text(json.dumps({"env_spec": "{}"}))
    with pytest.raises(UsageError, match="has no observation_space"):
        select_training_data(get_task(GRID), dataset=tmp_path / "valid-v0")


def make_numbered_arrays(lengths):
    """Return episodes whose observations start with their episode index and their step."""
    arrays = get_arrays(CONTINUOUS)
    observations = np.zeros((len(lengths), max(lengths) + 1, *arrays["observations"].shape[2:]))
    observations[..., :2] = np.stack(np.indices(observations.shape[:2]), axis=-1) / 1024
    actions = observations[:, :-1, :2]
    return {"observations": observations, "actions": actions, "lengths": np.array(lengths)}


def list_transitions(train):
    """Return the original episode index and step of every transition, and check its successor."""
    observations, actions = train.get_window(*train.get_rows(), context=1, ahead=1)
    first, second = (observations[..., :2] * 1024).int().unbind(1)
    assert (second - first == torch.tensor([0, 1])).all() and (actions[:, 0] * 1024 == first).all()
    return list(map(tuple, first.tolist()))


def test_ragged_episodes_keep_every_transition_with_bounded_padding(open_arrays):
    lengths = [1, 900, *[3] * 98]
    train = open_arrays(CONTINUOUS, make_numbered_arrays(lengths)).get_split("train")
    assert list_transitions(train) == [(e, t) for e, n in enumerate(lengths) for t in range(n)]
    assert train["rewards"].size <= 5.1 * sum(lengths)


def test_the_budget_limits_the_steps_to_a_subset_that_the_seed_selects(open_arrays):
    arrays = make_numbered_arrays([60] * 30)
    subsets = [
        list_transitions(open_arrays(CONTINUOUS, arrays, seed, train_episodes=7).get_split("train"))
        for seed in (0, 1)
    ]
    assert [len(set(subset)) for subset in subsets] == [7 * 50] * 2 and subsets[0] != subsets[1]
    assert all(len({episode for episode, _ in subset}) == 6 for subset in subsets)


@pytest.mark.parametrize(("name", "split"), [(GRID, "test"), (CONTINUOUS, "decoder")])
def test_part_of_a_scoring_episode_is_refused(name, split, open_arrays):
    arrays, scoring = get_arrays(name), get_arrays(name, split)
    arrays["actions"][2, 5:30] = scoring["actions"][3, 17:42]
    with pytest.raises(UsageError, match=f"episode 2: actions .* {split} episode of seed 0"):
        open_arrays(name, arrays).get_split("train")
    assert len(open_arrays(name, arrays, seed=1).get_split("train").lengths) == 4


def test_dataset_edited_after_selection_is_refused_and_not_cached(open_arrays):
    arrays = get_arrays(GRID, count=3)
    data = open_arrays(GRID, arrays)
    open_arrays(GRID, arrays | {"actions": arrays["actions"][::-1]})
    with pytest.raises(UsageError, match="changed after this run started"):
        data.get_split("train")
    train = open_arrays(GRID, arrays).get_split("train")
    np.testing.assert_array_equal(train["actions"], arrays["actions"])


def test_model_that_needs_missing_rewards_or_factors_is_refused(open_arrays):
    data = open_arrays(GRID, get_arrays(GRID) | {"rewards": None})
    batch = TrainingData(data, 1, False, CPU).sample()
    assert batch.real.all() and batch.controllable is None
    with pytest.raises(UsageError, match=r"uses_reward, but .* has no rewards"):
        TrainingData(data, 1, True, CPU)
    with pytest.raises(UsageError, match="true factors"):
        TrainingData(data, 1, False, CPU, with_factors=True)
