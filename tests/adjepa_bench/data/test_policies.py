from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from adjepa_bench import UsageError, get_task
from adjepa_bench.data import collect
from adjepa_bench.data.sources import select_training_data
from adjepa_bench.tasks import golden
from adjepa_bench.tasks.episodes import iter_episodes, record_episodes, sample_uniform_actions
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.tasks.policies import POLICIES, Confounded, Smooth
from distractor_envs.lookahead import run_plans, simulate_rewards
from tests.examples.datasets import make_dataset

GRID, CONTINUOUS = "FourRooms-Distract-n30-v0", "Synthetic-Continuous-dw16-v0"
CONFOUNDED, CARTPOLE = "FourRooms-Confounded-n30-v0", "DMC-CartpoleSwingup-Occluded-v0"
WALK = "envs.py:Walk-v0"
POLICY_SOURCE = """
import numpy as np
from adjepa_bench.tasks.policy import Policy

class Mine(Policy):
    def choose_actions(self, state):
        return {}
"""


@pytest.fixture(autouse=True)
def in_examples(examples, monkeypatch):
    monkeypatch.chdir(examples)


def make_policy_dataset(name, policy, **budget_changes):
    return make_dataset(select_training_data(get_task(name), policy), **budget_changes)


def make_request(data, split="train"):
    return collect.make_episode_request(data.task, data.env_metadata, data.budget, 0, split)


def replay_actions(data, **changes):
    """Run the stored actions on a single environment, with no policy."""
    request = replace(make_request(data), actions=data.get_split("train")["actions"], **changes)
    return record_episodes(data.task.make_env("train"), request)


def write_policy(directory, expression):
    (directory / "mine.py").write_text(POLICY_SOURCE.format(expression))
    return f"{directory}/mine.py:Mine"


@pytest.mark.parametrize(
    ("name", "policy"),
    [(name, policy) for name in (GRID, CONTINUOUS, WALK) for policy in POLICIES]
    + [(CARTPOLE, "mixed"), (CARTPOLE, "confounded")],
)
def test_episodes_are_real_and_do_not_depend_on_the_batch_size(name, policy, monkeypatch):
    monkeypatch.setattr(Confounded, "calibration_shape", (4, 4))
    data = make_policy_dataset(name, policy, train_episodes=3, episode_steps=18)
    train, replayed = data.get_split("train"), replay_actions(data)
    for key, values in replayed.items():
        np.testing.assert_allclose(train[key], values, atol=1e-6, strict=True)
    # On the distracted environment, although a DMC split may be derived from clean episodes.
    pieces = iter_episodes(data.task, "train", make_request(data), 1)
    np.testing.assert_array_equal(np.concatenate([p["actions"] for p in pieces]), train["actions"])
    uniform = make_dataset(name, train_episodes=3, episode_steps=18).get_split("train")
    assert np.array_equal(train["actions"], uniform["actions"]) == (policy == "uniform")


def test_a_policy_changes_the_identity_and_only_the_training_splits():
    stages, standard = [], make_dataset(GRID)
    datasets = {policy: make_policy_dataset(GRID, policy) for policy in POLICIES}
    assert datasets["uniform"].task == standard.task
    assert len({data.fingerprint for data in datasets.values()}) == len(POLICIES)
    assert datasets["smooth"].env_metadata.options == {"policy": "smooth"}
    for split in ("validation", "decoder", "test", "twin"):
        expected = standard.get_split(split)["actions"]
        smooth = replace(datasets["smooth"], report=lambda stage, *_: stages.append(stage))
        for data in (smooth, make_dataset(CONFOUNDED)):
            is_equal = np.array_equal(data.get_split(split)["actions"], expected)
            assert is_equal == (split != "validation")
    assert set(stages) <= {"collecting validation episodes"}  # The others share a cache entry.


def test_policy_version_changes_the_fingerprint_and_the_cache_entry(monkeypatch):
    before = make_policy_dataset(GRID, "smooth")
    fingerprint, actions = before.fingerprint, before.get_split("validation")["actions"]
    monkeypatch.setattr(Smooth, "version", 2)
    monkeypatch.setattr(Smooth, "correlation", 0.5)
    after = make_policy_dataset(GRID, "smooth")
    assert after.fingerprint != fingerprint
    assert not np.array_equal(after.get_split("validation")["actions"], actions)


# If an entry changes, increment the policy's version and add the new entry.
GOLDEN_ACTIONS = {
    ("uniform", 1): [-13.2664, -9.6325, 3.1692],
    ("smooth", 1): [-6.8884, 0.9132, 5.7197],
    ("expert", 1): [-17.1359, -9.0934, -3.9914],
    ("mixed", 1): [-25.1694, -14.8069, 2.3252],
    ("confounded", 1): [-29.9636, -0.1955, -0.1588],
}


@pytest.mark.parametrize("policy", POLICIES)
def test_policy_reproduces_the_actions_of_its_version(policy):
    checksums = []
    for name in (GRID, CONTINUOUS, WALK):
        actions = make_policy_dataset(name, policy, train_episodes=4).get_split("train")["actions"]
        checksums.append(float(actions.ravel() @ np.cos(np.arange(actions.size))))
    assert checksums == pytest.approx(GOLDEN_ACTIONS[policy, POLICIES[policy].version], abs=1e-3)


def test_smooth_actions_are_correlated_and_uniform():
    actions = make_policy_dataset(GRID, "smooth", train_episodes=400).get_split("train")["actions"]
    assert (actions[:, 1:] == actions[:, :-1]).mean() == pytest.approx(0.8 + 0.2 / 5, abs=0.01)
    np.testing.assert_allclose(np.bincount(actions.ravel()) / actions.size, 0.2, atol=0.03)
    data = make_policy_dataset(CONTINUOUS, "smooth", train_episodes=400)
    actions = data.get_split("train")["actions"]
    correlation = np.corrcoef(actions[:, 1:].ravel(), actions[:, :-1].ravel())[0, 1]
    assert correlation == pytest.approx(6 / np.pi * np.arcsin(0.8 / 2), abs=0.02)  # Gaussian copula
    np.testing.assert_allclose(np.histogram(actions, 5, (-1, 1))[0] / actions.size, 0.2, atol=0.02)


def test_confounded_actions_follow_from_the_distractors():
    train = make_dataset(CONFOUNDED, train_episodes=400).get_split("train")
    fields, actions = train["observations"][:, :-1, 3], train["actions"]
    # The field has a period of 13 steps, so two actions differ only if either was random.
    np.testing.assert_array_equal(fields[:, 13:], fields[:, :-13])
    expected = 0.96**2 + 4 * 0.01**2
    assert (actions[:, 13:] == actions[:, :-13]).mean() == pytest.approx(expected, abs=0.01)
    np.testing.assert_allclose(np.bincount(actions.ravel()) / actions.size, 0.2, atol=0.04)
    inputs, labels = fields[:, :13].reshape(-1, 169), actions[:, :13].ravel()
    classifier = LogisticRegression().fit(inputs[:4500], labels[:4500])
    assert classifier.score(inputs[4500:], labels[4500:]) > 0.7


def test_confounded_task_is_standard_and_refuses_an_edited_policy(monkeypatch):
    task = get_task(CONFOUNDED)
    assert select_training_data(task, "confounded") == task
    assert inspect_environment(task).options == {}
    assert make_policy_dataset(CONFOUNDED, "uniform").env_metadata.options == {"policy": "uniform"}
    monkeypatch.setattr(golden, "_checked_registrations", {})
    monkeypatch.setattr(Confounded, "probability", 0.9)
    with pytest.raises(UsageError, match="golden trajectory differs"):
        inspect_environment(task)


@pytest.mark.parametrize(
    ("name", "episode_count", "step_count", "min_gain"),
    [
        (GRID, 40, 50, 30),
        (CONTINUOUS, 40, 50, 30),
        (WALK, 10, 50, 10),
        ("DMC-CartpoleSwingup-Clean-v0", 2, 40, 10),
        ("Freeway-RAM-fs4-v0", 1, 100, 1),
    ],
)
def test_expert_earns_more_reward_than_uniform(name, episode_count, step_count, min_gain):
    def get_return(policy):
        data = make_policy_dataset(
            name, policy, train_episodes=episode_count, episode_steps=step_count
        )
        return data.get_split("train")["rewards"].sum(axis=1).mean()

    assert get_return("expert") >= get_return("uniform") + min_gain


def test_mixed_alternates_expert_and_uniform_episodes():
    mixed, expert, uniform = (
        make_policy_dataset(GRID, policy).get_split("train")["actions"]
        for policy in ("mixed", "expert", "uniform")
    )
    np.testing.assert_array_equal(mixed[::2], expert[::2])
    np.testing.assert_array_equal(mixed[1::2], uniform[1::2])


@pytest.mark.parametrize("env_id", [CARTPOLE, CONTINUOUS])
def test_simulated_rewards_equal_those_of_real_steps(env_id):
    envs, env = gym.make_vec(env_id, 2, episode_steps=3), gym.make(env_id, episode_steps=3)
    plans = sample_uniform_actions(env.action_space, (2, 3, 4), np.random.default_rng(0))
    envs.reset(seed=[5, 6])
    actual = simulate_rewards(envs, plans)
    for index, seed in enumerate((5, 6)):
        env.reset(seed=seed)
        expected = run_plans(env, plans[[index]], lambda seed=seed: env.reset(seed=seed))
        np.testing.assert_allclose(actual[[index]], expected)
    assert actual[..., :3].all() and not actual[..., 3].any()
    np.testing.assert_array_equal(simulate_rewards(envs, plans), actual)


def test_users_policy_sees_the_state_and_is_identified_by_code_and_behavior(tmp_path):
    def make_user_dataset():
        return make_policy_dataset(GRID, f"{tmp_path}/mine.py:Mine", train_episodes=2)

    (offset_path := tmp_path / "offset.txt").write_text("0")
    offset = f"int(np.loadtxt({str(offset_path)!r}))"
    write_policy(tmp_path, f"(state.info['controllable'][:, 0].astype(int) + {offset}) % 5")
    first = make_user_dataset()
    train = first.get_split("train")
    np.testing.assert_array_equal(train["actions"], train["controllable"][:, :-1, 0] % 5)
    assert first.env_metadata.options["policy"] == "mine.py:Mine"
    assert make_user_dataset().fingerprint == first.fingerprint

    offset_path.write_text("1")
    second = make_user_dataset()
    assert not np.array_equal(second.get_split("train")["actions"], train["actions"])
    fingerprints = {first.fingerprint, second.fingerprint}
    for late_action in (1, 2):  # These differ only after the probe's last step.
        write_policy(tmp_path, f"np.full(len(state.seeds), {late_action} * (state.time > 40))")
        fingerprints.add(make_user_dataset().fingerprint)
    assert len(fingerprints) == 4


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("0", r"Mine.choose_actions returned shape \(\); expected \(2,\)"),
        ("state.uniform_actions + 5", r"on step 0: action value \d is outside Discrete\(5\)"),
        ("state.uniform_actions / 2", "float64"),
        ("np.random.default_rng().integers(5, size=len(state.seeds))", "state.draw_uniform"),
        ("np.arange(len(state.seeds))", "a batch of another size"),
        ("state.info['absent']", "KeyError: 'absent'"),
    ],
)
def test_faulty_policy_is_refused(expression, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        select_training_data(get_task(GRID), write_policy(tmp_path, expression))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (GRID, {"policy": "expret"}, "Did you mean 'expert'"),
        (GRID, {"policy": Smooth}, "policy must be a name"),
        (GRID, {"policy": "envs.py:Walk"}, "no subclass of Policy named 'Walk'"),
        (GRID, {"policy": "smooth", "dataset": "data.npz"}, "Give only one"),
        ("FourRooms-Distract-n0-v0", {"policy": "confounded"}, "nuisance factors that vary"),
    ],
)
def test_invalid_choice_is_refused(name, arguments, message):
    with pytest.raises(UsageError, match=message):
        select_training_data(get_task(name), **arguments)


def test_documented_policy_becomes_built_in_with_one_row(repository, monkeypatch):
    code, namespace = (repository / "docs/data.md").read_text("utf-8").split("```python")[1], {}
    exec(code.partition("```")[0], namespace)
    monkeypatch.setitem(POLICIES, "hesitant", namespace["Hesitant"])
    data = make_policy_dataset("Synthetic-Linear-dw2-v0", "hesitant")
    train, uniform = data.get_split("train"), make_request(data).actions
    is_positive = train["controllable"][:, :-1, 0] > 0
    np.testing.assert_array_equal(train["actions"][~is_positive], uniform[~is_positive])
    is_replaced = train["actions"][is_positive & (uniform != 0)] == 0
    assert is_replaced.mean() == pytest.approx(0.5, abs=0.07)
    assert data.env_metadata.options == {"policy": "hesitant"}
