"""The sections that animate open-loop rollouts and planner episodes beside the real ones."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from adjepa_bench.protocol import get_episode_seeds
from adjepa_bench.results.score_specs import EFFECT_HORIZONS, Missing
from adjepa_bench.scores.context import ScoringContext
from adjepa_bench.scores.goal_episodes import PlanningEpisode, Policy, get_goal_episodes
from adjepa_bench.scores.mpc import make_model_policies, make_path_predictor, make_state_policy
from adjepa_bench.scores.oracle import OracleEvaluator
from adjepa_bench.scores.transitions import TransitionIndex
from adjepa_bench.tasks.goal import Goal
from adjepa_bench.tools.diagnosis.accuracy import predict_executed_paths
from adjepa_bench.tools.diagnosis.figures import (
    Figure,
    Panel,
    Section,
    Series,
    make_chart,
    make_panel,
)
from adjepa_bench.tools.diagnosis.rendering import get_frame, make_rendering_env, render_states

_EPISODE_COUNT = 3
_MAX_FACTOR_COUNT = 6  # charts in one animation


def animate_rollouts(context: ScoringContext) -> Section:
    dataset, episodes = context.dataset, context.test_rows.episodes
    names, seeds = dataset.env_metadata.factor_names, get_episode_seeds(dataset.seed, "test")
    columns = np.unique(np.linspace(0, len(names) - 1, _MAX_FACTOR_COUNT).round().astype(int))
    figures, has_state_frames = [], False
    for episode in np.argsort(-episodes.lengths, kind="stable")[:_EPISODE_COUNT].tolist():
        length = int(episodes.lengths[episode])
        horizon = min(max(EFFECT_HORIZONS), length)
        start = (length - horizon + 1) // 2  # so that the window holds real frames
        row = TransitionIndex(episodes, np.array([episode]), np.array([start]))
        predicted, true = (p[0].numpy() for p in predict_executed_paths(context, row, horizon))
        frames = {
            "real episode": _replay_frames(context, episode, start + horizon)[start:],
            "true state": render_states(dataset.task, "test", seeds[episode], true),
            "predicted state": render_states(dataset.task, "test", seeds[episode], predicted),
        }
        has_state_frames = bool(frames["true state"])
        steps = np.arange(horizon + 1)
        charts = [
            make_chart(
                names[column],
                [
                    Series(steps, true[:, column], color="true", label="true"),
                    Series(steps, predicted[:, column], label="predicted"),
                ],
                "step",
                "",
            )
            for column in columns
        ]
        title = f"Test episode {episode}, from step {start}"
        figures.append(Figure(title, _make_panels(frames), charts, horizon + 1))
    description = "The model encodes the first step, and from then on gets only the actions."
    if has_state_frames:
        description += (
            " The environment draws the valid state nearest to each decoded prediction. Any "
            "distractors in those frames are not predicted."
        )
    else:
        description += " This environment cannot draw a given state, so the factors are animated."
    if len(columns) < len(names):
        description += f" The charts have {len(columns)} of the {len(names)} factors."
    return Section(description, figures)


def _replay_frames(context: ScoringContext, episode: int, step_count: int) -> list[Any]:
    """Return the first `step_count + 1` frames of a test episode."""
    task, episodes = context.dataset.task, context.test_rows.episodes
    if task.pixels:
        return list(episodes["observations"][episode, : step_count + 1])
    seed = get_episode_seeds(context.dataset.seed, "test")[episode]
    with closing(make_rendering_env(task, "test")) as env:
        frames = [get_frame(task, env, env.reset(seed=seed)[0])]
        for action in episodes["actions"][episode, :step_count]:
            frames.append(get_frame(task, env, env.step(action.copy())[0]))
    return frames


@dataclass
class PlannerRecord:
    """One planner episode. Each list has an entry for the reset and one for each step."""

    frames: list[Any] = field(default_factory=list)
    distances: list[float] = field(default_factory=list)
    predictions: list[np.ndarray] = field(default_factory=list)  # each made one step earlier
    is_success: bool = False

    def describe_outcome(self) -> str:
        outcome = "success" if self.is_success else "failure"
        return f"{outcome} at step {len(self.distances) - 1}"


def animate_planner(context: ScoringContext) -> Section | Missing:
    dataset, goal = context.dataset, context.dataset.task.goal
    if goal is None:
        return Missing("this task has no goal")
    reference_policy = make_state_policy(goal, _make_simulator_predictor)
    is_oracle = isinstance(context.evaluator, OracleEvaluator)
    policy = reference_policy if is_oracle else make_model_policies(context, goal)["mpc"]
    figures, seeds = [], get_goal_episodes(dataset, goal)["seed"].tolist()
    for index, seed in enumerate(seeds[:_EPISODE_COUNT]):
        record = _record_episode(context, goal, policy, index, seed, predict=not is_oracle)
        reference = _record_episode(context, goal, reference_policy, index, seed, predict=False)
        frames = {
            "planning with the model": record.frames,
            "the model's one-step prediction": render_states(
                dataset.task, "goal", seed, np.array(record.predictions)
            ),
            "planning with the true dynamics": reference.frames,
        }
        series = [
            Series(np.arange(len(each.distances)), each.distances, color=color, label=label)
            for each, color, label in (
                (reference, "true", "true dynamics"),
                (record, "predicted", "model"),
            )
        ]
        frame_count = max(len(record.distances), len(reference.distances))
        tolerance = [goal.tolerance] * 2
        series.insert(
            0, Series([0, frame_count - 1], tolerance, "dashed", "reference", "tolerance")
        )
        chart = make_chart("distance to the goal", series, "step", "", y_values=[0])
        title = f"Goal episode {index}: {record.describe_outcome()}"
        figures.append(Figure(title, _make_panels(frames), [chart], frame_count))
    description = (
        "These are the first of the episodes behind the mpc score, beside the same planner on the "
        "true dynamics."
    )
    return Section(description, figures)


def _make_simulator_predictor(episodes: list[PlanningEpisode]) -> Callable[[Any], np.ndarray]:
    (episode,) = episodes
    return lambda plans: episode.env.get_wrapper_attr("foresee")(plans[0])[None]


def _record_episode(
    context: ScoringContext, goal: Goal, policy: Policy, index: int, seed: int, predict: bool
) -> PlannerRecord:
    """Run one goal episode. With `predict`, also record the model's prediction of each step."""
    task, record = context.dataset.task, PlannerRecord()

    def decode(features: Tensor, episode_indices: Tensor) -> Tensor:
        return context.decoder.decode(context.reducer(features))

    with closing(make_rendering_env(task, "goal")) as env:
        episode = PlanningEpisode(env, index, seed, goal, context.dataset.env_metadata.noop_action)
        if predict:  # No prediction precedes the reset, so the first frame shows the true state.
            record.predictions.append(np.array(episode.info["controllable"]))
        while True:
            record.frames.append(get_frame(task, env, episode.observations[-1]))
            distance = goal.distance(episode.info["controllable"], episode.info["goal"])
            record.distances.append(float(distance))
            if episode.is_finished:
                break
            actions = policy([episode])
            if predict:
                predict_paths = make_path_predictor(context.evaluator, goal, decode, [episode])
                record.predictions.append(predict_paths(actions[:, None, None])[0, 0, 0])
            episode.step(actions[0])
    record.is_success = episode.distance <= goal.tolerance
    return record


def _make_panels(frames_by_caption: dict[str, list[Any]]) -> list[Panel]:
    return [
        make_panel(caption, frames)
        for caption, frames in frames_by_caption.items()
        if frames and frames[0] is not None
    ]
