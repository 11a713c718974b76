import itertools

import numpy as np
import pytest
import torch

from adjepa_bench import ModelError, TrainingData, get_task
from adjepa_bench.data.dataset import Dataset
from adjepa_bench.tasks.inspection import inspect_environment


def make_sampler(reward=False):
    task = get_task("FourRooms-Distract-n30-v0")
    dataset = Dataset(task, inspect_environment(task), task.get_budget("smoke"), 0)
    return TrainingData(dataset, 3, reward, torch.device("cpu"))


def test_windows_are_real_transitions_padded_with_the_first_frame_and_no_ops():
    batch = make_sampler().sample(horizon=2)
    assert batch.obs.shape == (256 // 5, 5, 4, 13, 13) and batch.obs.dtype == torch.uint8
    assert batch.rewards is None and torch.equal(batch.action(1), batch.history(2)[1][:, -1])
    padded = 0
    for batch in itertools.islice(make_sampler().batches(horizon=2), 5):
        for obs, actions in zip(batch.obs.numpy(), batch.actions.tolist(), strict=True):
            for i, action in enumerate(actions):
                if np.array_equal(obs[i], obs[i + 1]):
                    assert action == 4 and i < 2
                    padded += 1
                    continue
                move = [(-1, 0), (1, 0), (0, -1), (0, 1), (0, 0)][action]
                expected = np.roll(obs[i, 1], move, (0, 1))
                assert np.array_equal(
                    obs[i + 1, 1], obs[i, 1] if (expected & obs[i, 0]).any() else expected
                )
                assert np.array_equal(obs[i + 1, 3], np.roll(obs[i, 3], 1, 1))
    assert padded


def test_rewards_are_aligned_with_their_transitions():
    for batch in make_sampler(reward=True).batches(horizon=2):
        on_goal = (batch.obs[:, 1:, 1] & batch.obs[:, 1:, 2]).flatten(2).any(2)
        assert torch.equal(batch.rewards.bool(), on_goal.bool())
        assert torch.equal(batch.reward(1), batch.rewards[:, -1])
        assert torch.equal(batch.real, (batch.obs[:, 1:] != batch.obs[:, :-1]).flatten(2).any(2))
    with pytest.raises(ModelError, match="uses_reward"):
        make_sampler().sample().reward()


def test_the_sampler_enforces_the_budget():
    data = make_sampler()
    with pytest.raises(ModelError, match="256 frames"):
        data.sample(horizon=1, size=65)
    with pytest.raises(ModelError, match="horizon"):
        data.sample(horizon=51)
    assert len(list(data.batches())) == 20 and not list(data.batches())
    data.skip_to(0)
    with pytest.raises(ModelError, match="20 batches"):
        data.sample()


def test_training_data_is_sampled_from_disk_and_not_loaded(python):
    done = python("""
import dataclasses, psutil, torch
from adjepa_bench import TrainingData, get_task
from adjepa_bench.data.dataset import Dataset
from adjepa_bench.tasks.inspection import inspect_environment
get_private_bytes = lambda: (info := psutil.Process().memory_info()).rss - info.shared
task, before = get_task("FourRooms-Distract-n30-v0"), get_private_bytes()
budget = dataclasses.replace(task.get_budget("smoke"), train_episodes=10_000, batches=500)
dataset = Dataset(task, inspect_environment(task), budget, 0)
batches = TrainingData(dataset, 1, False, torch.device("cpu")).batches()
peak = max(get_private_bytes() for _ in batches)
print((peak - before) / dataset.get_split("train")["observations"].nbytes)
""")
    assert float(done.stdout) < 0.3, done.stderr
