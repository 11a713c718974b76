"""Random plans from test states, with the simulator's states along them."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from adjepa_bench.data.dataset import Dataset
from adjepa_bench.errors import UsageError
from adjepa_bench.protocol import PROTOCOL_VERSION, get_episode_seeds
from adjepa_bench.results.score_specs import EFFECT_HORIZONS
from adjepa_bench.scores.context import make_rng
from adjepa_bench.scores.transitions import TransitionIndex
from adjepa_bench.tasks.episodes import Arrays, sample_uniform_actions

PLAN_COUNT = 8
_STATE_COUNT, _SMOKE_STATE_COUNT = 512, 64


def get_effect_horizons(dataset: Dataset) -> tuple[int, ...]:
    env_metadata = dataset.env_metadata
    if env_metadata.has_foresee:
        return EFFECT_HORIZONS
    return (1,) if env_metadata.has_counterfactuals else ()


def get_simulated_plans(dataset: Dataset) -> Arrays:
    """Return the starts' `episode` and `time` [S], `plans` [S, P, H, ...], `paths` [S, P, H, C]."""
    rows = TransitionIndex.of(dataset.get_split("test"))
    count = min(_SMOKE_STATE_COUNT if dataset.budget.name == "smoke" else _STATE_COUNT, len(rows))

    def simulate() -> Iterator[Arrays]:
        rng = make_rng(dataset.seed, "effect plans")
        starts = rows[np.sort(rng.choice(len(rows), count, replace=False))]
        shape = (count, PLAN_COUNT, max(get_effect_horizons(dataset)))
        plans = sample_uniform_actions(dataset.env_metadata.action_space, shape, rng)
        paths = []
        with closing(dataset.task.make_env("test")) as env:
            for state, state_plans in zip(_replay(env, starts, dataset), plans, strict=True):
                if dataset.env_metadata.has_foresee:
                    paths.append(env.get_wrapper_attr("foresee")(state_plans))
                else:
                    deltas = env.get_wrapper_attr("counterfactual")(state_plans[:, 0])
                    paths.append(state + np.asarray(deltas)[:, None])
                dataset.report("simulating plans", len(paths), count)
        paths_array = np.array(paths, np.float32)
        yield {"episode": starts.episode, "time": starts.time, "plans": plans, "paths": paths_array}

    return dataset.get_cached_arrays(
        f"plans, protocol {PROTOCOL_VERSION}", get_simulated_plans, count, simulate
    )


def _replay(env: Any, rows: TransitionIndex, dataset: Dataset) -> Iterator[np.ndarray]:
    """Bring `env` to each of `rows` in turn, and yield its `controllable` there."""
    seeds, current_episode, current_time = get_episode_seeds(dataset.seed, "test"), -1, 0
    for episode, time in zip(rows.episode.tolist(), rows.time.tolist(), strict=True):
        if episode != current_episode:
            info, current_episode, current_time = env.reset(seed=seeds[episode])[1], episode, 0
        for step in range(current_time, time):
            info = env.step(rows.episodes["actions"][episode, step].copy())[4]
        current_time, recorded = time, rows.episodes["controllable"][episode, time]
        if not np.allclose(info["controllable"], recorded, rtol=1e-4, atol=1e-5):
            raise UsageError(
                f"{dataset.task.id} does not repeat for a seed: test episode {episode} reached "
                f"controllable={info['controllable']} at step {time}, and {recorded} before"
            )
        yield recorded
