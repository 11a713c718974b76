"""What each protocol version requires of a leaderboard result.

The current protocol's requirements derive from the task registry and `SCORE_SPECS`. Protocol 1's
are frozen here and in `protocol_1_tasks.json`, so that later changes cannot invalidate its results.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

from adjepa_bench.protocol import CONTROLS, PROTOCOL_VERSION
from adjepa_bench.results.score_specs import (
    CONTROL_TERMS,
    EFFECT_HORIZONS,
    Missing,
    Range,
    Score,
    compute_control,
    compute_effect,
    compute_overall,
    get_score_spec,
)
from adjepa_bench.tasks.fingerprint import compute_fingerprint
from adjepa_bench.tasks.inspection import inspect_environment
from adjepa_bench.tasks.registry import TASKS


@dataclass(frozen=True)
class CellSpec:
    """The standard settings of one task, budget and seed."""

    task_options: dict[str, Any]
    data_fingerprint: str
    max_batches: int
    has_goal: bool
    task_version: int | None = None  # Protocol 1 did not record it.


@dataclass(frozen=True)
class DerivedScore:
    """The value that a score must have, given the scores that define it."""

    name: str
    formula: str
    value: Score


class ProtocolRules:
    """The requirements of the current protocol."""

    controls: tuple[str, ...] = CONTROLS
    # Each normalized planning score, with its success rate and its two references.
    control_terms: Mapping[str, tuple[str, str, str]] = CONTROL_TERMS
    effect_names = tuple(f"effect_{horizon}" for horizon in EFFECT_HORIZONS)
    # Scores that must have a value, and scores that must be listed, with a value or null.
    required_scores: tuple[str, ...] = (
        "overall",
        "effect",
        "sight",
        "sight_executed",
        "effect_executed",
    )
    listed_scores: tuple[str, ...] = ()

    def has_task(self, task_id: str) -> bool:
        return task_id in TASKS

    def get_cell_spec(self, task_id: str, budget_name: str, seed: int) -> CellSpec:
        return _make_cell_spec(task_id, budget_name, seed)

    def get_score_range(self, name: str) -> Range | None:
        """Return the inclusive range of the score `name`, or None if there is no such score."""
        spec = get_score_spec(name)
        return spec.range if spec else None

    def list_required_scores(self, has_goal: bool) -> list[str]:
        planning_scores = [name for terms in self.control_terms.values() for name in terms]
        return [*self.required_scores, *self.effect_names, *planning_scores * has_goal]

    def derive_scores(self, scores: Mapping[str, float], has_goal: bool) -> list[DerivedScore]:
        """Recompute each derived score from `scores`, which holds every required score."""
        overall = compute_overall(scores["effect"], scores["sight"])
        derived = [DerivedScore("overall", "max(effect, 0) * max(sight, 0)", overall)]
        if self.effect_names:
            effect = compute_effect([scores[name] for name in self.effect_names])
            formula = f"mean({', '.join(f'max({name}, 0)' for name in self.effect_names)})"
            derived.append(DerivedScore("effect", formula, effect))
        for name, terms in self.control_terms.items():
            value = compute_control(*(scores[term] for term in terms)) if has_goal else Missing("")
            derived.append(DerivedScore(name, "({0} - {1}) / ({2} - {1})".format(*terms), value))
        return derived


class _Protocol1Rules(ProtocolRules):
    controls = ("action-only", "blind", "untrained", "oracle")
    control_terms = {"control": ("mpc", "mpc_random", "mpc_oracle")}
    effect_names = ()
    required_scores = ("overall", "effect", "sight")
    listed_scores = (
        *("mpc", "mpc_random", "mpc_oracle", "control", "leak", "separation", "rollout_error"),
        *("recover", "recover_centered", "recover_latent", "excess"),
        *("reject", "reject_centered", "reject_latent", "reject_state", "reject_state_centered"),
        *("steering", "steering_centered", "steering_random", "steering_permuted"),
        "steering_global",
    )

    def has_task(self, task_id: str) -> bool:
        return task_id in _read_protocol_1_tasks()

    def get_cell_spec(self, task_id: str, budget_name: str, seed: int) -> CellSpec:
        task = _read_protocol_1_tasks()[task_id]
        budget = task["budgets"][budget_name]
        data_fingerprint = budget["fingerprints"][seed]
        return CellSpec(task["options"], data_fingerprint, budget["batches"], task["has_goal"])

    def get_score_range(self, name: str) -> Range:
        low = 0 if name.startswith(("mpc", "leak", "separation", "rollout")) else -math.inf
        return low, math.inf if name in ("leak", "separation", "rollout_error", "control") else 1


RULES_BY_PROTOCOL = {1: _Protocol1Rules(), PROTOCOL_VERSION: ProtocolRules()}


@cache
def _read_protocol_1_tasks() -> dict[str, Any]:
    return json.loads(resources.read_text("adjepa_bench.leaderboard", "protocol_1_tasks.json"))


@cache
def _make_cell_spec(task_id: str, budget_name: str, seed: int) -> CellSpec:
    task = TASKS[task_id]
    options = dict(task.standard_options)
    action_space = task.action_space or inspect_environment(task).action_space
    budget = task.get_budget(budget_name)
    data_fingerprint = compute_fingerprint(task, options, action_space, budget, seed)
    return CellSpec(options, data_fingerprint, budget.batches, task.goal is not None, task.version)
