"""The parts of a study: arms to run, and claims about their scores."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from adjepa_bench.protocol import LEADERBOARD_SEEDS
from adjepa_bench.tasks.base import Task
from adjepa_bench.tasks.registry import SUITES, get_task

TOLERANCE = 0.1  # The largest distance from the paper's value or range that counts as reproduced.
_THREE_SEED_MODELS = ("standard", "noncentered", "centered")


@dataclass(frozen=True)
class Arm:
    """A model and a task, each with its changes from the default.

    Attributes:
        model: A registered model name.
        task: A built-in task id.
        config: Changes to the model's configuration.
        env_kwargs: Changes to the environment's arguments.
        precision: The training precision.
        paper_batches: The batch count at the `paper` budget, if it is not the task's.
        is_headline: Whether the arm decides a headline claim, and so always gets three seeds.
    """

    model: str
    task: str
    config: dict[str, Any] = field(default_factory=dict)
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    precision: str = "auto"
    paper_batches: int | None = None
    is_headline: bool = False

    def get_seeds(self, budget: str) -> tuple[int, ...]:
        """Return three seeds at `paper`, or if they are cheap or shared with a board; else one."""
        is_on_board = (
            self.model in _THREE_SEED_MODELS
            and self.task in SUITES["core"]
            and not (self.config or self.env_kwargs)
        )
        needs_all = budget == "paper" or self.task in SUITES["synthetic"] or self.is_headline
        return LEADERBOARD_SEEDS if needs_all or is_on_board else LEADERBOARD_SEEDS[:1]

    def make_task(self) -> Task:
        task = get_task(self.task, **self.env_kwargs)
        if self.paper_batches is None:
            return task
        paper_budget = replace(task.get_budget("paper"), batches=self.paper_batches)
        return replace(task, budgets=task.budgets | {"paper": paper_budget})

    def get_action_only_arm(self) -> Arm:
        return Arm("action-only", self.task, env_kwargs=self.env_kwargs)


@dataclass(frozen=True)
class Measure:
    arm: Arm
    score: str


# A measure, and the seeds for which a study needs it.
Requirement = tuple[Measure, tuple[int, ...]]


@dataclass(frozen=True)
class Claim:
    """Reproduced if the mean over seeds of `measure` - `subtrahend` is from `low` to `high`."""

    measure: Measure
    paper_value: str
    low: float = -math.inf
    high: float = math.inf
    subtrahend: Measure | None = None
    is_retry: bool = False  # Its settings were chosen after the same claim had failed.

    def subtract(self, arm: Arm, score: str | None = None) -> Claim:
        """Return this claim about the difference from `arm`'s `score`, by default the same one."""
        return replace(self, subtrahend=Measure(arm, score or self.measure.score))

    def as_retry(self) -> Claim:
        return replace(self, is_retry=True)

    def get_floor_measure(self) -> Measure | None:
        """Return `action-only`'s `recover`, if the action alone can pass this probe."""
        if self.subtrahend or self.measure.score not in ("recover", "recover_centered"):
            return None
        return Measure(self.measure.arm.get_action_only_arm(), "recover")

    def get_seeds(self, budget: str) -> tuple[int, ...]:
        """Return the seeds that both terms have, since differences are paired."""
        terms = filter(None, (self.measure, self.subtrahend))
        return min((term.arm.get_seeds(budget) for term in terms), key=len)

    def list_requirements(self, budget: str) -> list[Requirement]:
        terms = filter(None, (self.measure, self.subtrahend))
        requirements = [(term, self.get_seeds(budget)) for term in terms]
        if floor := self.get_floor_measure():
            requirements.append((floor, floor.arm.get_seeds(budget)))
        return requirements


def claim_within_tolerance(arm: Arm, score: str, low: float, high: float | None = None) -> Claim:
    """Claim the paper's value `low`, or its range from `low` to `high`, within `TOLERANCE`."""
    paper_value = f"{low:g}" if high is None else f"{low:g} to {high:g}"
    high = low if high is None else high
    return Claim(Measure(arm, score), paper_value, low - TOLERANCE, high + TOLERANCE)


def claim_at_least(arm: Arm, score: str, bound: float, paper_value: str) -> Claim:
    return Claim(Measure(arm, score), paper_value, low=bound)


def claim_at_most(arm: Arm, score: str, bound: float, paper_value: str) -> Claim:
    return Claim(Measure(arm, score), paper_value, high=bound)


@dataclass(frozen=True)
class Study:
    title: str
    settings: str
    claims: list[Claim]

    def list_requirements(self, budget: str) -> list[Requirement]:
        return [item for claim in self.claims for item in claim.list_requirements(budget)]


@dataclass(frozen=True)
class ParameterSweep:
    """A study with no claim: `scores` against the latent size, for each task."""

    title: str
    settings: str
    arms: list[Arm]
    scores: tuple[str, ...]

    def list_requirements(self, budget: str) -> list[Requirement]:
        return [
            (Measure(a, score), a.get_seeds(budget)) for a in self.arms for score in self.scores
        ]
