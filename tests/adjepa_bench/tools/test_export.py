import json

import minari
import numpy as np
import pytest

import adjepa_bench
from adjepa_bench import UsageError, get_task
from adjepa_bench.protocol import get_episode_seeds
from tests.examples.datasets import make_dataset

GRID, CONTINUOUS = "FourRooms-Distract-n30-v0", "Synthetic-Continuous-dw16-v0"
REACHER = "DMC-ReacherEasy-Occluded-v0"
EXPORTED_ARRAYS = ("observations", "actions", "rewards", "terminated", "lengths")


@pytest.mark.parametrize("name", [GRID, CONTINUOUS, REACHER, "envs.py:Walk-v0"])
def test_exports_read_back_exactly(name, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(examples)
    train = make_dataset(name).get_split("train")
    with np.load(adjepa_bench.export(name, tmp_path / "data.npz", budget="smoke")) as stored:
        assert set(stored) == {*EXPORTED_ARRAYS, "about"}
        assert (
            json.loads(str(stored["about"]))["data_fingerprint"] == make_dataset(name).fingerprint
        )
        for key in EXPORTED_ARRAYS:
            np.testing.assert_array_equal(stored[key], train[key], strict=True)

    adjepa_bench.export(name, tmp_path / "data-v0", format="minari", budget="smoke")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    stored = minari.load_dataset("data-v0")
    assert stored.total_episodes == len(train.lengths) and stored.total_steps == train.lengths.sum()
    for index, episode in enumerate(stored):
        length = train.lengths[index]
        np.testing.assert_array_equal(
            episode.observations, train["observations"][index, : length + 1], strict=True
        )
        np.testing.assert_array_equal(
            episode.actions, train["actions"][index, :length], strict=True
        )
        np.testing.assert_array_equal(episode.rewards, train["rewards"][index, :length])
        assert (episode.terminations | episode.truncations).nonzero()[0].tolist() == [length - 1]
    with pytest.raises(UsageError, match="already exists"):
        adjepa_bench.export(name, tmp_path / "data.npz", budget="smoke")


@pytest.mark.filterwarnings("error:.*misconfigured")
def test_namespaced_minari_export_is_listed_and_recovers_its_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    task = get_task(GRID, n_distractors=7)
    adjepa_bench.export(task, tmp_path / "lab/grid/data-v0", format="minari", budget="smoke")
    assert list(minari.list_local_datasets()) == ["lab/grid/data-v0"]
    stored = minari.load_dataset("lab/grid/data-v0")
    env, episode = stored.recover_environment(), stored[3]
    observations = [env.reset(seed=get_episode_seeds(0, "train")[3])[0]]
    observations += [env.step(action)[0] for action in episode.actions]
    np.testing.assert_array_equal(observations, episode.observations)
    assert observations[0][3].sum() == 7


def test_invalid_minari_id_is_refused_before_writing(tmp_path):
    with pytest.raises(UsageError, match="my-data-v0"):
        adjepa_bench.export(GRID, tmp_path / "data", format="minari", budget="smoke")
    assert not list(tmp_path.iterdir())
