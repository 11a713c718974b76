"""The fixed planner: random shooting for discrete actions, the cross-entropy method otherwise."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from adjepa_bench.tasks.episodes import sample_uniform_actions
from adjepa_bench.tasks.goal import Goal

_ROUND_COUNT = 3
_ELITE_FRACTION = 0.2


def choose_actions(
    compute_cost: Callable[[np.ndarray], np.ndarray],
    space: Any,
    goal: Goal,
    rngs: list[np.random.Generator],
    tie_margin: float = 0.0,
) -> np.ndarray:
    """Return the first action of the cheapest plan found for each of E episodes: [E, ...].

    `compute_cost` maps plans [E, P, H, ...] to [E, P]. Each episode has its own generator, so
    its plans do not depend on which other episodes are still running. A plan within `tie_margin`
    of the lowest cost ties with it, and the first such plan, which is a random one, is taken.
    """

    def compute_tied_cost(plans: np.ndarray) -> np.ndarray:
        costs = compute_cost(plans)
        return np.maximum(costs, costs.min(axis=1, keepdims=True) + tie_margin)

    episodes = np.arange(len(rngs))
    plans = np.stack(
        [sample_uniform_actions(space, (goal.plans, goal.horizon), rng) for rng in rngs]
    )
    costs = compute_tied_cost(plans)
    if isinstance(space, gym.spaces.Box):
        for _ in range(_ROUND_COUNT - 1):
            ranked = costs.argsort(axis=1, kind="stable")[:, : round(_ELITE_FRACTION * goal.plans)]
            elite = plans[episodes[:, None], ranked]
            noise = np.stack([rng.standard_normal(plans.shape[1:], np.float32) for rng in rngs])
            plans = elite.mean(1, keepdims=True) + elite.std(1, keepdims=True) * noise
            plans[:, 0] = elite[:, 0]  # The best plan so far remains a candidate.
            plans = plans.clip(space.low, space.high)
            costs = compute_tied_cost(plans)
    return plans[episodes, costs.argmin(axis=1), 0]
