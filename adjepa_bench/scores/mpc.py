"""Goal reaching by planning through the model, beside a random policy and the true dynamics."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adjepa_bench.data.dataset import Dataset
from adjepa_bench.protocol import PROTOCOL_VERSION
from adjepa_bench.results.score_specs import (
    CONTROL_TERMS,
    SCORE_SPECS,
    Missing,
    Scores,
    compute_control,
)
from adjepa_bench.scores.context import ScoringContext, register_scores
from adjepa_bench.scores.evaluator import FeatureReader, ModelEvaluator
from adjepa_bench.scores.goal_episodes import (
    PlanningEpisode,
    Policy,
    get_goal_episodes,
    run_policies,
)
from adjepa_bench.scores.oracle import OracleEvaluator
from adjepa_bench.scores.planner import choose_actions
from adjepa_bench.tasks.episodes import Arrays, sample_uniform_actions
from adjepa_bench.tasks.goal import Goal

# From E episodes, a function from their plans [E, P, H, ...] to each step's value [E, P, H, ...].
PathPredictor = Callable[[list[PlanningEpisode]], Callable[[np.ndarray], np.ndarray]]
# From E episodes and those values, the cost of each step [E, P, H].
StepCost = Callable[[list[PlanningEpisode], np.ndarray], np.ndarray]


@register_scores
def score_planning(context: ScoringContext) -> Scores:
    dataset, goal = context.dataset, context.dataset.task.goal
    if goal is None:
        names = (name for name, spec in SCORE_SPECS.items() if spec.planning)
        return dict.fromkeys(names, Missing("this task has no goal"))

    distances = dict(get_reference_distances(dataset, goal))
    if isinstance(context.evaluator, OracleEvaluator):  # Its plans are the references.
        distances |= {name: distances[f"{name}_oracle"] for name in ("mpc", "mpc_latent")}
    else:
        distances |= run_policies(make_model_policies(context, goal), dataset, goal)
    rates = {
        name if tolerance == goal.tolerance else f"{name}_within_{tolerance}": float(
            np.mean(values <= tolerance)
        )
        for name, values in sorted(distances.items())
        for tolerance in goal.tolerances
    }
    normalized = {
        name: compute_control(*(rates[term] for term in terms))
        for name, terms in CONTROL_TERMS.items()
    }
    return {**rates, **normalized}


def get_reference_distances(dataset: Dataset, goal: Goal) -> Arrays:
    """Return `run_policies` of the uniform policy, and of both planners on the true dynamics."""

    def act_randomly(episodes: list[PlanningEpisode]) -> Any:
        return [sample_uniform_actions(e.env.action_space, (), e.rng)[()] for e in episodes]

    def foresee(episodes: list[PlanningEpisode]) -> Callable[[np.ndarray], np.ndarray]:
        simulators = [episode.env.get_wrapper_attr("foresee") for episode in episodes]
        return lambda plans: np.stack([f(p) for f, p in zip(simulators, plans, strict=True)])

    def compute_pose_distance(episodes: list[PlanningEpisode], paths: np.ndarray) -> np.ndarray:
        offsets = paths - goal_states[[episode.index for episode in episodes], None, None]
        return np.linalg.norm(offsets[..., : goal.pose_size], axis=-1)

    def run_references() -> Iterator[Arrays]:
        policies = {
            "mpc_random": act_randomly,
            "mpc_oracle": make_state_policy(goal, foresee),
            "mpc_latent_oracle": _make_policy(goal, foresee, compute_pose_distance),
        }
        yield run_policies(policies, dataset, goal)

    goal_states = get_goal_episodes(dataset, goal)["state"]
    name = f"references, protocol {PROTOCOL_VERSION}"
    return dataset.get_cached_arrays(
        name, get_reference_distances, len(goal_states), run_references
    )


def make_model_policies(context: ScoringContext, goal: Goal) -> dict[str, Policy]:
    evaluator = context.evaluator
    windows = get_goal_episodes(context.dataset, goal)["window"][:, -evaluator.model.context :]
    # The executed actions of a goal window are all no-ops, which a model could simply match.
    actions = context.resample_actions(len(windows), "goal actions")
    size = evaluator.get_batch_size()
    batches = zip(torch.tensor(windows).split(size), actions.split(size), strict=True)
    goal_features = torch.cat([evaluator.get_features(evaluator.encode(*b)) for b in batches])

    def decode(features: Tensor, episode_indices: Tensor) -> Tensor:
        return context.decoder.decode(context.reducer(features))

    def compute_feature_distance(features: Tensor, episode_indices: Tensor) -> Tensor:
        return features.sub_(goal_features[episode_indices]).norm(dim=1)

    predict_states, predict_distances = (
        partial(make_path_predictor, evaluator, goal, read)
        for read in (decode, compute_feature_distance)
    )
    return {
        "mpc": make_state_policy(goal, predict_states),
        "mpc_latent": _make_policy(goal, predict_distances, lambda episodes, distances: distances),
    }


def make_path_predictor(
    evaluator: ModelEvaluator, goal: Goal, read: FeatureReader, episodes: list[PlanningEpisode]
) -> Callable[[np.ndarray], np.ndarray]:
    """Encode `episodes` once. `read` gets each row's episode index as its second argument."""
    context, size = evaluator.model.context, evaluator.get_batch_size(goal.plans)
    obs = torch.from_numpy(np.array([list(e.observations)[-context:] for e in episodes]))
    actions = torch.from_numpy(np.array([list(e.actions)[-context:] for e in episodes]))[:, 1:]
    states = [
        evaluator.encode(*batch) for batch in zip(obs.split(size), actions.split(size), strict=True)
    ]
    indices = torch.tensor([episode.index for episode in episodes], device=evaluator.device)

    def predict_batch(state: Any, plans: Tensor, batch_indices: Tensor) -> Tensor:
        return evaluator.predict_paths(
            state, plans, lambda features, rows: read(features, batch_indices[rows])
        )

    def predict(plans: np.ndarray) -> np.ndarray:
        batches = states, torch.from_numpy(plans).split(size), indices.split(size)
        paths = torch.cat(list(starmap(predict_batch, zip(*batches, strict=True)))).cpu().numpy()
        evaluator.check_finite()
        return paths

    return predict


def make_state_policy(goal: Goal, make_predictor: PathPredictor) -> Policy:
    """Return the planner for predicted `controllable` states."""

    def compute_distance(episodes: list[PlanningEpisode], paths: np.ndarray) -> np.ndarray:
        return goal.distance(paths, np.stack([e.info["goal"] for e in episodes])[:, None, None])

    # The decoder gives features that only log actions a tiny, arbitrary effect. Without a margin
    # the planner would follow it at full strength, and sometimes towards the goal.
    return _make_policy(goal, make_predictor, compute_distance, tie_margin=min(goal.tolerances))


def _make_policy(
    goal: Goal, make_predictor: PathPredictor, compute_step_cost: StepCost, tie_margin: float = 0.0
) -> Policy:
    """Return the policy that takes the first action of the plan with the lowest summed cost."""

    def plan(episodes: list[PlanningEpisode]) -> np.ndarray:
        predict = make_predictor(episodes)

        def compute_cost(plans: np.ndarray) -> np.ndarray:
            return compute_step_cost(episodes, predict(plans)).sum(axis=2)

        space = episodes[0].env.action_space
        return choose_actions(compute_cost, space, goal, [e.rng for e in episodes], tie_margin)

    return plan
