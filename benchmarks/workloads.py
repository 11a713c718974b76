"""The timed work. Each function sets up, then returns units of work per CPU second."""

import json
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import gymnasium as gym
import numpy as np

from distractor_envs.dmc_tasks import TASK_SPECS


def measure_rate(work, units):
    start = time.process_time()
    work()
    return units / (time.process_time() - start)


def sample_actions(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def time_steps(env, count, episode_steps=None):
    actions = sample_actions(env.action_space, count)
    env.reset(seed=0)

    def work():
        for index, action in enumerate(actions, start=1):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated or (episode_steps and index % episode_steps == 0):
                env.reset()

    return measure_rate(work, count)


def time_single_steps(env_id, count, episode_steps=None):
    return time_steps(gym.make(env_id), count, episode_steps)


def time_minigrid_steps(count):
    import minigrid  # noqa: F401

    return time_steps(gym.make("MiniGrid-FourRooms-v0"), count)


def time_batch_steps(envs, size, action_count):
    actions = np.random.default_rng(0).integers(action_count, size=(300, size))
    envs.reset()
    return measure_rate(lambda: all(envs.step(batch) for batch in actions), actions.size)


def time_vector_steps(env_id, size):
    return time_batch_steps(gym.make_vec(env_id, size), size, 5)


def time_dmc_vector_steps(env_id, size):
    envs = gym.make_vec(env_id, size)
    actions = sample_actions(envs.action_space, 40)
    envs.reset(seed=0)
    return measure_rate(lambda: all(envs.step(batch) for batch in actions), len(actions) * size)


def time_envpool_steps(size):
    import envpool

    envs = envpool.make_gymnasium("MiniGrid-FourRooms-v0", num_envs=size, num_threads=1)
    return time_batch_steps(envs, size, 3)


def time_dm_control_steps(domain, count):
    os.environ.setdefault("MUJOCO_GL", "egl")
    from dm_control import suite

    (task,) = (task for task in TASK_SPECS if domain in task)
    env = suite.load(*task.split("-"), task_kwargs={"random": 0})
    actions = np.random.default_rng(0).uniform(-1, 1, (count, *env.action_spec().shape))
    env.reset()
    env.physics.render(64, 64, camera_id=0)

    def work():
        for action in actions:
            for _ in range(TASK_SPECS[task].action_repeat):
                env.step(action)
            env.physics.render(64, 64, camera_id=0)

    return measure_rate(work, count)


def time_emulator_steps(count, rom):
    import ale_py

    ale = ale_py.ALEInterface()
    ale.setInt("frame_skip", 4)
    ale.setFloat("repeat_action_probability", 0.0)
    ale.loadROM(ale_py.roms.get_rom_path(rom))
    buttons = ale.getMinimalActionSet()
    actions = [buttons[i] for i in np.random.default_rng(0).integers(len(buttons), size=count)]

    def work():
        for action in actions:
            ale.act(action)
            if ale.game_over():
                ale.reset_game()

    return measure_rate(work, count)


def make_dataset(task_id, budget="quick", **sizes):
    from adjepa_bench import get_task
    from adjepa_bench.data.dataset import Dataset
    from adjepa_bench.tasks.inspection import inspect_environment

    task = get_task(task_id)
    return Dataset(
        task, inspect_environment(task), replace(task.get_budget(budget), **sizes), seed=0
    )


def make_centered(episodes):
    import torch

    from adjepa_baselines.jepa_variants import Centered
    from adjepa_bench import Spec, TrainingData

    model = Centered(Spec.of(episodes.task, episodes.env_metadata, episodes.budget))
    return model, TrainingData(episodes, model.context, False, torch.device("cpu"))


class StopTraining(Exception):
    pass


def time_training_steps(task_id, budget, steps, loop):
    """Steps per second of `loop(model, data)`, after two that are not timed."""
    model, data = make_centered(make_dataset(task_id, budget, train_episodes=20))
    after_step, times = model.after_step, []

    def count_step():
        after_step()
        times.append(time.process_time())
        if len(times) == steps + 2:
            raise StopTraining

    model.after_step = count_step
    try:
        loop(model, data)
    except StopTraining:
        return steps / (times[-1] - times[1])


def time_shared_loop(task_id, budget, steps, precision="auto"):
    from adjepa_bench import Run
    from adjepa_bench.runner.compute import Compute

    compute = Compute("cpu", precision, threads=1)
    run = Run(0, compute.get_torch_device(), compute.get_hardware().precision)
    with compute.apply_settings():
        return time_training_steps(task_id, budget, steps, lambda model, data: model.fit(data, run))


def time_training_cells(task_id):
    """Whole `quick` trainings, from the rate of their steps."""
    return time_shared_loop(task_id, "quick", 100) / make_dataset(task_id).budget.batches


def time_scoring_cells(task_id):
    """Scorings of an untrained `centered`, the slowest case: its planner never arrives early."""
    import torch

    from adjepa_bench.runner.compute import Compute
    from adjepa_bench.scores.evaluate import evaluate
    from adjepa_bench.scores.mpc import get_reference_distances
    from adjepa_bench.scores.plans import get_simulated_plans

    data = make_dataset(task_id)
    model = make_centered(make_dataset(task_id, train_episodes=20))[0]
    for split in ("validation", "decoder", "test", "twin"):
        data.get_split(split)
    get_simulated_plans(data)
    if data.task.goal:
        get_reference_distances(data, data.task.goal)
    with Compute("cpu").apply_settings():
        return measure_rate(lambda: evaluate(model, data, torch.device("cpu")), 1)


def time_plain_loop(task_id, budget, steps):
    import torch

    def loop(model, data):
        optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=1e-6)
        for batch in data.batches(model.horizon):
            optimizer.zero_grad()
            sum(model.loss(batch).values()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
            optimizer.step()
            with torch.no_grad():
                model.after_step()

    return time_training_steps(task_id, budget, steps, loop)


def time_collection(task_id, factor):
    """Transitions collected, written and checksummed, at `factor` times the quick budget's."""
    episodes = round(factor * make_dataset(task_id).budget.train_episodes)
    data = make_dataset(task_id, train_episodes=episodes)
    with tempfile.TemporaryDirectory() as os.environ["ADJEPA_BENCH_CACHE"]:
        return measure_rate(lambda: data.get_split("train"), episodes * data.budget.episode_steps)


def time_occluder_collection(task_id, shares_frames):
    """Transitions of three occluder counts, overlaid on shared frames or rendered for each."""
    from adjepa_bench import get_task
    from adjepa_bench.tasks.base import Task

    tasks = [get_task(task_id, n_occluders=count) for count in (8, 16, 32)]
    datasets = [make_dataset(task, train_episodes=100) for task in tasks]
    with ExitStack() as stack:
        os.environ["ADJEPA_BENCH_CACHE"] = stack.enter_context(tempfile.TemporaryDirectory())
        if not shares_frames:
            stack.enter_context(mock.patch.object(Task, "get_overlay", return_value=None))
        transition_count = sum(100 * data.budget.episode_steps for data in datasets)
        return measure_rate(lambda: [d.get_split("train") for d in datasets], transition_count)


def time_counterfactuals(env_id, size):
    """Outcomes, for `size` environments at once or else for `size` actions of one."""
    if not env_id.startswith("DMC"):
        env = gym.make_vec(env_id, size)
        actions = np.arange(5)
    else:
        env = gym.make(env_id).unwrapped
        actions = np.array(sample_actions(env.action_space, size))
    env.reset(seed=0)
    outcomes = env.counterfactual(actions)[..., 0].size
    return measure_rate(lambda: [env.counterfactual(actions) for _ in range(50)], 50 * outcomes)


def time_planning(task_id, factor):
    """Episodes of both planners through an untrained model, which uses every step."""
    import torch

    from adjepa_bench.runner.compute import Compute
    from adjepa_bench.scores.context import ScoringContext
    from adjepa_bench.scores.evaluator import ModelEvaluator
    from adjepa_bench.scores.mpc import get_reference_distances, score_planning

    episode_count = factor * make_dataset(task_id).budget.goal_episodes
    data = make_dataset(task_id, goal_episodes=episode_count, decoder_steps=50)
    context = ScoringContext(ModelEvaluator(make_centered(data)[0], torch.device("cpu")), data)
    with Compute("cpu").apply_settings():
        assert context.decoder  # Fitted here, outside the timed call.
        get_reference_distances(data, data.task.goal)
        return measure_rate(lambda: score_planning(context), episode_count)


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    print(globals()[name](*arguments))
