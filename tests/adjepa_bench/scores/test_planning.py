"""`mpc`, `mpc_latent` and their goal episodes."""

import gymnasium as gym
import numpy as np
import pytest

from adjepa_bench.scores.goal_episodes import get_goal_episodes, run_policies
from adjepa_bench.scores.mpc import get_reference_distances
from adjepa_bench.scores.planner import choose_actions
from adjepa_bench.tasks.goal import Goal
from tests.examples.datasets import make_dataset

GRID, SYNTHETIC = "FourRooms-Distract-n30-v0", "Synthetic-Nonlinear-dw16-v0"
REACHER = "DMC-ReacherEasy-Occluded-v0"


def test_cem_stays_in_bounds_repeats_and_finds_the_best_action():
    space, sampled_plans = gym.spaces.Box(-1, 1, (2,)), []

    def compute_cost(plans):
        sampled_plans.append(plans)
        return np.square(plans - [5, 0.3]).sum((2, 3))

    goal = Goal(None, None, 0, 1, horizon=1, plans=200)
    first, second = (
        choose_actions(compute_cost, space, goal, [np.random.default_rng(0)]) for _ in range(2)
    )
    assert np.array_equal(first, second) and np.abs(sampled_plans).max() <= 1
    np.testing.assert_allclose(first[0], [1, 0.3], atol=0.1)


@pytest.mark.parametrize("task", [GRID, SYNTHETIC, "Synthetic-Continuous-dw16-v0"])
def test_true_dynamics_reach_the_goal_and_a_random_policy_does_not(task):
    dataset = make_dataset(task, "quick")
    goal = dataset.task.goal
    distances = get_reference_distances(dataset, goal)
    rates = {name: np.mean(values <= goal.tolerance) for name, values in distances.items()}
    assert rates["mpc_oracle"] >= 0.98 and rates["mpc_random"] <= 0.3
    assert rates["mpc_latent_oracle"] >= (
        0.6 if task == GRID else 0.98
    )  # Walls block a straight line.


def test_exact_model_plans_as_the_true_dynamics_do(get_result):
    scores = get_result("exact_models.py:Exact", planning=True, distractors=False).scores
    assert scores["mpc"] == scores["control"] == 1
    assert scores["mpc_latent"] == scores["mpc_latent_oracle"] and scores["control_latent"] == 1


def test_distractors_in_the_features_lower_only_the_decoder_free_score(get_result):
    scores = get_result("exact_models.py:Exact", planning=True, leaky=True).scores
    assert scores["control"] == 1 and scores["control_latent"] < 0.5


def test_planner_does_not_follow_the_decoders_noise_to_the_goal(get_result):
    """On this seed the decoder's tiny weights on the action happen to point the right way."""
    scores = get_result("stale-frame", "Synthetic-Linear-dw2-v0", planning=True).scores
    assert max(scores["mpc"], scores["mpc_latent"]) <= scores["mpc_random"] + 0.15


def test_plans_within_the_tie_margin_give_the_first_plans_action():
    space, goal = gym.spaces.Discrete(5), Goal(None, None, 0, 1)

    def choose(tie_margin):
        rngs = [np.random.default_rng(seed) for seed in range(500)]
        return choose_actions(lambda plans: 0.01 * plans[..., 0], space, goal, rngs, tie_margin)

    assert not choose(tie_margin=0).any()
    np.testing.assert_allclose(np.bincount(choose(tie_margin=0.05)), 100, atol=30)


def test_sweeping_past_reachers_target_is_not_a_success():
    dataset = make_dataset(REACHER, goal_episodes=8)
    goal, minimum_distances = dataset.task.goal, {}

    def sweep(episodes):
        """Rotates the shoulder, with the wrist bent so that the fingertip crosses the target."""
        actions = []
        for episode in episodes:
            state, target = episode.info["controllable"], episode.info["goal"]
            distance = goal.distance(state, target)
            minimum_distances[episode.index] = min(
                distance, minimum_distances.get(episode.index, 1)
            )
            wrist = goal.get_solved_options(episode.info)["start"][1]
            actions.append(
                np.float32([0.8, np.clip(2 * (wrist - state[2]) - 0.2 * state[4], -1, 1)])
            )
        return actions

    distances = run_policies({"sweep": sweep}, dataset, goal)["sweep"]
    assert np.mean(np.array(list(minimum_distances.values())) <= goal.tolerance) > 0.7
    assert (distances > goal.tolerance).all()


@pytest.mark.parametrize("task", [GRID, SYNTHETIC, REACHER])
def test_goal_window_shows_a_twin_at_a_goal_that_the_episode_does_not_start_at(task):
    dataset = make_dataset(task)
    goal, env = dataset.task.goal, dataset.task.make_env("goal")
    episodes = get_goal_episodes(dataset, goal)
    for seed, window, state in zip(
        *(episodes[k] for k in ("seed", "window", "state")), strict=True
    ):
        info = env.reset(seed=int(seed))[1]
        assert goal.distance(info["controllable"], info["goal"]) > goal.tolerance
        assert goal.distance(state, info["goal"]) < 1e-5
        with_own_distractors = env.reset(seed=int(seed), options=goal.get_solved_options(info))[0]
        assert not np.array_equal(window[0], with_own_distractors)
        assert not np.array_equal(window[0], window[-1])
        if task == GRID:
            assert (window[:, :3] == with_own_distractors[:3]).all()
